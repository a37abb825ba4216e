"""What checkpoints cost, with a model of 100M parameters and Adam.

    python benchmarks/checkpoints.py [stall] [memory] [disk] [growth]

stall   How long training stands still for a checkpoint, beside a plain `torch.save` of the same state. One process.
memory  Each of two ranks' peak resident memory (Linux): with no checkpoints, in a first run, and in a resumed one.
disk    The folder's size after two fits of a small adapter on a frozen model.
growth  Whether the cost grows with the fits in a folder, the epochs of a fit, or faster than a model's layers.

Files go to the system's temporary folder, and the figures to `results/checkpoints.json`.
"""

import json
import multiprocessing
import os
import platform
import re
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.torch_core import set_seed
from torch import nn

from fastai_ddp_safe import rank0_only
from fastai_ddp_safe.launch.jobs import reserved_port

RESULTS = Path(__file__).parent / "results" / "checkpoints.json"
WIDTH, LAYERS, ROWS = 2048, 24, 4


def learner(steps, ranks=1, adapter=False, **options):
    set_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS)))
    if adapter:
        model = nn.Sequential(model.requires_grad_(False), nn.Linear(WIDTH, 18), nn.Linear(18, WIDTH))
    rows = [(x, x) for x in torch.randn(ROWS * steps * ranks, WIDTH)]
    dls = DataLoaders.from_dsets(rows, rows[:ROWS], bs=ROWS, num_workers=0, device="cpu")
    learn = Learner(dls, model, loss_func=nn.MSELoss(), lr=1e-5, **options)
    return learn.remove_cb(learn.progress)


def weights_mb(learn):
    return sum(p.nbytes for p in learn.model.parameters()) / 1e6


class Gaps(Callback):
    "The time from each event to the next, during which no callback and no batch runs."

    order = 1000
    logs = {}  # not on the callback, whose attributes each checkpoint reads

    def __init__(self):
        self.logs[id(self)] = []
        for event in set(Callback._methods) - {"after_fit"}:  # code there would bring one more write
            setattr(self, event, partial(self.note, event))

    @property
    def log(self):
        return self.logs[id(self)]

    def note(self, event):
        self.log.append((event, time.perf_counter()))

    def between(self, first, second):
        return [t1 - t0 for (a, t0), (b, t1) in zip(self.log, self.log[1:]) if (a, b) == (first, second)]


def stall(folder):
    "One fit has a checkpoint every 5 steps, two have one at the end of each epoch of 5, and one has none."
    learn, by_step = learner(steps=21), rank0_only(Gaps())
    with learn.safe_distrib_ctx(checkpoint_dir=folder, checkpoint_every=5), learn.no_logging(), suppress(EOFError):
        by_step.note("called")
        learn.fit(1, cbs=[by_step, stop_at(20), rank0_only(Callback(after_pred=let_the_write_end))])
    saves = plain_saves(learn, folder)
    by_epoch = fit_by_epoch(Path(folder, "epochs"))
    saves += plain_saves(learn, folder)
    with_callback = fit_by_epoch(Path(folder, "callback"), Callback(after_batch=lambda cb: cb.loss.item()))
    saves += plain_saves(learn, folder)
    usual = statistics.median(between_epochs(fit_by_epoch(None)))
    seconds = dict(
        torch_save=saves,
        step=by_step.between("after_batch", "before_batch")[4::5],
        epoch=[took - usual for took in between_epochs(by_epoch)],
        epoch_with_callback=[took - usual for took in between_epochs(with_callback)],
        start_of_fit=by_step.between("called", "before_fit") + by_epoch.between("called", "before_fit"),
        end_of_fit=by_epoch.between("after_epoch", "returned"),
    )
    kinds = "step", "epoch", "epoch_with_callback"
    ratios = {kind: statistics.median(seconds[kind]) / statistics.median(saves) for kind in kinds}
    return dict(seconds=seconds, median_over_torch_save=ratios)


def plain_saves(learn, folder):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        torch.save(dict(model=learn.model.state_dict(), opt=learn.opt.state_dict()), plain := Path(folder, "plain.pth"))
        seconds.append(time.perf_counter() - start)
        plain.unlink()
    return seconds


def fit_by_epoch(folder, *cbs):
    learn, gaps = learner(steps=5), rank0_only(Gaps())
    with learn.safe_distrib_ctx(checkpoint_dir=folder), learn.no_logging():
        gaps.note("called")
        learn.fit(5, cbs=[gaps, rank0_only(Callback(after_pred=let_the_write_end)), *cbs])
        gaps.note("returned")
    return gaps


def between_epochs(gaps):
    "From an epoch's last training batch to the start of the next epoch, so that a slower validation counts too."
    ends = [t for (_, t), (following, _) in zip(gaps.log, gaps.log[1:]) if following == "after_train"]
    starts = [t for event, t in gaps.log if event == "before_epoch"]
    return [start - end for end, start in zip(ends, starts[1:])]


def let_the_write_end(cb):
    "Real checkpoints are minutes apart. One that is due before the last is on disk would wait for the disk."
    for thread in threading.enumerate():
        if thread.name == "checkpoint writer":
            thread.join()


def stop_at(step):
    def stop(cb):
        if cb.training and cb.train_iter == step:
            raise EOFError("enough")

    return Callback(after_pred=stop)


def peak_of_rank(rank, port, folder, stop):
    job = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.update({name: str(value) for name, value in job.items()})
    learn, options = learner(steps=6, ranks=2), dict(checkpoint_dir=folder, checkpoint_every=2) if folder else {}
    with suppress(EOFError), learn.safe_distrib_ctx(**options), learn.no_logging():
        learn.fit(1, cbs=stop_at(stop))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    return peak, weights_mb(learn)


def memory(folder):
    peaks = {}
    for run, where, stop in [("no_checkpoints", None, 3), ("first", folder, 3), ("resumed", folder, 5)]:
        with reserved_port() as port, new_processes(2) as pool:
            ranks = [pool.submit(peak_of_rank, rank, port, where, stop) for rank in range(2)]
            peaks[run], weights = zip(*(rank.result() for rank in ranks))
    return dict(peak_mb_by_rank=peaks, weights_mb=weights[0], state_mb=3 * weights[0])


def disk(folder):
    learn = learner(steps=2, adapter=True)
    with learn.safe_distrib_ctx(checkpoint_dir=folder, checkpoint_every=1), learn.no_logging():
        learn.fit(1)
        learn.fit(1)
    size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()) / 1e6
    adapter = sum(p.nbytes for p in learn.model.parameters() if p.requires_grad) / 1e6
    return dict(folder_mb=size, model_mb=weights_mb(learn), adapter_mb=adapter, ratio=size / weights_mb(learn))


def small_learner(layers=1):
    set_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), *(nn.Linear(8, 8) for _ in range(layers)))
    rows = [(x, x) for x in torch.randn(40, 8)]
    dls = DataLoaders.from_dsets(rows, rows[:ROWS], bs=ROWS, num_workers=0, device="cpu")
    learn = Learner(dls, model, loss_func=nn.MSELoss(), lr=1e-5)
    return learn.remove_cb(learn.progress)


def stamps_of(learn, folder, event, *epochs):
    "When the fits were called, and each time that `event` came."
    Gaps.logs["stamps"] = [time.perf_counter()]
    stamp = Callback(**{event: lambda _: Gaps.logs["stamps"].append(time.perf_counter())})
    with learn.safe_distrib_ctx(checkpoint_dir=folder), learn.no_logging():
        for n in epochs:
            learn.fit(n, cbs=stamp)
    return [end - start for start, end in pairwise(Gaps.logs["stamps"])]


def growth(folder):
    "Medians of ten, after a first that pays for imports."
    fits = stamps_of(small_learner(), f"{folder}/fits", "before_fit", *[1] * 101)[2:]
    epochs = stamps_of(small_learner(), f"{folder}/epochs", "before_epoch", 801)[2:]
    starts = {n: stamps_of(small_learner(n), f"{folder}/{n}", "before_fit", 1)[0] for n in (300, 3000)}
    first_and_last = {
        name: [statistics.median(seconds[:10]), statistics.median(seconds[-10:])]
        for name, seconds in dict(fits=fits, epochs=epochs).items()
    }
    return first_and_last | dict(start_by_layers=starts)


def new_processes(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stall, memory, disk, growth)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"There is no part {unknown.pop()}.\n\n{__doc__}")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch, new_processes(1) as fresh:
            figures = fresh.submit(parts[name], scratch).result()
        figures["machine"] = f"{os.cpu_count()} {platform.machine()} cores, torch {torch.__version__}"
        print(name, json.dumps(figures, indent=1))
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(results | {name: figures}, indent=1) + "\n")
