"""How much one program takes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

WIDEST_BLOCK = 32  # that every card takes in every type


@dataclass(frozen=True)
class Tiles:
    rows: int  # with 4, a thread has four pixels of each row, and shares each weight and each mask four ways
    span: int  # columns
    blocks: tuple[int, ...]  # sides of the products' matrices; cuBLAS takes wider stages
    product_area: int  # elements that a product takes at a time
    shrink: bool = False  # to the work at hand; on a card each size would be another compilation

    def rows_for(self, count: int) -> int:
        return min(self.rows, _power_of_two(count)) if self.shrink else self.rows

    def span_for(self, columns: int) -> int:
        return min(self.span, max(_power_of_two(columns), 16)) if self.shrink else self.span

    def spans(self, columns: int) -> int:
        return -(-columns // self.span_for(columns))


# The interpreter's time goes by the number of programs, not by their size.
INTERPRETER_TILES = Tiles(rows=128, span=2048, blocks=(64,), product_area=2**17, shrink=True)


_pretended: list[int] = []


def tiles_for(device: torch.device, dtype: torch.dtype) -> Tiles:
    if _pretended:
        return card_tiles(_pretended[-1], dtype)
    if device.type != "cuda":
        return INTERPRETER_TILES
    major, minor = torch.cuda.get_device_capability(device)
    return card_tiles(10 * major + minor, dtype)


@contextmanager
def as_on_card(capability: int) -> Iterator[None]:
    """Gives any device this card's tiles."""
    _pretended.append(capability)
    try:
        yield
    finally:
        _pretended.pop()


def card_tiles(capability: int, dtype: torch.dtype) -> Tiles:
    """`capability` is 90 for sm_90. Triton uses tensor cores from sm_80; without them, wide blocks spill."""
    if capability >= 80 and dtype.itemsize == 2:
        return Tiles(rows=4, span=512, blocks=(16, 64), product_area=2048)
    return Tiles(rows=4, span=512, blocks=(16, WIDEST_BLOCK), product_area=1024)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
