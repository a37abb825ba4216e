"""Run a test's function on real processes: as the ranks of a job, or as stock fastai in one process.

Every process is forked from a warm parent that has imported fastai but never this package. A rank imports the package
once its launcher variables are set, as a script does. The oracle never imports it.
"""

import compileall
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cloudpickle
import fastai.callback.core
import numpy as np
import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
_WARM = ["fastai.vision.all", "fastai.text.all", "fastai.tabular.all", "fastai.collab", "fastai.distributed"]
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([*_WARM, "sklearn.datasets", "cloudpickle", "unittest.mock"])
# fastai makes these with the wrong module name, so they would be pickled as copies that its loop does not catch
for _name, _cancel in vars(fastai.callback.core).items():
    if _name.startswith("Cancel"):
        _cancel.__module__ = "fastai.callback.core"


def is_oracle():
    return "ORACLE_FOR_RANKS" in os.environ


def rank():
    return int(os.environ.get("RANK", 0))


def n_ranks():
    "The size of the job, which the oracle knows too."
    return int(os.environ.get("ORACLE_FOR_RANKS") or os.environ.get("WORLD_SIZE", 1))


def train_bs(per_rank):
    "The training batch size to ask for: the oracle trains on the global batch."
    return per_rank * n_ranks() if is_oracle() else per_rank


def context(learn, **options):
    "The one line that a user adds; nothing for the oracle."
    return nullcontext(learn) if is_oracle() else learn.safe_distrib_ctx(**options)


def on_ranks(context, *args, **kwargs):
    return nullcontext() if is_oracle() else context(*args, **kwargs)


def skip(reason):
    "Skip this case under pytest. nbdev-test has no skips, so there it warns and returns, and the caller must stop."
    if "PYTEST_CURRENT_TEST" in os.environ:
        sys.modules["pytest"].skip(reason)
    warnings.warn(f"Skipped: {reason}", stacklevel=2)


def passes_nbdev_test(notebook, skip_flags):
    from nbdev.test import test_nb

    if not test_nb(notebook, skip_flags, basepath=ROOT)[0]:
        sys.exit(1)


_port_holders = []


def reserved_port():
    "A closed port that a server can still take, but that the kernel will not hand to another job."
    _port_holders.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    if len(_port_holders) > 200:  # the oldest job has long since ended
        _port_holders.pop(0).close()
    return holder.getsockname()[1]


def launcher_env(rank, size, port):
    return dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)


@cache
def _compile():
    "Or each rank may have to."
    for folder in (ROOT / "fastai_ddp_safe", HERE):
        compileall.compile_dir(folder, quiet=1)


def _child(pickled, env, folder, stem):
    gc.freeze()  # a full collection of the parent's objects takes longer than most tests
    gc.set_threshold(700, 10, 10)  # Python's own, which `startup` has raised
    os.environ.update({name: str(value) for name, value in env.items()}, MPLBACKEND="agg")
    os.chdir(folder)
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    torch.set_num_threads(1)
    if "PRETEND_GPUS" in os.environ:
        import pretend_gpus

        pretend_gpus.install()
    if is_oracle():
        from fastai.torch_core import set_seed

        set_seed(0)  # what importing the package does on the ranks
    else:
        if os.environ.get("WORLD_SIZE", "1") != "1":
            os.environ.setdefault("FASTAI_DDP_SEED", "0")  # or training would draw afresh
        import fastai_ddp_safe  # noqa: F401
    try:
        value = pickle.loads(pickled)()
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    assert not (is_oracle() and "fastai_ddp_safe" in sys.modules), "the oracle imported the package"
    Path(f"{stem}.pkl").write_bytes(cloudpickle.dumps(value))


@dataclass
class Outcome:
    "How one process ended. `code` is None if it outlived the time limit; `ended` is a `time.time()`."

    code: int | None
    output: str
    value: object
    ended: float


class Job:
    "One process running `fn` for each environment in `envs`, in `folder` (default: a temporary one)."

    def __init__(self, fn, envs, folder=None):
        _compile()
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        self.folder = Path(folder or scratch / "work")
        self.folder.mkdir(exist_ok=True, parents=True)
        self._stems = [scratch / str(i) for i in range(len(envs))]
        pickled = cloudpickle.dumps(fn)
        self.processes = [
            _forks.Process(target=_child, args=(pickled, env, self.folder, stem))
            for env, stem in zip(envs, self._stems)
        ]
        for process in self.processes:
            process.start()

    def wait(self, limit=240):
        "The outcome of each process. Those that outlive `limit` seconds are killed."
        deadline, ended = time.time() + limit, {}
        while len(ended) < len(self.processes) and time.time() < deadline:
            time.sleep(0.02)
            for process in self.processes:
                if process.exitcode is not None:
                    ended.setdefault(process, time.time())
        outcomes = []
        for process, stem in zip(self.processes, self._stems):
            code = process.exitcode
            if code is None:
                process.kill()
            process.join()
            result, log = stem.with_suffix(".pkl"), stem.with_suffix(".log")
            value = pickle.loads(result.read_bytes()) if result.exists() else None
            outcomes.append(Outcome(code, log.read_text(errors="replace"), value, ended.get(process, deadline)))
        self._scratch.cleanup()
        return outcomes


def start_ranks(fn, size=2, folder=None, env=None):
    "Start `fn` on `size` ranks with no supervisor. A size of 0 is plain `python`: one process, no launcher."
    port = reserved_port()
    envs = [launcher_env(r, size, port) for r in range(size)] or [{}]
    return Job(fn, [launcher | (env or {}) for launcher in envs], folder)


def succeeded(outcomes):
    report = "\n".join(f"--- process {i}, exit code {o.code}\n{o.output[-4000:]}" for i, o in enumerate(outcomes))
    assert all(o.code == 0 for o in outcomes), report
    return outcomes


def run_ranks(fn, size=2, folder=None, env=None, limit=240):
    "The outcomes of `fn` on `size` ranks, all of which must succeed."
    return succeeded(start_ranks(fn, size, folder, env).wait(limit))


def run_oracle(fn, size=2, folder=None, limit=240):
    "What `fn` returns under stock fastai in one process, standing in for `size` ranks."
    return succeeded(Job(fn, [dict(ORACLE_FOR_RANKS=size)], folder).wait(limit))[0].value


def assert_close(actual, expected, tol, where="result"):
    "Nested values agree within `tol`, relative to the expected value where that exceeds 1. NaN equals nothing."
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where}: keys {list(actual)} != {list(expected)}"
        for key in expected:
            assert_close(actual[key], expected[key], tol, f"{where}[{key!r}]")
    elif isinstance(expected, (torch.Tensor, np.ndarray, np.number, float)):
        actual, expected = (torch.as_tensor(x, dtype=torch.float64).cpu().as_subclass(torch.Tensor).detach()
                            for x in (actual, expected))
        assert actual.shape == expected.shape, f"{where}: shape {actual.shape} != {expected.shape}"
        same = actual == expected
        gap = ((actual - expected).abs() / expected.abs().clamp(min=1))[~same]
        assert (gap <= tol).all(), f"{where}: differs by {gap.max():.3g}, more than {tol}"
    elif hasattr(expected, "__len__") and not isinstance(expected, (str, bytes, set)):
        assert len(actual) == len(expected), f"{where}: length {len(actual)} != {len(expected)}"
        for i, (a, e) in enumerate(zip(actual, expected)):
            assert_close(a, e, tol, f"{where}[{i}]")
    else:
        assert actual == expected, f"{where}: {actual!r} != {expected!r}"


def with_nan_marked(value):
    "For a result in which NaN is right: each becomes a number that no fit would give."
    if isinstance(value, (torch.Tensor, np.number, float)):
        return torch.as_tensor(value, dtype=torch.float64).nan_to_num(-1e300)
    if isinstance(value, dict):
        return {key: with_nan_marked(entry) for key, entry in value.items()}
    return [with_nan_marked(entry) for entry in value] if isinstance(value, (list, tuple)) else value


def job_sizes():
    "2 and 3 ranks. With `SIZES=one`, as in CI, a case has one of them, chosen by its name."
    if os.environ.get("SIZES") != "one":
        return 2, 3
    return (2 + zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").split("::")[-1].encode()) % 2,)


def is_thinned(cases):
    "Whether a sweep's `cases` take its two variants in turn, as those of a long one do with `SIZES=one`."
    return os.environ.get("SIZES") == "one" and len(cases) > 3


def same_as_one_process(fn, sizes=None, tol=1e-5):
    "`fn` returns the oracle's value within `tol`, bit-identical on all ranks. Gives the last job's outcomes."
    for size in sizes or job_sizes():
        seed = dict(FASTAI_DDP_SEED=0) if size < 2 else None  # the import leaves one process unseeded
        expected, outcomes = run_oracle(fn, size), run_ranks(fn, size, env=seed)
        assert_close(outcomes[0].value, expected, tol, f"on {size} ranks, result")
        for r, outcome in enumerate(outcomes[1:], 1):
            assert_close(outcome.value, outcomes[0].value, 0, f"on rank {r} of {size} against rank 0, result")
    return outcomes


def trained(learn):
    "What a fit leaves behind: weights, buffers, each step's loss and each epoch's metrics."
    state = {name: t.detach().cpu().clone() for name, t in learn.model.state_dict().items()}
    recorder = learn.recorder
    return dict(state=state, losses=[float(x) for x in recorder.losses], values=[list(v) for v in recorder.values])
