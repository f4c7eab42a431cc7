"""Where a cell's rows, statistics and matrices lie, for one shape of input, and in what order they are made."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from nas.engine.backends.triton.tiles import Tiles
from nas.engine.backends.triton.vector import ZERO, WeightVector
from nas.engine.weights import has_filters
from nas.ops.plan import Branch, Plan, Sink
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
        return 1, self.pitch, self.width * self.images, self.images

    @property
    def starts(self) -> np.ndarray:
        return self.start + np.arange(self.channels) * self.pitch

    def row(self, channel: int) -> int:
        return self.start + channel * self.pitch

    def part(self, first: int, channels: int) -> "Rows":
        return self._replace(start=self.row(first), channels=channels)

    def as_images(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided((self.images, self.channels, self.height, self.width), self.strides, self.start)

    def as_matrix(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided((self.channels, self.columns), (self.pitch, 1), self.start)

    def holding(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """As a buffer of its own. What another cell gives is in rows already."""
        has_padding = x.untyped_storage().nbytes() >= self.end * x.itemsize
        if x.stride() == self.strides and x.dtype == dtype and x.storage_offset() == 0 and has_padding:
            return x
        return self.as_images(x.new_empty(self.end, dtype=dtype)).copy_(x)


@dataclass(frozen=True, eq=False)
class Unit:
    """One stage in its place. A module that is called stands as an identity of its own result."""

    state: int  # that its branch leaves
    branch: Branch
    stage: KernelStage
    source: Rows
    before: "Unit | None"  # the stage whose result `source` is, still to be normalised
    middle: Rows  # a convolution's filtered rows, or its source if it has no filters; or a max pool's notes
    result: Rows  # before BN
    first_channel: int  # among the cell's BN statistics, or -1
    sinks: Sequence[Sink]  # none if another stage follows

    @property
    def is_called(self) -> bool:
        return self.branch.chain is None

    @property
    def is_pool(self) -> bool:
        return self.stage.kind in (Kind.MAX_POOL, Kind.AVERAGE_POOL)

    @property
    def is_filtered(self) -> bool:
        return self.stage.kind == Kind.CONVOLUTION and self.middle is not self.source

    @property
    def is_only_filtered(self) -> bool:
        return self.is_filtered and not self.stage.pointwise

    @property
    def channels(self) -> np.ndarray:
        """Each result's, among the cell's BN statistics."""
        return numbered(self.first_channel, self.result.channels)

    @property
    def source_channels(self) -> np.ndarray:
        return self.before.channels if self.before else numbered(-1, self.source.channels)

    @property
    def notes(self) -> np.ndarray | int:
        return self.middle.starts if self.stage.kind == Kind.MAX_POOL else -1

    def channels_in(self, sink: Sink) -> np.ndarray:
        """Those of the sink's state that its results are added to."""
        return sink.first_channel + np.arange(self.result.channels) * sink.channel_step


class Product(Enum):
    """Who computes a block."""

    PACKED = auto()
    WIDE = auto()
    CUBLAS = auto()


class Block(NamedTuple):
    """Convolutions whose pointwise products are one product. Only a packed block has several."""

    units: list[Unit]
    kind: Product
    side: int  # the outputs that one tile takes
    start: int  # among the cell's matrices
    places: np.ndarray  # of its entries, in the weight vector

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
    def filtered(self) -> list[Unit]:
        return [unit for unit in self.units if unit.is_filtered]

    def products(self, kind: Product) -> list[Block]:
        return [block for block in self.blocks if block.kind == kind]


class Level(NamedTuple):
    """States that do not depend on one another. A layer holds stages from one place in their branches' chains."""

    states: list[int]
    layers: list[Layer]


class Placement:
    def __init__(
        self,
        plan: Plan,
        vector: WeightVector,
        tiles: Tiles,
        cublas: bool,
        images: int,
        sizes: Sequence[tuple[int, int]],
    ) -> None:
        self.plan, self.vector, self.tiles, self.cublas = plan, vector, tiles, cublas
        # Drop-path's factors repeat along a row of this length, so that any span finds them at a multiple of 16.
        self.keep_pitch = 16 * images * (1 + -(-tiles.span // (16 * images)))
        self.size = self.channels = self.matrices_size = 0
        shapes = [Rows(0, state.channels, images, *size) for state, size in zip(plan.states, sizes, strict=True)]
        # The concatenated states come first and in order, so the output needs no copy.
        self.read_in_place = [index for index in range(plan.inputs) if self.has_one_reader(index)]
        order = dict.fromkeys([*plan.concat, *(i for i in range(len(shapes)) if i not in self.read_in_place)])
        self.states = {index: self._take(shapes[index], shapes[index].channels) for index in order}
        self.states |= {index: shapes[index]._replace(buffer=f"input{index}") for index in self.read_in_place}
        self.output = self.states[plan.concat[0]]._replace(channels=sum(shapes[i].channels for i in plan.concat))
        self.levels = [self._level(states) for states in _states_by_depth(plan)]
        self.layers = [layer for level in self.levels for layer in level.layers]
        self.units = [unit for layer in self.layers for unit in layer.units]
        self.called = [unit for unit in self.units if unit.is_called]

    def is_final(self, state: int) -> bool:
        """Whether its gradient is just what the caller gives."""
        return state in self.plan.concat and not self.plan.states[state].branches

    def has_one_reader(self, state: int) -> bool:
        """A convolution, which can write the state's whole gradient, and read it from another buffer."""
        own = self.plan.states[state]
        if state in self.plan.concat or [branch.channels for branch in own.branches] != [own.channels]:
            return False
        return any(stage.kind == Kind.CONVOLUTION for stage in own.branches[0].chain or ())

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
                # Before cuBLAS, a filter of one tap applies the ReLU.
                if stage.kind == Kind.MAX_POOL or has_filters(stage) or self._is_for_cublas(stage):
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

    def _is_for_cublas(self, stage: KernelStage) -> bool:
        return self.cublas and _width(stage) > max(self.tiles.blocks)

    def _blocks(self, units: list[Unit]) -> list[Block]:
        blocks, narrow, widest_side = [], [], max(self.tiles.blocks)
        for unit in (unit for unit in units if unit.stage.pointwise):
            outputs, inputs = unit.stage.out_channels, unit.stage.filters
            if self._is_for_cublas(unit.stage):
                blocks.append(self._block([unit], Product.CUBLAS, outputs, (outputs, inputs)))
            elif unit.is_filtered and _width(unit.stage) <= widest_side:
                narrow.append(unit)
            else:
                side = self.tiles.side_for(outputs)
                blocks.append(
                    self._block([unit], Product.WIDE, side, (aligned(outputs, side), aligned(inputs, widest_side)))
                )
        if narrow:
            widest = max(_width(unit.stage) for unit in narrow)
            side = min(side for side in self.tiles.blocks if side >= widest)
            count = side // widest
            groups = [narrow[start : start + count] for start in range(0, len(narrow), count)]
            blocks += [self._block(group, Product.PACKED, side, (side, side)) for group in groups]
        return blocks

    def _block(self, units: list[Unit], kind: Product, side: int, shape: tuple[int, int]) -> Block:
        places, row, column = np.full(shape, ZERO), 0, 0
        for unit in units:
            matrix = self.vector.matrix(unit.stage)
            places[row : row + matrix.shape[0], column : column + matrix.shape[1]] = matrix
            row, column = row + matrix.shape[0], column + matrix.shape[1]
        block = Block(units, kind, side, self.matrices_size, places)
        self.matrices_size += aligned(places.size)
        return block


def _width(stage: KernelStage) -> int:
    return max(stage.filters, stage.out_channels) if stage.pointwise else 0


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def numbered(first: int, count: int) -> np.ndarray:
    """Places from `first` on, or -1 throughout if that is -1."""
    return first + np.arange(count) * (first >= 0)


def aligned(size: int, multiple: int = 16) -> int:
    return -(-size // multiple) * multiple


def _states_by_depth(plan: Plan) -> list[list[int]]:
    """The inputs, and then the other states as they become ready."""
    depths = [int(index >= plan.inputs) for index in range(len(plan.states))]
    for index, state in enumerate(plan.states):
        for sink in (sink for branch in state.branches for sink in branch.sinks):
            depths[sink.target] = max(depths[sink.target], depths[index] + 1)
    return [[index for index, own in enumerate(depths) if own == depth] for depth in range(max(depths) + 1)]
