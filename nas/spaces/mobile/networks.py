"""A mobile network: a stem, a chain of blocks, and a head."""

from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from nas.config import ModelConfig
from nas.ops import OpContext
from nas.ops.plan import ArgumentOf, Engine, FixedNetwork, FusibleNetwork, Mixing, plain_engine
from nas.spaces.base import Task
from nas.spaces.mobile.blocks import Block, Place


def places(model: ModelConfig) -> Iterator[Place]:
    """The first block of a stage has its stride, and brings the width to its own."""
    width = model.stem_channels
    for stage in model.stages:
        for number in range(stage.blocks):
            yield Place(width, stage.channels, 1 if number else stage.stride, stage.block)
            width = stage.channels


def stem_stride(stem: str) -> int:
    return 1 if stem == "small" else 2


class _Skeleton(FusibleNetwork):
    searching = False

    def __init__(self, task: Task, model: ModelConfig, stem: str, candidates: Sequence[Sequence[str]]) -> None:
        """`candidates` are those of each searched block. Outside a supernet, each has one."""
        super().__init__()

        def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs, track_running_stats=not self.searching))

        context, rows = OpContext(self.searching, model.circular_layout), enumerate(candidates)
        self.stem = conv_norm(task.channels, model.stem_channels, 3, stem_stride(stem))
        self.blocks = nn.ModuleList()
        for place in places(model):
            row, names = (None, [place.fixed]) if place.fixed else next(rows)
            self.blocks.append(Block(names, place, context, row if self.searching else None))
        self.head = conv_norm(place.outputs, model.head_channels, 1, 1)
        self.classifier = nn.Linear(model.head_channels, task.classes)

    def logits(self, images: Tensor, engine: Engine, argument_of: ArgumentOf) -> Tensor:
        x = F.relu(self.stem(images))
        for block in self.blocks:
            x = engine(block, x, argument_of(block))
        return self.classifier(F.relu(self.head(x)).mean(dim=(2, 3)))


class MobileNetwork(_Skeleton, FixedNetwork):
    pass


class MobileSupernet(_Skeleton):
    searching = True

    def forward(self, images: Tensor, mixing: Sequence[Mixing], engine: Engine = plain_engine) -> Tensor:
        running = mixing[0].running
        rows = [Mixing(ops, None, running and (running[row],)) for row, ops in enumerate(mixing[0].ops.split(1))]
        return self.logits(images, engine, lambda block: None if block.row is None else rows[block.row])
