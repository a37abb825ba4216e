"""The public names. Whatever else the modules hold may change between releases."""

from .callbacks import rank0_only
from .extras import ExtraLosses
from .steps import gather_batch
from .trainer import SafeDistributedTrainer

__all__ = ["ExtraLosses", "SafeDistributedTrainer", "gather_batch", "rank0_only"]
