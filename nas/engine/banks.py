"""Search cells in few, large, channels-last PyTorch operators: the fused engine's route on a GPU.

For each source, the ops of one shape on all its edges form a bank, which is one grouped convolution a
layer. Circular and square kernels share a bank, once B is multiplied into the weights. The banks then share
their last pointwise layer and BN, whose scale is the mixing weight.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nas.engine.sources import Fan, Weights, fans, mixing_table
from nas.engine.stages import Chain, Stage, spatial_filters
from nas.models.supernet import CellMixing, SearchCell


class BankedSearchCell:
    def __init__(self, cell: SearchCell) -> None:
        self.cell = cell
        self.divisor = cell.space.channel_divisor
        self.width = cell.slot.channels // self.divisor
        device = next(cell.parameters()).device
        self.sources = [_Source(fan, self.width, self.divisor > 1, device) for fan in fans(cell)]
        # One gather fetches every weight that the cell needs, in the order of use.
        requests = [request for source in self.sources for request in source.requests]
        self.index = torch.tensor([place for request in requests for place in request], device=device)
        self.sizes = [len(request) for request in requests]

    def __call__(self, older: Tensor, newer: Tensor, mixing: CellMixing) -> Tensor:
        weights = iter(mixing_table(mixing).index_select(0, self.index).split(self.sizes))
        states = [self.cell.pre0(_channels_last(older)), self.cell.pre1(_channels_last(newer))]
        # Both hold (N, H, W, nodes not yet complete, channels).
        mixed: Tensor | None = None
        bypassed: Tensor | None = None
        for index, source in enumerate(self.sources):
            x = states[index]
            if self.divisor > 1:
                x, rest = x.split([self.width, x.shape[1] - self.width], dim=1)
                rest = F.max_pool2d(rest, 2, ceil_mode=True) if source.fan.stride == 2 else rest
                bypassed = _add_weighted(bypassed, next(weights), _pixels(rest).unsqueeze(3))
            mixed = source.add_edges(mixed, _channels_last(x), weights)
            if index == 0:
                continue
            node, mixed = mixed.split([1, mixed.shape[3] - 1], dim=3)
            if bypassed is not None:
                done, bypassed = bypassed.split([1, bypassed.shape[3] - 1], dim=3)
                # Joining the pieces on a last axis is the channel shuffle.
                node = torch.cat([node.mT, done.unflatten(4, (-1, self.width)).squeeze(3).mT], dim=4)
            states.append(node.flatten(3).permute(0, 3, 1, 2))
        return torch.cat([_pixels(state) for state in states[2:]], dim=3).permute(0, 3, 1, 2)


class _Bank:
    """Copies of one chain of stages, side by side, up to the last stage's pointwise layer."""

    def __init__(self, chains: Sequence[Chain], device: torch.device) -> None:
        self.layers = list(zip(*chains, strict=True))
        self.gathers: list[Tensor | None] = []
        for position, stages in enumerate(self.layers):
            stage = stages[0]
            step = stage.in_channels if position else 0  # the first layer's copies all read the source
            gather = [copy * step + channel for copy in range(len(stages)) for channel in stage.gather]
            is_depthwise = stage.gather == tuple(range(stage.in_channels))
            self.gathers.append(None if is_depthwise else torch.tensor(gather, device=device))

    def __call__(self, activated: Tensor, tiled: dict[int, Tensor]) -> Tensor:
        x, copies = activated, len(self.layers[0])
        for position, (stages, gather) in enumerate(zip(self.layers, self.gathers, strict=True)):
            if position:
                x = F.batch_norm(_pointwise(x, self.layers[position - 1]), None, None, training=True).relu_()
            if gather is not None:
                x = _pixels(x).index_select(3, gather).permute(0, 3, 1, 2)
            elif position == 0:
                if copies not in tiled:
                    tiled[copies] = _pixels(x).unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(3)
                x = tiled[copies].permute(0, 3, 1, 2)
            x = _filter(x, stages)
        return x


class _Source:
    def __init__(self, fan: Fan, width: int, bypassing: bool, device: torch.device) -> None:
        self.fan, self.width, self.edges = fan, width, len(fan.bypass)
        by_shape: dict[tuple, tuple[list[Chain], Weights]] = defaultdict(lambda: ([], []))
        for chains, weights in fan.convolutions:
            shape = tuple((s.kernel, s.stride, s.dilation, s.gather, s.fan_in) for s in chains[0])
            by_shape[shape][0].extend(chains)
            by_shape[shape][1].extend(weights)
        # Banks whose last stages have equally many filters finish together.
        groups: dict[int, tuple[list[_Bank], Weights]] = defaultdict(lambda: ([], []))
        for chains, weights in by_shape.values():
            banks, scales = groups[chains[0][-1].filters]
            banks.append(_Bank(chains, device))
            scales.extend(weight for weight in weights for _ in range(width))
        self.groups = [banks for banks, _ in groups.values()]
        self.requests = [
            *([fan.bypass] if bypassing else []),
            *(scales for _, scales in groups.values()),
            *(weights for _, weights in (*fan.shared, *fan.called)),
        ]

    def add_edges(self, total: Tensor | None, x: Tensor, weights: Iterator[Tensor]) -> Tensor:
        """`total` plus each edge's mixed op. Takes from `weights` what `requests` asked for."""
        activated = F.relu(x) if self.groups else x
        tiled: dict[int, Tensor] = {}
        for banks in self.groups:
            features = _join([_pixels(bank(activated, tiled)) for bank in banks], dim=3).permute(0, 3, 1, 2)
            results = _pointwise(features, [stage for bank in banks for stage in bank.layers[-1]])
            scale = next(weights)
            # CUDA's BN kernels want a shift wherever there is a scale.
            results = F.batch_norm(results, None, None, scale, torch.zeros_like(scale), training=True)
            by_edge = _pixels(results).unflatten(3, (-1, self.edges, self.width)).sum(3, dtype=results.dtype)
            total = by_edge if total is None else total + by_edge
        for stage, _ in self.fan.shared:
            total = _add_weighted(total, next(weights), _pixels(_pool(x, stage)).unsqueeze(3))
        for ops, _ in self.fan.called:
            total = _add_weighted(total, next(weights), torch.stack([_pixels(op(x)) for op in ops], dim=3))
        assert total is not None
        return total


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _join(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _add_weighted(total: Tensor | None, edge_weights: Tensor, values: Tensor) -> Tensor:
    column = edge_weights.to(values.dtype).unsqueeze(1)
    return column * values if total is None else torch.addcmul(total, column, values)


def _pointwise(x: Tensor, stages: Sequence[Stage]) -> Tensor:
    return F.conv2d(x, _join([stage.pointwise() for stage in stages if stage.pointwise]), groups=len(stages))


def _filter(x: Tensor, stages: Sequence[Stage]) -> Tensor:
    stage = stages[0]
    if stage.spatial is None:
        return x
    if stage.kernel == 2 and (x.shape[2] % 2 or x.shape[3] % 2):
        x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
    weight = _join(spatial_filters(stages))
    padding = (stage.kernel - 1) // 2 * stage.dilation
    return F.conv2d(x, weight, None, stage.stride, padding, stage.dilation, groups=len(weight))


def _pool(x: Tensor, stage: Stage) -> Tensor:
    x = x if stage.pool is None else stage.pool(x)
    return x if stage.norm is None else stage.norm(x)
