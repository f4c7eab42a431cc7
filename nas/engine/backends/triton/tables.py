"""The tables that tell each program of a launch what to do.

A tile has `ROWS` rows, and each row a list of reads. A field `x` of a tile, a row or a read becomes the
kernel's argument `tile_x`, `row_x` or `read_x`. A field that is left out is -1.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.tiles import Tiles

ELSEWHERE = 2**48  # is added to an offset into a kernel's second buffer of rows

# These take 64 bits, since they pass 2³¹ at ImageNet's batch sizes.
_OFFSETS = "source", "target", "result", "filtered", "sink", "output", "notes", "sums", "moments"
_ALIGNMENT = 16  # bytes. Triton compiles a kernel again for an argument that has less

Fields = dict[str, int]


class Row(NamedTuple):
    fields: Fields
    reads: Sequence[Fields] = ()
    shared: Fields = {}  # noqa: RUF012  (the tile's fields: only rows that agree in them share one)


class Table(NamedTuple):
    tiles: int
    rows: int  # in each tile
    arrays: dict[str, np.ndarray]

    def distinct(self, *names: str) -> int:
        """How many different places these arrays name."""
        places = np.unique(np.concatenate([self.arrays[name] for name in names]))
        return int((places >= 0).sum())


def tiled(rows: Iterable[Row], tiles: Tiles, read_fields: Sequence[str] = ()) -> Table:
    """A short tile repeats its last row. Those with the most reads go first, so that no long program starts last."""
    alike: dict[tuple, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: -len(row.reads)):
        alike[len(row.reads), *row.shared.values()].append(row)
    height = tiles.fitted(tiles.rows, max(map(len, alike.values())))
    groups = [group[start : start + height] for group in alike.values() for start in range(0, len(group), height)]
    return table_of([group + group[-1:] * (height - len(group)) for group in groups], height, read_fields)


def table_of(tiles: Sequence[Sequence[Row]], height: int, read_fields: Sequence[str] = ()) -> Table:
    """A short tile is filled up with -1. A tile's rows have equally many reads."""
    padded = [[*tile, *[Row({})] * (height - len(tile))] for tile in tiles]
    first = tiles[0][0]
    arrays = columns_of("tile", first.shared, [tile[0].shared for tile in tiles])
    arrays |= columns_of("row", first.fields, [row.fields for tile in padded for row in tile])
    if read_fields:
        reads = [
            read
            for tile in tiles
            for side_by_side in zip(*(row.reads for row in tile), strict=True)
            for read in side_by_side
        ]
        arrays["tile_reads"] = np.cumsum([0, *(len(tile[0].reads) for tile in tiles)], dtype=np.int32)
        arrays |= columns_of("read", read_fields, reads or [{}])
    return Table(len(tiles), height, arrays)


def columns_of(prefix: str, names: Iterable[str], entries: Sequence[Fields]) -> dict[str, np.ndarray]:
    return {
        f"{prefix}_{name}": np.array([own.get(name, -1) for own in entries], np.int64 if name in _OFFSETS else np.int32)
        for name in names
    }


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """As views of one buffer, since each copy to a card waits for it."""
    starts = [0, *accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
    joined = torch.zeros(starts[-1], dtype=torch.uint8)
    for start, array in zip(starts, arrays, strict=False):
        joined.numpy()[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    joined = joined.to(device)
    return [
        joined[start : start + array.nbytes].view(getattr(torch, array.dtype.name))
        for start, array in zip(starts, arrays, strict=False)
    ]
