"""Plumbing for the tests of the context itself."""

import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import fastai.callback.fp16
import numpy as np
import torch
from fastai.learner import AvgSmoothLoss
from harness import ROOT, is_oracle
from PIL import Image
from sklearn.datasets import load_digits

BIN = Path(sys.executable).parent


def mixed_precision_on_cpu():
    "fastai's `MixedPrecision` asks for CUDA by name, and so does nothing on a CPU."
    fastai.callback.fp16.autocast = lambda _, dtype: torch.autocast("cpu", dtype)
    fastai.callback.fp16.GradScaler = lambda _, **options: torch.amp.GradScaler("cpu", **options)


class Float64SmoothLoss(AvgSmoothLoss):
    "fastai's is float32, and fails on a float64 loss."

    def reset(self):
        self.count, self.val = 0, torch.zeros((), dtype=torch.float64)


def in_float64(learn):
    learn.model.double()
    learn.recorder.smooth_loss = Float64SmoothLoss()
    return learn


def digit_folder(folder, n=60, size=32):
    "An image folder with a subfolder for each of three digits."
    digits = load_digits(n_class=3)
    for i, (image, label) in enumerate(zip(digits.images[:n], digits.target)):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).resize((size, size)).save(Path(folder, str(label), f"{i}.png"))
    return Path(folder)


def on_ranks(context, *args, **kwargs):
    return nullcontext() if is_oracle() else context(*args, **kwargs)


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
