"""Narrow pointwise products of filtered rows. A tile holds several stages, along the diagonal of one square matrix."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nas.engine.backends.triton.kernels.common import (
    aligned,
    kept,
    kernel,
    locate,
    look_up,
    measure,
    tile_and_part,
    within,
    without_padding,
)


class Outlet(NamedTuple):
    """Rows of results, with all that leads back to them from their sinks' gradients."""

    results: Any
    sinks: Any
    used: Any
    dropped: Any
    gain: Any
    mean: Any
    slope: Any
    intercept: Any


@triton.jit
def outlet_of(results, sinks, used, first_channel, channel, weight, dropped, norms):
    mix, gains, means, slopes, intercepts = norms
    gain = tl.load(gains + first_channel + channel, mask=used, other=0) * look_up(mix, weight, 1)
    mean = tl.load(means + first_channel + channel, mask=used, other=0)
    slope = tl.load(slopes + first_channel + channel, mask=used, other=0)
    intercept = tl.load(intercepts + first_channel + channel, mask=used, other=0)
    return Outlet(results, sinks, used, dropped, gain, mean, slope, intercept)


@triton.jit
def result_gradient(outlet, dropping, first, columns, keeping, COUNT: tl.constexpr):
    """Back through the mixing and BN, for the columns from `first` on. It is zero beyond the rows' end."""
    keep, images, keep_pitch = keeping
    column = first + tl.arange(0, COUNT)
    mask = outlet.used[:, None] & within(column, columns)
    gradient = tl.load(outlet.sinks[:, None] + column[None, :], mask=mask, other=0)
    y = tl.load(outlet.results[:, None] + column[None, :], mask=mask, other=0)
    gradient = gradient.to(outlet.gain.dtype)
    if dropping:
        gradient *= kept(keep, outlet.dropped, first, images, keep_pitch, COUNT)
    through = outlet.slope[:, None] * (y.to(gradient.dtype) - outlet.mean[:, None]) + outlet.intercept[:, None]
    return without_padding(outlet.gain[:, None] * gradient + through, first, columns).to(y.dtype)


@triton.jit
def multiply_add(left, right, total):
    return tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def store_result(total, values, result, sums, moments, measuring, span, columns):
    """The moments are of the result as it is stored."""
    y, column = total.to(values.dtype.element_ty), span * total.shape[1] + tl.arange(0, total.shape[1])
    tl.store(
        values + aligned(result)[:, None] + column[None, :], y, mask=(result >= 0)[:, None] & within(column, columns)
    )
    if measuring:
        measure(y, sums, moments, span, columns)


@kernel
def product_forward(
    values, matrices, sums,
    tile_matrix, row_filtered, row_result, row_moments,
    tiles, columns, measuring,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    tile, span = tile_and_part(tiles)
    side, column = tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    rows = tile * ROWS + side
    filtered = tl.load(row_filtered + rows)[:, None]
    x = tl.load(values + aligned(filtered) + column[None, :], mask=(filtered >= 0) & within(column, columns), other=0)
    matrix = tl.load(matrices + aligned(tl.load(tile_matrix + tile)) + side[:, None] * ROWS + side[None, :])
    total = multiply_add(matrix, x, tl.zeros((ROWS, SPAN), sums.dtype.element_ty))
    store_result(total, values, tl.load(row_result + rows), sums, tl.load(row_moments + rows), measuring, span, columns)


@kernel
def product_backward(
    values, gradients, output_gradient, matrices, mix, keep, gains, means, slopes, intercepts, sums,
    tile_matrix, tile_sums, tile_dropping, row_filtered, row_result, row_channel, row_sink, row_weight, row_keep,
    tiles, columns, images, keep_pitch,
    ROWS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """From the sink's gradient, back through the mixing and BN, to those of the filtered rows and the matrix."""
    tile, span = tile_and_part(tiles)
    side = tl.arange(0, ROWS)
    rows = tile * ROWS + side
    filtered, dropped = tl.load(row_filtered + rows)[:, None], tl.load(row_keep + rows)
    results = values + aligned(tl.load(row_result + rows))
    sinks, norms = locate(gradients, output_gradient, tl.load(row_sink + rows)), (mix, gains, means, slopes, intercepts)
    channel = tl.load(row_channel + rows)
    outlet = outlet_of(results, sinks, channel >= 0, 0, channel, tl.load(row_weight + rows), dropped, norms)
    transposed = tl.load(matrices + aligned(tl.load(tile_matrix + tile)) + side[:, None] + side[None, :] * ROWS)
    dropping, corner = tl.load(tile_dropping + tile) != 0, tl.load(tile_sums + tile)

    learnt = tl.zeros((ROWS, ROWS), sums.dtype.element_ty)
    for done in range(0, tl.minimum(columns - span * SPAN, SPAN), STEP):
        first = aligned(span * SPAN + done)
        column = first + tl.arange(0, STEP)
        places, mask = aligned(filtered) + column[None, :], (filtered >= 0) & within(column, columns)
        gradient = result_gradient(outlet, dropping, first, columns, (keep, images, keep_pitch), STEP)
        if corner >= 0:
            x = without_padding(tl.load(values + places, mask=mask, other=0), first, columns)
            learnt = multiply_add(gradient, tl.trans(x), learnt)
        tl.store(gradients + places, multiply_add(transposed, gradient, tl.zeros((ROWS, STEP), learnt.dtype)), mask)
    if corner >= 0:
        entries = aligned(corner) + (span * ROWS + side[:, None]) * ROWS + side[None, :]
        tl.store(sums + entries, learnt, mask=outlet.used[:, None])
