"""Search cells in few, large, channels-last PyTorch operators.

For each source, the ops of one shape on all its edges form a bank, which is one grouped convolution a
layer. Circular and square kernels share a bank, once B is multiplied into the weights. The banks then share
their last pointwise layer and BN, whose scale is the mixing weight.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nas.engine.backends.torch.modules import ModuleCell, channels_last
from nas.engine.weights import StageWeights, has_filters
from nas.ops.plan import Branch, Factors, Plan
from nas.ops.structure import Chain, KernelStage, Kind

Places = list[int]  # in `Factors.mix`


class BankedCell:
    def __init__(self, plan: Plan) -> None:
        self.plan, weights = plan, StageWeights(plan.stages)
        device = next(plan.module.parameters()).device
        self.sources = [_Source(state.branches, weights, device) for state in plan.states[plan.inputs : -1]]
        # One gather fetches every weight that the cell needs, in the order of use.
        requests = [request for source in self.sources for request in source.requests]
        self.index = torch.tensor([place for request in requests for place in request], device=device)
        self.sizes = [len(request) for request in requests]

    def __call__(self, inputs: Sequence[Tensor], factors: Factors) -> Tensor:
        assert factors.mix is not None
        if factors.keep is not None:
            return ModuleCell(self.plan)(inputs, factors)
        weights = iter(factors.mix.index_select(0, self.index).split(self.sizes))
        states = [self.plan.states[index].branches[0].module(channels_last(x)) for index, x in enumerate(inputs)]
        # Both hold (N, H, W, nodes not yet complete, channels).
        mixed: Tensor | None = None
        bypassed: Tensor | None = None
        for index, source in enumerate(self.sources):
            x = states[index]
            if source.bypass:
                x, rest = x.split([source.width, x.shape[1] - source.width], dim=1)
                bypassed = _add_weighted(bypassed, next(weights), _pixels(source.bypass.module(rest)).unsqueeze(3))
            mixed = source.add_edges(mixed, channels_last(x), weights)
            if index + 1 < len(inputs):
                continue
            node, mixed = mixed.split([1, mixed.shape[3] - 1], dim=3)
            if bypassed is not None:
                done, bypassed = bypassed.split([1, bypassed.shape[3] - 1], dim=3)
                # Joining the pieces on a last axis is the channel shuffle.
                node = torch.cat([node.mT, done.unflatten(4, (-1, source.width)).squeeze(3).mT], dim=4)
            states.append(node.flatten(3).permute(0, 3, 1, 2))
        return torch.cat([_pixels(state) for state in states[len(inputs) :]], dim=3).permute(0, 3, 1, 2)


class _Bank:
    """Copies of one chain of stages, side by side, up to the last stage's pointwise layer."""

    def __init__(self, chains: Sequence[Chain], weights: StageWeights, device: torch.device) -> None:
        self.weights = weights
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
                x = _pointwise(x, self.layers[position - 1], self.weights)
                x = F.batch_norm(x, None, None, training=True).relu_()
            if gather is not None:
                x = _pixels(x).index_select(3, gather).permute(0, 3, 1, 2)
            elif position == 0:
                if copies not in tiled:
                    tiled[copies] = _pixels(x).unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(3)
                x = tiled[copies].permute(0, 3, 1, 2)
            x = _filter(x, stages, self.weights)
        return x


class _Source:
    """The edges that leave one state. The plan lists each op's branches together, in the order of their targets."""

    def __init__(self, branches: Sequence[Branch], weights: StageWeights, device: torch.device) -> None:
        self.weights, self.width = weights, branches[0].channels
        self.edges = len({sink.target for branch in branches for sink in branch.sinks})
        self.bypass = next((branch for branch in branches if branch.source_channel), None)  # its pieces are alike
        self.shared: list[Branch] = []
        called: list[Branch] = []
        by_shape: dict[tuple, list[Branch]] = defaultdict(list)
        for branch in branches:
            if branch.chain is None:
                called.append(branch)
            elif branch.chain[0].kind == Kind.CONVOLUTION:
                by_shape[tuple((s.kernel, s.stride, s.dilation, s.gather, s.fan_in) for s in branch.chain)].append(
                    branch
                )
            elif not branch.source_channel:
                self.shared.append(branch)
        self.called = [called[start : start + self.edges] for start in range(0, len(called), self.edges)]
        # Banks whose last stages have equally many filters finish together.
        groups: dict[int, tuple[list[_Bank], Places]] = defaultdict(lambda: ([], []))
        for alike in by_shape.values():
            chains = [branch.chain for branch in alike if branch.chain]
            banks, scales = groups[chains[0][-1].filters]
            banks.append(_Bank(chains, weights, device))
            scales.extend(place for place in _places(alike) for _ in range(self.width))
        self.groups = [banks for banks, _ in groups.values()]
        self.requests = [
            *([_places([self.bypass])] if self.bypass else []),
            *(scales for _, scales in groups.values()),
            *(_places([branch]) for branch in self.shared),
            *map(_places, self.called),
        ]

    def add_edges(self, total: Tensor | None, x: Tensor, weights: Iterator[Tensor]) -> Tensor:
        """`total` plus each edge's mixed op. Takes from `weights` what `requests` asked for."""
        activated = F.relu(x) if self.groups else x
        tiled: dict[int, Tensor] = {}
        for banks in self.groups:
            features = _join([_pixels(bank(activated, tiled)) for bank in banks], dim=3).permute(0, 3, 1, 2)
            results = _pointwise(features, [stage for bank in banks for stage in bank.layers[-1]], self.weights)
            scale = next(weights).clone()  # cuDNN faults on a scale that is not 16-byte aligned, as a view may be
            # CUDA's BN kernels want a shift wherever there is a scale.
            results = F.batch_norm(results, None, None, scale, torch.zeros_like(scale), training=True)
            by_edge = _pixels(results).unflatten(3, (-1, self.edges, self.width)).sum(3, dtype=results.dtype)
            total = by_edge if total is None else total + by_edge
        for branch in self.shared:
            total = _add_weighted(total, next(weights), _pixels(branch.module(x)).unsqueeze(3))
        for op in self.called:
            total = _add_weighted(total, next(weights), torch.stack([_pixels(edge.module(x)) for edge in op], dim=3))
        assert total is not None
        return total


def _places(branches: Sequence[Branch]) -> Places:
    return [sink.weight for branch in branches for sink in branch.sinks]


def _pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _join(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _add_weighted(total: Tensor | None, edge_weights: Tensor, values: Tensor) -> Tensor:
    column = edge_weights.to(values.dtype).unsqueeze(1)
    return column * values if total is None else torch.addcmul(total, column, values)


def _pointwise(x: Tensor, stages: Sequence[KernelStage], weights: StageWeights) -> Tensor:
    return F.conv2d(x, _join([weights.matrix(stage) for stage in stages]), groups=len(stages))


def _filter(x: Tensor, stages: Sequence[KernelStage], weights: StageWeights) -> Tensor:
    stage = stages[0]
    if not has_filters(stage):
        return x
    if stage.kernel == 2 and (x.shape[2] % 2 or x.shape[3] % 2):
        x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
    weight = _join(weights.filters(stages))
    return F.conv2d(x, weight, None, stage.stride, stage.padding, stage.dilation, groups=len(weight))
