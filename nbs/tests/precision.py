"""Train in float64, which takes rounding out of a comparison, or in mixed precision on a CPU."""

import fastai.callback.fp16
import torch
from fastai.learner import AvgSmoothLoss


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
