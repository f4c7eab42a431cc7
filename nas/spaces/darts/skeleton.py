"""Stem, cells and classifier: what the supernet and the derived network have in common."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from nas.layers.blocks import FactorizedReduce, ReluConvNorm
from nas.ops import OpContext
from nas.ops.plan import ArgumentOf, Branch, Engine, Fusible, FusibleNetwork, Sink, State
from nas.ops.structure import factorized_reduce, pointwise

STEM_MULTIPLIER = 3
# A cell's states are its two inputs, the two preprocessed inputs, and then its nodes.
INPUTS = 2  # a genotype's node n is state n + INPUTS
FIRST_NODE = 2 * INPUTS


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


class Cell(Fusible):
    """Brings its two inputs to one size and width. Subclasses add the nodes."""

    def __init__(self, slot: Slot, context: OpContext) -> None:
        super().__init__()
        self.slot = slot
        (older, newer), channels = slot.input_channels, slot.channels
        first = FactorizedReduce(older, channels) if slot.after_reduction else _pointwise(older, channels)
        self.pre0 = ReluConvNorm(first, context.norm(channels))
        self.pre1 = ReluConvNorm(_pointwise(newer, channels), context.norm(channels))

    def states(self, nodes: int) -> list[State]:
        """Those of its plan, with the branches that leave the inputs."""
        first = factorized_reduce(self.pre0) if self.slot.after_reduction else pointwise(self.pre0)
        inputs = [
            State(stage.in_channels, [Branch(block, (stage,), [Sink(INPUTS + index)], stage.in_channels)])
            for index, (block, stage) in enumerate([(self.pre0, first), (self.pre1, pointwise(self.pre1))])
        ]
        strides = [1] * INPUTS + [self.slot.stride(0)] * nodes
        return [*inputs, *(State(self.slot.channels, stride=stride) for stride in strides)]


class Stem(nn.Module):
    """Gives the first cell its two inputs."""

    def __init__(self, sizes: Dimensions, searching: bool) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
            conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            return [conv, nn.BatchNorm2d(outputs, track_running_stats=not searching)]

        large = sizes.stem == "large"
        self.channels = width = sizes.channels * (1 if large and not searching else STEM_MULTIPLIER)
        if large:
            first = [*block(sizes.image_channels, width // 2, 2), nn.ReLU(), *block(width // 2, width, 2)]
        else:
            first = block(sizes.image_channels, width, 2 if sizes.stem == "medium" else 1)
        self.first = nn.Sequential(*first)
        self.second = nn.Sequential(nn.ReLU(), *block(width, width, 2)) if large else nn.Identity()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        older = self.first(images)
        return older, self.second(older)


def slots(sizes: Dimensions, stem_channels: int, normal_outputs: int, reduce_outputs: int) -> Iterator[Slot]:
    """Each cell's place, given how many nodes the two kinds of cell concatenate."""
    inputs, channels, after_reduction = ((stem_channels, stem_channels), sizes.channels, sizes.stem == "large")
    for index in range(sizes.cells):
        reduction = index in (sizes.cells // 3, 2 * sizes.cells // 3)
        channels *= 2 if reduction else 1
        yield Slot(inputs, channels, reduction, after_reduction)
        inputs = inputs[1], channels * (reduce_outputs if reduction else normal_outputs)
        after_reduction = reduction


class CellNetwork(FusibleNetwork):
    stem: Stem
    cells: nn.ModuleList
    classifier: nn.Linear

    def cell_outputs(self, images: Tensor, engine: Engine, argument_of: ArgumentOf) -> Iterator[Tensor]:
        older, newer = self.stem(images)
        for cell in self.cells:
            older, newer = newer, engine(cell, older, newer, argument_of(cell))
            yield newer

    def logits(self, images: Tensor, engine: Engine, argument_of: ArgumentOf) -> Tensor:
        older, newer = self.stem(images)
        for cell in self.cells:
            older, newer = newer, engine(cell, older, newer, argument_of(cell))
        return self.classify(newer)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(features.mean(dim=(2, 3)))


def _pointwise(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, bias=False)
