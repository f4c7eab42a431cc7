"""A stack's modules."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.config import ModelConfig
from nas.layers import ConvFactory
from nas.layers.whitening import Whitening, whitened_channels
from nas.ops import OpContext
from nas.ops.layers import Layer, through_layers
from nas.ops.plan import (
    ArgumentOf,
    Branch,
    Engine,
    FixedNetwork,
    Fusible,
    FusibleNetwork,
    Mixing,
    Plan,
    Sink,
    State,
    plain_engine,
)
from nas.spaces.base import Task
from nas.spaces.mixed_edges import added
from nas.spaces.stack import sizes
from nas.spaces.stack.genotype import OPS, StackGenotype, Stage


def stem_width(task: Task, model: ModelConfig, resolution: int) -> int:
    if model.whiten:
        return whitened_channels(task.channels, model.stem_channels, sizes.stem_kernel(resolution))
    return model.stem_channels


def convolution(op: str, inputs: int, outputs: int, circular_layout: str = "even") -> nn.Module:
    kernel, size, is_depthwise = OPS[op]
    factory = ConvFactory(kernel, circular_layout)
    if is_depthwise:
        return nn.Sequential(factory(inputs, inputs, size, groups=inputs), nn.Conv2d(inputs, outputs, 1, bias=False))
    conv = factory(inputs, outputs, size)
    if isinstance(conv, nn.Conv2d):  # it begins as the identity, as far as its widths allow
        kept = conv.weight.detach()[: min(inputs, outputs)].zero_()
        kept[:, :, size // 2, size // 2].diagonal().fill_(1)
    return conv


class Stem(nn.Module):
    """Resizes the images, and turns their patches into channels."""

    def __init__(self, task: Task, model: ModelConfig, resolution: int) -> None:
        super().__init__()
        image = task.input_shape[1:]
        self.sides = sizes.resized(image, resolution)
        self.is_resizing, self.window = self.sides != image, max(min(max(image) // resolution, *image), 1)
        shape = task.channels, model.stem_channels, sizes.stem_kernel(resolution), sizes.stem_stride(resolution)
        self.conv = Whitening(*shape) if model.whiten else nn.Conv2d(*shape)

    def fit(self, images: Tensor) -> None:
        if isinstance(self.conv, Whitening):
            self.conv.fit(self._resized(images))

    def forward(self, images: Tensor) -> Tensor:
        # A grey image has both layouts at once, and PyTorch would go on in the slower.
        return F.gelu(self.conv(self._resized(images)).contiguous(memory_format=torch.channels_last))

    def _resized(self, images: Tensor) -> Tensor:
        if not self.is_resizing:
            return images
        if self.window > 1:  # interpolation alone would skip pixels
            images = F.avg_pool2d(images, self.window)
        return F.interpolate(images, self.sides, mode="bilinear")


class Path(nn.ModuleList):
    """A stage with one op. The first layer widens and pools."""

    def __init__(self, stage: Stage, inputs: int, pools: bool, context: OpContext) -> None:
        super().__init__()
        for _ in range(stage.depth):
            conv = convolution(stage.op, inputs, stage.width, context.circular_layout)
            self.append(Layer(conv, pools, context.norm(stage.width)))
            inputs, pools = stage.width, False

    @property
    def layers(self) -> tuple[Layer, ...]:
        return cast(tuple[Layer, ...], tuple(self))

    def forward(self, x: Tensor) -> Tensor:
        return through_layers(self.layers, x)


class MixedStage(Fusible):
    """One stage; or in a supernet, the weighted sum of one for each op."""

    def __init__(self, ops: Sequence[str], stage: Stage, inputs: int, pools: bool, context: OpContext) -> None:
        super().__init__()
        self.inputs, self.width, self.pools = inputs, stage.width, pools
        self.paths = nn.ModuleList(Path(stage._replace(op=op), inputs, pools, context) for op in ops)
        self.mixing_shape = (1, len(ops)) if context.searching else None

    def forward(self, x: Tensor, mixing: Mixing | None = None) -> Tensor:
        if mixing is None:
            return self.paths[0](x)
        return added([mixing.ops[0, column] * self.paths[column](x) for column in mixing.columns(0)])

    def plan(self) -> Plan:
        branches = [
            Branch(path, None, [Sink(1, weight=column if self.mixing_shape else -1)], self.inputs, layers=path.layers)
            for column, path in enumerate(cast(Sequence[Path], self.paths))
        ]
        return Plan(self, [State(self.inputs, branches), State(self.width, stride=1 + self.pools)], 1, (1,))


class _Skeleton(FusibleNetwork):
    searching = False

    def __init__(
        self, task: Task, model: ModelConfig, genotype: StackGenotype, candidates: Sequence[Sequence[str]]
    ) -> None:
        """`genotype` gives the sizes, and `candidates` each stage's ops."""
        super().__init__()
        context, width = OpContext(self.searching, model.circular_layout), stem_width(task, model, genotype.resolution)
        self.stem, self.stages = Stem(task, model, genotype.resolution), nn.ModuleList()
        all_sides = sizes.feature_sides(task.input_shape[1:], genotype)
        for stage, ops, sides in zip(genotype.stages, candidates, all_sides, strict=False):
            self.stages.append(MixedStage(ops, stage, width, sizes.pools(sides), context))
            width = stage.width
        self.classifier = nn.Linear(width, task.classes)

    def logits(self, images: Tensor, engine: Engine, argument_of: ArgumentOf) -> Tensor:
        x = self.stem(images)
        for stage in self.stages:
            x = engine(stage, x, argument_of(stage))
        return self.classifier(x.mean(dim=(2, 3)))


class StackNetwork(_Skeleton, FixedNetwork):
    def fit_to_images(self, images: Tensor) -> None:
        self.stem.fit(images)


class StackSupernet(_Skeleton):
    searching = True

    def forward(self, images: Tensor, mixing: Sequence[Mixing], engine: Engine = plain_engine) -> Tensor:
        running = mixing[0].running
        rows = [Mixing(ops, None, running and (running[row],)) for row, ops in enumerate(mixing[0].ops.split(1))]
        return self.logits(images, engine, dict(zip(self.stages, rows, strict=True)).get)
