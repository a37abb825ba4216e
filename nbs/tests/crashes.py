"""Break a training script at a chosen moment, run it again, and see which steps each run made.

A script is a function with no arguments. It knows nothing of the fault: `Witness` joins fastai's default callbacks.
"""

import os
import pickle
import random
import signal
import sys
import threading
import traceback
import warnings
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from fastai.vision.all import Callback, DataLoaders, ProgressCallback, TfmdDL, defaults, set_seed
from harness import assert_close, rank, start_ranks, succeeded, train_bs, trained
from small_learners import rows, toy_learner
from torch import nn


@dataclass
class Fault:
    """Send `signal` to rank `rank` (default: all) at its `count`-th `event`, counted from the start of the process.

    `before_batch` and its like count training batches; `valid_before_batch` counts validation batches.
    """

    count: int
    event: str = "before_batch"
    signal: int = signal.SIGKILL
    rank: int | None = None
    after_writes = True  # so that a test knows which checkpoint is the last

    def strike(self):
        os.kill(os.getpid(), self.signal)


def writers():
    return [thread for thread in threading.enumerate() if thread.name == "checkpoint writer"]


def wait_for_writes():
    for thread in writers():
        thread.join()


class Witness(Callback):
    "Logs each finished training batch, and sets off the fault. Its state is on the class, out of a checkpoint's sight."

    order = -100
    fault, batches = None, 0
    seen = {prefix + event: count(1) for event in Callback._methods for prefix in ("", "valid_")}

    def __call__(self, event):
        if hasattr(self.learn, "lr_finder"):
            return
        if event.endswith(("_batch", "_pred", "_loss")) and not self.learn.training:
            event = f"valid_{event}"
        if event == "after_batch" and rank() == 0:
            with open("steps.log", "a") as log:
                print(self.learn.epoch, self.learn.iter, file=log)
        fault, number = self.fault, next(self.seen[event])
        if event == "before_batch":
            Witness.batches = number
        if fault and (event, number) == (fault.event, fault.count) and fault.rank in (None, rank()):
            if fault.after_writes and fault.signal == signal.SIGKILL:
                wait_for_writes()
            fault.strike()


def witness(script, fault=None):
    Witness.fault = fault
    defaults.callbacks.append(Witness)
    return script()


def take_steps(folder):
    "The (epoch, batch) of each training batch finished in `folder` since the last call."
    log = Path(folder) / "steps.log"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return [tuple(map(int, line.split())) for line in lines]


@dataclass
class Run:
    "One start of a script."

    outcomes: list
    steps: list

    @property
    def value(self):
        return self.outcomes[0].value

    @property
    def codes(self):
        return [outcome.code for outcome in self.outcomes]

    @property
    def output(self):
        "What the ranks printed, less the progress bars."
        lines = [line for outcome in self.outcomes for line in outcome.output.splitlines()]
        return "\n".join(line for line in lines if line.strip("█ ") and not line.startswith(("Epoch ", " |")))


def attempt(script, folder, size=2, fault=None, seed=0):
    "Run `script` in `folder`, however it ends. A size of 0 is plain `python`."
    outcomes = start_ranks(partial(witness, script, fault), size, folder, dict(FASTAI_DDP_SEED=seed)).wait()
    return Run(outcomes, take_steps(folder))


def finish(script, folder, size=2, seed=0):
    run = attempt(script, folder, size, seed=seed)
    succeeded(run.outcomes)
    return run


def crash(script, folder, fault, size=2):
    "Run `script` until `fault` ends it. A number stands for a kill before that training batch."
    fault = Fault(fault) if isinstance(fault, int) else fault
    run = attempt(script, folder, size, fault)
    expected = {signal.SIGKILL: -signal.SIGKILL, signal.SIGINT: 1}.get(fault.signal, 128 + fault.signal)
    assert expected in run.codes and all(run.codes), f"{fault} gave exit codes {run.codes}\n{run.output}"
    return run


def then_fails(script):
    script()
    raise ConnectionError("broken on purpose, after the fits")


def unbroken(script, size=2):
    with TemporaryDirectory() as folder:
        return finish(script, folder, size)


def assert_same_end(run, expected):
    for r, (outcome, reference) in enumerate(zip(run.outcomes, expected.outcomes, strict=True)):
        assert_close(outcome.value, reference.value, 0, f"on rank {r} against an unbroken run, result")


def resumes_exactly(script, faults, size=2, repeats=0, expected=None):
    """Broken by each of `faults` in turn, `script` ends bit-identical to an unbroken run. Gives all the runs.

    Starting afresh would end the same, so the steps are counted too: exactly `repeats` are made twice.
    """
    expected = expected or unbroken(script, size)
    with TemporaryDirectory() as folder:
        runs = [crash(script, folder, fault, size) for fault in faults] + [finish(script, folder, size)]
    steps = [run.steps for run in runs]
    assert sum(map(len, steps)) == len(expected.steps) + repeats, f"{steps}\nagainst {expected.steps}"
    assert repeats or sum(steps, []) == expected.steps, f"{steps}\nagainst {expected.steps}"
    assert_same_end(runs[-1], expected)
    return runs


@dataclass
class Rerun:
    "What a script gave or raised, what it warned of, and the (epoch, batch) of each training batch that it made."

    value: object = field(repr=False)
    error: str
    warnings: str
    steps: list


class Breaks(Callback):
    "Raises in the training batch number `at`, counted from the start of `rerun`; if that is negative, in validation."

    order, at, steps = -100, None, []
    once = iter(())

    def before_batch(self):
        if "lr_finder" not in vars(self.learn) and Breaks.at == (len(Breaks.steps) + 1) * (1 if self.training else -1):
            for _ in Breaks.once:
                raise ConnectionError("broken on purpose")
        Breaks.steps += [(self.epoch, self.iter)] * self.training


def rerun(script, breaks_at=None, seed=0, **arguments):
    """Run `script` on this rank as if the process were new, which is far quicker than starting one.

    A `seed` of None leaves it unseeded.
    """
    from fastai_ddp_safe.checkpoint import identity, numbering
    from fastai_ddp_safe.cluster import announcements

    for memory in (numbering.histories, announcements._said):
        memory.clear()
    identity.seeding["late"], Breaks.at, Breaks.steps, Breaks.once = False, breaks_at, [], iter([True])
    (torch.seed(), random.seed(), np.random.seed()) if seed is None else set_seed(seed)
    defaults.callbacks = [cb for cb in defaults.callbacks if cb not in (Breaks, ProgressCallback)] + [Breaks]
    value, error = None, ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = script(**arguments)
        except Exception as raised:
            traceback.print_exc()
            error = f"{type(raised).__name__}: {raised}"
    ours = [str(w.message) for w in caught if str(w.message).startswith("fastai_ddp_safe")]
    return Rerun(value, error, "\n".join(ours), list(Breaks.steps))


def checkpointed(learn, **options):
    return learn.safe_distrib_ctx(**dict(checkpoint_dir="checkpoints", checkpoint_every=1) | options)


def draws():
    "One number from each global random stream."
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def everything(learn):
    "What a fit leaves behind, with the whole recorder, the optimizer's state and the place in each random stream."
    recorder = learn.recorder
    history = dict(lrs=recorder.lrs, iters=recorder.iters, hps=getattr(recorder, "hps", None))
    optimizer = [dict(learn.opt.state.get(p, {})) for p in learn.model.parameters()]
    return trained(learn) | deepcopy(history | dict(optimizer=optimizer, final=list(learn.final_record), draws=draws()))


@dataclass(eq=False)
class Rows(torch.utils.data.Dataset):
    rows: list

    def __len__(self):
        return len(self.rows)


class Jittered(Rows):
    "Rows with noise from each global random stream, as item augmentation makes."

    def __getitem__(self, i):
        x, y = self.rows[i]
        return x + sum(draws()) / 10, y


def jitter_batch(batch):
    x, y = batch
    return x + sum(draws()) / 10, y


def noisy_learner(workers=0, **options):
    "Dropout, BatchNorm, shuffling, and item and batch augmentation. On 2 ranks an epoch has 5 steps, the last ragged."
    train = TfmdDL(Jittered(rows(38, 1)), bs=train_bs(4), shuffle=True, num_workers=workers)
    train.after_batch = jitter_batch
    dls = DataLoaders(train, TfmdDL(rows(21, 2), bs=4, num_workers=0), device="cpu")
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3))
    return toy_learner(dls, model, **options)


class InFloat64(Callback):
    "Train in float64. fastai's own losses round to float32, and its recorder accepts nothing else."

    def before_fit(self):
        self.learn.loss_func = lambda pred, target: nn.functional.cross_entropy(
            pred.as_subclass(torch.Tensor).flatten(0, -2), target.as_subclass(torch.Tensor).flatten()
        )

    def after_loss(self):
        self.learn.loss = self.loss.float()


def files(folder):
    "The bytes of each file under `folder`, but for the lock, which names the last job that took it."
    paths = [p for p in sorted(Path(folder).rglob("*")) if p.is_file() and p.name != ".lock"]
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths}


if __name__ == "__main__":  # a rank under the real torchrun command, given a pickled function
    import fastai_ddp_safe  # noqa: F401

    pickle.loads(Path(sys.argv[1]).read_bytes())()
