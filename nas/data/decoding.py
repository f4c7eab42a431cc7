"""The one way from a picture to the network's size and scale, for training, scoring and prediction alike."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from nas.config import DataConfig
from nas.data.arrays import as_tensor, channels_first
from nas.data.deep_files import Planes
from nas.data.pictures import Remark, opaque, opened, orientation, tagged_orientation
from nas.data.sources import Picture, Unreadable

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image
Range = Literal["bytes"] | tuple[float, float]

_CROP_ATTEMPTS = 10
CROP_DRAWS = 2 * _CROP_ATTEMPTS + 2
CENTRE_SHARE = 224 / 256
_NO_DATA, _NO_DATA_BEYOND = (-9999, -99999, -32768), 1e30  # as GIS tools and scanners mark a missing value


@dataclass(frozen=True)
class Decoder:
    """Its fields are the run's `data` settings."""

    size: tuple[int, int]
    channels: int
    crop: str = "pad"
    range: Range = "bytes"
    pages: str = "first"
    channel_axis: str = "first"
    background: int = 255
    edition: int | None = None

    @classmethod
    def of(cls, data: DataConfig) -> "Decoder":
        assert data.image_size is not None and data.channels is not None and data.range != "auto"
        background = 255 if data.background == "auto" else data.background
        reading = data.range, data.pages, data.channel_axis, background, data.edition
        return cls(data.image_size, data.channels, data.crop, *reading)

    @property
    def image_bytes(self) -> int:
        return self.channels * math.prod(self.size) * (1 if self.range == "bytes" else 4)

    def __call__(self, picture: Picture, draws: np.ndarray | None = None, remark: Remark = lambda _: None) -> Tensor:
        """(channels, height, width), as bytes or as floats in which `range` has become 0 to 1.

        `draws` place the random resized crop; without them it is central.
        """
        with opened(picture, self.range != "bytes", self.pages == "all", remark) as found:
            if isinstance(found, Image.Image):
                return self._scaled(self._resize_image(found, draws))
            planes = (
                found.values if isinstance(found, Planes) else channels_first(found, self.channels, self.channel_axis)
            )
            if isinstance(found, Planes) and len(planes) != self.channels and (found.is_stack or self.channels > 3):
                raise Unreadable(f"it has {len(planes)} pages or bands, but data.channels is {self.channels}")
            values = self._scaled(as_tensor(planes))
            if isinstance(found, Planes) and found.alpha is not None and self.edition != 1:
                values = torch.tensor(self.background / 255).lerp(values, as_tensor(found.alpha))
            return self._resize_tensor(values, draws)

    def _scaled(self, values: Tensor) -> Tensor:
        if values.dtype == torch.uint8:
            if self.range != "bytes" and not is_full_scale(self.range):
                low, high = self.range
                raise Unreadable(f"it has 8 bits a channel, but the run reads values from {low:g} to {high:g}")
            return values if self.range == "bytes" else values / 255
        if values.is_floating_point() and not values.isfinite().all():
            raise Unreadable("it holds NaN or infinite values")
        if self.range != "bytes":
            low, high = self.range
            if self.edition != 1 and (values.min() < low or values.max() > high):
                is_missing = marks_no_data(values) & ((values < low) | (values > high))
                values = values.double().masked_fill(is_missing, low)
            return values.float() if self.range == (0, 1) else ((values.double() - low) / (high - low)).float()
        if values.is_floating_point():
            return values.float()
        if values.min() < 0 or values.max() > 255:
            raise Unreadable("its values are not all from 0 to 255, but data.range is bytes")
        return values.byte()

    def _resize_image(self, image: Image.Image, draws: np.ndarray | None) -> Tensor:
        if self.channels not in (1, 3):
            raise Unreadable(f"it is read as 1 (grey) or 3 (RGB) channels, but data.channels is {self.channels}")
        is_crop_sideways = self.edition == 1 and tagged_orientation(image) > 4  # even for a TIFF, which is upright
        turn = orientation(image)
        order = -1 if turn > 4 or is_crop_sideways else 1  # these lie on their side
        width, height = image.size[::order]
        left, top, right, bottom = self._box(width, height, draws)
        needed = [math.ceil(self.size[1] / (right - left)), math.ceil(self.size[0] / (bottom - top))][::order]
        image.draft(None, (needed[0], needed[1]))  # a JPEG decodes much faster at a half, quarter or eighth
        image = ImageOps.exif_transpose(image) if turn > 1 else image
        image = opaque(image, "L" if self.channels == 1 else "RGB", self.background)
        box = (left * image.width, top * image.height, right * image.width, bottom * image.height)
        pixels = np.array(image.resize((self.size[1], self.size[0]), Image.Resampling.BILINEAR, box))
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)

    def _resize_tensor(self, image: Tensor, draws: np.ndarray | None) -> Tensor:
        channels, height, width = image.shape
        if channels not in (1, self.channels) and (channels, self.channels) != (3, 1):
            raise Unreadable(f"it has {channels} channels, but data.channels is {self.channels}")
        box = self._box(width, height, draws)
        left, top = int(box[0] * width), int(box[1] * height)
        image = image[:, top : math.ceil(box[3] * height), left : math.ceil(box[2] * width)]
        if image.shape[1:] != self.size:
            image = F.interpolate(image[None], self.size, mode="bilinear", antialias=True)[0]
        if (channels, self.channels) == (3, 1):
            grey = luminance(image.float())
            return grey if image.is_floating_point() else grey.round().byte()
        return image.expand(self.channels, -1, -1)

    def _box(self, width: int, height: int, draws: np.ndarray | None) -> Box:
        if self.crop != "resized":
            return 0, 0, 1, 1
        if draws is not None:
            return _random_box(width / height, draws.tolist())
        return _centred_box(width / height, self.size[1] / self.size[0], CENTRE_SHARE)


def marks_no_data(values: Tensor) -> Tensor:
    values = values.double()
    return torch.isin(values, values.new_tensor(_NO_DATA)) | (values.abs() > _NO_DATA_BEYOND)


def is_full_scale(range: tuple[float, float]) -> bool:
    """Black to white in some number of bits, or in floats. Only then has an 8-bit picture a place in it."""
    return range[0] == 0 and math.log2(range[1] + 1).is_integer()


def luminance(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=-3)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _random_box(aspect: float, draws: list[float]) -> Box:
    """8% to 100% of the area, at an aspect ratio between 3/4 and 4/3."""
    for attempt in range(_CROP_ATTEMPTS):
        area, ratio = 0.08 + 0.92 * draws[2 * attempt], (4 / 3) ** (2 * draws[2 * attempt + 1] - 1)
        width, height = math.sqrt(area * ratio / aspect), math.sqrt(area * aspect / ratio)
        if width <= 1 and height <= 1:
            left, top = draws[-2] * (1 - width), draws[-1] * (1 - height)
            return left, top, min(left + width, 1), min(top + height, 1)
    return _centred_box(aspect, min(max(aspect, 3 / 4), 4 / 3), 1)


def _centred_box(aspect: float, ratio: float, share: float) -> Box:
    width, height = share * min(ratio / aspect, 1), share * min(aspect / ratio, 1)
    return (1 - width) / 2, (1 - height) / 2, (1 + width) / 2, (1 + height) / 2
