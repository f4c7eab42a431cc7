"""Steps as the published code takes them: one module for each edge and op, NCHW, float32, eager, every
gradient computed in both half-steps, and stock optimisers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.config import StageConfig, TrainConfig
from nas.genotype import AnyGenotype
from nas.ops.plan import FixedNetwork, Mixing
from nas.searching.oneshot.architecture import grouped_softmax
from nas.searching.search_space import SearchSpace
from nas.spaces.base import Space

Pair = tuple[Tensor, Tensor]  # images and labels


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class Weights:
    def __init__(self, network: nn.Module, settings: StageConfig, fused: bool = False) -> None:
        self.tensors, self.settings = list(network.parameters()), settings
        self.optimiser = torch.optim.SGD(
            self.tensors,
            settings.lr,
            settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=settings.nesterov,
            foreach=not fused,
            fused=fused,
        )

    def descend(self, loss: Tensor) -> None:
        self.optimiser.zero_grad()
        loss.backward()
        self.clip()
        self.optimiser.step()

    def clip(self) -> None:
        if self.settings.grad_clip:
            nn.utils.clip_grad_norm_(self.tensors, self.settings.grad_clip)


class TextbookSearch:
    def __init__(self, space: Space, device: torch.device, fused: bool = False) -> None:
        self.settings = settings = space.search
        self.decisions = decisions = SearchSpace(space).decisions
        self.network = space.supernet(decisions).to(device)
        self.weights = Weights(self.network, settings)
        shapes = [decisions.shape, decisions.shape[:2]][: 1 + bool(decisions.edge_groups)]
        self.architecture = [(1e-3 * torch.randn(shape, device=device)).requires_grad_() for shape in shapes]
        self.adam = torch.optim.Adam(
            self.architecture,
            settings.arch_lr,
            (0.5, 0.999),
            weight_decay=settings.arch_weight_decay,
            fused=fused or None,
            capturable=fused,
        )

    def loss(self, batch: Pair) -> Tensor:
        alpha, *beta = self.architecture
        edges = grouped_softmax(beta[0], self.decisions.edge_groups) if beta else [None] * len(alpha)
        return F.cross_entropy(self.network(batch[0], list(map(Mixing, alpha.softmax(-1), edges))), batch[1])

    def update_weights(self, training: Pair) -> None:
        self.weights.descend(self.loss(training))

    def update_architecture(self, training: Pair, held_out: Pair) -> None:
        self.adam.zero_grad()
        self.weights.optimiser.zero_grad()
        if self.settings.order == 1:
            self.loss(held_out).backward()
        else:
            self._unroll(training, held_out)
        self.adam.step()

    def _unroll(self, training: Pair, held_out: Pair) -> None:
        settings, weights = self.settings, self.weights.tensors
        original = _flat(weights).detach()
        descent = _flat(torch.autograd.grad(self.loss(training), weights)) + settings.weight_decay * original
        if state := self.weights.optimiser.state:
            descent += settings.momentum * _flat([state[weight]["momentum_buffer"] for weight in weights])
        nn.utils.vector_to_parameters(original - settings.lr * descent, weights)
        gradients = torch.autograd.grad(self.loss(held_out), [*self.architecture, *weights])
        direction = _flat(gradients[len(self.architecture) :])
        epsilon, probes = settings.probe / direction.norm(), []
        for sign in (1, -1):
            nn.utils.vector_to_parameters(original + sign * epsilon * direction, weights)
            probes.append(torch.autograd.grad(self.loss(training), self.architecture))
        nn.utils.vector_to_parameters(original, weights)
        for tensor, direct, ahead, behind in zip(self.architecture, gradients, *probes, strict=False):
            tensor.grad = direct - settings.lr * (ahead - behind) / (2 * epsilon)


class TextbookTraining:
    def __init__(self, space: Space, genotype: AnyGenotype, settings: TrainConfig, device: torch.device) -> None:
        network = space.network(genotype, settings.auxiliary_weight > 0).to(device)
        assert isinstance(network, FixedNetwork)
        self.network, self.settings = network, settings
        self.weights = Weights(self.network, settings)
        self.drop_path = torch.tensor(settings.drop_path / 2, device=device) if settings.drop_path else None

    def update_weights(self, training: Pair) -> None:
        self.weights.descend(self.loss(training))

    def loss(self, batch: Pair) -> Tensor:
        (images, labels), smoothing = batch, self.settings.label_smoothing
        logits, auxiliary = self.network.training_logits(images, drop_path=self.drop_path)
        loss = F.cross_entropy(logits, labels, label_smoothing=smoothing)
        if auxiliary is not None:
            loss = loss + self.settings.auxiliary_weight * F.cross_entropy(auxiliary, labels, label_smoothing=smoothing)
        return loss
