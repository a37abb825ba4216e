__version__ = "0.1.0"

from . import launch, trainer, verify  # noqa: F401  (installs the Learner methods)
from .all import *  # noqa: F403
from .launcher import prepare_process as _prepare_process

_prepare_process()
