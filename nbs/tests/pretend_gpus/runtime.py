"""`torch.cuda` for pretend GPUs: the current device, a generator for each, and copies that arrive late."""

import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.cuda.nccl
from strict_mode import HOST, StorageTable, home, homes, storage, tensors
from torch import Tensor

from . import quirks
from .kernels import KERNELS

_gpus = SimpleNamespace(generators=(), finished=0)
_thread = threading.local()  # `current` is the current GPU
_NAME = "pretend GPU"
_pinned = StorageTable()
_in_flight = []  # when each copy to the host was queued, where it goes, and its values


def _index(device=None):
    "Which GPU `device` is. Like any use of one, this starts CUDA."
    torch.cuda._initialized = True
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and not 0 <= index < len(_gpus.generators):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return getattr(_thread, "current", 0) if index is None else index


def _set_device(device):
    _thread.current = _index(device)


@contextmanager
def _on_device(device):
    before = _index()
    _set_device(device)
    try:
        yield
    finally:
        _set_device(before)


@contextmanager
def _drawing_from(generator):
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        torch.Generator.set_state(generator, torch.get_rng_state())
        torch.set_rng_state(hosts)


def _is_late_copy(op, args, kwargs, device):
    if op is torch.ops.aten._to_copy.default:
        return kwargs.get("non_blocking") and args[0].is_cuda and device == HOST
    return op is torch.ops.aten.copy_.default and args[2:] == (True,) and args[1].is_cuda and args[0].is_pinned()


def _on_the_gpu(op, args, kwargs):
    try:
        result = quirks.rounded(op, args, op(*quirks.in_any_order(op, args), **kwargs))
    except (IndexError, RuntimeError) as error:
        quirks.assert_on_the_device(op, error)
        raise
    if quirks.Memory.size:
        new = [held for held in map(storage, tensors(result)) if held is not None and held not in homes]
        quirks.Memory.claim(op, _allocated() + sum(held.nbytes() for held in new))
    return result


def run(op, args, kwargs, device):
    "Run an operator whose result goes to `device`."
    if device.type == "cuda" and torch.Tag.nondeterministic_seeded in op.tags:
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        with _drawing_from(_gpus.generators[device.index].drawn_from()):
            return _on_the_gpu(op, args, kwargs)
    if device.type != "cuda" and op.overloadpacket.__name__ in KERNELS:
        raise NotImplementedError(f"{op} has no kernel for the CPU")
    result = _on_the_gpu(op, args, kwargs) if device.type == "cuda" else op(*args, **kwargs)
    if _is_late_copy(op, args, kwargs, device):  # until someone waits for it, the host's memory holds rubbish
        _in_flight.append((time.perf_counter(), result.data, result.clone()))
        result.data.fill_(torch.nan if result.is_floating_point() else 113)
    return result


def _wait(until):
    "Let the GPU finish the work that was queued before `until`."
    _gpus.finished = max(_gpus.finished, until)
    while _in_flight and _in_flight[0][0] <= until:
        _, target, values = _in_flight.pop(0)
        target.copy_(values)


def _synchronize(device=None):
    _wait(time.perf_counter())


class Event:
    "A place in the GPU's queue. The GPU lags: it gets there when it is waited for, or asked a second time."

    def __init__(self, enable_timing=False, **_):
        self.timed, self.time, self.asked = enable_timing, 0, False

    def record(self, stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        _wait(self.time)

    def query(self):
        if self.asked:
            self.synchronize()
        self.asked = True
        return self.time <= _gpus.finished

    def elapsed_time(self, end):
        if not (self.timed and end.timed and self.time and end.time):
            raise ValueError("Both events must be created with `enable_timing=True`, and recorded")
        if max(self.time, end.time) > _gpus.finished:
            raise RuntimeError("Both events must be completed before calculating elapsed time")
        return (end.time - self.time) * 1000


class Stream:
    "All streams are one, so a race between two cannot show."

    synchronize = staticmethod(_synchronize)
    stream_id, device_index, device_type = 0, 0, 1

    def __init__(self, *_, **__):
        pass

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event

    def wait_event(self, event):
        pass

    wait_stream = wait_event

    def is_capturing(self):
        return False


def _pin(t, device=None):
    if not t.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    _pinned[storage(copy := t.clone())] = True
    return copy


def _allocated(device=None):
    gpu = torch.device("cuda", _index(device))
    return sum(held.nbytes() for held, place in homes.items() if place == gpu)


def _tensor_attributes():
    to_numpy = Tensor.numpy

    def numpy(t, *, force=False):
        if t.is_cuda and not force:
            raise TypeError(f"can't convert {t.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return to_numpy(t, force=force)

    return dict(
        is_cuda=property(lambda t: home(t).type == "cuda"),
        is_cpu=property(lambda t: home(t).type == "cpu"),
        cuda=lambda t, device=None, **how: t.to(_index(device), **how),
        get_device=lambda t: home(t).index if t.is_cuda else -1,
        pin_memory=_pin,
        is_pinned=lambda t: storage(t) in _pinned,
        numpy=numpy,
    )


def _cuda_attributes(count):
    stream = Stream()
    return dict(
        is_available=lambda: count > 0,
        device_count=lambda: count,
        current_device=_index,
        set_device=_set_device,
        device=_on_device,
        get_device_name=lambda device=None: _NAME,
        get_device_properties=lambda device=None: SimpleNamespace(name=_NAME, uuid=f"pretend-{_index(device)}"),
        get_device_capability=lambda device=None: (8, 0),
        is_bf16_supported=lambda *_, **__: True,
        default_generators=_gpus.generators,
        get_rng_state=lambda device=None: _gpus.generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: _gpus.generators[_index(device)].set_state(state),
        manual_seed=lambda seed: _gpus.generators[_index()].manual_seed(seed),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in _gpus.generators],
        Event=Event,
        Stream=Stream,
        stream=nullcontext,
        synchronize=_synchronize,
        current_stream=lambda device=None: stream,
        is_current_stream_capturing=stream.is_capturing,
        memory_allocated=_allocated,
        max_memory_allocated=_allocated,
        **quirks.Memory.attributes(_allocated),
    )


def _accelerator_attributes():
    same = {name: getattr(torch.cuda, name) for name in ("is_available", "device_count", "current_stream")}
    return same | dict(
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=_index,
        set_device_index=_set_device,
        synchronize=_synchronize,
    )


def _for_the_cpu_too(setter):
    return lambda kind, value: [setter(each, value) for each in {kind, "cpu" if kind == "cuda" else kind}]


def _saved_on(held):
    device = homes.get(held) or HOST
    return str(device) if device.type == "cuda" else None


def _loaded_to(held, location):
    if location.startswith("cuda"):
        homes[held] = torch.device("cuda", _index(location))
        return held


def _set(owner, attributes):
    for name, value in attributes.items():
        setattr(owner, name, value)


def install(count):
    _gpus.generators = tuple(quirks.Generator() for _ in range(count))
    _set(Tensor, _tensor_attributes())
    _set(torch.cuda, _cuda_attributes(count))
    _set(torch.accelerator, _accelerator_attributes())
    _set(
        torch, {name: _for_the_cpu_too(getattr(torch, name)) for name in ("set_autocast_enabled", "set_autocast_dtype")}
    )
    torch.serialization.register_package(0, _saved_on, _loaded_to)
