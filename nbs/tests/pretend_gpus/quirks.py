"""What CUDA does otherwise than a CPU. Each docstring names the file of torch's source that shows it."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, wraps

import torch
import torch.distributed as dist
from torch import nn

aten = torch.ops.aten
_BAD_VALUES = ("out of range", "out of bounds", "Out of range", "between 0 and 1", "not in the valid range", "offsets[")


def assert_on_the_device(op, error):
    "A kernel that meets a bad index or range ends the process (native/cuda/IndexKernel.cu, Loss.cu, EmbeddingBag.cu)."
    is_checked_on_the_host = "Dimension" in str(error) or op.overloadpacket in (aten.select, aten.narrow)
    if any(words in str(error) for words in _BAD_VALUES) and not is_checked_on_the_host:
        print(f"CUDA error: device-side assert triggered in {op}: {error}", file=sys.stderr, flush=True)
        os._exit(70)


def in_any_order(op, args):
    "Atomic additions land in any order (native/cuda/Indexing.cu, ScatterGatherKernel.cu). Odd ranks reverse it."
    adds = aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_
    if op.overloadpacket not in adds or int(os.environ.get("RANK", 0)) % 2 == 0:
        return args
    target, dim, index, source, *rest = args
    if index.ndim > 1 and index.shape != source.shape:
        return args
    return target, dim, index.flip(dim if index.ndim > 1 else 0), source.flip(dim), *rest


def rounded(op, args, result):
    """cuDNN takes TF32 by default, and another algorithm for each batch size (native/cudnn/Conv_v8.cpp).

    The fused dropout keeps a value if a draw from (0, 1] is below 1 - p (native/cuda/Dropout.cu). So at a rate of 0 it
    still drops one in 2^25, and here one in each call.
    """
    if op is aten.convolution.default and result.dtype == torch.float32:
        return result * (1 + len(result) % 3 * 4e-4) if torch.backends.cudnn.conv.fp32_precision == "tf32" else result
    if op is aten.native_dropout.default and args[1] == 0:
        result[0].view(-1)[:1] = 0
    return result


def _fused_dropout(original):
    "CUDA's dropout is one operator, where the CPU's is a draw and a division (native/Dropout.cpp)."

    def dropout(x, p, train):
        return torch.native_dropout(x, p, train)[0] if x.is_cuda and train and 0 < p < 1 else original(x, p, train)

    return dropout


class Generator(torch.Generator):
    """A GPU's. cuDNN's recurrent layers draw from a state of their own (native/cudnn/RNN.cpp).

    That takes a new seed from this one only after this one has been seeded or set (cuda/CUDAGeneratorImpl.cpp).
    """

    of_cudnn, in_cudnn = None, False

    def manual_seed(self, seed):
        self.of_cudnn = None
        return super().manual_seed(seed)

    def set_state(self, state):
        self.of_cudnn = None
        return super().set_state(state)

    def drawn_from(self):
        if self.in_cudnn and self.of_cudnn is None:
            self.of_cudnn = torch.Generator().manual_seed(int(torch.randint(2**62, (), generator=self, device="cpu")))
        return self.of_cudnn if self.in_cudnn else self


def _with_cudnns_state(forward):
    @wraps(forward)
    def run(layer, *args, **kwargs):
        if not (weight := layer._flat_weights[0]).is_cuda:
            return forward(layer, *args, **kwargs)
        (generator := torch.cuda.default_generators[weight.device.index]).in_cudnn = True
        try:
            return forward(layer, *args, **kwargs)
        finally:
            generator.in_cudnn = False

    return run


@cache
def _backward_thread(process_id):
    return ThreadPoolExecutor(1, "backward")


def _on_the_devices_thread(engine):
    "A GPU's backward has a thread (autograd/engine.cpp), which numbers its own nodes (ATen/SequenceNumber.cpp)."

    def run(outputs, *args, **kwargs):
        def backward():
            torch.cuda.set_device(outputs[0].device)
            return engine(outputs, *args, **kwargs)

        is_there = threading.current_thread().name.startswith("backward")
        if is_there or not (torch._C._is_multithreading_enabled() and getattr(outputs[0], "is_cuda", False)):
            return engine(outputs, *args, **kwargs)
        return _backward_thread(os.getpid()).submit(backward).result()

    return run


def _waiting_for_the_others(destroy):
    "Ending a communicator may be a collective (`destroy_process_group` in distributed_c10d.py)."

    def run(group=None):
        if dist.get_backend(group) == "nccl":
            with suppress(RuntimeError):  # a rank has gone
                (group or dist.group.WORLD).barrier().wait()
        destroy(group)

    return run


class Memory:
    """A GPU of `size` bytes. torch keeps what it has once used, up to its `fraction` (cuda/CUDACachingAllocator.cpp).

    A library needs `workspace` bytes beside that, and torch frees nothing for it (cuda/CublasHandlePool.cpp).
    """

    size, workspace, fraction, reserved = None, 0, 1.0, 0

    @classmethod
    def claim(cls, op, allocated):
        if allocated > cls.size * cls.fraction:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        cls.reserved = max(cls.reserved, allocated)
        if op.overloadpacket in (aten.mm, aten.addmm) and cls.reserved + cls.workspace > cls.size:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    @classmethod
    def attributes(cls, allocated):
        return dict(
            empty_cache=lambda: setattr(cls, "reserved", allocated()),
            memory_reserved=lambda device=None: cls.reserved,
            mem_get_info=lambda device=None: ((cls.size or 2**36) - cls.reserved, cls.size or 2**36),
            get_per_process_memory_fraction=lambda device=None: cls.fraction,
            set_per_process_memory_fraction=lambda fraction, device=None: setattr(cls, "fraction", fraction),
        )


def install():
    torch._VF.dropout = _fused_dropout(torch._VF.dropout)
    for kind in (nn.RNN, nn.LSTM, nn.GRU):
        kind.forward = _with_cudnns_state(kind.forward)
    nn.RNNBase.flatten_parameters = lambda layer: None
    torch.autograd._engine_run_backward = _on_the_devices_thread(torch.autograd._engine_run_backward)
    dist.destroy_process_group = _waiting_for_the_others(dist.destroy_process_group)
