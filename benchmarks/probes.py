"""What a rank records about itself: time, memory, bytes on the wire, collectives and profiles."""

import cProfile
import io
import os
import pstats
import resource
import socket
import struct
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, update_wrapper

import baton
import torch


class Clock:
    """Times the steps after the first `warmup`, and any named moments.

    The device is synchronised only where a time is read. Each of `probes` is active for the timed steps alone.
    Other jobs get their turn after every `turn` of those steps.
    """

    def __init__(self, device, warmup, steps, turn, probes=()):
        self.device, self.warmup, self.steps, self.turn, self.probes = device, warmup, steps, turn, probes
        self.done, self.moments, self.found, self._active = 0, defaultdict(list), {}, ExitStack()

    def mark(self, name):
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.moments[name].append(baton.now())

    def step_done(self):
        self.done += 1
        if self.done == self.warmup:
            for probe in self.probes:
                self._active.enter_context(probe(self.found, self.steps))
            self.mark("first")
        elif self.done == self.warmup + self.steps:
            self.mark("last")
            self._active.close()
        if self.turn and self.done >= self.warmup and (self.done - self.warmup) % self.turn == 0:
            self.mark("turn")
            baton.pass_on()

    def between(self, start, end):
        return self.moments[end][-1] - self.moments[start][-1]


def after_each_batch(learn, action):
    "Call `action` after each batch. A callback would count as the user's code, which has costs of its own."

    def one_batch(original, *args):
        original(*args)
        action()

    learn.one_batch = update_wrapper(partial(one_batch, learn.one_batch), learn.one_batch)


class Parts:
    """Splits the time into the model's forward, the `update` from there to the optimizer's end, and the rest.

    These are the host's times, so they mean nothing on a GPU.
    """

    def __init__(self, model):
        self.totals, self._part, self._since = Counter(), "rest", baton.now()
        # Not a hook: this package would show every validation batch to a hook that keeps something
        model.forward = partial(self._forward, model, model.forward)

    def _forward(self, model, forward, *inputs):
        self._enter("forward" if model.training else "validation_forward")
        output = forward(*inputs)
        self._enter("update" if model.training else "rest")
        return output

    def watch(self, optimizer):
        optimizer.register_step_post_hook(lambda *_: self._enter("rest"))

    def _enter(self, part):
        now = baton.now()
        self.totals[self._part] += now - self._since
        self._part, self._since = part, now

    def _read(self):
        self._enter(self._part)
        return self.totals.copy()

    @contextmanager
    def probe(self, found, steps):
        before = self._read()
        yield
        found["parts"] = {part: total / steps for part, total in (self._read() - before).items()}


def peak_memory(device):
    "Bytes: this process's largest resident set, or on a GPU the most that torch allocated there."
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _bytes_sent():
    "The payload that this process's TCP sockets have sent, by Linux's own counters."
    sent = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # not a TCP socket, or closed since the listing
            name = os.readlink(f"/proc/self/fd/{fd}")
            if name.startswith("socket:"):
                with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
                (queued,), (total, resent) = struct.unpack_from("I", info, 144), struct.unpack_from("QQ", info, 200)
                sent[name] = queued + total - resent
    return sum(sent.values())


@contextmanager
def wire(found, steps):
    before = _bytes_sent()
    yield
    found["bytes"] = (_bytes_sent() - before) / steps


@contextmanager
def collectives(found, steps):
    "Calls into torch.distributed per step. The profiler also sees those that DDP makes from C++."
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        yield
    names = Counter(event.name() for event in profile.kineto_results.events() if event.name().startswith("c10d::"))
    found["calls"] = {name.removeprefix("c10d::").strip("_"): n / steps for name, n in sorted(names.items())}


@contextmanager
def python_profile(found, steps):
    with cProfile.Profile() as profile:
        yield
    text = io.StringIO()
    stats = pstats.Stats(profile, stream=text).strip_dirs()
    stats.sort_stats("cumulative").print_stats(45)
    stats.sort_stats("tottime").print_stats(20)
    found["profile"] = f"{steps} steps\n{text.getvalue()}"
