"""Opening a picture: as an 8-bit image that Pillow shows, or as an array of its true values."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from nas.common import limits
from nas.data import deep_files
from nas.data.deep_files import Planes
from nas.data.sources import Picture, Unreadable

Remark = Callable[[str], None]  # hears what was lost in reading a picture
Opened = Image.Image | Planes | np.ndarray | Tensor

# Stubs without a decoder, formats that start another program, and the icons that desktops leave in folders.
_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS", "ICO", "CUR", "ICNS"}
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_TIFF_MARKS, _NUMPY_MARK = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\x93NUM"

FIRST_PAGE_ONLY = "has several pages or frames, and only the first is read"
SQUEEZED = "has more than 8 bits a channel, and is squeezed to 8 as data.range is bytes"


@cache
def image_suffixes() -> frozenset[str]:
    known = {suffix for suffix, format in Image.registered_extensions().items() if format in _formats()}
    return frozenset(known | {".jfif", ".avif"})


@cache
def _formats() -> tuple[str, ...]:
    Image.preinit()  # the commonest come first
    Image.init()
    return tuple(format for format in Image.ID if format not in _NOT_PICTURES)


def is_file(picture: Picture) -> bool:
    return isinstance(picture, Path | bytes)


@contextmanager
def opened(picture: Picture, deep: bool, all_pages: bool, remark: Remark = lambda _: None) -> Iterator[Opened]:
    """Without `deep`, a file's values are left for `opaque` to squeeze. Errors in the block are the file's too."""
    if isinstance(picture, np.ndarray | Tensor):
        yield picture
    elif isinstance(picture, Image.Image):
        with _failures_as_unreadable():  # it may not be loaded yet
            yield _of_image(picture, None, deep, remark)
    else:
        with (
            _failures_as_unreadable(),
            io.BytesIO(picture) if isinstance(picture, bytes) else picture.open("rb") as file,
        ):
            yield _of_file(file, deep, all_pages, remark)


def _of_file(file: IO[bytes], deep: bool, all_pages: bool, remark: Remark) -> Opened:
    mark = file.read(4)
    file.seek(0)
    if mark == _NUMPY_MARK:
        return deep_files.read_array(file)
    if mark in _TIFF_MARKS and (deep or all_pages):
        planes = None
        with suppress(deep_files.PlainPicture):
            planes = deep_files.read_tiff(file, all_pages)
        if planes and (deep or planes.values.dtype == np.uint8):
            if planes.pages_left_out:
                remark(
                    FIRST_PAGE_ONLY if not all_pages else "has pages of several sizes, and only the first size is read"
                )
            return planes
        file.seek(0)
    image = Image.open(file, formats=_formats())
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return _of_image(image, file, deep, remark)


def _of_image(image: Image.Image, file: IO[bytes] | None, deep: bool, remark: Remark) -> Opened:
    if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's preview is no frame
        remark(FIRST_PAGE_ONLY)
    if not deep:
        if _is_deep_grey(image) or deep_files.has_deep_colour(image):
            remark(SQUEEZED)
        return image
    if _is_deep_grey(image):
        return Planes(np.asarray(ImageOps.exif_transpose(image) if orientation(image) > 1 else image)[None])
    return (file and deep_files.read_deep_colour(image, file)) or image


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


@contextmanager
def _failures_as_unreadable() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about damaged EXIF
            yield
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more than the limit of {limits.IMAGE_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("it is not an image") from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise many kinds
        raise Unreadable(getattr(error, "strerror", None) or str(error).rstrip(".")) from None


def seen_shape(image: Image.Image) -> tuple[int, int, int]:
    """(channels, height, width), from the header where that tells."""
    order = -1 if orientation(image) > 4 else 1  # these lie on their side
    width, height = image.size[::order]
    return 1 if image.mode in _GREY_MODES else 3, height, width


def orientation(image: Image.Image) -> int:
    """The turn that is still to be made. Pillow turns a TIFF by itself, as it loads it."""
    if (tag := tagged_orientation(image)) > 1 and image.format == "TIFF":
        image.load()
        return 1
    return tag


def tagged_orientation(image: Image.Image) -> int:
    # A PNG would be decoded whole in search of EXIF data that is not in its header.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    return tag if tag in range(1, 9) else 1


def opaque(image: Image.Image, mode: str, background: int) -> Image.Image:
    """8 bits a channel, with the grey level `background` behind what is transparent."""
    if _is_deep_grey(image):
        values = np.asarray(image, dtype=np.float32)
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        image = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
