"""BN's statistics. BN itself is a gain and an offset for each channel, which its readers apply."""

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
def span_moments(
    values, span_means, span_squares, row_result, row_channel, columns, ROWS: tl.constexpr, SPAN: tl.constexpr
):
    """For the results of cuBLAS. The other kernels take their own."""
    tile, span, spans = tile_and_span(columns, SPAN)
    rows, column = tile * ROWS + tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    places, mask = whole_rows(tl.load(row_result + rows), column, columns)
    y = tl.load(values + places, mask=mask, other=0).to(span_means.dtype.element_ty)
    mean, squares = centred_moments(y, column < columns, tl.minimum(columns - span * SPAN, SPAN))
    store_moments(span_means, span_squares, tl.load(row_channel + rows), span, spans, mean, squares)


@kernel
def norm_forward(
    span_means, span_squares, weights, epsilons, means, variances, inverse_deviations, gains, offsets,
    row_channel, row_scale, row_shift,
    columns,
    ROWS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Joins the spans' moments. `variances` are unbiased, for the running statistics."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channel, spans = tl.load(row_channel + rows), (columns + SPAN - 1) // SPAN
    used = channel >= 0

    # Each lane joins its own spans by Chan's rule; then the lanes are joined.
    mean = tl.full((ROWS, STEP), 0, means.dtype.element_ty)
    squares, seen = tl.full((ROWS, STEP), 0, mean.dtype), tl.full((1, STEP), 0, mean.dtype)
    for first in range(0, spans, STEP):
        span = (first + tl.arange(0, STEP))[None, :]
        count = tl.where(span < spans, tl.minimum(columns - span * SPAN, SPAN), 0).to(mean.dtype)
        places, mask = channel[:, None] * spans + span, used[:, None] & (span < spans)
        gap, share = tl.load(span_means + places, mask=mask, other=0) - mean, count / tl.maximum(seen + count, 1)
        squares += tl.load(span_squares + places, mask=mask, other=0) + gap * gap * seen * share
        mean += gap * share
        seen += count
    whole_mean = tl.sum(mean * seen, axis=1) / columns
    whole_mean += tl.sum((mean - whole_mean[:, None]) * seen, axis=1) / columns  # what that sum rounded away
    gap = mean - whole_mean[:, None]
    whole_squares = tl.sum(squares + gap * gap * seen, axis=1)

    inverse_deviation = 1 / tl.sqrt(whole_squares / columns + look_up(epsilons, channel, 1))
    gain = inverse_deviation * look_up(weights, tl.load(row_scale + rows), 1)
    tl.store(means + channel, whole_mean, mask=used)
    tl.store(variances + channel, whole_squares / (columns - 1), mask=used)
    tl.store(inverse_deviations + channel, inverse_deviation, mask=used)
    tl.store(gains + channel, gain, mask=used)
    tl.store(offsets + channel, look_up(weights, tl.load(row_shift + rows), 0) - gain * whole_mean, mask=used)


@kernel
def sink_sums(
    values, gradients, keep, means, span_plain, span_centred,
    row_result, row_channel, row_sink, row_keep, row_term,
    columns, pixels,
    DROPPING: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """A term is one row of a result y, added to one sink whose gradient is g. Leaves Σg and Σg·(y − mean)."""
    tile, span, spans = tile_and_span(columns, SPAN)
    rows, column = tile * ROWS + tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    mean, real = look_up(means, tl.load(row_channel + rows), 0), (column < columns)[None, :]
    places, mask = whole_rows(tl.load(row_sink + rows), column, columns)
    gradient = tl.where(real, tl.load(gradients + places, mask=mask, other=0).to(mean.dtype), 0)
    if DROPPING:
        gradient *= kept(keep, tl.load(row_keep + rows), column, columns, pixels)
    places, mask = whole_rows(tl.load(row_result + rows), column, columns)
    centred = tl.where(real, tl.load(values + places, mask=mask, other=0).to(mean.dtype) - mean[:, None], 0)
    term = tl.load(row_term + rows)
    tl.store(span_plain + term * spans + span, tl.sum(gradient, axis=1), mask=term >= 0)
    tl.store(span_centred + term * spans + span, tl.sum(gradient * centred, axis=1), mask=term >= 0)


@kernel
def norm_backward(
    span_plain, span_centred, weights, mix, inverse_deviations, gains, slopes, intercepts, totals,
    tile_reads, row_channel, row_shift, row_scale_total, row_shift_total, read_term, read_weight, read_total,
    columns,
    ROWS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Joins the spans' sums, into the gradients of BN's parameters and each term's part of its mixing weight's.

    The gradient that flows through the batch's mean and variance is slope·(y − mean) + intercept.
    """
    tile, side, spans = tl.program_id(0), tl.arange(0, ROWS), (columns + SPAN - 1) // SPAN
    rows = tile * ROWS + side
    channel = tl.load(row_channel + rows)
    gain, shift = look_up(gains, channel, 1), look_up(weights, tl.load(row_shift + rows), 0)

    plain, centred = tl.full((ROWS,), 0, gain.dtype), tl.full((ROWS,), 0, gain.dtype)
    for read in range(tl.load(tile_reads + tile), tl.load(tile_reads + tile + 1)):
        term = tl.load(read_term + read * ROWS + side)
        plain_lanes, centred_lanes = tl.full((ROWS, STEP), 0, gain.dtype), tl.full((ROWS, STEP), 0, gain.dtype)
        for first in range(0, spans, STEP):
            span = (first + tl.arange(0, STEP))[None, :]
            places, mask = term[:, None] * spans + span, (term >= 0)[:, None] & (span < spans)
            plain_lanes += tl.load(span_plain + places, mask=mask, other=0)
            centred_lanes += tl.load(span_centred + places, mask=mask, other=0)
        own_plain, own_centred = tl.sum(plain_lanes, axis=1), tl.sum(centred_lanes, axis=1)
        total = tl.load(read_total + read * ROWS + side)
        tl.store(totals + total, shift * own_plain + gain * own_centred, mask=total >= 0)
        weight = look_up(mix, tl.load(read_weight + read * ROWS + side), 1)
        plain += weight * own_plain
        centred += weight * own_centred

    inverse_deviation = look_up(inverse_deviations, channel, 0)
    slope = -gain * inverse_deviation * inverse_deviation * centred / columns
    tl.store(slopes + channel, slope, mask=channel >= 0)
    tl.store(intercepts + channel, -gain * plain / columns, mask=channel >= 0)
    scale_total, shift_total = tl.load(row_scale_total + rows), tl.load(row_shift_total + rows)
    tl.store(totals + scale_total, centred * inverse_deviation, mask=scale_total >= 0)
    tl.store(totals + shift_total, plain, mask=shift_total >= 0)
