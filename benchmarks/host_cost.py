"""What a step costs the host, which a fast GPU waits for: a model that computes almost nothing, on 2 CPU ranks.

Gives the microseconds, blocking exchanges and operator calls of a step, and the cost of the memory options for each
block of a model. Writes host_cost.json and prints the tables.
"""

import argparse
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import report
import torch
import torch.distributed as dist
from contenders import context_of, learner_of
from fastai.callback.core import Callback
from jobs import describe_machine, launch, launch_together
from probes import Clock, after_each_batch, python_profile
from torch import nn
from workloads import CLASSES, build_optimizer

RANKS, ROWS, WARMUP, STEPS, TURN, COUNTED_STEPS = 2, 2, 10, 300, 20, 10
CONTENDERS = {  # who, with `sync_bn`, and with a callback that reads the loss
    "Hand-written DDP": ("ddp", False, False),
    "Stock fastai": ("stock", False, False),
    "Ours": ("ours", False, False),
    "Ours, `sync_bn=True`": ("ours", True, False),
    "Stock fastai, with a callback": ("stock", False, True),
    "Ours, with a callback": ("ours", False, True),
    "Ours, `sync_bn=True`, with a callback": ("ours", True, True),
}
OPTIONS = {"No option": {}, "`micro_batch=1`": dict(micro_batch=1), '`shard="model"`': dict(shard="model")}


@contextmanager
def counts(found, steps):
    "An exchange is a collective, or a send with its receive. An operator that another has called does not count."
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        yield
    events = profile.function_events
    exchanges = [e for e in events if e.name.startswith("c10d::") and "recv" not in e.name]
    inner = {id(child) for e in events if e.name.startswith("aten::") for child in e.cpu_children}
    operators = [e for e in events if e.name.startswith("aten::") and id(e) not in inner]
    found.update(exchanges=len(exchanges) / steps, operators=len(operators) / steps)


def hand_written(model, rows, clock):
    dist.init_process_group("gloo")
    model, optimizer = nn.parallel.DistributedDataParallel(model), build_optimizer(model.parameters())
    for x, y in torch.utils.data.DataLoader(rows[: len(rows) // RANKS], ROWS):
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.step_done()


def measure(name, steps, probe):
    who, sync_bn, with_callback = CONTENDERS[name]
    if who == "ours":
        import fastai_ddp_safe  # noqa: F401
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, CLASSES))
    rows = [(x, torch.tensor(0)) for x in torch.randn(RANKS * ROWS * (WARMUP + steps), 4)]
    clock = Clock(torch.device("cpu"), WARMUP, steps, 0 if probe else TURN, [probe] if probe else [])
    if who == "ddp":
        hand_written(model, rows, clock)
    else:
        learn = learner_of(model, rows, rows[: RANKS * ROWS], metrics=())
        learn.dls.train.bs = ROWS
        after_each_batch(learn, lambda: learn.training and clock.step_done())
        with learn.no_bar(), learn.no_logging(), context_of(learn, who, sync_bn):
            learn.fit(1, cbs=[Callback(after_batch=lambda cb: cb.loss.item())] if with_callback else [])
    return clock.found if probe else dict(step=clock.between("first", "last") / steps)


def fit_of_blocks(blocks, option):
    import fastai_ddp_safe  # noqa: F401

    layers = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(blocks)]
    rows = [(x, torch.tensor(0)) for x in torch.randn(RANKS * ROWS * 3, 4)]
    learn = learner_of(nn.Sequential(*layers, nn.Linear(4, CLASSES)), rows, rows[:ROWS], metrics=())
    learn.dls.train.bs, start = ROWS, time.process_time()
    with learn.no_bar(), learn.no_logging(), learn.safe_distrib_ctx(cpu=True, **OPTIONS[option]):
        learn.fit(1)
    return dict(blocks=blocks, option=option, seconds=time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="rounds (default 3)")
    parser.add_argument("--profile", action="store_true", help="print the profile of our step instead")
    parser.add_argument("--out", type=Path, default=report.RESULTS, help="folder for the results")
    args, start = parser.parse_args(), time.monotonic()
    if args.profile:
        return print(launch_together([partial(measure, "Ours", STEPS, python_profile)], RANKS)[0][0]["profile"])

    def run(steps, probe=None):
        jobs = launch_together([partial(measure, name, steps, probe) for name in CONTENDERS], RANKS)
        return [dict(contender=name) | ranks[0] for name, ranks in zip(CONTENDERS, jobs)]

    command = " ".join(["python benchmarks/host_cost.py", *sys.argv[1:]])
    results = dict(command=command, machine=describe_machine("cpu", RANKS), repeats=args.repeats)
    results |= dict(counts=run(COUNTED_STEPS, counts), samples=[s for _ in range(args.repeats) for s in run(STEPS)])
    results["blocks"] = [launch(partial(fit_of_blocks, n, option), RANKS)[0] for option in OPTIONS for n in (30, 300)]
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "host_cost.json").write_text(report.to_json(results | dict(seconds=time.monotonic() - start)))
    print(report.host_table(results), report.blocks_table(results), sep="\n\n")


if __name__ == "__main__":
    main()
