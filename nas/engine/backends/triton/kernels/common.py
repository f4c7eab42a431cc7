"""Where a program works, and what several kernels do to whole rows."""

import triton
import triton.language as tl

from nas.engine.backends.triton import tables
from nas.engine.backends.triton.interpreter import adjust_interpreter

adjust_interpreter()

ELSEWHERE = tl.constexpr(tables.ELSEWHERE)

# Triton would compile a kernel again for each of these that is 1 or a multiple of 16.
kernel = triton.jit(
    do_not_specialize=["tiles", "columns", "images", "height", "width", "stride", "keep_pitch", "measuring"]
)


@triton.jit
def tile_and_part(tiles):
    """Neighbouring programs share their columns, so what several of them read is still in the cache."""
    return tl.program_id(0) % tiles, tl.program_id(0) // tiles


@triton.jit
def look_up(numbers, place, otherwise):
    return tl.load(numbers + place, mask=place >= 0, other=otherwise)


@triton.jit
def aligned(offset):
    """Shows the compiler that loads can be vectors. `tl.multiple_of` is lost on a function's argument."""
    return offset >> 4 << 4


@triton.jit
def locate(buffer, elsewhere, offset):
    return tl.multiple_of(tl.where(offset >= ELSEWHERE, elsewhere, buffer), 16) + aligned(offset & (ELSEWHERE - 1))


@triton.jit
def within(column, columns):
    """It takes in a row's padding, so that loads and stores can be vectors."""
    return (column < aligned(columns + 15))[None, :]


@triton.jit
def without_padding(x, first, columns):
    """Of columns from `first` on, which were loaded `within`."""
    if first + x.shape[1] > columns:
        x = tl.where((first + tl.arange(0, x.shape[1]) < columns)[None, :], x, 0).to(x.dtype)
    return x


@triton.jit
def kept(keep, row, first, images, keep_pitch, COUNT: tl.constexpr):
    """Drop-path's factors, for the columns from `first` on. A row of `keep` holds the images' over and over."""
    start = aligned(row * keep_pitch + first % (16 * images))
    return tl.load(keep + start[:, None] + tl.arange(0, COUNT)[None, :], mask=(row >= 0)[:, None], other=1)


@triton.jit
def least_value(rectified, dtype: tl.constexpr):
    return tl.where(rectified != 0, 0.0, -float("inf")).to(dtype)


@triton.jit
def at_least(x, least):
    return tl.maximum(x, least, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def store_moments(sums, start, part, count, mean, squares):
    place, used = sums + start + 3 * part, start >= 0
    tl.store(place, count, mask=used)
    tl.store(place + 1, mean, mask=used)
    tl.store(place + 2, squares, mask=used)


@triton.jit
def measure(y, sums, start, span, columns):
    """Leaves each row's mean and squares about it. Sums of y and y² would cancel when the mean is large."""
    SPAN: tl.constexpr = y.shape[1]
    y, count = y.to(sums.dtype.element_ty), tl.minimum(columns - span * SPAN, SPAN)
    real = (tl.arange(0, SPAN) < count)[None, :]
    if count < SPAN:
        y = tl.where(real, y, 0)
    mean = tl.sum(y, axis=1) / count
    y -= mean[:, None]
    if count < SPAN:
        y = tl.where(real, y, 0)
    store_moments(sums, start, span, count, mean, tl.sum(y * y, axis=1))
