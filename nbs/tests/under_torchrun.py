"""Run a test's function under torchrun: the real command, or its agent with ranks forked from a warm process."""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
from harness import HERE, ROOT, Job, rank, reserved_port, succeeded


def restart_count():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def keeping_result(fn):
    def run():
        Path(f"result-{rank()}.pkl").write_bytes(cloudpickle.dumps(fn()))

    return run


def results(folder):
    "What the function returned on each rank."
    return [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("result-*.pkl"))]


def run_agent(fn, folder, max_restarts, size=2, limit=400):
    "Run `fn` as `torchrun --standalone --max-restarts` does, less the seconds that each restart spends importing."

    def as_rank():
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # a fork inherits the agent's handlers
            signal.signal(number, signal.SIG_DFL)
        import fastai_ddp_safe  # noqa: F401

        keeping_result(fn)()

    def agent():
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch

        del os.environ["ORACLE_FOR_RANKS"]  # it only kept the harness from importing the package in the agent
        config = LaunchConfig(
            1,
            1,
            size,
            run_id="test",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=max_restarts,
            start_method="fork",
        )
        elastic_launch(config, as_rank)()

    return succeeded(Job(agent, [dict(ORACLE_FOR_RANKS=size)], folder).wait(limit))[0]


@contextmanager
def torchrun(fn, folder, *options, size=2):
    "The real command, running `fn`. Its output goes to `torchrun.log`."
    (Path(folder) / "script.pkl").write_bytes(cloudpickle.dumps(keeping_result(fn)))
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={size}",
        f"--master-port={reserved_port()}",
        *options,
        HERE / "crashes.py",
        "script.pkl",
    ]
    env = os.environ | dict(PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1", MPLBACKEND="agg", FASTAI_DDP_SEED="0")
    with open(Path(folder) / "torchrun.log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()  # which ends its ranks too
        process.wait(60)


def poll_until(condition, limit=240):
    deadline = time.time() + limit
    while not condition():
        assert time.time() < deadline, "the condition never came true"
        time.sleep(0.02)
