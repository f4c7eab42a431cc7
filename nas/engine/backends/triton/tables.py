"""The tables that tell each program of a launch what to do.

A tile has `ROWS` rows, and each row a list of reads. A field `x` of a tile, a row or a read becomes the
kernel's argument `tile_x`, `row_x` or `read_x`. A field that is left out is -1.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.tiles import Tiles

ELSEWHERE = 2**48  # is added to an offset into a kernel's second buffer of rows

# These take 64 bits, since they pass 2³¹ at ImageNet's batch sizes.
_OFFSETS = "source", "target", "result", "filtered", "sink", "output", "notes", "sums", "moments"
_ALIGNMENT = 16  # bytes. Triton compiles a kernel again for an argument that has less

Fields = dict[str, Any]  # each is an array with an entry for every row, or one number for them all


class Band(NamedTuple):
    """Some rows. Each entry of `reads` gives every row a read, or else the rows that its field `row` lists."""

    size: int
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


def tiled(bands: Sequence[Band], tiles: Tiles, read_fields: Sequence[str] = ()) -> Table:
    """A short tile repeats its last row. Those with the most reads go first, so that no long program starts last."""
    starts = list(accumulate((band.size for band in bands), initial=0))
    reads = [
        (start + read.get("row", np.arange(band.size)), read)
        for start, band in zip(starts, bands, strict=False)
        for read in band.reads
    ]
    owners = np.concatenate([np.zeros(0, np.int64), *(rows for rows, _ in reads)])
    counts = np.bincount(owners, minlength=starts[-1])
    shared = joined(bands[0].shared, [(band.size, band.shared) for band in bands])

    kinds = np.stack([*shared.values(), -counts])
    order = np.lexsort(kinds)
    alike = np.split(order, 1 + np.flatnonzero(np.diff(kinds[:, order]).any(axis=0)))
    height = tiles.fitted(tiles.rows, max(map(len, alike)))
    filled = [np.append(rows, rows[-1:].repeat(-len(rows) % height)) for rows in alike]
    grid = np.concatenate(filled).reshape(-1, height)

    fields = joined(bands[0].fields, [(band.size, band.fields) for band in bands])
    arrays = named("tile", shared, grid[:, 0]) | named("row", fields, grid)
    if read_fields:
        arrays["tile_reads"] = bounds = np.cumsum([0, *counts[grid[:, 0]]], dtype=np.int32)
        tile = np.repeat(np.arange(len(grid)), np.diff(bounds))
        places = (counts.cumsum() - counts)[grid[tile]] + (np.arange(len(tile)) - bounds[tile])[:, None]
        entries = joined(read_fields, [*((len(rows), read) for rows, read in reads), (1, {})])
        arrays |= named("read", entries, owners.argsort(kind="stable")[places] if reads else [0])
    return Table(len(grid), height, arrays)


def table_of(tiles: Sequence[Fields], height: int, rows: Sequence[Fields] = ()) -> Table:
    """From each tile's own fields, and the arrays of its rows, which are filled up with -1."""
    names = dict.fromkeys(chain.from_iterable(tiles))
    arrays = named("tile", {name: [tile.get(name, -1) for tile in tiles] for name in names})
    for name in rows[0] if rows else ():
        padded = np.full((len(tiles), height), -1)
        for line, fields in zip(padded, rows, strict=True):
            line[: len(fields[name])] = fields[name]
        arrays |= named("row", {name: padded})
    return Table(len(tiles), height, arrays)


def joined(names: Iterable[str], parts: Sequence[tuple[int, Fields]]) -> Fields:
    """The fields of several parts, each with its number of rows, one after another."""
    return {name: np.concatenate([np.full(size, fields.get(name, -1)) for size, fields in parts]) for name in names}


def named(prefix: str, fields: Fields, chosen: Any = slice(None)) -> dict[str, np.ndarray]:
    return {
        f"{prefix}_{name}": np.asarray(values, np.int64 if name in _OFFSETS else np.int32)[chosen].flatten()
        for name, values in fields.items()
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
