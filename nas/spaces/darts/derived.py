"""The network that a genotype describes."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.genotype import Genotype
from nas.ops import OpContext, build_op, op_structure
from nas.ops.plan import Branch, Engine, FixedNetwork, Plan, Sink, plain_engine
from nas.spaces.darts.skeleton import FIRST_NODE, INPUTS, Cell, CellNetwork, Dimensions, Slot, Stem, slots


class DerivedCell(Cell):
    def __init__(self, slot: Slot, genotype: Genotype, context: OpContext) -> None:
        super().__init__(slot, context)
        edges = genotype.reduce if slot.reduction else genotype.normal
        self.concat = genotype.reduce_concat if slot.reduction else genotype.normal_concat
        self.names = tuple(op for op, _ in edges)
        self.sources = tuple(source for _, source in edges)
        self.ops = nn.ModuleList(build_op(op, slot.channels, slot.stride(source), context) for op, source in edges)
        self.droppable_edges = len(edges)

    def droppable(self, edge: int) -> bool:
        return not isinstance(self.ops[edge], nn.Identity)

    def forward(self, older: Tensor, newer: Tensor, keep: Tensor | None = None) -> Tensor:
        """`keep` holds drop-path's factor for each edge and image."""
        states = [self.pre0(older), self.pre1(newer)]

        def along(edge: int) -> Tensor:
            output = self.ops[edge](states[self.sources[edge]])
            if keep is None or not self.droppable(edge):
                return output
            return output * keep[edge].view(-1, 1, 1, 1).to(output.dtype)

        for edge in range(0, len(self.ops), 2):
            states.append(along(edge) + along(edge + 1))
        return torch.cat([states[node] for node in self.concat], dim=1)

    def plan(self) -> Plan:
        states, width = self.states(len(self.ops) // 2), self.slot.channels
        for edge, (name, op, source) in enumerate(zip(self.names, self.ops, self.sources, strict=True)):
            sink = Sink(FIRST_NODE + edge // 2, keep=edge if self.droppable(edge) else -1)
            states[INPUTS + source].branches.append(Branch(op, op_structure(name, op, width), [sink], width))
        return Plan(self, states, INPUTS, tuple(INPUTS + node for node in self.concat))


class AuxiliaryHead(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(channels, 128, 1, bias=False), nn.BatchNorm2d(128), nn.ReLU()),
            *(nn.Conv2d(128, 768, 2, bias=False), nn.BatchNorm2d(768), nn.ReLU()),
        )
        self.classifier = nn.Linear(768, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x).expand(-1, -1, max(x.shape[2], 2), max(x.shape[3], 2))
        # Pools any size to 2×2. At sides of 8 and 7 these are DARTS's CIFAR and ImageNet pools.
        window = [min(math.ceil(5 * side / 8), side - 1) for side in x.shape[2:]]
        stride = [side - size for side, size in zip(x.shape[2:], window, strict=True)]
        return self.classifier(self.features(F.avg_pool2d(x, window, stride)).flatten(1))


class DerivedNetwork(CellNetwork, FixedNetwork):
    def __init__(self, sizes: Dimensions, genotype: Genotype, auxiliary: bool = False) -> None:
        super().__init__()
        self.stem = Stem(sizes, searching=False)
        places = slots(sizes, self.stem.channels, len(genotype.normal_concat), len(genotype.reduce_concat))
        context = OpContext(circular_layout=sizes.circular_layout)
        cells = [DerivedCell(slot, genotype, context) for slot in places]
        widths = [cell.slot.channels * len(cell.concat) for cell in cells]
        self.cells = nn.ModuleList(cells)
        self.classifier = nn.Linear(widths[-1], sizes.classes)
        self.auxiliary_after = 2 * sizes.cells // 3
        self.auxiliary = AuxiliaryHead(widths[self.auxiliary_after], sizes.classes) if auxiliary else None

    def training_logits(
        self, images: Tensor, engine: Engine = plain_engine, drop_path: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        auxiliary_logits = None
        for index, features in enumerate(self.cell_outputs(images, engine, partial(_keep, images, drop_path))):
            if index == self.auxiliary_after and self.auxiliary is not None:
                auxiliary_logits = self.auxiliary(features)
        return self.classify(features), auxiliary_logits


def _keep(images: Tensor, drop_path: Tensor | None, cell: DerivedCell) -> Tensor | None:
    if drop_path is None:
        return None
    draws = torch.rand(len(cell.ops), images.shape[0], device=images.device)
    return (draws >= drop_path) / (1 - drop_path)
