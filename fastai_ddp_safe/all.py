"""The public names. Whatever else the modules hold may change between releases."""

from . import compatibility  # noqa: F401  (first, since the others rely on what it checks)
from .cluster.announcements import InexactWarning
from .cluster.environment import prepare_process
from .cluster.terminal import shorten_tracebacks
from .comm.rank0 import per_rank, rank0_only
from .diagnostics import report, verify  # noqa: F401  (they install methods of Learner)
from .launch import safe_launch  # noqa: F401  (so does this)
from .parallel.extra_losses import ExtraLosses
from .parallel.gather_batch import gather_batch
from .trainer import SafeDistributedTrainer

__all__ = ["InexactWarning", "ExtraLosses", "SafeDistributedTrainer", "gather_batch", "per_rank", "rank0_only"]

shorten_tracebacks()
prepare_process()
