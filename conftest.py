"""Make pytest run the notebooks, against the package in this checkout."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
sys.path[:0] = [str(ROOT / "nbs/tests"), str(ROOT)]
PATHS = [str(ROOT), str(ROOT / "nbs/tests/startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATHS))

pytest_plugins = ["notebook_cases"]

# These start first, so that no worker is left alone with a long notebook at the end
SLOWEST = "91_cuda 73_safe_launch 85_sharded_model 41_waiting 54_resume_torchrun 17_recipes 92_verify".split()


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOWEST)}
    long = "tests", "tutorials"
    items.sort(key=lambda item: (item.path.parent.name not in long, places.get(item.path.stem, len(places))))
