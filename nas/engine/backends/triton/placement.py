"""Where a cell's rows, statistics and matrices lie, for one shape of input, and in what order they are made."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from nas.engine.backends.triton.tiles import Tiles
from nas.engine.backends.triton.vector import ZERO, WeightVector
from nas.ops.plan import Branch, Plan, Sink, State
from nas.ops.structure import KernelStage, Kind, identity

T = TypeVar("T")


class Rows(NamedTuple):
    """The channels of one activation."""

    start: int
    channels: int
    images: int
    height: int
    width: int
    buffer: str = "values"

    @property
    def columns(self) -> int:
        return self.images * self.height * self.width

    @property
    def pitch(self) -> int:
        return aligned(self.columns)

    @property
    def end(self) -> int:
        return self.row(self.channels)

    @property
    def strides(self) -> tuple[int, int, int, int]:
        return self.height * self.width, self.pitch, self.width, 1

    def row(self, channel: int) -> int:
        return self.start + channel * self.pitch

    def part(self, first: int, channels: int) -> "Rows":
        return self._replace(start=self.row(first), channels=channels)

    def as_images(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided((self.images, self.channels, self.height, self.width), self.strides, self.start)

    def as_matrix(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided((self.channels, self.columns), (self.pitch, 1), self.start)


@dataclass(frozen=True, eq=False)
class Unit:
    """One stage in its place. A module that is called stands as an identity of its own result."""

    state: int  # that its branch leaves
    branch: Branch
    stage: KernelStage
    source: Rows
    before: "Unit | None"  # the stage whose result `source` is, still to be normalised
    middle: Rows  # a convolution's filtered rows, which are its result if it has no product; or a pool's notes
    result: Rows  # before BN
    first_channel: int  # among the cell's BN statistics, or -1
    sinks: Sequence[Sink]  # none if another stage follows

    @property
    def is_called(self) -> bool:
        return self.branch.chain is None

    @property
    def is_pool(self) -> bool:
        return self.stage.kind in (Kind.MAX_POOL, Kind.AVERAGE_POOL)

    def channel(self, index: int) -> int:
        return self.first_channel + index if self.first_channel >= 0 else -1

    def source_channel(self, index: int) -> int:
        return self.before.channel(index) if self.before else -1


class Block(NamedTuple):
    """Convolutions whose pointwise products are one product."""

    units: list[Unit]
    start: int  # among the cell's matrices
    places: np.ndarray  # of its entries, in the weight vector
    is_wide: bool

    def as_matrix(self, buffer: Tensor) -> Tensor:
        return buffer.narrow(0, self.start, self.places.size).view(self.places.shape)


class Layer(NamedTuple):
    """Units that run side by side. Their results all have one size."""

    units: list[Unit]
    blocks: list[Block]

    @property
    def columns(self) -> int:
        return self.units[0].result.columns

    @property
    def pools(self) -> list[Unit]:
        return [unit for unit in self.units if unit.is_pool]

    @property
    def convolutions(self) -> list[Unit]:
        return [unit for block in self.blocks for unit in block.units] + self.only_filtered

    @property
    def only_filtered(self) -> list[Unit]:
        return [unit for unit in self.units if unit.stage.kind == Kind.CONVOLUTION and not unit.stage.pointwise]


class Level(NamedTuple):
    """States that do not depend on one another. A layer holds stages from one place in their branches' chains."""

    states: list[int]
    layers: list[Layer]


class Placement:
    def __init__(
        self, plan: Plan, vector: WeightVector, tiles: Tiles, images: int, sizes: Sequence[tuple[int, int]]
    ) -> None:
        self.plan, self.vector, self.tiles = plan, vector, tiles
        self.size = self.channels = self.matrices_size = 0
        shapes = [Rows(0, state.channels, images, *size) for state, size in zip(plan.states, sizes, strict=True)]
        # The concatenated states come first and in order, so the output needs no copy.
        self.read_in_place = [index for index in range(plan.inputs) if _has_one_reader(plan.states[index])]
        order = dict.fromkeys([*plan.concat, *(i for i in range(len(shapes)) if i not in self.read_in_place)])
        self.states = {index: self._take(shapes[index], shapes[index].channels) for index in order}
        self.states |= {index: shapes[index]._replace(buffer=f"input{index}") for index in self.read_in_place}
        self.output = self.states[plan.concat[0]]._replace(channels=sum(shapes[i].channels for i in plan.concat))
        self.levels = [self._level(states) for states in _states_by_depth(plan)]
        self.layers = [layer for level in self.levels for layer in level.layers]
        self.units = [unit for layer in self.layers for unit in layer.units]
        self.called = [unit for unit in self.units if unit.is_called]

    def sink_row(self, sink: Sink, channel: int) -> int:
        return self.states[sink.target].row(sink.first_channel + channel * sink.channel_step)

    def _take(self, like: Rows, channels: int) -> Rows:
        rows = like._replace(start=self.size, channels=channels)
        self.size = rows.end
        return rows

    def _level(self, states: list[int]) -> Level:
        chains = [self._units(state, branch) for state in states for branch in self.plan.states[state].branches]
        depth = max(map(len, chains), default=0)
        alike = [[chain[position] for chain in chains if position < len(chain)] for position in range(depth)]
        layers = [layer for units in alike for layer in grouped(units, lambda unit: unit.result.columns)]
        return Level(states, [Layer(units, self._blocks(units)) for units in layers])

    def _units(self, state: int, branch: Branch) -> list[Unit]:
        source = self.states[state].part(branch.source_channel, branch.channels)
        if branch.chain is None:
            target = self.states[branch.sinks[0].target]
            result = self._take(target, target.channels // branch.sinks[0].channel_step)
            return [Unit(state, branch, identity(result.channels), source, None, result, result, -1, branch.sinks)]
        units: list[Unit] = []
        for stage in branch.chain:
            middle = result = source
            if stage.kind != Kind.IDENTITY:
                height, width = (-(-side // stage.stride) for side in (source.height, source.width))
                size = Rows(0, 0, source.images, height, width)
                middle = self._take(size, stage.filters or stage.in_channels)
                is_only_filtered = stage.kind == Kind.CONVOLUTION and not stage.pointwise
                result = middle if is_only_filtered else self._take(size, stage.out_channels)
            first_channel = -1 if stage.norm is None else self.channels
            self.channels += 0 if stage.norm is None else stage.out_channels
            sinks = branch.sinks if stage is branch.chain[-1] else ()
            before = units[-1] if units else None
            units.append(Unit(state, branch, stage, source, before, middle, result, first_channel, sinks))
            source = result
        return units

    def _blocks(self, units: list[Unit]) -> list[Block]:
        def width(unit: Unit) -> int:
            return max(unit.stage.filters, unit.stage.out_channels)

        convolutions = [unit for unit in units if unit.stage.pointwise]
        wide = [unit for unit in convolutions if width(unit) > max(self.tiles.blocks)]
        blocks = [self._block([unit], (unit.stage.out_channels, unit.stage.filters), is_wide=True) for unit in wide]
        if narrow := [unit for unit in convolutions if unit not in wide]:
            widest = max(map(width, narrow))
            side = min(side for side in self.tiles.blocks if side >= widest)
            count = side // widest
            groups = [narrow[start : start + count] for start in range(0, len(narrow), count)]
            blocks += [self._block(group, (side, side), is_wide=False) for group in groups]
        return blocks

    def _block(self, units: list[Unit], shape: tuple[int, int], is_wide: bool) -> Block:
        places, row, column = np.full(shape, ZERO), 0, 0
        for unit in units:
            matrix = self.vector.matrix(unit.stage)
            places[row : row + matrix.shape[0], column : column + matrix.shape[1]] = matrix
            row, column = row + matrix.shape[0], column + matrix.shape[1]
        block = Block(units, self.matrices_size, places, is_wide)
        self.matrices_size += aligned(places.size)
        return block


def _has_one_reader(state: State) -> bool:
    """Filters alone can read another buffer, and write its gradient. Any other input is copied among the values."""
    if len(state.branches) != 1 or state.branches[0].channels != state.channels:
        return False
    return any(stage.kind == Kind.CONVOLUTION for stage in state.branches[0].chain or ())


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def aligned(size: int) -> int:
    return -(-size // 16) * 16


def _states_by_depth(plan: Plan) -> list[list[int]]:
    """The inputs, and then the other states as they become ready."""
    depths = [int(index >= plan.inputs) for index in range(len(plan.states))]
    for index, state in enumerate(plan.states):
        for sink in (sink for branch in state.branches for sink in branch.sinks):
            depths[sink.target] = max(depths[sink.target], depths[index] + 1)
    return [[index for index, own in enumerate(depths) if own == depth] for depth in range(max(depths) + 1)]
