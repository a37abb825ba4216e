"""Time whole calls beside stock fastai, with a stopwatch around the line that a user writes. On 2 CPU ranks.

Fresh processes make each call twice, inside the context. The first holds the checks and set-up that are made once.
Writes stopwatch.json and prints a markdown table.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import baton
import report
import torch
from contenders import context_of, learner_of
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.training import GradientAccumulation
from jobs import describe_machine, launch_together
from torch import nn
from workloads import BATCH, CLASSES, Rows, build_model, unpack

RANKS = 2
CONTENDERS = ("stock", "ours")


class Numbers:
    "`n` rows that take no memory."

    def __init__(self, n):
        self.n, self.x = n, torch.randn(8)

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return self.x, i % CLASSES


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x) / 100


class EachStep(Callback):
    run_valid = False

    def __init__(self, action):
        self.after_batch = action


def on_images(data, model, rows, valid_rows=RANKS * BATCH):
    return learner_of(build_model(model), Rows(data, "train", model, rows), Rows(data, "valid", model, valid_rows))


def fit(data, contender):
    learn = on_images(data, "cnn", 8192)
    return learn, partial(learn.fit, 1)


def accumulating(data, contender):
    learn = on_images(data, "mlp", 4096)
    rows = 4 * BATCH * (RANKS if contender == "ours" else 1)  # stock counts one rank's
    return learn, partial(learn.fit, 1, cbs=GradientAccumulation(rows))


def validate(data, contender):
    learn = on_images(data, "cnn", 128, 10_000)
    return learn, learn.validate


def epoch_start(rows, data, contender):
    def stop():
        raise CancelFitException

    learn = learner_of(nn.Linear(8, CLASSES), Numbers(rows), Numbers(128))
    return learn, partial(learn.fit, 1, cbs=EachStep(stop))


def small_tensors(data, contender):
    model = nn.Sequential(*(Residual(8, 8) for _ in range(999)), nn.Linear(8, CLASSES))
    learn = learner_of(model, Numbers(10 * RANKS * BATCH), Numbers(128))
    return learn, partial(learn.fit, 1)


def predictions(data, contender):
    learn = learner_of(nn.Linear(8, 5120), Numbers(128), Numbers(10_240), metrics=())

    def get_preds():
        assert learn.get_preds()[0].nbytes == 200 * 2**20

    return learn, get_preds


CALLS = dict(
    fit=fit,
    fit_sync_bn=fit,
    accumulating=accumulating,
    validate=validate,
    million_rows=partial(epoch_start, 10**6),
    ten_million_rows=partial(epoch_start, 10**7),
    small_tensors=small_tensors,
    predictions=predictions,
)


@contextmanager
def meeting():
    "The stopwatch starts when both ranks are ready, and no other job is running."
    baton.pass_on()
    torch.distributed.barrier()
    yield
    baton.pass_on()


def seconds_and_steps(call, data, contender):
    if contender == "ours":
        import fastai_ddp_safe  # noqa: F401
    learn, run = CALLS[call](data, contender)
    with learn.no_bar(), learn.no_logging(), context_of(learn, contender, "sync_bn" in call), meeting():
        seconds = []
        for _ in range(2):
            start = baton.now()
            run()
            seconds.append(baton.now() - start)
        return seconds, getattr(learn, "train_iter", 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--repeats", type=int, default=5, help="rounds (default 5)")
    parser.add_argument("--data", type=Path, help="as for run.py")
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="folder for the results")
    args, start = parser.parse_args(), time.monotonic()
    command = " ".join(["python benchmarks/stopwatch.py", *sys.argv[1:]])
    results = dict(command=command, machine=describe_machine("cpu", RANKS), repeats=args.repeats, samples=[])
    with tempfile.TemporaryDirectory() as folder:
        unpack(args.data, Path(folder))
        for call in args.calls * args.repeats:
            calls = [partial(seconds_and_steps, call, Path(folder), name) for name in CONTENDERS]
            seconds, steps = zip(*map(max, launch_together(calls, RANKS)))  # of the slower rank
            if len(set(steps)) > 1:
                raise RuntimeError(f"In {call}, the contenders trained on {steps} batches")
            results["samples"].append(dict(call=call) | dict(zip(CONTENDERS, seconds)))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "stopwatch.json").write_text(report.to_json(results | dict(seconds=time.monotonic() - start)))
    print(report.stopwatch_table(json.loads((args.out / "stopwatch.json").read_text())))


if __name__ == "__main__":
    main()
