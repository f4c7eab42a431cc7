"""Choosing a size, channels and normalisation for images of which nothing is known."""

import math
from typing import Any

import numpy as np
import torch

from nas.config import DataConfig
from nas.data.augmentation import to_unit_range
from nas.data.decoding import Decoder, shape_of
from nas.data.sources import Unreadable
from nas.data.splits import Split
from nas.errors import InputError
from nas.seeds import permutation

_HEADERS, _DECODED = 2000, 256  # images sampled
_LARGEST_SIDE = 224
_SMALLEST_RESIZED_CROP = 128  # below this, a crop of 8% of the area shows too little


def survey(data: DataConfig, train: Split, images: int) -> dict[str, Any]:
    """Facts from a sample of the training images. `images` counts all splits."""
    shapes: dict[int, tuple[int, int, int]] = {}
    problem = ""
    for index in train.indices[permutation(0, len(train))[:_HEADERS]]:
        try:
            shapes[index] = shape_of(train.source.picture(index))
        except Unreadable as error:
            problem = f"{train.source.name(index)}: {error}"
    if not shapes:
        raise InputError(f"None of the training images can be read ({problem}). Check data.root.")
    channels = data.channels or max(shape[0] for shape in shapes.values())
    size = data.image_size or _size([shape[1:] for shape in shapes.values()])
    streams = images * channels * math.prod(size) > data.memory_mb * 2**20
    facts: dict[str, Any] = {"channels": channels, "image_size": size}
    facts["crop"] = "resized" if streams and min(size) >= _SMALLEST_RESIZED_CROP else "pad"

    moments = []
    for index in list(shapes)[:_DECODED]:
        try:
            pixels = to_unit_range(Decoder(size, channels)(train.source.picture(index))).flatten(1).double()
            moments.append(torch.stack([pixels.mean(1), pixels.square().mean(1)]))
        except Unreadable as error:
            problem = f"{train.source.name(index)}: {error}"
    if not moments:
        raise InputError(f"None of the training images can be read ({problem}). Check data.root.")
    mean, square = torch.stack(moments).mean(0)
    if not square.isfinite().all():
        raise InputError("Some training images hold NaN or infinite values. Remove or mend them.")
    std = (square - mean**2).clamp(min=0).sqrt()
    std[std < 1e-6] = 1  # a constant channel
    return facts | {"mean": _rounded(mean), "std": _rounded(std)}


def _size(sizes: list[tuple[int, ...]]) -> tuple[int, int]:
    """Images of one size keep their shape, and mixed ones become squares of the usual area."""
    height, width = np.median(sizes, axis=0)
    if len(set(sizes)) > 1:
        height = width = math.sqrt(height * width)
    scale = min(1, _LARGEST_SIDE / max(height, width))
    return max(round(height * scale), 1), max(round(width * scale), 1)


def _rounded(values: torch.Tensor) -> tuple[float, ...]:
    return tuple(float(f"{value:.4g}") for value in values.tolist())
