"""BN's statistics. BN itself is a gain and an offset for each channel, which its readers apply."""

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


@kernel
def span_moments(values, sums, row_result, row_moments, tiles, columns, ROWS: tl.constexpr, SPAN: tl.constexpr):
    """For the results of cuBLAS, and of filters without a product. The other kernels take their own."""
    tile, span = tile_and_part(tiles)
    rows, column = tile * ROWS + tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    y = tl.load(values + aligned(tl.load(row_result + rows))[:, None] + column[None, :], mask=within(column, columns))
    measure(y, sums, tl.load(row_moments + rows), span, columns)


@kernel
def norm_forward(
    sums, weights, epsilons, means, variances, inverse_deviations, gains, offsets,
    tile_parts, row_moments, row_channel, row_scale, row_shift,
    columns,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Joins the parts' moments. `variances` are unbiased, for the running statistics."""
    rows, parts = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.load(tile_parts + tl.program_id(0))
    channel, moments = tl.load(row_channel + rows), sums + tl.load(row_moments + rows)[:, None]

    # Each lane joins its own parts by Chan's rule; then the lanes are joined.
    mean = tl.zeros((ROWS, STEP), means.dtype.element_ty)
    squares, seen = tl.zeros_like(mean), tl.zeros_like(mean)
    for first in range(0, parts, STEP):
        part = (first + tl.arange(0, STEP))[None, :]
        count = tl.load(moments + 3 * part, mask=part < parts, other=0)
        gap = tl.load(moments + 3 * part + 1, mask=part < parts, other=0) - mean
        share = count / tl.maximum(seen + count, 1)
        squares += tl.load(moments + 3 * part + 2, mask=part < parts, other=0) + gap * gap * seen * share
        mean += gap * share
        seen += count
    whole_mean = tl.sum(mean * seen, axis=1) / columns
    whole_mean += tl.sum((mean - whole_mean[:, None]) * seen, axis=1) / columns  # what that sum rounded away
    gap = mean - whole_mean[:, None]
    whole_squares = tl.sum(squares + gap * gap * seen, axis=1)

    inverse_deviation = 1 / tl.sqrt(whole_squares / columns + tl.load(epsilons + channel))
    gain = inverse_deviation * look_up(weights, tl.load(row_scale + rows), 1)
    tl.store(means + channel, whole_mean)
    tl.store(variances + channel, whole_squares / (columns - 1))
    tl.store(inverse_deviations + channel, inverse_deviation)
    tl.store(gains + channel, gain)
    tl.store(offsets + channel, look_up(weights, tl.load(row_shift + rows), 0) - gain * whole_mean)


@kernel
def sink_sums(
    values, gradients, output_gradient, keep, means, sums,
    row_result, row_channel, row_sink, row_keep, row_sums,
    tiles, columns, images, keep_pitch,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """A term is one row of a result y, added to one sink whose gradient is g. Leaves Σg and Σg·(y − mean)."""
    tile, span = tile_and_part(tiles)
    rows, column = tile * ROWS + tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    sink, mask = locate(gradients, output_gradient, tl.load(row_sink + rows)), within(column, columns)
    gradient = tl.load(sink[:, None] + column[None, :], mask=mask, other=0)
    y = tl.load(values + aligned(tl.load(row_result + rows))[:, None] + column[None, :], mask=mask, other=0)
    mean, dropped = look_up(means, tl.load(row_channel + rows), 0), tl.load(row_keep + rows)
    gradient = without_padding(gradient.to(mean.dtype), span * SPAN, columns)
    centred = without_padding(y.to(mean.dtype) - mean[:, None], span * SPAN, columns)
    if tl.max(dropped) >= 0:
        gradient *= kept(keep, dropped, span * SPAN, images, keep_pitch, SPAN)
    place = sums + tl.load(row_sums + rows) + 2 * span
    tl.store(place, tl.sum(gradient, axis=1))
    tl.store(place + 1, tl.sum(gradient * centred, axis=1))


@kernel
def norm_backward(
    sums, weights, mix, inverse_deviations, gains, slopes, intercepts, weight_gradient, mix_terms,
    tile_reads, tile_parts, row_channel, row_scale, row_shift, read_sums, read_weight, read_term,
    columns,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Joins the parts' sums, into the gradients of BN's parameters and each term's share of its mixing weight's.

    The gradient that flows through the batch's mean and variance is slope·(y − mean) + intercept.
    """
    tile, side = tl.program_id(0), tl.arange(0, ROWS)
    rows, parts = tile * ROWS + side, tl.load(tile_parts + tile)
    channel, scale, shift = tl.load(row_channel + rows), tl.load(row_scale + rows), tl.load(row_shift + rows)
    gain = look_up(gains, channel, 1)

    plain, centred = tl.zeros_like(gain), tl.zeros_like(gain)
    for read in range(tl.load(tile_reads + tile), tl.load(tile_reads + tile + 1)):
        own_sums = sums + tl.load(read_sums + read * ROWS + side)[:, None]
        plain_lanes, centred_lanes = tl.zeros((ROWS, STEP), gain.dtype), tl.zeros((ROWS, STEP), gain.dtype)
        for first in range(0, parts, STEP):
            part = (first + tl.arange(0, STEP))[None, :]
            plain_lanes += tl.load(own_sums + 2 * part, mask=part < parts, other=0)
            centred_lanes += tl.load(own_sums + 2 * part + 1, mask=part < parts, other=0)
        own_plain, own_centred = tl.sum(plain_lanes, axis=1), tl.sum(centred_lanes, axis=1)
        term = tl.load(read_term + read * ROWS + side)
        tl.store(mix_terms + term, look_up(weights, shift, 0) * own_plain + gain * own_centred, mask=term >= 0)
        weight = look_up(mix, tl.load(read_weight + read * ROWS + side), 1)
        plain += weight * own_plain
        centred += weight * own_centred

    inverse_deviation = look_up(inverse_deviations, channel, 0)
    slope = -gain * inverse_deviation * inverse_deviation * centred / columns
    tl.store(slopes + channel, slope, mask=channel >= 0)
    tl.store(intercepts + channel, -gain * plain / columns, mask=channel >= 0)
    tl.store(weight_gradient + scale, centred * inverse_deviation, mask=scale >= 0)
    tl.store(weight_gradient + shift, plain, mask=shift >= 0)
