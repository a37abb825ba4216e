"""The public names. Whatever else the modules hold may change between releases."""

from .cluster.announcements import InexactWarning
from .comm.callbacks import per_rank, rank0_only
from .parallel.extra_losses import ExtraLosses
from .parallel.gather import gather_batch
from .trainer import SafeDistributedTrainer

__all__ = ["InexactWarning", "ExtraLosses", "SafeDistributedTrainer", "gather_batch", "per_rank", "rank0_only"]
