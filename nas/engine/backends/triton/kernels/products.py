"""Narrow pointwise products. A tile holds several stages, along the diagonal of one square matrix."""

import triton.language as tl

from nas.engine.backends.triton.kernels.common import (
    centred_moments,
    kept,
    kernel,
    look_up,
    store_moments,
    tile_and_span,
    whole_rows,
)


@kernel
def product_forward(
    values, matrices, span_means, span_squares,
    tile_matrix, row_filtered, row_result, row_channel,
    columns,
    ROWS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile, span, spans = tile_and_span(columns, SPAN)
    side = tl.arange(0, ROWS)
    filtered, result = tl.load(row_filtered + tile * ROWS + side), tl.load(row_result + tile * ROWS + side)
    first = tl.multiple_of(tl.load(tile_matrix + tile), 16)
    matrix = tl.load(matrices + first + side[:, None] * ROWS + side[None, :])

    mean = tl.full((ROWS,), 0, span_means.dtype.element_ty)
    squares = tl.full((ROWS,), 0, mean.dtype)
    length = tl.minimum(columns - span * SPAN, SPAN)
    for done in range(0, length, STEP):
        column = span * SPAN + done + tl.arange(0, STEP)
        places, mask = whole_rows(filtered, column, columns)
        x = tl.load(values + places, mask=mask, other=0)
        y = tl.dot(matrix, x, input_precision="ieee", out_dtype=mean.dtype).to(x.dtype)
        places, mask = whole_rows(result, column, columns)
        tl.store(values + places, y, mask=mask)

        # Chan's rule joins this step's moments to those before. They are of the result as it was stored.
        count = tl.minimum(length - done, STEP).to(mean.dtype)
        own_mean, own_squares = centred_moments(y.to(mean.dtype), column < columns, count)
        gap, share = own_mean - mean, count / (count + done)
        mean += gap * share
        squares += own_squares + gap * gap * done * share
    store_moments(span_means, span_squares, tl.load(row_channel + tile * ROWS + side), span, spans, mean, squares)


@kernel
def product_backward(
    values, gradients, matrices, mix, keep, gains, means, slopes, intercepts, span_sums,
    tile_matrix, tile_sums, row_filtered, row_result, row_channel, row_sink, row_weight, row_keep,
    columns, pixels, sums_per_span, learning,
    DROPPING: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """From the sink's gradient, back through the mixing and BN, to those of the filtered rows and the matrix."""
    tile, span, _ = tile_and_span(columns, SPAN)
    side = tl.arange(0, ROWS)
    rows = tile * ROWS + side
    filtered, result, sink = tl.load(row_filtered + rows), tl.load(row_result + rows), tl.load(row_sink + rows)
    channel = tl.load(row_channel + rows)
    gain = look_up(gains, channel, 0) * look_up(mix, tl.load(row_weight + rows), 1)
    mean, slope, intercept = look_up(means, channel, 0), look_up(slopes, channel, 0), look_up(intercepts, channel, 0)
    first = tl.multiple_of(tl.load(tile_matrix + tile), 16)
    transposed = tl.load(matrices + first + side[:, None] + side[None, :] * ROWS)

    sums = tl.full((ROWS, ROWS), 0, gain.dtype)
    for done in range(0, tl.minimum(columns - span * SPAN, SPAN), STEP):
        column = span * SPAN + done + tl.arange(0, STEP)
        real = (column < columns)[None, :]
        places, mask = whole_rows(sink, column, columns)
        gradient = gain[:, None] * tl.load(gradients + places, mask=mask, other=0).to(gain.dtype)
        if DROPPING:
            gradient *= kept(keep, tl.load(row_keep + rows), column, columns, pixels)
        places, mask = whole_rows(result, column, columns)
        centred = tl.load(values + places, mask=mask, other=0).to(gain.dtype) - mean[:, None]
        gradient += slope[:, None] * centred + intercept[:, None]
        rounded = tl.where(real, gradient, 0).to(transposed.dtype)

        places, mask = whole_rows(filtered, column, columns)
        tl.store(gradients + places, tl.dot(transposed, rounded, input_precision="ieee", out_dtype=gain.dtype), mask)
        if learning:
            x = tl.load(values + places, mask=mask, other=0)
            x = tl.where(real, x, 0).to(transposed.dtype)
            sums = tl.dot(rounded, tl.trans(x), sums, input_precision="ieee", out_dtype=gain.dtype)
    if learning:
        corner = span_sums + span.to(tl.int64) * sums_per_span + tl.load(tile_sums + tile)
        tl.store(corner + side[:, None] * ROWS + side[None, :], sums)
