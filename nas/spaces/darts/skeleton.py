"""Stem, cells and classifier: what the supernet and the derived network have in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nas.layers.blocks import FactorizedReduce, ReluConvNorm
from nas.ops import OpContext

STEM_MULTIPLIER = 3


@dataclass(frozen=True)
class Dimensions:
    """A cell network's outer measures."""

    channels: int
    cells: int
    stem: str  # small, medium or large
    classes: int
    image_channels: int = 3
    circular_layout: str = "even"


@dataclass(frozen=True)
class Slot:
    """One cell's place in the network."""

    input_channels: tuple[int, int]
    channels: int
    reduction: bool
    after_reduction: bool

    def stride(self, source: int) -> int:
        return 2 if self.reduction and source < 2 else 1


class Cell(nn.Module):
    """Brings its two inputs to one size and width. Subclasses add the nodes."""

    def __init__(self, slot: Slot, context: OpContext) -> None:
        super().__init__()
        self.slot = slot
        (older, newer), channels = slot.input_channels, slot.channels
        first = FactorizedReduce(older, channels) if slot.after_reduction else _pointwise(older, channels)
        self.pre0 = ReluConvNorm(first, context.norm(channels))
        self.pre1 = ReluConvNorm(_pointwise(newer, channels), context.norm(channels))


# Computes a cell from its two inputs and its own argument (mixing weights, or drop-path's factors).
Engine = Callable[[Any, Tensor, Tensor, Any], Tensor]


def plain_engine(cell: Cell, older: Tensor, newer: Tensor, argument: Any) -> Tensor:
    return cell(older, newer, argument)


class Stem(nn.Module):
    """Gives the first cell its two inputs."""

    def __init__(self, layout: Dimensions, searching: bool) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
            conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            return [conv, nn.BatchNorm2d(outputs, track_running_stats=not searching)]

        large = layout.stem == "large"
        self.channels = width = layout.channels * (1 if large and not searching else STEM_MULTIPLIER)
        if large:
            first = [*block(layout.image_channels, width // 2, 2), nn.ReLU(), *block(width // 2, width, 2)]
        else:
            first = block(layout.image_channels, width, 2 if layout.stem == "medium" else 1)
        self.first = nn.Sequential(*first)
        self.second = nn.Sequential(nn.ReLU(), *block(width, width, 2)) if large else nn.Identity()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        older = self.first(images)
        return older, self.second(older)


def slots(layout: Dimensions, stem_channels: int, normal_outputs: int, reduce_outputs: int) -> Iterator[Slot]:
    """Each cell's place, given how many nodes the two kinds of cell concatenate."""
    inputs, channels, after_reduction = ((stem_channels, stem_channels), layout.channels, layout.stem == "large")
    for index in range(layout.cells):
        reduction = index in (layout.cells // 3, 2 * layout.cells // 3)
        channels *= 2 if reduction else 1
        yield Slot(inputs, channels, reduction, after_reduction)
        inputs = inputs[1], channels * (reduce_outputs if reduction else normal_outputs)
        after_reduction = reduction


class CellNetwork(nn.Module):
    stem: Stem
    cells: nn.ModuleList
    classifier: nn.Linear

    def cell_outputs(self, images: Tensor, engine: Engine, argument: Callable[[Any], Any]) -> Iterator[Tensor]:
        older, newer = self.stem(images)
        for cell in self.cells:
            older, newer = newer, engine(cell, older, newer, argument(cell))
            yield newer

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(features.mean(dim=(2, 3)))


def _pointwise(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, bias=False)
