"""The script that wrote `format_1/`, `format_2/` and `format_3/`. What it computes must never change."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import torch
from crashes import InFloat64
from fastai.vision.all import Callback, DataLoaders, GradientAccumulation, TfmdDL
from harness import context, trained
from torch import nn
from small_learners import toy_learner


class Counts(Callback):
    steps = 0

    def after_step(self):
        self.steps += 1

    def state_dict(self):
        return dict(steps=self.steps)

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Tally(Callback):
    "It has no `state_dict`."

    def __init__(self):
        self.labels, self.last, self.mean = Counter(), None, torch.zeros(2, 3).double()

    def after_step(self):
        self.labels.update(self.y.tolist())
        self.last = SimpleNamespace(step=self.train_iter)
        self.mean.lerp_(self.model[3].weight.detach(), 0.1)


def fixture_learner():
    "No input comes from torch's generator, whose draws may change between releases and processors."
    seeded = random.Random(1)

    def numbers(*shape):
        return torch.tensor([seeded.randrange(-8, 9) / 8 for _ in range(math.prod(shape))]).double().view(shape)

    data = [(numbers(2), torch.tensor(seeded.randrange(2))) for _ in range(30)]
    train, valid = TfmdDL(data[:24], bs=4, shuffle=True, num_workers=0), TfmdDL(data[24:], bs=4, num_workers=0)
    train.rng.seed(2)
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2)).double()
    for p in model.parameters():
        p.data = numbers(*p.shape)
    learn = toy_learner(DataLoaders(train, valid, device="cpu"), model, cbs=[GradientAccumulation(8), Counts()])
    return learn.add_cb(InFloat64)


def fixture_script(version):
    learn = fixture_learner()
    learn.model[0].requires_grad_(version < 2)
    learn.add_cbs([tally := Tally()] if version >= 3 else [])
    with context(learn, checkpoint_dir="checkpoints", split_batches=True):
        learn.fit_one_cycle(1, 0.1)
        learn.fit_one_cycle(2, 0.1)
    tallied = dict(tally=(dict(tally.labels), tally.last.step, tally.mean)) if version >= 3 else {}
    return trained(learn) | dict(steps=learn.counts.steps) | tallied
