import os as _os
import sys as _sys

__version__ = "0.3.0"

# The command is no rank, though `srun` may have started it, and it starts them sooner without importing fastai
if _os.path.basename(_sys.argv[0] if _sys.argv else "") != "fastai-ddp":
    from .all import *  # noqa: F403
