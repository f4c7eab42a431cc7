"""What the two kinds of kernel share: their tensors' layout, and how they are called."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from nas.engine.backends.cpp.library import LAYERS, kernels


def call(name: str, dtype: torch.dtype, shape: Sequence[int], *arguments: Tensor | int | None, threads: int = 0) -> int:
    """`shape` has the fields of the kernel's struct that follow `threads`. Only some kernels return a number."""
    fields = (ctypes.c_int64 * (1 + len(shape)))(threads or torch.get_num_threads(), *shape)
    words = (ctypes.c_void_p(each.data_ptr() if isinstance(each, Tensor) else each) for each in arguments)
    kernel = getattr(kernels(dtype, LAYERS), name)
    kernel.restype = ctypes.c_int64
    return kernel(fields, *words)


def map_of(x: Tensor) -> tuple[int, int, int]:
    """As `Map` in elements.h."""
    return x.shape[2], x.shape[3], x.shape[1]


def packed(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def new_maps(like: Tensor, channels: int, sides: Sequence[int]) -> Tensor:
    return torch.empty(len(like), channels, *sides, dtype=like.dtype, memory_format=torch.channels_last)


def summing_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
