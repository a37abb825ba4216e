"""Start the ranks of one sample as fresh processes, forked from a parent that has already paid for the imports."""

import gc
import json
import multiprocessing
import os
import platform
import random
import socket
import sys
import tempfile
import time
from functools import cache, partial
from importlib.metadata import version
from multiprocessing.connection import wait
from pathlib import Path

import torch
from contenders import measure
from workloads import BATCH

LIMIT = 600  # seconds for one sample


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def threads_per_rank(size):
    return max(1, cores() // size)


def _touch_gpu():
    torch.zeros(1, device="cuda")


@cache
def _processes(device):
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asks for GPUs without starting CUDA, which cannot be forked
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["jobs", "torch._dynamo"])
    if device == "cuda":
        trial = forks.Process(target=_touch_gpu)
        trial.start()
        trial.join()
        if trial.exitcode:
            print("A forked process cannot use the GPU here, so each sample imports afresh.", file=sys.stderr)
            return multiprocessing.get_context("spawn")
    return forks


def _rank(fn, env, enter, stem):
    gc.freeze()  # or one full collection of the parent's objects could land in a short sample
    log = os.open(stem.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(stem.parent)
    os.environ.update({name: str(value) for name, value in env.items()})
    if enter:
        enter(env["RANK"])
    torch.set_num_threads(env["OMP_NUM_THREADS"])
    stem.with_suffix(".json").write_text(json.dumps(fn()))


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(fn, size, device="cpu", enter=None, threads=None):
    "What `fn` returns on each of `size` ranks. `enter(rank)` runs first in each, and may change its environment."
    shared = dict(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=_free_port(),
                  OMP_NUM_THREADS=threads or threads_per_rank(size))
    with tempfile.TemporaryDirectory() as folder:
        stems = [Path(folder) / str(rank) for rank in range(size)]
        ranks = [
            _processes(device).Process(target=_rank, args=(fn, shared | dict(RANK=r, LOCAL_RANK=r), enter, stem))
            for r, stem in enumerate(stems)
        ]
        for rank in ranks:
            rank.start()
        try:
            deadline = time.monotonic() + LIMIT
            while (alive := [r.sentinel for r in ranks if r.exitcode is None]) and not any(r.exitcode for r in ranks):
                if not wait(alive, deadline - time.monotonic()):
                    break
            codes = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        if codes != [0] * size:
            logs = "\n".join(f"--- rank {stem.name}\n{stem.with_suffix('.log').read_text()[-4000:]}" for stem in stems)
            raise RuntimeError(f"{fn} ended with exit codes {codes} (None: still running)\n{logs}")
        return [json.loads(stem.with_suffix(".json").read_text()) for stem in stems]


def run_task(contender, task, size, **options):
    "Each rank's measurements, once it is clear that the contender did the work."
    ranks = launch(partial(measure, contender, task), size, task.device, **options)
    updates = task.epochs * (task.warmup + task.steps) // task.accumulate
    if any(rank.pop("updates") != updates for rank in ranks):
        raise RuntimeError(f"{contender} did not make {updates} optimizer steps on every rank in {task}")
    if len({rank.pop("weights") for rank in ranks}) > 1:
        raise RuntimeError(f"{contender} ended with different weights on different ranks in {task}")
    return ranks


def sample(contender, task, size, **options):
    "The slowest rank's times and the largest rank's memory."
    ranks = run_task(contender, task, size, **options)
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def turns(contenders, repeat):
    "The order in one round. Each contender takes each place in turn, and its neighbours change."
    order = sorted(contenders)
    random.Random(repeat // len(order)).shuffle(order)
    return order[repeat % len(order) :] + order[: repeat % len(order)]


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def describe_machine(device, size):
    return dict(
        processor=_processor(),
        cores=cores(),
        memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        gpus=[torch.cuda.get_device_name(i) for i in range(size)] if device == "cuda" else [],
        system=platform.system(),
        load_at_start=os.getloadavg()[0],
        ranks=size,
        threads_per_rank=threads_per_rank(size),
        batch_per_rank=BATCH,
        versions=dict(python=platform.python_version())
        | {name: version(name) for name in ("torch", "fastai", "accelerate", "lightning", "fastai_ddp_safe")},
    )
