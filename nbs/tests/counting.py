"""Count what a cluster pays for, from outside the library: calls into torch.distributed, and reads from the device."""

import math
import weakref
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from fastai.callback.core import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Event(NamedTuple):
    "A mark, or a call such as `send` or `all_reduce` with the elements that it carries."

    name: str
    elements: int = 0
    is_call: bool = False


def mark(name):
    with torch.profiler.record_function(f"mark:{name}"):
        pass


class MarkBatches(Callback):
    "Marks the start of each training batch and of validation, and the end of both, before other callbacks act."

    order, run_valid = -1000, False

    def before_batch(self):
        mark("train")

    def before_validate(self):
        mark("validate")

    def after_train(self):
        mark("end")

    def after_validate(self):
        mark("end")


@contextmanager
def timeline():
    "A list that is filled on exit. The profiler sees every call that reaches gloo, DDP's from C++ included."
    events = []
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
        yield events
    ours = [event for event in profile.kineto_results.events() if event.name().startswith(("mark:", "gloo:", "c10d:"))]
    for event in sorted(ours, key=lambda event: event.start_ns()):
        kind, _, name = event.name().partition(":")
        if kind == "mark":
            events.append(Event(name))
        elif event.name() == "c10d::allreduce_":  # gloo's own event starts later, on a thread of its own
            events.append(Event("reduction starts"))
        elif kind == "gloo" and name != "recv":  # each send has its receive
            events.append(Event(name, sum(map(math.prod, event.shapes())), is_call=True))


def spans(events, start):
    "The events in each training batch (`train`) or in each validation (`validate`)."
    found, current = [], None
    for event in events:
        if event.name in ("train", "validate", "end"):
            current = None
        if event.name == start:
            found.append(current := [])
        elif current is not None:
            current.append(event)
    return found


def calls(events):
    return [event for event in events if event.is_call]


def halves(events, name):
    "The events before the mark `name`, and those after it."
    at = events.index(Event(name))
    return events[:at], events[at + 1 :]


def rounds(size):
    "The sends that one small exchange takes."
    return math.ceil(math.log2(size))


class DeviceReads(TorchDispatchMode):
    """Counts the reads that would make the host wait for a GPU.

    A tensor is on the device if it was given to `place` or computed from one that is, until `.cpu()` or `.to("cpu")`.
    """

    _WAITS = {"_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select", "_unique2"}

    def __init__(self):
        super().__init__()
        self.count, self._placed = 0, weakref.WeakSet()

    def place(self, *values):
        self._placed.update(self._storages(values))

    def _storages(self, values):
        with torch._C.DisableTorchFunction():
            return [t.untyped_storage() for t in tree_leaves(values) if isinstance(t, torch.Tensor)]

    def _on_device(self, *values):
        return any(storage in self._placed for storage in self._storages(values))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if self._on_device(args, kwargs):
            masks = op is torch.ops.aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
            self.count += masks or op.overloadpacket.__name__ in self._WAITS
            self.place(result)
        return result

    def _counted(self, name):
        original = getattr(torch.Tensor, name)

        def method(t, *args, **kwargs):
            to_host = name != "to" or any(isinstance(a, str) and a == "cpu" for a in (*args, *kwargs.values()))
            if to_host and self._on_device(t):
                self.count += 1
                t = t.clone()
                self._placed.discard(*self._storages(t))
            return original(t, *args, **kwargs)

        return method

    @contextmanager
    def counting(self):
        with ExitStack() as stack:
            for name in ("cpu", "to", "tolist", "numpy"):
                stack.enter_context(patch.object(torch.Tensor, name, self._counted(name)))
            is_cpu = property(lambda t: not self._on_device(t))
            stack.enter_context(patch.object(torch.Tensor, "is_cpu", is_cpu))
            yield stack.enter_context(self)
