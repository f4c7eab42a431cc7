"""From a file, a PIL image or a tensor to the network's size, as a person would see it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from nas import limits
from nas.config import DataConfig
from nas.data.sources import Picture, Unreadable
from nas.errors import InputError

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image

_CROP_ATTEMPTS = 10
CROP_DRAWS = 2 * _CROP_ATTEMPTS + 2
CENTRE_SHARE = 224 / 256
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")


@dataclass(frozen=True)
class Decoder:
    size: tuple[int, int]
    channels: int
    crop: str = "pad"

    @classmethod
    def of(cls, data: DataConfig) -> "Decoder":
        assert data.image_size is not None and data.channels is not None
        return cls(data.image_size, data.channels, data.crop)

    def __call__(self, picture: Picture, draws: np.ndarray | None = None) -> Tensor:
        """(channels, height, width). `draws` place the random resized crop; without them it is central."""
        if isinstance(picture, Tensor):
            return self._resize_tensor(picture, self._box(picture.shape[2], picture.shape[1], draws))
        if self.channels not in (1, 3):
            raise InputError(f"data.channels is {self.channels}, but images are read as 1 (grey) or 3 (RGB).")
        with _opened(picture) as image:
            return self._resize_image(image, draws)

    def _resize_image(self, image: Image.Image, draws: np.ndarray | None) -> Tensor:
        orientation = _orientation(image)
        order = -1 if orientation > 4 else 1  # these lie on their side
        width, height = image.size[::order]
        left, top, right, bottom = self._box(width, height, draws)
        needed = [math.ceil(self.size[1] / (right - left)), math.ceil(self.size[0] / (bottom - top))][::order]
        image.draft(None, (needed[0], needed[1]))  # a JPEG decodes much faster at a half, quarter or eighth
        image = ImageOps.exif_transpose(image) if orientation > 1 else image
        image = _opaque(image, "L" if self.channels == 1 else "RGB")
        box = (left * image.width, top * image.height, right * image.width, bottom * image.height)
        pixels = np.array(image.resize((self.size[1], self.size[0]), Image.Resampling.BILINEAR, box))
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)

    def _resize_tensor(self, image: Tensor, box: Box) -> Tensor:
        channels, height, width = image.shape
        left, top = int(box[0] * width), int(box[1] * height)
        image = image[:, top : math.ceil(box[3] * height), left : math.ceil(box[2] * width)]
        if image.shape[1:] != self.size:
            image = F.interpolate(image[None], self.size, mode="bilinear", antialias=True)[0]
        if (channels, self.channels) == (3, 1):
            grey = luminance(image.float())
            return grey if image.is_floating_point() else grey.round().byte()
        if channels not in (1, self.channels):
            raise InputError(f"An image has {channels} channels, but data.channels is {self.channels}.")
        return image.expand(self.channels, -1, -1)

    def _box(self, width: int, height: int, draws: np.ndarray | None) -> Box:
        if self.crop != "resized":
            return 0, 0, 1, 1
        if draws is not None:
            return _random_box(width / height, draws.tolist())
        return _centred_box(width / height, self.size[1] / self.size[0], CENTRE_SHARE)


def luminance(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=-3)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def shape_of(picture: Picture) -> tuple[int, int, int]:
    """(channels, height, width), from a file's header alone."""
    if isinstance(picture, Tensor):
        return picture.shape[0], picture.shape[1], picture.shape[2]
    with _opened(picture) as image:
        width, height = image.size[:: -1 if _orientation(image) > 4 else 1]
        return 1 if image.mode in _GREY_MODES else 3, height, width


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


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    assert not isinstance(picture, Tensor)
    if isinstance(picture, Image.Image):
        yield picture
        return
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(picture) as image:  # ignore damaged EXIF
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more than the limit of {limits.IMAGE_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("it is not an image") from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise many kinds
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def _orientation(image: Image.Image) -> int:
    # A PNG would be decoded whole in search of EXIF data that is not in its header.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in range(1, 9) else 1


def _opaque(image: Image.Image, mode: str) -> Image.Image:
    """8 bits a channel, with white behind what is transparent."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float32)
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        image = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
