"""Where a program works, and the sums that several kernels leave."""

import triton
import triton.language as tl

from nas.engine.backends.triton.interpreter import adjust_interpreter

adjust_interpreter()

# Triton would compile a kernel again for each of these that is 1 or a multiple of 16.
kernel = triton.jit(do_not_specialize=["columns", "height", "width", "stride", "pixels", "sums_per_span", "learning"])


@triton.jit
def tile_and_span(columns, SPAN: tl.constexpr):
    """Neighbouring programs share a span, so what several of them read is still in the cache."""
    spans = (columns + SPAN - 1) // SPAN
    tiles = tl.num_programs(0) // spans
    return tl.program_id(0) % tiles, tl.program_id(0) // tiles, spans


@triton.jit
def output_pixels(column, height, width, stride):
    """Each column's image, y and x, among the outputs of a window; and their height and width."""
    out_height, out_width = (height + stride - 1) // stride, (width + stride - 1) // stride
    line = column // out_width
    return line // out_height, line % out_height, column % out_width, out_height, out_width


@triton.jit
def look_up(numbers, place, otherwise):
    return tl.load(numbers + place, mask=place >= 0, other=otherwise)


@triton.jit
def whole_rows(offsets, column, columns):
    """The places of a tile, and a mask that takes in the padding, so that loads and stores can be vectors."""
    places = (offsets // 16 * 16)[:, None] + column[None, :]  # `tl.multiple_of` is lost on a function's argument
    return places, (offsets >= 0)[:, None] & (column < (columns + 15) // 16 * 16)[None, :]


@triton.jit
def kept(keep, row, column, columns, pixels):
    """Drop-path's factor for each row and column."""
    places = row[:, None] * (columns // pixels) + (column // pixels)[None, :]
    return tl.load(keep + places, mask=(row >= 0)[:, None] & (column < columns)[None, :], other=1)


@triton.jit
def centred_moments(y, real, count):
    """Each row's mean and squares about it. Sums of y and y² would cancel when the mean is large."""
    mean = tl.sum(tl.where(real[None, :], y, 0), axis=1) / count
    deviation = tl.where(real[None, :], y - mean[:, None], 0)
    return mean, tl.sum(deviation * deviation, axis=1)


@triton.jit
def store_moments(span_means, span_squares, channel, span, spans, mean, squares):
    tl.store(span_means + channel * spans + span, mean, mask=channel >= 0)
    tl.store(span_squares + channel * spans + span, squares, mask=channel >= 0)
