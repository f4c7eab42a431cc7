"""Weighted sums of rows: mixing by α and β, drop-path and the channel shuffle, in both directions."""

import triton.language as tl

from nas.engine.backends.triton.kernels.common import kept, kernel, look_up, tile_and_span, whole_rows


@kernel
def mix_rows(
    rows_of, values, mix, keep, gains, offsets, means, slopes, intercepts,
    tile_reads, row_target, row_through, read_source, read_gain, read_offset, read_weight, read_keep,
    columns, pixels,
    DROPPING: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Each row of `rows_of` gathers Σ weight·keep·(gain·source + offset) over its reads.

    Going backward, a BN's result also gets what flows through the statistics of the channel `row_through`.
    """
    tile, span, _ = tile_and_span(columns, SPAN)
    rows, column = tl.arange(0, ROWS), span * SPAN + tl.arange(0, SPAN)
    target, through = tl.load(row_target + tile * ROWS + rows), tl.load(row_through + tile * ROWS + rows)
    targets, owned = whole_rows(target, column, columns)
    y = tl.load(values + targets, mask=owned & (through >= 0)[:, None], other=0).to(gains.dtype.element_ty)
    centred = y - look_up(means, through, 0)[:, None]
    total = look_up(slopes, through, 0)[:, None] * centred + look_up(intercepts, through, 0)[:, None]

    for read in range(tl.load(tile_reads + tile), tl.load(tile_reads + tile + 1)):
        entries = read * ROWS + rows
        weight = look_up(mix, tl.load(read_weight + entries), 1)
        gain = weight * look_up(gains, tl.load(read_gain + entries), 1)
        offset = weight * look_up(offsets, tl.load(read_offset + entries), 0)
        places, mask = whole_rows(tl.load(read_source + entries), column, columns)
        term = gain[:, None] * tl.load(rows_of + places, mask=mask, other=0).to(total.dtype) + offset[:, None]
        if DROPPING:
            term *= kept(keep, tl.load(read_keep + entries), column, columns, pixels)
        total += term
    tl.store(rows_of + targets, total, mask=owned)
