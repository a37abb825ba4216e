"""Devices without a GPU: inside `separate_cpus()`, `cpu:0`, `cpu:1` and plain `cpu` refuse to mix, as GPUs do.

All values stay in the CPU's memory, and a table says which device each storage is on. `pretend_gpus` builds on this.
"""

import threading
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest.mock import patch

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode


class StorageTable:
    "A value for each living storage. Under torch 2.9, the garbage collector may clear Python's weak references to one."

    def __init__(self):
        self.entries, self.room = {}, 1000

    def __setitem__(self, held, value):
        self.entries[held._cdata] = StorageWeakRef(held), value
        if len(self.entries) > self.room:
            self.room = 2 * len(self.items()) + 1000

    def __contains__(self, held):
        return held is not None and held._cdata in self.entries

    def get(self, held, default=None):
        return self.entries[held._cdata][1] if held in self else default

    def items(self):
        living = []
        for key, (reference, value) in self.entries.copy().items():
            if (held := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is None:
                self.entries.pop(key, None)
            else:
                living.append((held, value))
        return living


HOST = torch.device("cpu")
# None is for what torch allocates in C++, where the device is lost. It joins the first device that writes to it.
homes = StorageTable()
_call = threading.local()  # `device` is where the call in progress was asked to put its result
_REAL_DEVICE = Tensor.device
# On CUDA too, these take an argument from the host
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MAKERS = {f.__name__ for f in _device_constructors() if getattr(torch, f.__name__, None) is f}
_MAKERS |= {f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
_NEW = "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"


def tensors(value):
    "Those in the arguments or the result of an operator. `tree_leaves` takes longer than most operators do."
    if isinstance(value, (list, tuple)):
        return [t for part in value for t in tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def storage(t):
    "The storage that holds the values of `t`, or None if it has none on the CPU."
    with torch._C.DisableTorchFunction():
        is_dense = t.layout == torch.strided and _REAL_DEVICE.__get__(t) == HOST
        return t.untyped_storage() if is_dense else None


def is_slice(value):
    "Whether `value` stands for a whole batch. It has no memory, and passes each call on to this rank's rows."
    return hasattr(type(value), "_share")


def known_home(t):
    "The device of `t`, or None while that is open."
    if is_slice(t) and hasattr(t, "_share"):
        return known_home(t._share.own)
    if (held := storage(t)) is not None:
        return homes.get(held, HOST)
    with torch._C.DisableTorchFunction():
        return _REAL_DEVICE.__get__(t)


def home(t):
    return known_home(t) or HOST


def _may_mix(op, places):
    name = op.overloadpacket.__name__
    takes_host_indices = name in _INDEXING and set(places) <= {places[0], HOST}
    return op.namespace != "aten" or name in _MAY_MIX or takes_host_indices


class Operators(TorchDispatchMode):
    "Checks each operator's inputs, and puts what it allocates on their device."

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            inputs = [(t, known_home(t)) for t in tensors((args, *(kwargs or {}).values()))]
            places = [place for t, place in inputs if place and (t.ndim or place != HOST)]
            device = getattr(_call, "device", None)
            if device is None:
                if len(set(places)) > 1 and not _may_mix(op, places):
                    raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {set(places)}")
                device = next(iter(places), HOST if inputs and all(place for _, place in inputs) else None)
            old = [storage(t) for t, place in inputs if place]
            result = self.run(op, args, kwargs or {}, device or HOST)
            for held in map(storage, tensors(result)):
                if held is not None and not homes.get(held) and not any(held is other for other in old):
                    homes[held] = device
        return result

    def run(self, op, args, kwargs, device):
        return op(*args, **kwargs)


def _resolved(asked):
    device = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
    if device.type != "cuda":
        return device
    with torch.cuda.device(device):  # starts CUDA, and refuses a GPU that does not exist
        return torch.device("cuda", torch.cuda.current_device())


def _made_on(device, make, source=None):
    "What `make()` gives, or a copy, on `device`. A gradient goes back to the device of `source`."
    _call.device = device
    try:
        result = make()
        result = result if storage(result) is None or home(result) == device else result.clone()
    finally:
        _call.device = None
    if isinstance(source, Tensor) and (back := home(source)) != device and result.grad_fn:
        result.grad_fn.register_hook(lambda grads, _: tuple(g if g is None else g.to(back) for g in grads))
    return result


def _outermost(original, replacement):
    "A tensor's subclass calls the method once more, with the arguments that the replacement has passed on."

    @wraps(original)
    def call(*args, **kwargs):
        if getattr(_call, "device", None) or any(map(is_slice, args)):
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    return call


def _make(original, *args, device=None, **kwargs):
    source = args[0] if args and isinstance(args[0], Tensor) else None
    if device is not None:
        device = _resolved(device)
        kwargs["device"] = HOST if device.type == "cuda" else device
    pinned = kwargs.pop("pin_memory", False)
    result = _made_on(device or (HOST if source is None else home(source)), lambda: original(*args, **kwargs), source)
    return result.pin_memory() if pinned else result


def _to(original, t, *args, device=None, **kwargs):
    if args and isinstance(args[0], Tensor):
        device, args = home(args[0]), (args[0].dtype, *args[1:])
    elif args and not isinstance(args[0], torch.dtype):
        device, args = args[0], args[1:]
    kwargs |= zip(("dtype", "non_blocking", "copy"), args)
    device = home(t) if device is None else _resolved(device)
    kwargs["copy"] = kwargs.get("copy", False) or device != home(t)
    t = t.to_dense() if kwargs["copy"] and "rows" in vars(t) else t  # a shard is gathered on its own device
    return _made_on(device, lambda: original(t, device=HOST if device.type == "cuda" else device, **kwargs), t)


def _wrapper(original, *args, device, **kwargs):
    return original(*args, device=HOST, **kwargs)


def _deepcopy(original, t, memo):
    return _made_on(home(t), lambda: original(t, memo))


@contextmanager
def separate_cpus(operators=Operators):
    "Attributes are replaced, since a `TorchFunctionMode` is off during the backward and in other threads."
    replacements = [(torch, name, _make) for name in _MAKERS] + [(Tensor, name, _make) for name in _NEW]
    replacements += [(Tensor, "to", _to), (Tensor, "__deepcopy__", _deepcopy)]
    replacements += [(Tensor, "_make_wrapper_subclass", _wrapper)]
    with ExitStack() as undo:
        for owner, name, replacement in replacements:
            undo.enter_context(patch.object(owner, name, _outermost(getattr(owner, name), replacement)))
        undo.enter_context(patch.multiple(Tensor, device=property(home), cpu=lambda t, **how: t.to(HOST, **how)))
        with operators():
            yield
