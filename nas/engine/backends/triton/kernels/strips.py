"""The strips that `forms.py` describes.

A line of a strip is a tensor of (pixels, rows, lanes), in which each thread has all the pixels of its lane. For the
window's arithmetic it is taken `apart`, into a tuple with a register for each pixel. Lines are loaded and stored
whole, since the time that Triton takes to compile grows steeply with the number of loads.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Strip(NamedTuple):
    columns: Any  # of its pixels, from the start of their line of the image
    inside: Any  # whether the image has each of them
    top: Any  # the start of its first line
    down: Any  # from there to the start of the next
    lines: Any


@triton.constexpr_function
def _halvings(count: int) -> int:
    return (count - 1).bit_length()


@triton.constexpr_function
def form_at(forms: Any, index: int) -> Any:
    """As a constant, which `forms[index]` is not in Triton 3.6."""
    return forms[index]


@triton.jit
def side_of(ROWS: tl.constexpr):
    """A tile's rows. A single one is a scalar, and so is all that is looked up with it."""
    return 0 if ROWS == 1 else tl.arange(0, ROWS)[:, None]


@triton.jit
def over_lanes(x):
    return tl.sum(x) if x.shape[0] == 1 else tl.sum(x, axis=1, keep_dims=True)


@triton.jit
def store_over_lanes(first, terms):
    """Stores each term's sum, one after another. Every exchange among the threads halves the terms that each holds."""
    lane = tl.broadcast_to(tl.arange(0, terms[0].shape[1])[None, :], terms[0].shape)
    COUNT: tl.constexpr = len(terms)
    for level in tl.static_range(_halvings(lane.shape[1])):
        is_upper, halved = (lane & (1 << level)) != 0, ()
        for pair in tl.static_range(0, len(terms), 2):
            lower, upper = terms[pair], terms[pair + 1 if pair + 1 < len(terms) else pair]
            given = tl.gather(tl.where(is_upper, lower, upper), lane ^ (1 << level), axis=1)
            halved += (tl.where(is_upper, upper, lower) + given,)
        terms = halved
    for some in tl.static_range(len(terms)):
        place = some * lane.shape[1] + lane
        tl.store(first + place, terms[some], mask=place < COUNT)


@triton.jit
def lanes_of(part, images, phases, WIDE: tl.constexpr, LANES: tl.constexpr):
    """Each thread's image, its phase along x, and its first output among those of that phase."""
    lane = (part * LANES + tl.arange(0, LANES))[None, :]
    strip = lane // images
    return lane % images, strip % phases, strip // phases * WIDE


@triton.jit
def strip_at(image, y, left, gap, images, height, width, PIXELS: tl.constexpr):
    pixel = tl.arange(0, 1 << _halvings(PIXELS))[:, None, None]
    x = left[None] + pixel * gap
    inside = (pixel < PIXELS) & (x >= 0) & (x < width)
    lines = (height - y + gap - 1) // gap
    # Without the hint, Triton 3.6 spreads its threads over the pixels. No load becomes a vector, since none is aligned.
    columns = tl.max_contiguous(x * images + image[None], (1, 1, 2))
    return Strip(columns, inside, y * width * images, gap * width * images, lines)


@triton.jit
def has_line(strip, line):
    return tl.cast(line, tl.int32).to(tl.uint32, bitcast=True) < strip.lines.to(tl.uint32, bitcast=True)


@triton.jit
def on_line(strip, line):
    """The strip, for a line that may lie above or below the image."""
    return Strip(strip.columns, strip.inside & has_line(strip, line), strip.top, strip.down, strip.lines)


@triton.jit
def load_line(rows, strip, line, OUTSIDE: tl.constexpr = 0):
    return tl.load(rows + (strip.top + line * strip.down) + strip.columns, mask=strip.inside, other=OUTSIDE)


@triton.jit
def store_line(rows, strip, line, pixels):
    tl.store(rows + (strip.top + line * strip.down) + strip.columns, pixels, mask=strip.inside)


@triton.jit
def apart(line):
    groups = (tl.permute(line, 1, 2, 0),)
    for _ in tl.static_range(_halvings(line.shape[0])):
        evens, odds = (), ()
        for index in tl.static_range(len(groups)):
            even, odd = tl.split(groups[index].reshape(line.shape[1], line.shape[2], groups[index].shape[2] // 2, 2))
            evens += (even,)
            odds += (odd,)
        groups = evens + odds
    pixels = ()
    for index in tl.static_range(len(groups)):
        pixels += (groups[index].reshape(line.shape[1], line.shape[2]),)
    return pixels


@triton.jit
def together(pixels):
    """Of one, two or four."""
    if len(pixels) == 1:
        joined = pixels[0]
    elif len(pixels) == 2:
        joined = tl.join(pixels[0], pixels[1])
    else:
        joined = tl.join(tl.join(pixels[0], pixels[2]), tl.join(pixels[1], pixels[3]))
    return tl.permute(joined.reshape(pixels[0].shape[0], pixels[0].shape[1], len(pixels)), 2, 0, 1)


@triton.jit
def filled(value, LINES: tl.constexpr, PIXELS: tl.constexpr):
    line, lines = (), ()
    for _ in tl.static_range(PIXELS):
        line += (value,)
    for _ in tl.static_range(LINES):
        lines += (line,)
    return lines
