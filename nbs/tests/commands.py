"""Run a real command, in an interpreter of its own."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from harness import ROOT

BIN = Path(sys.executable).parent


def command(*words, cwd=None, env=None, limit=400):
    "Run a real command, with this checkout importable."
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | dict(PYTHONPATH=path, OMP_NUM_THREADS="1", MPLBACKEND="agg") | (env or {})
    run = partial(subprocess.run, cwd=cwd, env=env, timeout=limit, capture_output=True, text=True)
    return run([str(word) for word in words])


def output_of(*words, **options):
    done = command(*words, **options)
    assert done.returncode == 0, f"exit code {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-5000:]}"
    return done.stdout
