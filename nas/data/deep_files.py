"""The files that Pillow would cut short: 16-bit colour, many bands, several pages, and NumPy's arrays."""

import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import Image

from nas.common import limits
from nas.data.sources import Unreadable

_GREY, _INVERTED_GREY, _RGB, _PALETTE = 1, 0, 2, 3  # TIFF's photometric interpretations
_ALPHAS = (1, 2)  # among its kinds of extra sample


@dataclass(frozen=True)
class Planes:
    values: np.ndarray  # (channels, height, width)
    pages_left_out: bool = False
    is_stack: bool = False  # its channels are pages or bands, not a picture's colours
    alpha: np.ndarray | None = None  # (1, height, width), from 0 to 1


class PlainPicture(Exception):
    """Pillow reads this file whole, and knows how to show it."""


def read_array(file: IO[bytes]) -> np.ndarray:
    _check_size(array_header(file)[0])
    file.seek(0)
    return np.load(file, allow_pickle=False)


def array_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An .npy file's shape, whether it is in Fortran's order, and its type."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)


def read_tiff(file: IO[bytes], all_pages: bool) -> Planes:
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        pages = [page for number, page in enumerate(tiff.pages) if not number or not (page.is_reduced or page.is_mask)]
        first = pages[0]
        alike = [page for page in pages if (page.shape, page.dtype) == (first.shape, first.dtype)]
        chosen = alike if all_pages else [first]
        has_bands = first.photometric in (_GREY, _RGB) and _bands(first) != (3 if first.photometric == _RGB else 1)
        if len(chosen) == 1 and first.bitspersample <= 8 and first.sampleformat == 1 and not has_bands:
            raise PlainPicture
        _check_size((len(chosen), *first.shape))
        values = np.concatenate([_page_values(page) for page in chosen])
        # Given (height, width, bands) and no more, tifffile writes a page for each row.
        if tiff.is_shaped and first.ndim == 2 and len(values) == values.shape[1] != values.shape[2]:
            values = values.transpose(2, 0, 1)
        is_stack = has_bands or len(chosen) > 1
        has_alpha = not is_stack and _bands(first) < first.samplesperpixel
        alpha = _upright(_opacity(_samples(first)[-1]), first) if has_alpha else None
        return Planes(_upright(values, first), len(chosen) < len(pages), is_stack, alpha)


def _bands(page: Any) -> int:
    if page.bitspersample > 8 and page.parent.is_shaped:  # unasked, tifffile marks an array's fourth band as alpha
        return page.samplesperpixel
    return page.samplesperpixel - sum(kind in _ALPHAS for kind in page.extrasamples)


def _samples(page: Any) -> np.ndarray:
    """(samples, depth, height, width)"""
    separate, _, height, width, together = page.shaped
    values = page.asarray(maxworkers=1).reshape(separate, -1, height, width, together)
    return np.moveaxis(values, -1, 1).reshape(separate * together, -1, height, width)


def _opacity(alpha: np.ndarray) -> np.ndarray:
    return (alpha / (np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1)).clip(0, 1).astype(np.float32)


def _page_values(page: Any) -> np.ndarray:
    values = np.concatenate(_samples(page)[: _bands(page)])
    if page.photometric == _PALETTE and page.bitspersample <= 8:
        return (page.colormap[:, values[0]] >> 8).astype(np.uint8)
    values = values.astype(np.uint8) * 255 if values.dtype == bool else values
    return ~values if page.photometric == _INVERTED_GREY and values.dtype == np.uint8 else values


def _upright(values: np.ndarray, page: Any) -> np.ndarray:
    tag = int(page.tags.valueof("Orientation", 1))
    values = values.transpose(0, 2, 1) if tag > 4 else values
    return np.flip(values, tuple(axis for axis, tags in ((1, (3, 4, 7, 8)), (2, (2, 3, 6, 7))) if tag in tags))


def has_deep_colour(image: Image.Image) -> bool:
    """Whether the header says so. Pillow's mode does not."""
    if image.format not in ("PNG", "TIFF", "PPM") or not (tiles := getattr(image, "tile", None)):
        return False
    codec, _, _, arguments = tiles[0]
    return arguments[-1] > 255 if codec == "ppm" else ";16" in str(arguments)


def read_deep_colour(image: Image.Image, file: IO[bytes]) -> Planes | None:
    if image.format != "JPEG2000" and not has_deep_colour(image):
        return None
    import imagecodecs

    if image.format == "PPM":
        file.seek(image.tile[0][2])  # type: ignore[attr-defined]
        values = np.frombuffer(file.read(6 * image.width * image.height), ">u2").reshape(image.height, image.width, 3)
    else:
        file.seek(0)
        values = (imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode)(file.read())
    if values.dtype == np.uint8:
        return None
    values = np.atleast_3d(values).transpose(2, 0, 1)
    alpha = _opacity(values[-1:]) if len(values) in (2, 4) else None
    return Planes(values[: 1 if len(values) < 3 else 3], alpha=alpha)


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > limits.IMAGE_VALUES:
        raise Unreadable(f"it has more than the limit of {limits.IMAGE_VALUES:,} values")
