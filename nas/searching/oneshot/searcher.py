"""A search step: the architecture's update on held-out images, then the weights' on the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nas.common.seeds import derive_seed
from nas.data.batches import Batch
from nas.engine import PLAIN, build_engine
from nas.genotype import AnyGenotype
from nas.ops.plan import Engine, Mixing, plain_engine
from nas.runtime.compute import Compute
from nas.runtime.gradients import Gradient
from nas.runtime.hardware import seed_generators
from nas.runtime.weights import FlatWeights
from nas.searching.oneshot.architecture import Architecture, op_scores
from nas.searching.oneshot.expected_cost import ExpectedCost
from nas.searching.problem import Problem


class Searcher:
    def __init__(self, problem: Problem, seed: int, compute: Compute, dtype: torch.dtype = torch.float32) -> None:
        self.problem, self.compute = problem, compute
        self.settings = settings = problem.settings
        self.decisions, self.methods = problem.decisions, problem.methods
        self.progress = torch.zeros((), dtype=dtype, device=compute.device)  # epoch / epochs

        seed_generators(derive_seed(seed, "search", "weights"), compute.device)
        self.network = problem.space.supernet(self.decisions, problem.has_extra_skip).to(compute.device, dtype)
        self.weights = FlatWeights(self.network, compute.loss_scale)
        self.architecture = Architecture(settings, self.decisions, self.progress, compute.loss_scale)
        self.expected_cost = ExpectedCost(problem.budgets, self.decisions, self.progress) if problem.budgets else None

        self.image_layout = compute.image_layout(self.network, problem.space.channels_last)
        self.engine = build_engine(compute.backend, settings.recompute)
        loss, weights, architecture = (
            partial(self.loss, self.engine),
            self.weights.parameters,
            self.architecture.parameters,
        )
        self.weight_gradient = Gradient(loss, weights, compute, frozen=architecture, gaps=self.weights.gaps)
        self.first_order_gradient = Gradient(loss, architecture, compute, frozen=weights)
        self.joint_gradient = Gradient(loss, [*weights, *architecture], compute, gaps=self.weights.gaps)
        self.probe_gradient = Gradient(loss, architecture, compute, frozen=weights, exact=True)

    def step(self, training: Batch, held_out: Batch | None, rate: float) -> Tensor:
        """Without `held_out`, as in warm-up, only the weights move. Returns the scores of both batches."""
        held_out_scores = None
        if held_out is not None:
            gradient, held_out_scores = self.architecture_gradient(training, held_out, rate)
            self.architecture.step(gradient)
        gradient, scores = self.weight_gradient(training)
        self.weights.step(gradient, rate, self.settings)
        return torch.stack([scores, torch.zeros_like(scores) if held_out_scores is None else held_out_scores])

    def mixing(self) -> list[Mixing]:
        """For each kind of cell."""
        alpha = self.architecture.logits()
        ops = alpha.softmax(dim=-1)
        for method in self.methods:
            ops = method.mix(ops, alpha, self.progress)
        if (skip := self._skip_weight()) is not None:
            ops = torch.cat([ops, skip.expand(*ops.shape[:2], 1)], dim=-1)
        edges = self.architecture.edge_weights()
        return list(map(Mixing, ops, [None] * len(ops) if edges is None else edges))

    def loss(self, engine: Engine, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images.to(memory_format=self.image_layout), self.mixing(), engine)
        return F.cross_entropy(logits, labels), logits

    def architecture_gradient(self, training: Batch, held_out: Batch, rate: float) -> tuple[Tensor, Tensor]:
        if self.settings.order == 1:
            gradient, scores = self.first_order_gradient(held_out)
        else:
            gradient, scores = self._unrolled_gradient(training, held_out, rate)
        if (penalty := self._penalty()) is not None:
            parts = torch.autograd.grad(penalty, self.architecture.parameters, materialize_grads=True)
            gradient = gradient + torch.cat([part.flatten() for part in parts])
        return gradient, scores

    def _unrolled_gradient(self, training: Batch, held_out: Batch, rate: float) -> tuple[Tensor, Tensor]:
        """The gradient of the held-out loss after one virtual step of the weights."""
        settings, weights = self.settings, self.weights
        descent = self.weight_gradient(training)[0]
        velocity = settings.momentum * weights.momentum + descent + settings.weight_decay * weights.values
        reach = rate  # by which the step follows the gradient
        if settings.nesterov:
            velocity = settings.momentum * velocity + descent + settings.weight_decay * weights.values
            reach *= 1 + settings.momentum
        with self._moved(-rate * velocity):
            joint, scores = self.joint_gradient(held_out)
        direction, direct = joint.split([len(weights.values), len(self.architecture.values)])
        epsilon = settings.probe / direction.norm().clamp(min=1e-30)
        with self._moved(epsilon * direction):
            ahead = self.probe_gradient(training)[0]
        with self._moved(-epsilon * direction):
            behind = self.probe_gradient(training)[0]
        gradient = direct - reach * (ahead - behind) / (2 * epsilon)
        if self.compute.loss_scale:  # an overflow in either pass must reach the optimiser, which then skips the step
            gradient = gradient + 0 * (descent.sum() + direction.sum())
        return gradient, scores

    @contextmanager
    def _moved(self, offset: Tensor) -> Iterator[None]:
        original = self.weights.values.clone()  # subtracting the offset again would not give the same bits
        self.weights.values += offset.nan_to_num(0, 0, 0) if self.compute.loss_scale else offset
        try:
            yield
        finally:
            self.weights.values.copy_(original)

    def _skip_weight(self) -> Tensor | None:
        return _sum([method.skip_weight(self.progress) for method in self.methods])

    def _penalty(self) -> Tensor | None:
        alpha, beta = self.architecture.logits(), self.architecture.beta
        terms = [method.penalty(alpha, self.progress) for method in self.methods]
        if self.expected_cost:
            terms.append(self.settings.budget_weight * self.expected_cost.excess(alpha, beta))
        return _sum(terms)

    def genotype(self) -> AnyGenotype:
        architecture = self.architecture
        return self.problem.derive(op_scores(architecture.logits(), architecture.beta, self.decisions, self.methods))

    def hessian_product(self, batch: Batch, vector: Tensor) -> Tensor:
        """The loss's Hessian in α, times `vector`. Only the plain engine has second derivatives."""
        alpha = self.architecture.alpha

        def slope(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            loss, logits = self.loss(plain_engine, images, labels)
            return torch.autograd.grad(loss, alpha, create_graph=True)[0].flatten() @ vector, logits

        eager = Compute(self.compute.device, PLAIN, ranks=self.compute.ranks)
        return Gradient(slope, [alpha], eager, frozen=self.weights.parameters, exact=True)(batch)[0]

    def state(self) -> dict[str, Tensor]:
        return self.weights.state() | self.architecture.state() | self.compute.state()


def _sum(terms: list[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return torch.stack(present).sum() if present else None
