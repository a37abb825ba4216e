"""The script that `faults.Launch.add_torchrun` gives to the real torchrun: it runs the test's function."""

import os
import pickle
from pathlib import Path

import cloudpickle

os.environ.setdefault("FASTAI_DDP_SEED", "0")  # or training would draw afresh
import fastai_ddp_safe  # noqa: F401

records = Path(os.environ["FAULT_RECORDS"])
value = pickle.loads((records / "fn").read_bytes())()
(records / f"rank{os.environ['RANK']}.pkl").write_bytes(cloudpickle.dumps(value))
