"""Max and average pools. A thread keeps its window's lines in registers as it walks down its strip."""

import triton
import triton.language as tl

from nas.engine.backends.triton.kernels.common import at_least, kernel, store_moments, tile_and_part
from nas.engine.backends.triton.kernels.strips import (
    apart,
    form_at,
    lanes_of,
    load_line,
    on_line,
    over_lanes,
    side_of,
    store_line,
    strip_at,
    together,
)


@kernel
def pool_forward(
    values, sums,
    tile_form, tile_parts, row_source, row_target, row_notes, row_moments,
    tiles, images, height, width,
    FORMS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A max pool notes each output's chosen tap, for the backward pass."""
    tile, part = tile_and_part(tiles)
    form = tl.where(part < tl.load(tile_parts + tile), tl.load(tile_form + tile), -1)
    rows = tile * ROWS + side_of(ROWS)
    source, target = values + tl.load(row_source + rows), values + tl.load(row_target + rows)
    notes, moments = values + tl.load(row_notes + rows), tl.load(row_moments + rows)
    zero = tl.zeros((ROWS, LANES), sums.dtype.element_ty)
    for index in tl.static_range(len(FORMS)):
        if form == index:
            count, mean, squares = _walk_forward(
                source, target, notes, zero, part, images, height, width, form_at(FORMS, index)
            )
            store_moments(sums, moments, part, count, mean, squares)


@kernel
def pool_backward(
    values, gradients, sums,
    tile_form, tile_parts, row_output, row_notes, row_target,
    tiles, images, height, width,
    FORMS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each input pixel gathers from the outputs whose windows hold it."""
    tile, part = tile_and_part(tiles)
    form = tl.where(part < tl.load(tile_parts + tile), tl.load(tile_form + tile), -1)
    rows = tile * ROWS + side_of(ROWS)
    output, target = gradients + tl.load(row_output + rows), gradients + tl.load(row_target + rows)
    notes, zero = values + tl.load(row_notes + rows), tl.zeros((ROWS, LANES), sums.dtype.element_ty)
    for index in tl.static_range(len(FORMS)):
        if form == index:
            _walk_backward(output, notes, target, zero, part, images, height, width, form_at(FORMS, index))


@triton.jit
def _walk_forward(source, target, notes, zero, part, images, height, width, FORM: tl.constexpr):
    STEP: tl.constexpr = FORM.step
    WIDE: tl.constexpr = FORM.wide
    CARRIED: tl.constexpr = FORM.size - STEP
    OUTSIDE: tl.constexpr = -float("inf") if FORM.pool == "max" else 0.0
    image, _, first = lanes_of(part, images, 1, WIDE, zero.shape[1])
    given = strip_at(image, 0, STEP * first - FORM.reach, 1, images, height, width, STEP * (WIDE - 1) + FORM.size)
    made = strip_at(image, 0, first, 1, images, tl.cdiv(height, STEP), tl.cdiv(width, STEP), WIDE)
    # The sums are about the thread's first result, so that they do not cancel when the mean is large.
    pivot, plain, squares = zero, zero, zero

    earlier = _lines(source, given, -FORM.reach, OUTSIDE, zero.dtype, CARRIED)
    for line in range(made.lines):
        window = earlier + _lines(source, given, STEP * line - FORM.reach + CARRIED, OUTSIDE, zero.dtype, STEP)
        results, chosen = (), ()
        for out in tl.static_range(WIDE):
            if FORM.pool == "max":
                result, tap = _greatest(window, STEP * out, zero)
                chosen += (tap,)
            else:
                result = (
                    _total(window, STEP * out, zero)
                    * _share(line, height, zero, FORM)
                    * _share(first + out, width, zero, FORM)
                )
            results += (result,)
        stored = tl.where(made.inside, together(results), 0).to(target.dtype.element_ty)
        store_line(target, made, line, stored)
        if FORM.pool == "max":
            store_line(notes, made, line, together(chosen))
        pivot = tl.where(line == 0, apart(stored)[0].to(zero.dtype), pivot)
        deviations = tl.where(made.inside, stored.to(zero.dtype) - pivot, 0)
        plain += tl.sum(deviations, axis=0)
        squares += tl.sum(deviations * deviations, axis=0)
        earlier = window[STEP:]

    count = zero + tl.minimum(tl.maximum(tl.cdiv(width, STEP) - first, 0), WIDE) * made.lines
    shift, whole = plain / tl.maximum(count, 1), over_lanes(count)
    mean = over_lanes(count * pivot + plain) / whole
    gap = pivot - mean + shift
    return whole, mean, over_lanes(squares - shift * plain + count * gap * gap)


@triton.jit
def _lines(rows, strip, top, OUTSIDE: tl.constexpr, dtype: tl.constexpr, COUNT: tl.constexpr):
    lines = ()
    for later in tl.static_range(COUNT):
        lines += (apart(load_line(rows, on_line(strip, top + later), top + later, OUTSIDE).to(dtype)),)
    return lines


@triton.jit
def _greatest(window, LEFT: tl.constexpr, zero):
    """As in PyTorch, the first of equal values wins, and NaN passes."""
    best, tap = window[0][LEFT], zero
    for i in tl.static_range(len(window)):
        for j in tl.static_range(len(window)):
            if i + j > 0:
                tap = tl.where(window[i][LEFT + j] > best, i * len(window) + j, tap)
                best = at_least(window[i][LEFT + j], best)
    return best, tap


@triton.jit
def _total(window, LEFT: tl.constexpr, zero):
    """Column by column, so that neighbouring outputs share those sums."""
    total = zero
    for j in tl.static_range(len(window)):
        column = window[0][LEFT + j]
        for i in tl.static_range(1, len(window)):
            column += window[i][LEFT + j]
        total += column
    return total


@triton.jit
def _share(out, side, zero, FORM: tl.constexpr):
    """One over the number of pixels that an output's window covers along one side."""
    start = FORM.step * out - FORM.reach
    return 1 / tl.maximum(tl.minimum(start + FORM.size, side) - tl.maximum(start, 0), 1).to(zero.dtype)


@triton.jit
def _walk_backward(output, notes, target, zero, part, images, height, width, FORM: tl.constexpr):
    STEP: tl.constexpr = FORM.step
    BEHIND: tl.constexpr = FORM.behind
    AROUND: tl.constexpr = BEHIND + FORM.ahead
    image, _, first = lanes_of(part, images, 1, FORM.wide, zero.shape[1])
    given = strip_at(image, 0, STEP * first, 1, images, height, width, STEP * FORM.wide)
    made = strip_at(
        image, 0, first - BEHIND, 1, images, tl.cdiv(height, STEP), tl.cdiv(width, STEP), FORM.wide + AROUND
    )

    earlier = ()
    for line_above in tl.static_range(-BEHIND, AROUND - BEHIND):
        earlier += (_offers(output, notes, made, line_above, first - BEHIND, height, width, zero, FORM),)
    for line in range(made.lines):
        window = earlier + (_offers(output, notes, made, line + FORM.ahead, first - BEHIND, height, width, zero, FORM),)  # noqa: RUF005
        for down in tl.static_range(STEP):
            totals = ()
            for pixel in tl.static_range(STEP * FORM.wide):
                totals += (_gathered(window, down, pixel, zero, FORM),)
            store_line(target, on_line(given, STEP * line + down), STEP * line + down, together(totals))
        earlier = window[1:]


@triton.jit
def _offers(output, notes, strip, line, left, height, width, zero, FORM: tl.constexpr):
    """For each output of a line: the gradient that it gives to a tap, and the chosen tap."""
    there = on_line(strip, line)
    gradient, offers = apart(load_line(output, there, line).to(zero.dtype)), ()
    if FORM.pool == "max":
        chosen = apart(load_line(notes, there, line).to(zero.dtype))
    for out in tl.static_range(len(gradient)):
        if FORM.pool == "max":
            offers += ((gradient[out], chosen[out]),)
        else:
            offers += (
                (gradient[out] * _share(line, height, zero, FORM) * _share(left + out, width, zero, FORM), zero),
            )
    return offers


@triton.jit
def _gathered(window, DOWN: tl.constexpr, PIXEL: tl.constexpr, zero, FORM: tl.constexpr):
    SIZE: tl.constexpr = FORM.size
    STEP: tl.constexpr = FORM.step
    total = zero
    for i in tl.static_range((DOWN + FORM.reach) % STEP, SIZE, STEP):
        for j in tl.static_range((PIXEL + FORM.reach) % STEP, SIZE, STEP):
            line = window[FORM.behind + (DOWN + FORM.reach - i) // STEP]
            gradient, chosen = line[FORM.behind + (PIXEL + FORM.reach - j) // STEP]
            total += tl.where(chosen == i * SIZE + j, gradient, 0) if FORM.pool == "max" else gradient
    return total
