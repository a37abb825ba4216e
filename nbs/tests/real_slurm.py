"""Run the manual's SLURM recipe on a real SLURM: `python nbs/tests/real_slurm.py`. It takes about 7 minutes.

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. The daemons live in a network namespace with
their own configuration, and are stopped at the end. The cluster is one node with two CPUs.
"""

import json
import os
import pty
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from faults import wait_for
from harness import HERE, ROOT, assert_close
from nodes import TwoNodes

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
AuthInfo=socket={folder}/munge
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=node0 CPUs=2
PartitionName=all Nodes=node0 Default=YES
"""

TRAIN = """
import os, time
import torch
from fastai.callback.core import Callback
import fastai_ddp_safe
from harness import rank, trained
from small_learners import toy_learner

# The first run of the batch job is too slow for its time limit
pause = 10 * ("IN_A_BATCH_JOB" in os.environ and "SLURM_RESTART_COUNT" not in os.environ)
log = Callback(after_step=lambda cb: (rank() or print(f"<step {cb.epoch} {cb.iter}>", flush=True), time.sleep(pause)))
learn = toy_learner()
with learn.safe_distrib_ctx(checkpoint_dir=f"saved-{os.environ['SLURM_JOB_ID']}"), learn.no_logging():
    learn.fit(6, cbs=log)
torch.save(trained(learn)["state"], f"result-{os.environ['SLURM_JOB_ID']}-{rank()}")
"""

SWEEP = """
import fastai_ddp_safe
from harness import rank
from small_learners import toy_learner
toy_learner().save(f"task{rank()}")
"""

SIZE = "import fastai_ddp_safe; from harness import n_ranks; print(f'<size {n_ranks()}>')"


def recipe():
    "The batch script of the tutorial, for this cluster. The signal comes after four or five minutes."
    cells = json.loads((ROOT / "nbs/tutorials/several_machines.ipynb").read_text())["cells"]
    text = re.search(r"#!/bin/bash.*?(?=```)", "".join(line for cell in cells for line in cell["source"]), re.S)[0]
    text = re.sub(r"#SBATCH --(nodes|ntasks-per-node|gpus-per-node|cpus-per-task|time)=.*\n", "", text)
    return text.replace("#SBATCH", "#SBATCH --ntasks=2 --time=8 --export=ALL,IN_A_BATCH_JOB=1\n#SBATCH", 1)


class Cluster:
    "munge and SLURM's daemons on node 0 of `nodes`, until `undo` closes."

    def __init__(self, nodes, undo):
        self.prefix, self.disk, folder = list(map(str, nodes.prefix(0))), nodes.disks[0], nodes.folder
        (self.disk / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (self.disk / "key").touch(0o600)
        (self.disk / "key").write_bytes(os.urandom(128))
        self.env = os.environ | dict(SLURM_CONF=f"{folder}/slurm.conf", PYTHONPATH=f"{ROOT}:{HERE}")
        self.env |= dict(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", OMP_NUM_THREADS="1")
        log = undo.enter_context(open(self.disk / "daemons.log", "w"))
        munge = [f"--{name}={folder}/{file}" for name, file in
                 [("socket", "munge"), ("key-file", "key"), ("pid-file", "munge.pid"), ("seed-file", "seed")]]
        for words in (["munged", "--foreground", "--force", *munge], ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = undo.enter_context(self.start(*words, stdout=log, stderr=log))
            undo.callback(daemon.terminate)
            time.sleep(2)
        undo.callback(self.cancel_all)
        wait_for(lambda: "idle" in self.run("sinfo"), 60)

    def start(self, *words, **options):
        return subprocess.Popen([*self.prefix, *words], env=self.env, **options)

    def run(self, *words):
        return subprocess.check_output([*self.prefix, *words], env=self.env, text=True, timeout=400)

    def cancel_all(self):
        self.run("scancel", "--me")
        wait_for(lambda: not self.run("squeue", "--noheader"), 60)

    def in_a_terminal(self, *words, typed=""):
        keyboard, terminal = pty.openpty()
        shown = b""
        with self.start("timeout", "--foreground", "200", *words, stdin=terminal, stdout=terminal, stderr=terminal):
            os.close(terminal)
            time.sleep(5)
            os.write(keyboard, typed.encode())
            with suppress(OSError):  # which is how a terminal ends
                while text := os.read(keyboard, 4096):
                    shown += text
        return shown.decode()


def signal_and_requeue(cluster):
    job = cluster.run("sbatch", "--parsable", "job.sh").strip()
    wait_for(lambda: "Restarts=1" in cluster.run("scontrol", "show", "job", job), 600)
    wait_for(lambda: "PENDING" in cluster.run("scontrol", "show", "job", job))
    time.sleep(10)  # the node refuses a job that comes back as soon as its credential is revoked
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now")  # SLURM would hold it for two minutes
    wait_for(lambda: "COMPLETED" in cluster.run("scontrol", "show", "job", job), 600)
    log = (cluster.disk / f"slurm-{job}.out").read_text()
    print("\n".join(line for line in log.splitlines() if line.startswith(("fastai_ddp_safe", "srun", "slurm"))))
    first, second = (re.findall(r"<step .*?>", part) for part in log.split("stopped by SIGUSR1"))
    unbroken = cluster.run("srun", "--ntasks=2", "python", "train.py")
    assert first and second and first + second == re.findall(r"<step .*?>", unbroken)
    results = [torch.load(path) for path in cluster.disk.glob("result-*")]
    assert_close(results, results[:1] * 4, 0)
    print(f"ok: {len(first)} steps, SIGUSR1, a requeue and {len(second)} more give the bits of an unbroken run")


def shells_and_sweeps(cluster):
    srun = "srun", "--ntasks=2"
    typed = cluster.in_a_terminal(*srun, "--pty", "bash", "--norc", typed="python size.py; exit\n")
    started = cluster.in_a_terminal(*srun, "--pty", "python", "size.py")
    assert "<size 1>" in typed and "<size 2>" in started, (typed, started)
    print("ok: a command in the shell of `srun --pty` is one process, and its own tasks are ranks")
    cluster.run(*srun, "python", "sweep.py")
    assert sorted(path.name for path in cluster.disk.glob("models/*")) == ["task0.pth", "task1.pth"]
    print("ok: independent tasks each save")


def show_logs(folder):
    for path in [folder / "daemons.log", *folder.glob("*.out")]:
        print(f"--- {path.name}\n{path.read_text()[-3000:]}")


if __name__ == "__main__":
    with TwoNodes() as nodes, ExitStack() as undo:
        for name, text in {"train.py": TRAIN, "sweep.py": SWEEP, "size.py": SIZE, "job.sh": recipe()}.items():
            (nodes.disks[0] / name).write_text(text)
        undo.push(lambda failed, *_: failed and show_logs(nodes.disks[0]))
        cluster = Cluster(nodes, undo)
        print(cluster.run("sinfo", "--version").strip())
        shells_and_sweeps(cluster)
        signal_and_requeue(cluster)
