"""Small learners that many tests share."""

import torch
from fastai.vision.all import SGD, CrossEntropyLossFlat, DataLoaders, Learner, TfmdDL, accuracy, partial
from harness import train_bs
from torch import nn


def rows(n, seed, dtype=torch.float32):
    "`n` pairs of six features and one of three classes."
    x = torch.randn(n, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return list(zip(x.to(dtype), (x[:, :3] + x[:, 3:] ** 2).argmax(1)))


def toy_dls(n_train=53, n_valid=21, bs=4, dtype=torch.float32, **train_options):
    "Shuffled training rows with a ragged last batch; `bs` is per rank."
    options = dict(shuffle=True, num_workers=0) | train_options
    train = TfmdDL(rows(n_train, 1, dtype), bs=train_bs(bs), **options)
    return DataLoaders(train, TfmdDL(rows(n_valid, 2, dtype), bs=bs, num_workers=0), device="cpu")


def toy_model(norm=nn.BatchNorm1d):
    "Smooth, so that rounding cannot flip an activation."
    return nn.Sequential(nn.Linear(6, 8, bias=False), norm(8), nn.Tanh(), nn.Linear(8, 3))


def toy_learner(dls=None, model=None, **options):
    defaults = dict(loss_func=CrossEntropyLossFlat(), opt_func=partial(SGD, mom=0.9), lr=0.02, metrics=accuracy)
    return Learner(toy_dls() if dls is None else dls, toy_model() if model is None else model, **defaults | options)


class SpareHead(nn.Module):
    "`spare` never reaches the loss."

    def __init__(self):
        super().__init__()
        self.body, self.head, self.spare = toy_model()[:3], nn.Linear(8, 3), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x))

    def split(self):
        return [list(self.body.parameters()), [*self.head.parameters(), *self.spare.parameters()]]


class Apply(nn.Module):
    "A layer whose forward is `function(layer, x)`."

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)
