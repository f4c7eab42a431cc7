"""Which axis of an array holds its channels."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from nas.config import DataConfig
from nas.data.sources import Unreadable
from nas.errors import InputError

Axis = Literal["first", "last"]
Shape = tuple[int, ...]

_FEW_CHANNELS = 4
_LONGEST_PICTURE = 8  # times its shorter side, for an array with no axis of channels


def refuse_signals(shape: Shape, data: DataConfig, origin: str) -> None:
    """`shape` is one array's. Resized as a grey picture, a signal's channels would be blended."""
    if len(shape) == 2 and data.channels is None and max(shape) > _LONGEST_PICTURE * min(shape):
        channels, length = sorted(shape)
        raise InputError(
            f"The arrays of {origin} are shaped (N, {shape[0]}, {shape[1]}): signals of {channels} channel(s), or "
            f"long grey pictures. Give signals as (N, {channels}, 1, {length}). For pictures, set data.channels=1."
        )


def choose_axis(shapes: Sequence[Shape], channels: int | None) -> Axis:
    """For a data set, from the shapes of some of its three-dimensional arrays."""
    firsts, middles, lasts = (set(lengths) for lengths in zip(*shapes, strict=True))
    shape = shapes[0]
    signs = [
        (_fits(shape[0], channels), _fits(shape[2], channels)),
        (middles == {1} and shape[0] < shape[2], middles == {1} and shape[2] < shape[0]),  # a signal is long
        (max(firsts) <= _FEW_CHANNELS, max(lasts) <= _FEW_CHANNELS),
        (len(firsts) == 1, len(lasts) == 1),  # images differ in size, not in channels
        (all(each[1] == each[2] for each in shapes), all(each[0] == each[1] for each in shapes)),  # they are square
    ]
    for is_first, is_last in signs:
        if is_first != is_last:
            return "first" if is_first else "last"
    raise InputError(
        f"The order of arrays shaped {shape} is ambiguous: they could have {shape[0]} channels first, or {shape[2]} "
        "last. Set data.channel_axis=first or data.channel_axis=last."
    )


def channels_first(array: np.ndarray | Tensor, channels: int | None, axis: str) -> np.ndarray | Tensor:
    """`axis` decides unless the number of channels does."""
    if array.ndim not in (2, 3) or 0 in array.shape:
        raise Unreadable(f"its shape is {tuple(array.shape)}, which is not an image's")
    if array.ndim == 2:
        return array[None]
    is_first, is_last = _fits(array.shape[0], channels), _fits(array.shape[2], channels)
    if is_last if is_first != is_last else axis == "last":
        return array.transpose(2, 0, 1) if isinstance(array, np.ndarray) else array.permute(2, 0, 1)
    return array


def as_tensor(array: np.ndarray | Tensor) -> Tensor:
    """Bytes, floats or 64-bit integers, on the CPU. True is white."""
    if isinstance(array, np.ndarray):
        kinds = {"b": np.dtype(bool), "f": np.dtype(np.float64 if array.itemsize > 4 else np.float32)}
        kinds |= dict.fromkeys("iu", np.dtype(np.uint8 if array.dtype == np.uint8 else np.int64))
        if array.dtype.kind not in kinds:
            raise Unreadable(f"it holds {array.dtype} values, not numbers")
        array = torch.from_numpy(array.astype(kinds[array.dtype.kind], order="C"))
    array = array.detach().cpu()
    if array.dtype == torch.bool:
        return array.byte() * 255
    return array if array.dtype == torch.uint8 or array.is_floating_point() else array.long()


def _fits(length: int, channels: int | None) -> bool:
    return length == channels or {length, channels} == {1, 3}  # grey and colour convert
