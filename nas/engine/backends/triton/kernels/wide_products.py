"""Pointwise products of any width, which loop over their channels. ReLU, BN and its gradient happen as they load.

A stage's rows follow one another, so a tile names only the first of each kind. Its matrix is padded with zeros.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nas.engine.backends.triton.kernels.common import (
    aligned,
    at_least,
    kernel,
    least_value,
    locate,
    look_up,
    tile_and_part,
    within,
    without_padding,
)
from nas.engine.backends.triton.kernels.products import multiply_add, outlet_of, result_gradient, store_result


class Inputs(NamedTuple):
    first_row: Any
    count: Any
    channel: Any  # of the first row's BN
    rectified: Any
    gains: Any
    offsets: Any


@kernel
def wide_forward(
    inputs, other_inputs, values, matrices, gains, offsets, sums,
    tile_source, tile_inputs, tile_source_channel, tile_rectified, tile_matrix, tile_matrix_pitch,
    row_result, row_moments,
    tiles, columns, measuring,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """A row is one output channel."""
    tile, span = tile_and_part(tiles)
    side, depth, column = tl.arange(0, ROWS), tl.arange(0, DEPTH), span * SPAN + tl.arange(0, SPAN)
    source, channel = locate(inputs, other_inputs, tl.load(tile_source + tile)), tl.load(tile_source_channel + tile)
    given = Inputs(source, tl.load(tile_inputs + tile), channel, tl.load(tile_rectified + tile), gains, offsets)
    matrix = matrices + aligned(tl.load(tile_matrix + tile) + side[:, None] * tl.load(tile_matrix_pitch + tile))

    total = tl.zeros((ROWS, SPAN), sums.dtype.element_ty)
    for done in range(0, given.count, DEPTH):
        some = aligned(done) + depth
        total = multiply_add(tl.load(matrix + some[None, :]), _active(given, some, column, columns), total)
    rows = tile * ROWS + side
    store_result(total, values, tl.load(row_result + rows), sums, tl.load(row_moments + rows), measuring, span, columns)


@kernel
def wide_backward(
    inputs, other_inputs, input_gradients, other_input_gradients,
    values, gradients, output_gradient, matrices, mix, keep, gains, offsets, means, slopes, intercepts, sums,
    tile_source, tile_inputs, tile_source_channel, tile_rectified, tile_matrix, tile_matrix_pitch,
    tile_result, tile_outputs, tile_channel, tile_sink, tile_sink_step, tile_weight, tile_keep,
    tile_target, tile_column, tile_sums, tile_sums_pitch,
    tiles, columns, images, keep_pitch,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A tile takes `ROWS` input channels, and does one of two jobs with them.

    With a target, it gives their gradient on `STEP` columns of the span. With a place for sums, it gives the gradient
    of their entries in `OUTPUTS` rows of the matrix, over the whole span.
    """
    tile, span = tile_and_part(tiles)
    side, pitch = tl.arange(0, ROWS), tl.load(tile_matrix_pitch + tile)
    source, channel = locate(inputs, other_inputs, tl.load(tile_source + tile)), tl.load(tile_source_channel + tile)
    given = Inputs(source, tl.load(tile_inputs + tile), channel, tl.load(tile_rectified + tile), gains, offsets)
    sink, outputs = locate(gradients, output_gradient, tl.load(tile_sink + tile)), tl.load(tile_outputs + tile)
    rows = values + aligned(tl.load(tile_result + tile)), sink, tl.load(tile_sink_step + tile), outputs
    dropped = tl.load(tile_keep + tile)
    factors = tl.load(tile_channel + tile), tl.load(tile_weight + tile), dropped
    norms, keeping = (mix, gains, means, slopes, intercepts), (keep, images, keep_pitch)
    corner, start = tl.load(tile_sums + tile), aligned(span * SPAN + tl.load(tile_column + tile))

    if corner >= 0:
        own = tl.arange(0, OUTPUTS)
        outlet, learnt = (
            _outlet(rows, factors, norms, 0, own, columns),
            tl.zeros((OUTPUTS, ROWS), sums.dtype.element_ty),
        )
        for done in range(0, tl.minimum(columns - start, SPAN), STEP // 2):
            first = aligned(start + done)
            x = without_padding(_active(given, side, first + tl.arange(0, STEP // 2), columns, True), first, columns)
            gradient = result_gradient(outlet, dropped >= 0, first, columns, keeping, STEP // 2)
            learnt = multiply_add(gradient, tl.trans(x), learnt)
        entries = aligned(corner + span * tl.load(tile_sums_pitch + tile) + own[:, None] * pitch) + side[None, :]
        tl.store(sums + entries, learnt, mask=outlet.used[:, None] & within(side, given.count))
    elif start < columns:
        matrix = matrices + aligned(tl.load(tile_matrix + tile)) + side[:, None]
        total = tl.zeros((ROWS, STEP), sums.dtype.element_ty)
        for done in range(0, outputs, DEPTH):
            some = tl.arange(0, DEPTH)
            part = result_gradient(
                _outlet(rows, factors, norms, done, some, columns), dropped >= 0, start, columns, keeping, STEP
            )
            total = multiply_add(tl.load(matrix + aligned(done * pitch) + aligned(some * pitch)[None, :]), part, total)
        column, rounded = start + tl.arange(0, STEP), total.to(values.dtype.element_ty)
        target = locate(input_gradients, other_input_gradients, tl.load(tile_target + tile))
        mask = (side < given.count)[:, None] & within(column, columns)
        places = _rows(target, side, columns)[:, None] + column[None, :]
        if given.rectified != 0:
            tl.store(places, tl.where(_active(given, side, column, columns) == 0, 0, rounded), mask=mask)
        else:
            tl.store(places, rounded, mask=mask)


@triton.jit
def _rows(first_row, which, columns):
    return first_row + tl.cast(which, tl.int64) * aligned(columns + 15)


@triton.jit
def _active(given, which, column, columns, ZERO_BEYOND: tl.constexpr = False):
    """Some of the inputs, after their BN and ReLU."""
    mask = (which < given.count)[:, None] & within(column, columns)
    x = tl.load(_rows(given.first_row, which, columns)[:, None] + column[None, :], mask=mask, other=0)
    if given.channel >= 0:
        channel = tl.where(which < given.count, given.channel + which, -1)
        gain, offset = look_up(given.gains, channel, 0)[:, None], look_up(given.offsets, channel, 0)[:, None]
        active = at_least(gain * x.to(gain.dtype) + offset, least_value(given.rectified, gain.dtype))
        x = (tl.where(mask, active, 0) if ZERO_BEYOND else active).to(x.dtype)
    elif given.rectified != 0:
        x = at_least(x, tl.zeros_like(x)).to(x.dtype)
    return x


@triton.jit
def _outlet(rows, factors, norms, first, which, columns):
    result, sink, sink_step, outputs = rows
    channel, weight, dropped = factors
    results = _rows(_rows(result, first, columns), which, columns)
    sinks = _rows(_rows(sink, first * sink_step, columns), which * sink_step, columns)
    dropped = tl.broadcast_to(dropped, which.shape)  # a single row would be loaded in a layout of its own
    return outlet_of(results, sinks, which < outputs - first, channel + first, which, weight, dropped, norms)
