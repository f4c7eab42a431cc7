"""The gradients of K×K filters and of their inputs.

A thread loads each line of its outputs' gradient once. That serves the few lines of inputs that it reaches, and the
taps' gradients, which stay in registers until the strip ends.
"""

import triton
import triton.language as tl

from nas.engine.backends.triton.kernels.common import kernel, least_value, look_up, tile_and_part
from nas.engine.backends.triton.kernels.filters import Source, activated, load_taps
from nas.engine.backends.triton.kernels.strips import (
    apart,
    filled,
    form_at,
    has_line,
    lanes_of,
    load_line,
    on_line,
    over_lanes,
    side_of,
    store_line,
    store_over_lanes,
    strip_at,
    together,
)


@kernel
def filter_backward(
    inputs, input_gradients, gradients, weights, gains, offsets, means, sums,
    tile_form, tile_parts, tile_dilation, tile_phases, tile_rectified, tile_reads,
    row_source, row_channel, row_target, row_sums, row_sums_pitch, read_output, read_taps, read_sums,
    tiles, images, height, width, stride,
    FORMS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A row is one input channel, and has a read for each filter that it feeds.

    If the form is `summing`, it also leaves what `sink_sums` would for the BN that the input went through.
    """
    tile, part = tile_and_part(tiles)
    form = tl.where(part < tl.load(tile_parts + tile), tl.load(tile_form + tile), -1)
    side, least = side_of(ROWS), least_value(tl.load(tile_rectified + tile), weights.dtype.element_ty)
    rows = tile * ROWS + side
    channel, norm_sums = tl.load(row_channel + rows), tl.load(row_sums + rows)
    source = Source(
        inputs + tl.load(row_source + rows), look_up(gains, channel, 1), look_up(offsets, channel, 0), least
    )
    own = source, look_up(means, channel, 0), input_gradients + tl.load(row_target + rows)
    buffers = gradients, weights, read_output + side, read_taps + side
    first, last = tl.load(tile_reads + tile), tl.load(tile_reads + tile + 1)
    shape = images, height, width, stride, tl.load(tile_dilation + tile), tl.load(tile_phases + tile)
    zero = tl.zeros((ROWS, LANES), source.gain.dtype)
    tap_sums = sums + part * tl.load(row_sums_pitch + rows)

    for index in tl.static_range(len(FORMS)):
        if form == index:
            plain, centred, learnt = _walk(own, buffers, first, last, shape, part, form_at(FORMS, index), True, zero)
            if FORMS[index].summing:
                tl.store(sums + norm_sums + 2 * part, over_lanes(plain), mask=norm_sums >= 0)
                tl.store(sums + norm_sums + 2 * part + 1, over_lanes(centred), mask=norm_sums >= 0)
            if FORMS[index].learning and FORMS[index].many:  # the registers hold one filter's sums at a time
                for read in range(first, last):
                    learnt_alone = _walk(own, buffers, read, last, shape, part, form_at(FORMS, index), False, zero)[2]
                    _store_sums(tap_sums + tl.load(read_sums + read * ROWS + side), learnt_alone)
            elif FORMS[index].learning:
                _store_sums(tap_sums + tl.load(read_sums + first * ROWS + side), learnt)


@triton.jit
def _walk(own, buffers, first_read, last_read, shape, part, FORM: tl.constexpr, GIVING: tl.constexpr, zero):
    """`GIVING` stores the input's gradient. Without it, the walk is for the first read's taps alone."""
    SIZE: tl.constexpr = FORM.size
    STEP: tl.constexpr = FORM.step
    REACH: tl.constexpr = FORM.reach
    PIXELS: tl.constexpr = STEP * FORM.wide
    CARRIED: tl.constexpr = SIZE - STEP if SIZE > STEP else 0  # lines of inputs that the next step reaches too
    MANY: tl.constexpr = FORM.many and GIVING
    LEARNING: tl.constexpr = FORM.learning and not MANY
    source, _mean, target = own
    images, height, width, stride, dilation, phases = shape
    out_height, out_width = tl.cdiv(height, stride), tl.cdiv(width, stride)
    image, x, first = lanes_of(part, images, phases, FORM.wide, zero.shape[1])
    left = x + phases * (first - FORM.behind)
    if not MANY:
        output, taps = _read(buffers, first_read * zero.shape[0], SIZE)
    norm_sums, learnt = (zero, zero), filled(zero, SIZE, SIZE)

    for y in range(phases):
        given = strip_at(image, y, x + dilation * STEP * first, dilation, images, height, width, PIXELS)
        made = strip_at(image, y, left, phases, images, out_height, out_width, FORM.behind + FORM.wide + FORM.ahead)
        unfinished = filled(zero, CARRIED, PIXELS)
        earlier = filled(zero, REACH, PIXELS) + _active_lines(source, given, 0, CARRIED - REACH)
        if not MANY:
            upcoming = load_line(output, on_line(made, 0), 0)
        for line in range(made.lines):
            top, totals = STEP * line - REACH, unfinished + filled(zero, STEP, PIXELS)
            if MANY:
                for read in range(first_read, last_read):
                    own_output, own_taps = _read(buffers, read * zero.shape[0], SIZE)
                    totals = _spread(totals, apart(load_line(own_output, made, line).to(zero.dtype)), own_taps, FORM)
            else:
                gradient = apart(upcoming.to(zero.dtype))
                upcoming = load_line(output, made, tl.minimum(line + 1, made.lines - 1))
                if GIVING:
                    totals = _spread(totals, gradient, taps, FORM)
                if LEARNING:
                    active = earlier + _active_lines(source, given, top + CARRIED, STEP)
                    learnt, earlier = _learn(learnt, active, gradient, FORM), active[STEP:]
            if GIVING and LEARNING and not FORM.summing:
                _finish_from(active, totals[:STEP], own, given, top)
            elif GIVING:
                norm_sums = _finish(norm_sums, totals[:STEP], own, given, top)
            unfinished = totals[STEP:]
        if GIVING and LEARNING and not FORM.summing:
            _finish_from(earlier, unfinished[:REACH], own, given, STEP * made.lines - REACH)
        elif GIVING:
            norm_sums = _finish(norm_sums, unfinished[:REACH], own, given, STEP * made.lines - REACH)
    if GIVING and STEP == 1:  # noqa: SIM102  (known when compiling)
        if stride > 1:
            _clear_skipped(target, image, first * stride, images, height, width, 2 * PIXELS)
    return norm_sums[0], norm_sums[1], learnt


@triton.jit
def _read(buffers, entry, SIZE: tl.constexpr):
    gradients, weights, read_output, read_taps = buffers
    return gradients + tl.load(read_output + entry), load_taps(weights + tl.load(read_taps + entry), SIZE)


@triton.jit
def _active_lines(source, strip, top, COUNT: tl.constexpr):
    lines = ()
    for later in tl.static_range(COUNT):
        there = on_line(strip, top + later)
        lines += (activated(load_line(source.rows, there, top + later), source, there),)
    return lines


@triton.jit
def _spread(totals, gradient, taps, FORM: tl.constexpr):
    """Line i of the inputs meets line i of the taps."""
    STEP: tl.constexpr = FORM.step
    spread = ()
    for i in tl.static_range(len(taps)):
        line = ()
        for pixel in tl.static_range(len(totals[i])):
            total = totals[i][pixel]
            for j in tl.static_range((pixel + FORM.reach) % STEP, len(taps), STEP):
                total += taps[i][j] * gradient[FORM.behind + (pixel + FORM.reach - j) // STEP]
            line += (total,)
        spread += (line,)
    return spread + totals[len(taps) :]


@triton.jit
def _learn(learnt, active, gradient, FORM: tl.constexpr):
    STEP: tl.constexpr = FORM.step
    added = ()
    for i in tl.static_range(len(learnt)):
        line = ()
        for j in tl.static_range(len(learnt)):
            total = learnt[i][j]
            for pixel in tl.static_range((j - FORM.reach) % STEP, len(active[i]), STEP):
                total += active[i][pixel] * gradient[FORM.behind + (pixel + FORM.reach - j) // STEP]
            line += (total,)
        added += (line,)
    return added


@triton.jit
def _finish(norm_sums, totals, own, strip, top):
    """Back through the ReLU, for the lines from `top` on."""
    source, mean, target = own
    plain, centred = norm_sums
    for later in tl.static_range(len(totals)):
        line = top + later
        if has_line(strip, line):
            given = load_line(source.rows, strip, line).to(plain.dtype)
            is_stopped = source.gain * given + source.offset <= tl.where(strip.inside, source.least, float("inf"))
            gradient = tl.where(is_stopped, 0, together(totals[later]))
            store_line(target, strip, line, gradient)
            passed, deviations = apart(gradient), apart(given - mean)
            for pixel in tl.static_range(len(passed)):
                plain += passed[pixel]
                centred += passed[pixel] * deviations[pixel]
    return plain, centred


@triton.jit
def _finish_from(active, totals, own, strip, top):
    """The same without the sums, from the inputs that the taps' gradients have kept."""
    source, _mean, target = own
    for later in tl.static_range(len(totals)):
        if has_line(strip, top + later):
            gradient = tl.where(together(active[later]) <= source.least, 0, together(totals[later]))
            store_line(target, strip, top + later, gradient)


@triton.jit
def _clear_skipped(target, image, left, images, height, width, PIXELS: tl.constexpr):
    """A dilated filter of stride 2 reads only the even pixels of the even lines."""
    strip, pixel = strip_at(image, 0, left, 1, images, height, width, PIXELS), tl.arange(0, PIXELS)[:, None, None]
    for line in range(height):
        skipped = strip.inside & ((line | pixel) % 2 == 1)
        tl.store(target + line * strip.down + strip.columns, 0, mask=skipped)


@triton.jit
def _store_sums(first, learnt):
    terms = ()
    for i in tl.static_range(len(learnt)):
        terms += learnt[i]
    store_over_lanes(first, terms)
