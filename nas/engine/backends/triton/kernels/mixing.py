"""Weighted sums of rows: mixing by α and β, drop-path and the channel shuffle, in both directions."""

import triton.language as tl

from nas.engine.backends.triton.kernels.common import aligned, kept, kernel, locate, look_up, tile_and_part, within


@kernel
def mix_rows(
    rows_of, elsewhere, values, mix, keep, gains, offsets, means, slopes, intercepts,
    tile_reads, row_target, row_through, read_source, read_gain, read_offset, read_weight, read_keep,
    tiles, columns, images, keep_pitch,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Each row of `rows_of` gathers Σ weight·keep·(gain·source + offset) over its reads.

    Going backward, a BN's result also gets what flows through the statistics of the channel `row_through`.
    """
    tile, span = tile_and_part(tiles)
    side, column = tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    target, through = tl.load(row_target + tile * ROWS + side), tl.load(row_through + tile * ROWS + side)
    targets, mask = aligned(target)[:, None] + column[None, :], within(column, columns)
    total, constant = tl.zeros((ROWS, SPAN), gains.dtype.element_ty), look_up(intercepts, through, 0)
    if tl.max(through) >= 0:
        y = tl.load(values + targets, mask=mask & (through >= 0)[:, None], other=0).to(total.dtype)
        total = look_up(slopes, through, 0)[:, None] * (y - look_up(means, through, 0)[:, None])

    for read in range(tl.load(tile_reads + tile), tl.load(tile_reads + tile + 1)):
        entries = read * ROWS + side
        source = locate(rows_of, elsewhere, tl.load(read_source + entries))
        x = tl.load(source[:, None] + column[None, :], mask=mask).to(total.dtype)
        weight, dropped = look_up(mix, tl.load(read_weight + entries), 1), tl.load(read_keep + entries)
        gain = weight * look_up(gains, tl.load(read_gain + entries), 1)
        offset = weight * look_up(offsets, tl.load(read_offset + entries), 0)
        if tl.max(dropped) >= 0:
            x = (gain[:, None] * x + offset[:, None]) * kept(keep, dropped, span * SPAN, images, keep_pitch, SPAN)
            gain, offset = tl.full(gain.shape, 1, gain.dtype), tl.zeros_like(offset)
        total += gain[:, None] * x
        constant += offset
    tl.store(rows_of + targets, total + constant[:, None], mask=mask)


@kernel
def add_parts(
    sums, weight_gradient, tile_sums, tile_pitch, tile_parts, row_place, ROWS: tl.constexpr, STEP: tl.constexpr
):
    """A row is one weight, whose gradient other kernels have left in parts that lie `tile_pitch` apart."""
    tile, side = tl.program_id(0), tl.arange(0, ROWS)
    place, parts, pitch = (
        tl.load(row_place + tile * ROWS + side),
        tl.load(tile_parts + tile),
        tl.load(tile_pitch + tile),
    )
    first, total = sums + tl.load(tile_sums + tile) + side[None, :], tl.zeros((STEP, ROWS), sums.dtype.element_ty)
    for done in range(0, parts, STEP):
        part = (done + tl.arange(0, STEP))[:, None]
        total += tl.load(first + part * pitch, mask=(part < parts) & (place >= 0)[None, :], other=0)
    tl.store(weight_gradient + place, tl.sum(total, axis=0), mask=place >= 0)
