"""Two network namespaces joined by a link with a delay. Needs root, iproute2, vde-switch and vde-wirefilter.

The delay comes from wirefilter, in user space, so it works on kernels without netem. Each namespace has the link
and its own loopback, no other route and no DNS: no packet can go anywhere but to the other one.
"""

import ctypes
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

ADDRESSES = ("10.77.0.1", "10.77.0.2")
_NEW_MOUNTS, _NEW_HOSTNAME, _NETWORK = 0x00020000, 0x04000000, 0x40000000  # CLONE_NEWNS, _NEWUTS, _NEWNET


def _run(*command):
    subprocess.run(command, check=True)


def unavailable():
    "Why the link cannot be made here, or None."
    if missing := [tool for tool in ("ip", "unshare", "vde_switch", "wirefilter") if not shutil.which(tool)]:
        return f"{', '.join(missing)} not found (Debian: iproute2 vde-switch vde-wirefilter)"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "making namespaces needs root"
    return None


def _wait_for(ready, log):
    deadline = time.monotonic() + 20
    while not ready():
        if time.monotonic() > deadline:
            raise RuntimeError(f"the link did not come up:\n{Path(log.name).read_text()}")
        time.sleep(0.02)


def _attached(namespace, tap):
    return "NO-CARRIER" not in subprocess.check_output(["ip", "-n", namespace, "link", "show", tap], text=True)


@contextmanager
def delayed_link(delay_ms):
    "Yields `enter(rank)`, which puts the calling process at one end of a link that delays each direction."
    names = [f"ddp-bench-{os.getpid()}-{i}" for i in range(2)]
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        log = undo.enter_context(open(folder / "log", "w"))
        for name in names:
            _run("ip", "netns", "add", name)
            undo.callback(_run, "ip", "netns", "del", name)
            _run("ip", "-n", name, "tuntap", "add", "link0", "mode", "tap")
            _run("ip", "-n", name, "link", "set", "link0", "addrgenmode", "none")
        for name, address in zip(names, ADDRESSES):
            _run("ip", "-n", name, "addr", "add", f"{address}/30", "dev", "link0")
            _run("ip", "-n", name, "link", "set", "link0", "up")
            _run("ip", "-n", name, "link", "set", "lo", "up")

        def start(namespace, *command):
            # Both programs end when their input closes, so they cannot outlive this process.
            process = subprocess.Popen(["ip", "netns", "exec", namespace, *command], stdin=subprocess.PIPE,
                                       stdout=log, stderr=log)
            undo.enter_context(process)
            undo.callback(process.terminate)
            _wait_for(partial(_attached, namespace, "link0"), log)

        hub = folder / "hub"
        start(names[0], "vde_switch", "--hub", "--tap", "link0", "--sock", hub)
        _wait_for((hub / "ctl").exists, log)
        start(names[1], "wirefilter", "-v", f"{hub}:tap://link0", "-d", str(delay_ms))
        hosts = [f"{address} node{i}\n::ffff:{address} node{i}\n" for i, address in enumerate(ADDRESSES)]
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(hosts))
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        yield partial(_enter, names, folder)


def _enter(names, folder, rank):
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{names[rank]}") as namespace:
        if libc.setns(namespace.fileno(), _NETWORK) or libc.unshare(_NEW_MOUNTS | _NEW_HOSTNAME):
            raise OSError(ctypes.get_errno(), f"cannot enter {names[rank]}")
    _run("mount", "--make-rprivate", "/")  # what follows is for this process alone
    for name in ("hosts", "nsswitch.conf"):
        _run("mount", "--bind", folder / name, f"/etc/{name}")
    _run("hostname", f"node{rank}")
    os.environ.update(MASTER_ADDR=ADDRESSES[0], GLOO_SOCKET_IFNAME="link0", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


def all_reduce_time(repeats=20):
    "The median seconds for the smallest all-reduce, which shows what the link really adds."
    dist.init_process_group("gloo")
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        dist.all_reduce(torch.zeros(1))
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 2]
