"""Inverted-residual blocks, each a chain of stages that the kernels can run."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from nas.layers import ConvFactory, OptimalSeparableConv2d
from nas.layers.blocks import ConvNorm, ReluConvNorm
from nas.ops import OpContext, structure
from nas.ops.plan import Branch, Fusible, Mixing, Plan, Sink, State
from nas.spaces.mixed_edges import added
from nas.spaces.mobile.genotype import block_shape


class Place(NamedTuple):
    """Where a block stands in the network."""

    inputs: int
    outputs: int
    stride: int
    fixed: str | None = None  # its block, if it is not searched

    @property
    def keeps_shape(self) -> bool:
        return self.stride == 1 and self.inputs == self.outputs


class Path(nn.Sequential):
    """What a block computes beside its shortcut. For a skip that keeps the shape, it is empty."""

    def __init__(self, name: str, place: Place, context: OpContext) -> None:
        super().__init__()
        shape, width = block_shape(name), place.inputs

        def add(conv: nn.Module, outputs: int) -> None:
            self.append((ReluConvNorm if len(self) else ConvNorm)(conv, context.norm(outputs)))

        if shape is None:
            if not place.keeps_shape:
                add(nn.Conv2d(width, place.outputs, 1, place.stride, bias=False), place.outputs)
            return
        if shape.expansion > 1:
            width *= shape.expansion
            add(nn.Conv2d(place.inputs, width, 1, bias=False), width)
        if shape.kernel == "optimal":  # it stands for both the depthwise convolution and the projection
            add(OptimalSeparableConv2d(width, place.outputs, shape.size, place.stride), place.outputs)
        else:
            depthwise = ConvFactory(shape.kernel, context.circular_layout)
            add(depthwise(width, width, shape.size, place.stride, groups=width), width)
            add(nn.Conv2d(width, place.outputs, 1, bias=False), place.outputs)

    def chain(self) -> structure.Chain:
        return tuple(map(_stage_of, self))


def _stage_of(unit: nn.Module) -> structure.KernelStage:
    if isinstance(unit.conv, nn.Conv2d):
        return structure.pointwise(unit) if unit.conv.kernel_size == (1, 1) else structure.depthwise(unit)
    return structure.optimal_separable(unit)


class Block(Fusible):
    """One block; or in a supernet, the weighted sum of several."""

    def __init__(self, names: Sequence[str], place: Place, context: OpContext, row: int | None = None) -> None:
        """`row` is that of its weights in α."""
        super().__init__()
        self.place, self.row = place, row
        self.paths = nn.ModuleList(Path(name, place, context) for name in names)
        self.mixing_shape = None if row is None else (1, len(names))

    def forward(self, x: Tensor, mixing: Mixing | None = None) -> Tensor:
        columns = [0] if mixing is None else mixing.columns(0)
        paths = [self._paths()[column] for column in columns]
        outputs = [path(x) + x if len(path) and self.place.keeps_shape else path(x) for path in paths]
        if mixing is None:
            return outputs[0]
        weights = mixing.ops[0].unbind()
        total = added([weights[column] * output for column, output in zip(columns, outputs, strict=True)])
        return total if mixing.edges is None else mixing.edges[0] * total

    def plan(self) -> Plan:
        place = self.place
        sinks = [Sink(1, weight=-1 if self.row is None else column) for column in range(len(self.paths))]
        paths = zip(self._paths(), sinks, strict=True)
        branches = [Branch(path, path.chain(), [sink], place.inputs) for path, sink in paths if len(path)]
        if place.keeps_shape:  # every candidate has the shortcut
            branches.append(Branch(nn.Identity(), (structure.identity(place.inputs),), sinks, place.inputs))
        return Plan(self, [State(place.inputs, branches), State(place.outputs, stride=place.stride)], 1, (1,))

    def _paths(self) -> list[Path]:
        return [path for path in self.paths if isinstance(path, Path)]
