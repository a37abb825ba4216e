"""The public names. Whatever else the modules hold may change between releases."""

import sys
from types import ModuleType

from . import compatibility  # noqa: F401  (first, since the others rely on what it checks)
from .basics.objects import is_library_module
from .basics.user_code import per_rank
from .cluster.announcements import InexactWarning
from .cluster.environment import prepare_process
from .cluster.terminal import shorten_tracebacks
from .comm.rank0 import rank0_only
from .diagnostics import report, verify  # noqa: F401  (they install methods of Learner)
from .launch import safe_launch  # noqa: F401  (so does this)
from .parallel.extra_losses import ExtraLosses
from .parallel.gather_batch import gather_batch
from .trainer import SafeDistributedTrainer

__all__ = ["InexactWarning", "ExtraLosses", "SafeDistributedTrainer", "gather_batch", "per_rank", "rank0_only"]

# An export holds a function or a class by its module's name, so these go by the one that will not change
for _name in __all__:
    globals()[_name].__module__ = "fastai_ddp_safe"
    setattr(sys.modules["fastai_ddp_safe"], _name, globals()[_name])

# The modules that exports of 0.1 and 0.2 name, each with the one that has its contents now
_MOVED = {
    "callbacks": "comm.rank0",
    "devices": "cluster.placement",
    "extras": "parallel.extra_losses",
    "launcher": "cluster.environment",
    "randomness": "comm.randomness",
    "session": "comm.process_groups",
    "steps": "parallel.gather_batch",
    "comm.callbacks": "comm.rank0",
    "comm.collectives": "comm.world",
    "comm.devices": "cluster.placement",
    "parallel.gather": "parallel.gather_batch",
}
sys.modules.update({f"fastai_ddp_safe.{old}": sys.modules[f"fastai_ddp_safe.{new}"] for old, new in _MOVED.items()})


class _Discarded:
    "Stands for the timer of a finished fit, which 0.2 exported along with a `rank0_only` function."

    def __init__(self, *_: object):
        pass


sys.modules["fastai_ddp_safe.cluster.timing"] = _timing = ModuleType("fastai_ddp_safe.cluster.timing")
vars(_timing).update(dict.fromkeys(("StepTimer", "HostClock", "StepTimes", "_Step", "_Estimate"), _Discarded))

if is_library_module(sys.excepthook.__module__):  # the script's own hook stays
    shorten_tracebacks()
prepare_process()
