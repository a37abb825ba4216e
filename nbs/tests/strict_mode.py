"""Devices without a GPU: inside `separate_cpus()`, `cpu:0`, `cpu:1` and plain `cpu` refuse to mix, as GPUs do.

torch drops the index of a CPU device, so the mode keeps it for each storage.
"""

from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
_homes = WeakKeyDictionary()
# On CUDA too, these take an argument from the host
_MAY_MIX = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_", "_has_compatible_shallow_copy_type"}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def home(t):
    with torch._C.DisableTorchFunction():
        return _homes.get(t.untyped_storage(), HOST)


def _settle(t, device):
    with torch._C.DisableTorchFunction():
        _homes[t.untyped_storage()] = device
    return t


class _Operators(TorchDispatchMode):
    "Checks each operator's inputs, and puts what it allocates on their device."

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            inputs = _tensors((args, kwargs))
            devices = {home(t) for t in inputs if t.numel() and (t.ndim or home(t) != HOST)}
            # Autograd allocates in C++, where the index is lost
            checked = op.namespace == "aten" and torch._C._current_autograd_node() is None
            if checked and len(devices) > 1 and op.overloadpacket.__name__ not in _MAY_MIX:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}")
            result = op(*args, **(kwargs or {}))
            device = next((home(t) for t in inputs if home(t) != HOST), HOST)
            old = [t.untyped_storage() for t in inputs]
            for t in _tensors(result):
                if not any(t.untyped_storage() is storage for storage in old):
                    _settle(t, device)
        return result


def _asked_device(func, args, kwargs):
    if func is torch.Tensor.cpu:
        return HOST
    for arg in [kwargs.get("device"), *(args[1:2] if func is torch.Tensor.to else ())]:
        if isinstance(arg, (str, torch.device, torch.Tensor)):
            return home(arg) if isinstance(arg, torch.Tensor) else torch.device(arg)
    return None


class _Placement(TorchFunctionMode):
    "Answers `.device`, and makes `.to`, `.cpu` and `device=` move a tensor."

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__self__", None) is torch.Tensor.device:
            return home(args[0])
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor):
            return result
        if getattr(func, "__self__", None) is torch.Tensor.grad:  # autograd and DDP allocate it in C++
            return _settle(result, home(args[0]))
        device = _asked_device(func, args, kwargs or {})
        if device is None or device == home(result):
            return result
        is_new = not any(result.data_ptr() == t.data_ptr() for t in _tensors(args))
        return _settle(result if is_new else result.clone(), device)


@contextmanager
def separate_cpus():
    with _Operators(), _Placement():
        yield
