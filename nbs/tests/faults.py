"""Run jobs that are meant to fail, with no supervisor or under torchrun, and time them from the fault."""

import ctypes
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from harness import HERE, ROOT, _child, _forks, context, is_thinned, launcher_env, rank, reserved_port, train_bs
from small_learners import rows
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

PREFIX = "fastai_ddp_safe: "


def fault_begins():
    "Start the clock that `Ending.seconds` reads. The first call counts."
    with suppress(FileExistsError):
        Path(os.environ["FAULT_RECORDS"], "fault").touch(exist_ok=False)


class At(Callback):
    "Calls `action()` at `event` on the ranks `on` (default: all), in this epoch and, within a batch, at this step."

    order = 20

    def __init__(self, event, action, on=None, epoch=1, step=2, training=True):
        self.plan = event, action, on, epoch, step, training

    def __call__(self, event_name):
        event, action, on, epoch, step, training = self.plan
        if event_name != event or (on is not None and rank() not in on):
            return
        if not event.endswith("_fit") and self.epoch != epoch:
            return
        in_batch = not event.endswith(("_fit", "_epoch", "_train", "_validate"))
        if not in_batch or (self.iter, self.training) == (step, training):
            action()


def die():
    fault_begins()
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    fault_begins()
    raise ValueError("this row is corrupt")


def stall():
    fault_begins()
    time.sleep(1000)


def block_in_c(seconds=1000, hold_gil=False):
    "Wait as a call into CUDA does: no Python signal handler runs, and with `hold_gil` no other thread either."
    libc = ctypes.PyDLL(None) if hold_gil else ctypes.CDLL(None)
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # or a signal would end the sleep
    libc.sleep(seconds)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def place_of(function, code):
    "How a traceback names the line of `function` that contains `code`."
    lines, first = inspect.getsourcelines(function)
    number = first + next(i for i, line in enumerate(lines) if code in line)
    return f'{Path(inspect.getsourcefile(function)).name}", line {number}'


def wait_for(condition, limit=230):
    deadline = time.time() + limit
    while not condition():
        assert time.time() < deadline, "waited in vain"
        time.sleep(0.05)


class Rows:
    "A dataset that calls `action()` on rank `on`, or in its workers, from the tenth item read while `when()` holds."

    def __init__(self, rows, action=None, on=None, when=lambda: True):
        self.rows, self.action, self.on, self.when, self.read = tuple(rows), action, on, when, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        self.read += self.when()
        if self.read >= 10 and rank() == self.on:
            self.action()
        return self.rows[i]

    def new_empty(self):
        return Rows([])


def short_dls(n_train=36, n_valid=12, dtype=torch.float32, num_workers=0, **fault):
    "Loaders that can be exported, with three steps on three ranks. `fault` is for the training `Rows`."
    train = TfmdDL(Rows(rows(n_train, 1, dtype), **fault), bs=train_bs(4), shuffle=True, num_workers=num_workers)
    return DataLoaders(train, TfmdDL(Rows(rows(n_valid, 2, dtype)), bs=4, num_workers=0), device="cpu")


def context_once_met(learn, **options):
    "The context, entered when all ranks are there: start-up on a busy machine is not to trip a short `timeout`."
    with context(learn):
        pass
    return context(learn, **options)


@dataclass
class Ending:
    """How a job ended.

    `codes` has the exit code of each process that the test started (ranks, or torchrun itself), and None for one that
    outlived the limit. `seconds` runs from `fault_begins()`, or else from the start, to the last exit.
    """

    name: str
    codes: list
    outputs: dict  # by rank
    values: dict  # by rank, for those that returned
    launcher_output: str
    seconds: float

    @property
    def output(self):
        return "".join(self.outputs.values()) + self.launcher_output

    def check(self, condition, expectation):
        logs = "".join(f"\n--- rank {r}\n{text[-5000:]}" for r, text in self.outputs.items())
        assert condition, (f"{self.name}: expected {expectation}; exit codes {self.codes} after {self.seconds:.1f} s"
                           f"{logs}\n--- launcher\n{self.launcher_output[-3000:]}")

    def succeeded(self):
        self.check(set(self.codes) == {0}, "success")
        return self

    def failed(self, within=float("inf")):
        self.check(all(self.codes), "every process to exit non-zero")
        self.check(self.seconds < within, f"an end within {within} s")
        return self

    def says(self, *phrases, ranks=None):
        "Each of `ranks` printed every phrase. By default, anyone may have."
        for text in [self.output] if ranks is None else [self.outputs[r] for r in ranks]:
            for phrase in phrases:
                self.check(phrase in text, f"{phrase!r} from {'anyone' if ranks is None else f'ranks {ranks}'}")
        return self

    def leads_with(self, opening, ranks):
        "On each of `ranks`, no traceback comes before the package's message, which starts with `opening`."
        for r in ranks:
            before, found, _ = self.outputs[r].partition(PREFIX + opening)
            self.check(found and "Traceback" not in before, f"rank {r} to lead with {opening!r}")
        return self


def _rank(pickled, env, folder, records):
    os.setpgrp()
    _child(pickled, env | dict(FAULT_RECORDS=records), folder, records / f"rank{env.get('RANK', 0)}")


def _worker(pickled, records):
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # a fork inherits the agent's handlers
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _child(pickled, dict(FAULT_RECORDS=records), ".", records / f"rank{os.environ['RANK']}")


def _agent(pickled, folder, records, config, prepare):
    os.setpgrp()
    os.chdir(folder)
    log = os.open(records / "launcher", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if prepare:
        prepare()
    tempfile.tempdir = str(records)  # for the agent's own logs
    elastic_launch(LaunchConfig(run_id="test", start_method="fork", **config), _worker)(pickled, records)


class Launch:
    "The processes of one job. Each leads a process group, so that its loader workers can be ended with it."

    def __init__(self, folder=None):
        self._scratch = tempfile.TemporaryDirectory()
        self.records, self.port = Path(self._scratch.name), reserved_port()
        self.folder = Path(folder or self.records / "work")
        self.folder.mkdir(exist_ok=True, parents=True)
        self.processes, self.started = [], time.time()

    def _fork(self, target, *args):
        self.processes.append(_forks.Process(target=target, args=args))
        self.processes[-1].start()
        return self

    def add_rank(self, fn, env):
        return self._fork(_rank, cloudpickle.dumps(fn), env, self.folder, self.records)

    def add_agent(self, fn, nproc, node=0, nodes=1, master=None, prepare=None, **options):
        "torchrun's agent, which forks its workers where the command would start interpreters."
        config = dict(min_nodes=nodes, max_nodes=nodes, nproc_per_node=nproc, rdzv_configs=dict(rank=node),
                      rdzv_endpoint=master or f"127.0.0.1:{self.port}", rdzv_backend="static", max_restarts=0)
        return self._fork(_agent, cloudpickle.dumps(fn), self.folder, self.records, config | options, prepare)

    def add_torchrun(self, fn, *options, prefix=()):
        "The real command, on a real script. The ranks' output is part of the launcher's."
        (self.records / "fn").write_bytes(cloudpickle.dumps(fn))
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", *options, HERE / "faults_script.py"]
        env = os.environ | dict(FAULT_RECORDS=str(self.records), TMPDIR=str(self.records), OMP_NUM_THREADS="1",
                                PYTHONPATH=os.pathsep.join([str(ROOT), str(HERE)]))
        with open(self.records / "launcher", "a") as log:
            self.processes.append(subprocess.Popen([str(word) for word in command], cwd=self.folder, env=env,
                                                   stdout=log, stderr=log, start_new_session=True))
        return self

    @property
    def codes(self):
        return [p.poll() if isinstance(p, subprocess.Popen) else p.exitcode for p in self.processes]

    def finish(self, name):
        "End whatever is left, and read what the job wrote."
        codes, fault = self.codes, self.records / "fault"
        seconds = time.time() - (fault.stat().st_mtime if fault.exists() else self.started)
        for process in self.processes:
            if isinstance(process, subprocess.Popen):  # only torchrun knows its workers' groups
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(40)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        outputs = {int(p.stem[4:]): p.read_text(errors="replace") for p in sorted(self.records.glob("rank*.log"))}
        values = {int(p.stem[4:]): pickle.loads(p.read_bytes()) for p in sorted(self.records.glob("rank*.pkl"))}
        launcher = self.records / "launcher"
        launcher_output = launcher.read_text(errors="replace") if launcher.exists() else ""
        self._scratch.cleanup()
        return Ending(name, codes, outputs, values, launcher_output, seconds)


def unsupervised(fn, size=2, folder=None):
    launch = Launch(folder)
    for r in range(size):
        launch.add_rank(fn, launcher_env(r, size, launch.port))
    return launch


def torchrun(fn, size=2, folder=None):
    return Launch(folder).add_agent(fn, size)


def torchrun_command(fn, size=2, folder=None):
    launch = Launch(folder)
    return launch.add_torchrun(fn, "--nproc-per-node", size, "--master-addr", "127.0.0.1", "--master-port", launch.port)


def side_by_side(starters, at_once=4, limit=240):
    "The `Ending` of each job in `starters`, a dict of functions that return a `Launch`. No job outlives `limit`."
    waiting, running, endings = list(starters), {}, {}
    while waiting or running:
        if waiting and len(running) < at_once:
            key = waiting.pop(0)
            running[key] = starters[key]()
        time.sleep(0.02)
        for key, launch in list(running.items()):
            if None not in launch.codes or time.time() > launch.started + limit:
                endings[key] = running.pop(key).finish(str(key))
    return {key: endings[key] for key in starters}


def run(launch, name="job"):
    return side_by_side({name: lambda: launch})[name]


def under_both(cases, size=2, at_once=4):
    "Run each function in the dict `cases` with no supervisor and under torchrun. Gives (case, `Ending`) pairs."
    both = unsupervised, torchrun
    take_turns = is_thinned(cases)
    starters = {(case, launcher.__name__): lambda fn=fn, launcher=launcher: launcher(fn, size)
                for i, (case, fn) in enumerate(cases.items()) for launcher in ([both[i % 2]] if take_turns else both)}
    return [(case, ending) for (case, _), ending in side_by_side(starters, at_once).items()]
