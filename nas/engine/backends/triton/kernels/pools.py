"""Max and average pools. Each output leaves a note for the backward pass: its chosen tap, or its count."""

import triton.language as tl

from nas.engine.backends.triton.kernels.common import (
    centred_moments,
    kernel,
    output_pixels,
    store_moments,
    tile_and_span,
)


@kernel
def pool_forward(
    values, span_means, span_squares,
    tile_size, tile_is_max, row_source, row_target, row_notes, row_channel,
    columns, height, width, stride,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    tile, span, spans = tile_and_span(columns, SPAN)
    rows, column = tile * ROWS + tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    image, y, x, _, _ = output_pixels(column, height, width, stride)
    size, is_max = tl.load(tile_size + tile), tl.load(tile_is_max + tile) != 0
    y, x, real = y * stride - (size - 1) // 2, x * stride - (size - 1) // 2, column < columns
    corner, source = (image * height + y) * width + x, tl.load(row_source + rows)

    result = tl.full((ROWS, SPAN), 0, span_means.dtype.element_ty)
    note = tl.full((ROWS, SPAN), 0, tl.int32)
    for i in range(size):
        for j in range(size):
            within = real & (y + i >= 0) & (y + i < height) & (x + j >= 0) & (x + j < width)
            inside, shifted = (source >= 0)[:, None] & within[None, :], values + source + (i * width + j)
            value = tl.load(shifted[:, None] + corner[None, :], mask=inside, other=0).to(result.dtype)
            if is_max:
                # As in PyTorch, the first of equal values wins, and NaN beats all.
                better = inside & ((note == 0) | (value > result) | (value != value))
                result, note = tl.where(better, value, result), tl.where(better, i * size + j + 1, note)
            else:
                result, note = result + value, note + inside.to(tl.int32)
    result = (result / tl.where(is_max, 1, tl.maximum(note, 1))).to(values.dtype.element_ty)

    owned = (source >= 0)[:, None] & real[None, :]
    tl.store(values + tl.load(row_target + rows)[:, None] + column[None, :], result, mask=owned)
    tl.store(values + tl.load(row_notes + rows)[:, None] + column[None, :], note.to(tl.float32), mask=owned)
    count = tl.minimum(columns - span * SPAN, SPAN)
    mean, squares = centred_moments(result.to(span_means.dtype.element_ty), real, count)
    store_moments(span_means, span_squares, tl.load(row_channel + rows), span, spans, mean, squares)


@kernel
def pool_backward(
    values, gradients, weights,
    tile_size, tile_is_max, tile_phase, row_output, row_notes, row_target,
    columns, height, width, stride,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Each input pixel gathers from the outputs whose windows hold it, one phase of the stride to a tile."""
    tile, span, _ = tile_and_span(columns, SPAN)
    rows, column = tile * ROWS + tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    image, y, x, out_height, out_width = output_pixels(column, height, width, stride)
    size, is_max, phase = tl.load(tile_size + tile), tl.load(tile_is_max + tile) != 0, tl.load(tile_phase + tile)
    in_y, in_x = y * stride + phase // stride, x * stride + phase % stride
    real = (column < columns) & (in_y < height) & (in_x < width)
    output, notes = tl.load(row_output + rows), tl.load(row_notes + rows)

    total = tl.full((ROWS, SPAN), 0, weights.dtype.element_ty)
    for i in range(size):
        for j in range(size):
            up, left = phase // stride + (size - 1) // 2 - i, phase % stride + (size - 1) // 2 - j
            if (up % stride == 0) & (left % stride == 0):
                out_y, out_x = y + up // stride, x + left // stride
                within = real & (out_y >= 0) & (out_y < out_height) & (out_x >= 0) & (out_x < out_width)
                inside = (output >= 0)[:, None] & within[None, :]
                shift = up // stride * out_width + left // stride
                gradient = tl.load((gradients + output + shift)[:, None] + column[None, :], mask=inside, other=0)
                note = tl.load((values + notes + shift)[:, None] + column[None, :], mask=inside, other=1)
                if is_max:
                    total += tl.where(note.to(tl.int32) == i * size + j + 1, gradient.to(total.dtype), 0)
                else:
                    total += gradient.to(total.dtype) / note.to(total.dtype)
    places = tl.load(row_target + rows)[:, None] + ((image * height + in_y) * width + in_x)[None, :]
    tl.store(gradients + places, total, mask=(output >= 0)[:, None] & real[None, :])
