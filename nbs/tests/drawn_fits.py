"""Fits drawn from a seed, each of which must equal one process or be refused.

    python nbs/tests/drawn_fits.py FIRST_SEED COUNT
"""

import random
import sys
from collections import Counter, deque
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from exactness import learner, per_rank, split_fit, warnings_of
from fastai.vision.all import (
    Callback,
    CancelBatchException,
    CancelStepException,
    CollectDataCallback,
    DataLoaders,
    GradientAccumulation,
    GradientClip,
    ItemTransform,
    TfmdDL,
    fa_collate,
    hook_output,
    set_seed,
)
from harness import assert_close, is_oracle, rank, run_oracle, run_ranks
from precision import in_float64
from small_learners import rows
from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        y = x - self.mean
        if self.training:
            self.mean = self.mean.lerp(x.detach().mean(0), 0.2)
        return y


class Queue(Callback):
    run_valid = False

    def before_fit(self):
        self.queue = deque(maxlen=2)

    def after_loss(self):
        if self.queue:
            similarities = self.pred @ torch.cat(list(self.queue)).T
            self.learn.loss_grad = self.loss_grad + 0.05 * similarities.tanh().mean()
        self.queue.append(self.pred.detach())


def term(function):
    def add(cb):
        cb.learn.loss_grad = cb.loss_grad + 0.05 * function(cb.pred)

    return Callback(after_loss=add)


def second_pass(cb):
    scale = torch.cat([p.grad.flatten() for p in cb.model.parameters()]).norm().tanh()
    (scale * cb.loss_func(cb.model(cb.x.tanh()), cb.y)).backward()


def lone_cancel(event, error):
    def cancel(cb):
        if cb.training and cb.iter == 1 and (is_oracle() or rank() == 1):
            raise error

    return Callback(**{event: cancel})


def in_training(**events):
    (cb := Callback(**events)).run_valid = False
    return cb


class Accumulates(Callback):
    run_valid, seen = False, 0

    def before_step(self):
        self.seen += len(self.y)
        if self.seen < 10:
            raise CancelBatchException
        self.seen = 0


def appends_rows(cb):
    cb.learn.xb, cb.learn.yb = (torch.cat([cb.x, cb.x[:2].cos()]),), (torch.cat([cb.y, cb.y[:2]]),)


def mixes_rows(cb):
    cb.learn.xb = (cb.x.lerp(cb.x[torch.randperm(len(cb.x))], random.random() / 2),)


def scales(cb):
    cb.learn.pred = cb.pred / (1 + cb.pred.abs().mean())


class Critic(Callback):
    run_valid = False

    def before_fit(self):
        self.critic = nn.Linear(3, 1).double()
        self.critic_opt = torch.optim.SGD(self.critic.parameters(), 0.1)

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + 0.05 * self.critic(self.pred).tanh().mean()

    def after_step(self):
        self.critic_opt.zero_grad()
        self.critic(self.pred.detach()).tanh().std().backward()
        self.critic_opt.step()


class HookedTerm(Callback):
    run_valid = False

    def before_fit(self):
        self.features = hook_output(self.model[0], detach=False)

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + 0.05 * self.features.stored.std(0).mean()


def counts_rows(cb):
    count = torch.tensor(len(cb.y))
    if not is_oracle():
        torch.distributed.all_reduce(count)


def with_collation(change):
    return lambda items, bs: TfmdDL(items, bs, True, 0, create_batch=lambda some: change(*fa_collate(some)))


def centres(batch):
    return batch[0] - 0.5 * batch[0].mean(0), batch[1]


WEIGHTS = torch.tensor([0.2, 1.0, 3.0]).double()
# A name that starts with "!" must be refused. All else must be exact and silent.
LAYERS = {
    "tanh": nn.Tanh,
    "batchnorm": partial(nn.BatchNorm1d, 8),
    "layernorm": partial(nn.LayerNorm, 8),
    "sorted": partial(Apply, lambda x: x[x[:, 0].argsort()].sin()[x[:, 0].argsort().argsort()]),
    "centre": partial(Apply, lambda x: x - 0.5 * x.mean(0)),
    "attention": partial(Apply, lambda x: (x @ x.T).softmax(1) @ x),
    "running": RunningMean,
}
LOSSES = {
    "mean": nn.CrossEntropyLoss(),
    "weighted": nn.CrossEntropyLoss(WEIGHTS),
    "own mean": lambda p, y: (p - F.one_hot(y, 3)).cosh().log().mean(),
    "own sum": lambda p, y: 0.1 * (p - F.one_hot(y, 3)).cosh().log().sum(),
    "root": lambda p, y: F.cross_entropy(p, y).sqrt().clone(),  # `GradientAccumulation` divides it in place
    "masked": lambda p, y: (F.cross_entropy(p, y, reduction="none") * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "pairs": lambda p, y: F.cross_entropy(p @ p.T, torch.arange(len(p))),
}
LOADERS = {
    "shuffled": lambda items, bs: TfmdDL(items, bs, True, 0),
    "dropping": lambda items, bs: TfmdDL(items, bs, True, 0, drop_last=True),
    "torch": lambda items, bs: torch.utils.data.DataLoader(items, bs, True),
    "batches": lambda items, bs: list(torch.utils.data.DataLoader(items, bs)),
    "own collation": with_collation(lambda x, y: (x.tanh(), y)),
    "centring transform": lambda items, bs: TfmdDL(items, bs, True, 0, after_batch=ItemTransform(centres)),
    "centring collation": with_collation(lambda x, y: (x - 0.5 * x.mean(0), y)),
}
CALLBACKS = {
    "clip": partial(GradientClip, 0.3),
    "accumulate": partial(GradientAccumulation, 11),
    "mean term": partial(term, lambda z: z.square().mean()),
    "second pass": partial(Callback, after_backward=second_pass),
    "lone batch cancel": partial(lone_cancel, "after_pred", CancelBatchException),
    "lone step cancel": partial(lone_cancel, "before_step", CancelStepException),
    "late cancel": partial(lone_cancel, "after_step", CancelBatchException),
    "sum term": partial(term, lambda z: z.square().sum()),
    "pair term": partial(term, lambda z: (z @ z.T).tanh().mean()),
    "queue": Queue,
    "own accumulator": Accumulates,
    "appended rows": partial(in_training, before_batch=appends_rows),
    "mixup": partial(in_training, before_batch=mixes_rows),
    "scaled predictions": partial(in_training, after_pred=scales),
    "critic": Critic,
    "preview": partial(in_training, after_step=lambda cb: cb.model(torch.arange(24.0).view(4, 6).sin().double())),
    "hook": HookedTerm,
    "logs on rank 0": partial(Callback, after_pred=lambda cb: rank() or cb.pred.softmax(1).max(0).values.tolist()),
    "collects": CollectDataCallback,
    "per-rank term": lambda: per_rank(term(lambda z: z.tanh().mean())),
    "!collective": partial(in_training, after_batch=counts_rows),
}


def draw(seed):
    "The names of a fit's parts, its batch size, its rows and its ranks. No batch has one row, which BatchNorm refuses."
    choose = random.Random(seed)

    def some(table, most):
        return choose.sample(list(table), choose.randint(0, most))

    bs = choose.randint(3, 9)
    sizes = dict(bs=bs, n=3 * bs + choose.choice([0, *range(2, bs)]), ranks=choose.choice([2, 3]))
    sizes |= dict(small=choose.choice([0, 2**16]))  # the bytes up to which a slice is simply gathered
    single = dict(loss=choose.choice(list(LOSSES)), loader=choose.choice(list(LOADERS)))
    return dict(layers=some(LAYERS, 2), callbacks=some(CALLBACKS, 3)) | single | sizes


def train(seed):
    drawn, result = draw(seed), {}
    print(f"case: {seed} {drawn}")
    set_seed(seed)
    layers = [LAYERS[name]() for name in drawn["layers"]]
    train = LOADERS[drawn["loader"]](rows(drawn["n"], seed, torch.float64), drawn["bs"])
    dls = DataLoaders(train, TfmdDL(rows(12, 0, torch.float64), 4, num_workers=0))
    model = nn.Sequential(nn.Linear(6, 8), *layers, nn.Tanh(), nn.Linear(8, 3))
    learn = in_float64(learner(dls, model, loss_func=LOSSES[drawn["loss"]]))

    def fit():
        with learn.no_logging(), learn.no_bar():
            result.update(split_fit(learn, cbs=[CALLBACKS[name]() for name in drawn["callbacks"]]))

    if is_oracle():
        fit()
        return result
    try:
        with patch("fastai_ddp_safe.parallel.view.SMALL", drawn["small"]):
            said = warnings_of(fit)
    except RuntimeError as error:
        assert "`per_rank`" in str(error), error
        return "refused"
    assert not said, said
    return result


def check(seeds):
    "How many of the fits were exact, and how many refused."
    verdicts = Counter()
    for size in (2, 3):
        chosen = [seed for seed in seeds if draw(seed)["ranks"] == size]

        def script(chosen=chosen):
            return [train(seed) for seed in chosen]

        limit = 240 + 10 * len(chosen)
        expected, outcomes = run_oracle(script, size, limit=limit), run_ranks(script, size, limit=limit)
        for seed, wanted, got in zip(chosen, expected, outcomes[0].value):
            drawn = draw(seed)
            if got == "refused":
                assert any(name[0] == "!" for name in drawn["callbacks"]), (seed, drawn)
            else:
                assert_close(got, wanted, 1e-6, f"seed {seed}, {drawn}")
            verdicts["refused" if got == "refused" else "exact"] += 1
    return verdicts


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(dict(check(range(first, first + count))))
