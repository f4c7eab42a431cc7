"""The tables that tell each program of a launch what to do.

A tile has `ROWS` rows, and each row a list of reads. A field `x` of a tile, a row or a read becomes the
kernel's argument `tile_x`, `row_x` or `read_x`. Short tiles and short lists are filled up with -1.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nas.engine.backends.triton.tiles import Tiles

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
    """The rows with the most reads go together, and first, so that no long program starts last."""
    alike: dict[tuple, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: -len(row.reads)):
        alike[*row.shared.values()].append(row)
    height = tiles.rows_for(max(map(len, alike.values())))
    groups = [group[start : start + height] for group in alike.values() for start in range(0, len(group), height)]
    return table_of(groups, height, read_fields)


def table_of(tiles: Sequence[Sequence[Row]], height: int, read_fields: Sequence[str] = ()) -> Table:
    """A field that a read leaves out is -1."""
    padded = [[*tile, *[Row({})] * (height - len(tile))] for tile in tiles]
    first = tiles[0][0]
    arrays = {f"tile_{name}": np.array([tile[0].shared[name] for tile in tiles], np.int32) for name in first.shared}
    arrays |= _columns("row", first.fields, [row.fields for tile in padded for row in tile])
    if read_fields:
        depths = [max(len(row.reads) for row in tile) for tile in tiles]
        reads = [
            row.reads[index] if index < len(row.reads) else {}
            for tile, depth in zip(padded, depths, strict=True)
            for index in range(depth)
            for row in tile
        ]
        arrays |= {
            "tile_reads": np.cumsum([0, *depths], dtype=np.int32),
            **_columns("read", read_fields, reads or [{}]),
        }
    return Table(len(tiles), height, arrays)


def _columns(prefix: str, names: Iterable[str], entries: Sequence[Fields]) -> dict[str, np.ndarray]:
    # In 64 bits, since offsets pass 2³¹ at ImageNet's batch sizes.
    return {f"{prefix}_{name}": np.array([entry.get(name, -1) for entry in entries], np.int64) for name in names}
