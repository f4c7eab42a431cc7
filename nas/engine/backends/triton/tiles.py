"""How much one program takes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

WIDEST_BLOCK = 32  # that every card takes in every type


@dataclass(frozen=True)
class Tiles:
    blocks: tuple[int, int]  # sides of the products' tiles of a matrix. Wider stages take several
    area: int  # of the tile of results that a product holds at a time
    rows: int = 1  # outside the products. So a program is one warp, which shares its look-ups and needs no barrier
    span: int = 1024  # columns
    lanes: int = 32  # strips, for the windows
    parts: int = 128  # of a sum that are joined at a time
    weights: int = 64  # whose gradients' parts one program adds up
    shrink: bool = False  # to the work at hand; on a card each size would be another compilation

    def fitted(self, size: int, needed: int, least: int = 1) -> int:
        return min(size, max(1 << (needed - 1).bit_length(), least)) if self.shrink else size

    def span_for(self, columns: int) -> int:
        return self.fitted(self.span, columns, 32)

    def step_for(self, side: int, columns: int) -> int:
        """The columns that a product takes at a time."""
        return min(self.area // side, self.span_for(columns))

    def side_for(self, outputs: int) -> int:
        narrow, wide = self.blocks
        return narrow if outputs <= 2 * narrow else wide


# The interpreter's time goes by the number of programs, not by their size.
INTERPRETER_TILES = Tiles((64, 64), 2**18, rows=128, span=4096, lanes=1024, weights=4096, shrink=True)


_pretended: list[tuple[int, dict[str, int]]] = []


def tiles_for(device: torch.device, dtype: torch.dtype) -> Tiles:
    if _pretended:
        capability, changes = _pretended[-1]
        return replace(card_tiles(capability, dtype), **changes)  # type: ignore[arg-type]
    if device.type != "cuda":
        return INTERPRETER_TILES
    major, minor = torch.cuda.get_device_capability(device)
    return card_tiles(10 * major + minor, dtype)


@contextmanager
def as_on_card(capability: int, **changes: int) -> Iterator[None]:
    """Gives any device this card's tiles."""
    _pretended.append((capability, changes))
    try:
        yield
    finally:
        _pretended.pop()


def card_tiles(capability: int, dtype: torch.dtype) -> Tiles:
    """`capability` is 90 for sm_90. Triton uses tensor cores from sm_80; without them, large tiles spill."""
    if capability >= 80 and dtype.itemsize == 2:
        return Tiles(blocks=(16, 64), area=8192)
    return Tiles(blocks=(16, WIDEST_BLOCK), area=2048)
