"""What a user's own transform did to their images, and so which other pictures a run can be given."""

import math
from pathlib import Path

import numpy as np
import torch

from nas.common.seeds import permutation
from nas.config import DataConfig
from nas.data.arrays import as_tensor
from nas.data.decoding import Decoder
from nas.data.pictures import is_file
from nas.data.readers.python import DatasetSource
from nas.data.sources import Picture, Unreadable
from nas.data.splits import Split
from nas.data.survey import Look, look_at, sample_looks
from nas.errors import InputError

_SAMPLED = 16
_ROUNDING = 0.05  # of an image's own deviation; two libraries' resizing differs by less
_MOMENTS_SLACK = 0.1  # a mean and deviation of the user's own may be rough


def was_transformed(source: DatasetSource, data: DataConfig) -> bool:
    """By comparing items with the pictures that they were made from. Without those, by their values."""
    looks = sample_looks(Split.whole(source), data, _SAMPLED)
    for index, look in looks.items():
        original = source.original(index)
        if original is not None and _differs(source.picture(index, index), original, look, data):
            return True
        is_compared = isinstance(original, Path) or (original is not None and source.is_transparent())
        if not is_compared and look.is_float_array and not look.is_bytes_scaled:
            return True
    return False


def _differs(item: Picture, original: Picture, look: Look, data: DataConfig) -> bool:
    shape = look.shape if len(look.shape) == 3 else (1, *look.shape)
    is_last = look.form in ("array", "tensor") and (data.channel_axis == "last" or shape[2] <= 4 < shape[0])
    channels, height, width = (shape[2], *shape[:2]) if is_last else shape
    decode = Decoder((height, width), channels, "pad", (0, 1), channel_axis="last" if is_last else "first")
    try:
        ours, theirs = decode(original), decode(item)
    except Unreadable:
        return True
    return bool((ours - theirs).abs().mean() > _ROUNDING * ours.std(correction=0) + 1 / 510)


def check_kind(picture: Picture, name: str, data: DataConfig) -> None:
    """Refuses a picture that is not of the kind that the run is trained on."""
    if is_file(picture):
        if data.transformed:
            raise InputError(
                f"{name} is a file, but this run's images came from Python through a transform of your own, which "
                "nas cannot repeat on files. From Python, give images that went through the same transform: "
                "nas.evaluate(run, datasets=...) or nas.predict(run, tensors)."
            )
        return
    try:
        look = look_at(picture)
    except Unreadable:
        return  # it is named when it is read
    if data.transformed and data.range == (0, 1) and not look.is_float_array:
        raise InputError(
            f"{name} holds {look.values}, but this run's images are floats, on a scale that your own transform "
            "chose. Put it through the same transform."
        )
    if look.is_bytes_scaled and _exceeds_unit_range(data) and _has_steps_of_a_byte(picture):
        raise InputError(
            f"{name} holds plain pixels from 0 to 1, but this run's images are on another scale. Give it on that "
            "scale, through the same transform if there was one."
        )
    if not data.transformed and data.range == "bytes" and look.is_rescaled:
        raise InputError(
            f"{name} holds floats from {look.low:.4g} to {look.high:.4g}, but this run's images are bytes, or floats "
            "from 0 to 1. Give it as those, and do not normalise it: the run does that."
        )


def _has_steps_of_a_byte(picture: Picture) -> bool:
    """`Normalize(0.5, 0.5)` leaves a bright image within 0 to 1 too, but in steps of 2/255."""
    values = as_tensor(picture if isinstance(picture, torch.Tensor) else np.asarray(picture))
    return math.gcd(*(values * 255).round().long().unique().diff().tolist()) == 1


def _exceeds_unit_range(data: DataConfig) -> bool:
    """Whether the run's mean and deviation are impossible for values from 0 to 1."""
    if isinstance(data.range, str) or not data.mean or not data.std or 1 in data.std:  # 1 says nothing of the values
        return False
    low, high = data.range
    means, deviations = low + (high - low) * torch.tensor(data.mean), (high - low) * torch.tensor(data.std)
    return bool((deviations**2 > means * (1 - means) + _MOMENTS_SLACK).any())


def check_split(split: Split, data: DataConfig) -> None:
    for index in split.indices[permutation(0, len(split))[:_SAMPLED]]:
        try:
            check_kind(split.source.picture(index), split.source.name(index), data)
        except Unreadable:
            continue
    source = split.source
    if not (data.transformed and isinstance(source, DatasetSource) and source.title in ("test", "given")):
        return
    if source.is_transparent() and not was_transformed(source, data):
        raise InputError(
            f"The {source.title} data holds its files' own pixels, but this run's images went through a transform "
            "of your own. Give it the same transform. If that leaves these as they are, give a list of its items."
        )


def scale_warning(normalised: torch.Tensor, is_sample: bool = True) -> str | None:
    """The training images have mean 0 and deviation 1. A few, or those of one class, may be far from that."""
    mean, deviation = normalised.mean().item(), normalised.std().item()
    is_many = is_sample and len(normalised) >= _SAMPLED
    if abs(mean) < (3 if is_many else 20) and (not is_many or 1 / 3 < deviation < 3):
        return None
    return (
        f"These images are unlike the training images: normalised, they have mean {mean:.3g} and deviation "
        f"{deviation:.3g}, not 0 and 1. Check that they have the same depth, and went through the same transform."
    )
