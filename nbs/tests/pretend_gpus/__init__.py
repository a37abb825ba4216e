"""GPUs for a machine that has none. The harness installs them in each process whose environment sets `PRETEND_GPUS`.

The package then takes its CUDA branches, unchanged. The values are computed by the CPU, and travel over gloo. So this
shows a tensor on the wrong device, a copy that is read too early and a wrong use of an operator, and it has CUDA's
`quirks`. It cannot show a fault of a real kernel, of a driver or of NCCL. Autocast follows the CPU's rules.
"""

import atexit
import os
import sys
import threading
from contextlib import ExitStack
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

from strict_mode import Operators, separate_cpus

from . import kernels, nccl, quirks, runtime

_HERE = Path(__file__).resolve().parent


class _GpuOperators(Operators):
    def run(self, op, args, kwargs, device):
        if op.namespace == "c10d":
            nccl.check(op, args)
        return runtime.run(op, args, kwargs, device)


def _follow_threads():
    "A dispatch mode holds for one thread, so each new one enters its own."
    start = threading.Thread.start

    def start_with_gpus(thread):
        run = thread.run

        def run_with_gpus():
            with _GpuOperators():
                run()

        thread.run = run_with_gpus
        start(thread)

    threading.Thread.start = start_with_gpus


def _record_lines(folder):
    from coverage import Coverage

    package = _HERE.parents[2] / "fastai_ddp_safe"
    recorder = Coverage(f"{folder}/lines", data_suffix=True, include=f"{package}/*", config_file=False)
    recorder.start()
    Finalize(None, recorder.save, exitpriority=0)  # a forked process does not run `atexit`


@cache
def install():
    "Give this process, and the interpreters that it starts, as many GPUs as `PRETEND_GPUS` says."
    (installed := ExitStack()).enter_context(separate_cpus(_GpuOperators))
    atexit.register(installed.close)
    runtime.install(int(os.environ["PRETEND_GPUS"]))
    _follow_threads()
    nccl.install()
    kernels.install()
    quirks.install()
    paths = [str(_HERE / "startup"), str(_HERE.parent)]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    if folder := os.environ.get("RECORD_LINES_IN"):
        _record_lines(folder)
