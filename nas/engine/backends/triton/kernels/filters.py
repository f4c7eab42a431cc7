"""K×K filters, with the BN and the ReLU that may come before them.

A thread loads and activates each line of its strip once, and adds it to the few lines of outputs that it reaches.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nas.engine.backends.triton.kernels.common import at_least, kernel, least_value, look_up, tile_and_part
from nas.engine.backends.triton.kernels.strips import (
    apart,
    filled,
    form_at,
    lanes_of,
    load_line,
    on_line,
    side_of,
    store_line,
    strip_at,
    together,
)


class Source(NamedTuple):
    rows: Any
    gain: Any
    offset: Any
    least: Any


@kernel
def filter_forward(
    inputs, values, weights, gains, offsets,
    tile_form, tile_parts, tile_dilation, tile_phases, tile_rectified, tile_reads,
    row_target, read_source, read_channel, read_taps,
    tiles, images, height, width, stride,
    FORMS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A row is one filter's output, and has a read for each of its input channels."""
    tile, part = tile_and_part(tiles)
    form = tl.where(part < tl.load(tile_parts + tile), tl.load(tile_form + tile), -1)
    side, least = side_of(ROWS), least_value(tl.load(tile_rectified + tile), weights.dtype.element_ty)
    buffers = inputs, weights, gains, offsets, read_source + side, read_channel + side, read_taps + side, least
    reads = tl.load(tile_reads + tile), tl.load(tile_reads + tile + 1)
    shape = images, height, width, stride, tl.load(tile_dilation + tile), tl.load(tile_phases + tile)
    target = values + tl.load(row_target + tile * ROWS + side)
    for index in tl.static_range(len(FORMS)):
        if form == index:
            _walk(target, buffers, reads, shape, part, form_at(FORMS, index), ROWS, LANES)


@triton.jit
def _walk(target, buffers, reads, shape, part, FORM: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr):
    STEP: tl.constexpr = FORM.step
    WIDE: tl.constexpr = FORM.wide
    BEHIND: tl.constexpr = FORM.behind
    images, height, width, stride, dilation, phases = shape
    out_height, out_width = tl.cdiv(height, stride), tl.cdiv(width, stride)
    image, x, first = lanes_of(part, images, phases, WIDE, LANES)
    left = x + dilation * (STEP * first - FORM.reach)
    source, taps = _read(buffers, reads[0] * ROWS, FORM.size)
    zero = tl.zeros((ROWS, LANES), source.gain.dtype)

    for y in range(phases):
        given = strip_at(image, y, left, dilation, images, height, width, STEP * (WIDE - 1) + FORM.size)
        made = strip_at(image, y, x + phases * first, phases, images, out_height, out_width, WIDE)
        unfinished = filled(zero, BEHIND + FORM.ahead, WIDE)
        upcoming = _load_step(source.rows, on_line(given, 0), 0, STEP)
        for line in range(made.lines):
            totals = unfinished + filled(zero, 1, WIDE)
            if FORM.many:  # their taps do not all fit in registers
                for read in range(reads[0], reads[1]):
                    own, own_taps = _read(buffers, read * ROWS, FORM.size)
                    totals = _add_step(
                        totals, _load_step(own.rows, given, line, STEP), own, own_taps, given, line, FORM
                    )
            else:
                loaded, upcoming = upcoming, _load_step(source.rows, given, tl.minimum(line + 1, made.lines - 1), STEP)
                totals = _add_step(totals, loaded, source, taps, given, line, FORM)
            if line >= BEHIND:
                store_line(target, made, line - BEHIND, together(totals[0]))
            unfinished = totals[1:]
        for late in tl.static_range(BEHIND):
            last = made.lines - BEHIND + late
            store_line(target, on_line(made, last), last, together(unfinished[late]))


@triton.jit
def _read(buffers, entry, SIZE: tl.constexpr):
    inputs, weights, gains, offsets, read_source, read_channel, read_taps, least = buffers
    channel = tl.load(read_channel + entry)
    source = Source(
        inputs + tl.load(read_source + entry), look_up(gains, channel, 1), look_up(offsets, channel, 0), least
    )
    return source, load_taps(weights + tl.load(read_taps + entry), SIZE)


@triton.jit
def load_taps(first, SIZE: tl.constexpr):
    taps = ()
    for i in tl.static_range(SIZE):
        line = ()
        for j in tl.static_range(SIZE):
            line += (tl.load(first + (i * SIZE + j)),)
        taps += (line,)
    return taps


@triton.jit
def activated(line, source, strip):
    """What lies outside was loaded as zero, and stays so."""
    offset = tl.where(strip.inside, source.offset, 0)
    return apart(at_least(source.gain * line.to(source.gain.dtype) + offset, source.least))


@triton.jit
def _load_step(rows, strip, line, STEP: tl.constexpr):
    """The lines of input that go with a line of outputs. The first of them is always there."""
    lines = (load_line(rows, strip, STEP * line),)
    for later in tl.static_range(1, STEP):
        lines += (load_line(rows, on_line(strip, STEP * line + later), STEP * line + later),)
    return lines


@triton.jit
def _add_step(totals, lines, source, taps, strip, line, FORM: tl.constexpr):
    for later in tl.static_range(len(lines)):
        active = activated(lines[later], source, on_line(strip, FORM.step * line + later) if later else strip)
        added = ()
        for out in tl.static_range(len(totals)):
            added += (
                _add_line(totals[out], active, taps, later + FORM.reach + FORM.step * (FORM.behind - out), FORM.step),
            )
        totals = added
    return totals


@triton.jit
def _add_line(totals, active, taps, DOWN: tl.constexpr, STEP: tl.constexpr):
    if DOWN >= 0 and len(taps) > DOWN:
        added = ()
        for out in tl.static_range(len(totals)):
            total = totals[out]
            for j in tl.static_range(len(taps)):
                total += taps[DOWN][j] * active[STEP * out + j]
            added += (total,)
        totals = added
    return totals
