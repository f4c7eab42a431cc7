"""Choosing a size, channels, range and normalisation for images of which nothing is known."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nas.common.seeds import permutation
from nas.config import DataConfig
from nas.data.arrays import as_tensor, channels_first, choose_axis, refuse_signals
from nas.data.augmentation import to_unit_range
from nas.data.backgrounds import WHITE, choose_background
from nas.data.decoding import Decoder, Range, marks_no_data
from nas.data.deep_files import Planes
from nas.data.pictures import opened, seen_shape
from nas.data.sources import Notes, Picture, Unreadable
from nas.data.splits import Split
from nas.errors import InputError

_HEADERS, _DECODED = 2000, 256  # images sampled
_LARGEST_SIDE = 224
_ALIKE = 0.9  # of the images must have the same pages, for those to be channels


@dataclass(frozen=True)
class Look:
    """What one picture is like."""

    shape: tuple[int, ...]
    form: Literal["picture", "stack", "array", "tensor"]  # the last two have an unknown channel axis
    values: Literal["bytes", "integers", "floats"] = "bytes"
    low: float = 0
    high: float = 255
    is_bytes_scaled: bool = False  # floats that are bytes divided by 255
    has_gaps: bool = False  # marks for missing values, which `low` and `high` leave out

    @property
    def is_float_array(self) -> bool:
        return self.values == "floats" and self.form in ("array", "tensor")

    @property
    def is_plain(self) -> bool:
        return self.values == "bytes" or self.is_bytes_scaled

    @property
    def is_rescaled(self) -> bool:
        """Further from 0 to 1 than added noise would take it."""
        return self.is_float_array and not -0.5 < self.low <= self.high < 1.5


def look_at(picture: Picture, deep: bool = True, all_pages: bool = True) -> Look:
    with opened(picture, deep, all_pages) as found:
        if isinstance(found, Image.Image):
            return Look(seen_shape(found), "picture")
        values = as_tensor(found.values if isinstance(found, Planes) else found)
    channels_first(values, None, "first")  # refuses what is no image
    form: Any = "tensor" if isinstance(found, Tensor) else "array"
    if isinstance(found, Planes):
        form = "stack" if found.is_stack else "picture"
    if values.dtype == torch.uint8:
        return Look(tuple(values.shape), form)
    low, high = values.min().item(), values.max().item()
    if not math.isfinite(low) or not math.isfinite(high):
        raise Unreadable("it holds NaN or infinite values")
    if has_gaps := bool(marks_no_data(torch.tensor([low, high], dtype=torch.float64)).any()):
        known = values[~marks_no_data(values)]
        low, high = (known.min().item(), known.max().item()) if len(known) else (math.inf, -math.inf)
    if has_gaps or not values.is_floating_point():
        kind: Any = "floats" if values.is_floating_point() else "integers"
        return Look(tuple(values.shape), form, kind, low, high, has_gaps=has_gaps)
    is_bytes_scaled = low >= 0 and high <= 1 and bool((values * 255 - (values * 255).round()).abs().max() < 1e-3)
    return Look(tuple(values.shape), form, "floats", low, high, is_bytes_scaled)


def sample_looks(split: Split, data: DataConfig, most: int = _HEADERS, all_pages: bool = True) -> dict[int, Look]:
    """By index, of a seeded sample of the readable images."""
    looks: dict[int, Look] = {}
    problem, decoded_files = "", 0
    for index in split.indices[permutation(0, len(split))[:most]]:
        try:
            looks[index] = look = look_at(split.source.picture(index), data.range != "bytes", all_pages)
        except Unreadable as error:
            problem = f"{split.source.name(index)}: {error}"
            continue
        decoded_files += look.form == "stack" or (look.form == "picture" and look.values != "bytes")
        if decoded_files == _DECODED:
            break
    if not looks:
        raise InputError(f"None of the images can be read ({problem}). Check data.root.")
    return looks


def survey(data: DataConfig, train: Split, notes: Notes) -> dict[str, Any]:
    """Facts from a sample of the training images."""
    looks = sample_looks(train, data, all_pages=data.pages != "first")
    pages = data.pages if data.pages != "auto" else _pages(list(looks.values()), data.channels)
    if pages == "first" and any(look.form == "stack" for look in looks.values()):
        looks = sample_looks(train, data, all_pages=False)
    axis = _channel_axis(list(looks.values()), data)
    shapes = [_channels_first(look, data.channels, axis) for look in looks.values()]
    counts = [shape[0] for shape in shapes]
    channels = data.channels or (max(counts) if pages == "first" else max(counts, key=counts.count))
    size = data.image_size or _size([shape[1:] for shape in shapes])
    range = data.range if data.range != "auto" else _range(list(looks.values()), data)
    if range != "bytes" and any(look.has_gaps for look in looks.values()):
        notes.understood.append(f"Marks for missing values, such as -9999, are read as {range[0]:g} (data.range).")
    decoder = Decoder(size, channels, "pad", range, pages, axis)
    background = data.background
    if (
        background == "auto"
        and (background := choose_background(decoder, train.source, list(looks)[:_DECODED])) != WHITE
    ):
        notes.understood.append(f"White would hide some pictures, so grey level {background} lies behind them.")
    decoder = replace(decoder, background=int(background))
    _refuse_alike(decoder, train, list(looks))
    facts = {"channels": channels, "image_size": size, "range": range, "pages": pages}
    return facts | {"channel_axis": axis, "background": background} | _moments(decoder, train, list(looks)[:_DECODED])


def _pages(looks: list[Look], channels: int | None) -> str:
    stacks = [look.shape[0] for look in looks if look.form == "stack"]
    usual = channels or max(stacks, key=stacks.count, default=0)
    if stacks.count(usual) >= _ALIKE * len(looks):
        return "all"
    if len(looks) - len(stacks) < _ALIKE * len(looks):
        raise InputError(
            f"{len(stacks):,} of {len(looks):,} sampled images have several pages or bands, but only "
            f"{stacks.count(usual):,} have {usual}, so those cannot be the channels. Give every image the same "
            "number, or set data.pages=first to read only the first."
        )
    return "first"


def _channel_axis(looks: list[Look], data: DataConfig) -> str:
    shapes = [look.shape for look in looks if look.form in ("array", "tensor")]
    if len({min(shape) for shape in shapes}) == 1:  # signals may differ in length, but not in channels
        refuse_signals(shapes[0], data, "the data")
    if data.channel_axis != "auto":
        return data.channel_axis
    shapes = [shape for shape in shapes if len(shape) == 3]
    return choose_axis(shapes, data.channels) if shapes else "first"


def _channels_first(look: Look, channels: int | None, axis: str) -> tuple[int, ...]:
    if look.form in ("picture", "stack"):
        return look.shape
    return tuple(channels_first(np.broadcast_to(0, look.shape), channels, axis).shape)


def _size(sizes: list[tuple[int, ...]]) -> tuple[int, int]:
    """Images of one size keep their shape, and mixed ones become squares of the usual area."""
    height, width = np.median(sizes, axis=0)
    if len(set(sizes)) > 1:
        height = width = math.sqrt(height * width)
    scale = min(1, _LARGEST_SIDE / max(height, width))
    return max(round(height * scale), 1), max(round(width * scale), 1)


def _range(looks: list[Look], data: DataConfig) -> Range:
    looks = [look for look in looks if look.low <= look.high]  # the others hold only marks
    deep = [look for look in looks if look.values != "bytes"]
    if not deep:
        return "bytes"
    low, high = min(look.low for look in deep), max(look.high for look in deep)
    if data.name == "custom" and any(look.is_float_array for look in deep):  # the user has scaled these
        is_plain = not data.transformed and low >= 0 and high <= 1 and not any(look.has_gaps for look in deep)
        return "bytes" if is_plain else (0, 1)
    if low >= 0:
        white = 2 ** max(math.ceil(math.log2(high + 1)), 1) - 1
        is_mixed = len(deep) < len(looks) and (2 * len(deep) <= len(looks) or high - low >= white / 4)
        is_bytes_in_disguise = white in (1, 255) and high - low >= white / 2
        if is_mixed or is_bytes_in_disguise:  # then it must agree with 8-bit pictures
            return 0, white
        # A mean that the user worked out is likelier to be on the scale of the file's type.
        white, middle = 1 if high <= 1 else 65535 if deep[0].values == "integers" else 255, (low + high) / 2
        if data.mean and high <= white and abs(np.mean(data.mean) - middle / white) < abs(np.mean(data.mean) - 0.5):
            return 0, white
    return low, high if high > low else low + max(1, abs(low))


def _refuse_alike(decoder: Decoder, train: Split, indices: list[int]) -> None:
    first, count = None, 0
    for index in indices:
        with suppress(Unreadable):
            pixels = to_unit_range(decoder(train.source.picture(index)))
            if first is not None and not pixels.equal(first):
                return
            first, count = pixels, count + 1
    if count > 1:
        raise InputError(
            f"All {count:,} training images that were sampled are alike as they are read, so there is nothing to "
            f"learn. Check them, such as {train.source.name(indices[0])}, and data.range and data.channels."
        )


def _moments(decoder: Decoder, train: Split, indices: list[int]) -> dict[str, tuple[float, ...]]:
    moments, problem = [], ""
    for index in indices:
        try:
            pixels = to_unit_range(decoder(train.source.picture(index))).flatten(1).double()
            moments.append(torch.stack([pixels.mean(1), pixels.var(1, correction=0)]))
        except Unreadable as error:
            problem = f"{train.source.name(index)}: {error}"
    if not moments:
        raise InputError(f"None of the training images can be read ({problem}). Check the `data` settings.")
    means, variances = torch.stack(moments).unbind(1)
    mean, std = means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt()
    std[std <= 1e-6 * mean.abs()] = 1  # a constant channel
    digits = 4 + max(0, math.ceil(math.log10(max((mean.abs() / std).max().item() / 100, 1))))
    return {"mean": _rounded(mean, digits), "std": _rounded(std, 4)}


def _rounded(values: Tensor, digits: int) -> tuple[float, ...]:
    return tuple(float(f"{value:.{digits}g}") for value in values.tolist())
