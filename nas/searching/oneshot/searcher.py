"""A search step: the architecture's update on held-out images, then the weights' on the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nas.common.seeds import derive_seed
from nas.common.tensor_files import read_tensors
from nas.data.batches import Batch
from nas.engine import PLAIN, build_engine
from nas.genotype import AnyGenotype
from nas.ops.plan import Engine, Fusible, Mixing, plain_engine
from nas.runtime.compute import Compute
from nas.runtime.gradients import Gradient
from nas.runtime.hardware import seed_generators
from nas.searching.methods.alignment import LayerAlignment
from nas.searching.methods.base import ABSENT
from nas.searching.methods.gdas import GumbelSampling
from nas.searching.methods.smoothing import Smoothing
from nas.searching.oneshot.architecture import Architecture, op_scores
from nas.searching.oneshot.drop_path import dropping_edges
from nas.searching.oneshot.expected_cost import ExpectedCost
from nas.searching.search_space import SearchSpace
from nas.spaces.mixed_edges import drop_out_skips
from nas.training.building import EveryOption, build_model
from nas.training.first_weights import Donor

PROGRESSION = "progression/"  # how the names of its tensors start, in a checkpoint


class Progression(NamedTuple):
    """How far a progressive search has come."""

    phase: int
    pruned: np.ndarray  # in the shape of the decisions

    @classmethod
    def first(cls, search_space: SearchSpace) -> "Progression":
        return cls(0, np.zeros(search_space.decisions.shape, bool))


class Searcher:
    """One supernet with its α. A progressive search has one for each phase."""

    def __init__(
        self,
        search_space: SearchSpace,
        seed: int,
        compute: Compute,
        dtype: torch.dtype = torch.float32,
        progression: Progression | None = None,
        donor: Donor | None = None,
    ) -> None:
        self.search_space, self.seed, self.compute = search_space, seed, compute
        self.settings = settings = search_space.settings
        self.decisions, self.methods = search_space.decisions, search_space.methods
        self.progression = (progression or Progression.first(search_space)) if search_space.progressive else None
        self.step_number = 0  # seeds what is drawn once for a whole batch

        phase, pruned = self.progression or (0, None)
        progressive, space = search_space.progressive, search_space.space_in(phase)
        supernet = EveryOption(self.decisions, search_space.has_extra_skip)
        weights_seed = derive_seed(seed, "search", "weights", *[phase] * (phase > 0))
        self.model = build_model(space, supernet, settings, weights_seed, compute, donor, dtype)
        self.network, self.weights, self.progress = self.model.network, self.model.weights, self.model.progress
        self.skip_dropout = torch.zeros_like(self.progress)
        self.drop_path = settings.drop_path
        if progressive and progressive.phases[phase].skip_dropout:
            drop_out_skips(self.network, self.decisions.ops, self.skip_dropout)
        self.architecture = Architecture(settings, self.decisions, self.progress, compute.loss_scale, pruned)
        if donor:
            self.architecture.start_from(read_tensors(donor.checkpoint)[0])
        self.expected_cost = (
            ExpectedCost(search_space.budgets, self.decisions, self.progress) if search_space.budgets else None
        )
        self.survivors = search_space.survivors(pruned) if pruned is not None and phase else None

        # What these two methods add to the ops' weights: in all cells, and in each normal cell. Zero between steps.
        self.smoothing, self.alignment = search_space.method(Smoothing), search_space.method(LayerAlignment)
        self.offsets, self.cell_offsets = (
            self.progress.new_zeros(count, *self.decisions.shape[1:], requires_grad=True)
            for count in (len(self.decisions.kinds), space.repeated_cells)
        )
        self.engine = build_engine(compute.backend, settings.recompute)
        self._prepare_gradients(search_space.method(GumbelSampling))

    def _prepare_gradients(self, sampling: GumbelSampling | None) -> None:
        weights, architecture = self.weights.parameters, self.architecture.parameters
        self.takes_paths = sampling is not None
        comparing = sampling is not None and sampling.compares_all_ops(self.search_space.space)

        def gradient(wanted: list[Tensor], all_ops: bool = False, exact: bool = False) -> Gradient:
            kept = set(map(id, wanted))
            frozen = [
                tensor
                for tensor in (*weights, *architecture, self.offsets, self.cell_offsets)
                if id(tensor) not in kept
            ]
            gaps = self.weights.gaps if id(weights[0]) in kept else ()
            return Gradient(partial(self.loss, self.engine, all_ops=all_ops), wanted, self.compute, frozen, exact, gaps)

        self.weight_gradient = gradient(weights)
        self.first_order_gradient = gradient(architecture, comparing)
        self.joint_gradient = gradient([*weights, *architecture], comparing)
        self.probe_gradient = gradient(architecture, comparing, exact=True)
        if self.smoothing:
            self.offset_gradient, self.loss_alone = gradient([self.offsets]), gradient([])
        if self.alignment:
            self.cell_gradient = gradient([*weights, self.cell_offsets])
            self.exact_weight_gradient = gradient(weights, exact=True)

    def enter_epoch(self, epoch: int) -> None:
        self.progress.fill_(epoch / self.settings.epochs)
        if self.search_space.progressive and self.progression:
            self.skip_dropout.fill_(
                self.search_space.progressive.skip_dropout(self.progression.phase, epoch, self.settings)
            )

    def step(self, training: Batch, held_out: Batch | None, rate: float) -> Tensor:
        """Without `held_out`, as in warm-up, only the weights move. Returns the scores of both batches."""
        held_out_scores = None
        if held_out is not None:
            gradient, held_out_scores = self.architecture_gradient(training, held_out, rate)
            self.architecture.step(gradient)
        gradient, scores = self.training_gradient(training)
        (self.model.optimiser.step_where_used if self.takes_paths else self.model.optimiser.step)(gradient, rate)
        return torch.stack([scores, torch.zeros_like(scores) if held_out_scores is None else held_out_scores])

    def mixing(self) -> list[Mixing]:
        """For each kind of cell."""
        ops = self._op_weights() + self.offsets if self.smoothing else self._op_weights()
        ops = self.search_space.with_extra_skip(ops, self.progress)
        edges, nothing = self.architecture.edge_weights(), [None] * len(ops)
        return list(map(Mixing, ops, nothing if edges is None else edges, self.survivors or nothing))

    def loss(self, engine: Engine, images: Tensor, labels: Tensor, all_ops: bool = False) -> tuple[Tensor, Tensor]:
        """`all_ops` also runs those that were not drawn, for their gates' gradients."""
        mixing, is_path = self.mixing(), self.takes_paths and not all_ops
        mixing = list(map(self._drawn_path, mixing)) if is_path else mixing
        engine = dropping_edges(engine, self.drop_path, self.progress)
        engine = self._offsetting_cells(engine, mixing[0]) if self.alignment else engine
        outputs = self.model.outputs(lambda x, watched: self.network(x, mixing, watched), engine, images, labels)
        loss, logits = self.model.loss(outputs), outputs.logits
        return loss + 0 * mixing[0].ops.sum() if is_path else loss, logits  # α has a gradient even if no path is whole

    def _op_weights(self) -> Tensor:
        return self.search_space.op_weights(self.architecture.logits(), self.progress)

    def _drawn_path(self, mixing: Mixing) -> Mixing:
        if mixing.ops.is_meta:  # a rehearsal has no values to read
            return mixing
        drawn = mixing.ops[:, : self.decisions.shape[2]].argmax(1, True).tolist()
        return mixing._replace(running=self.search_space.running(drawn))

    def _offsetting_cells(self, engine: Engine, shared: Mixing) -> Engine:
        """For one pass. Each cell that is handed `shared` gets a copy of its own."""
        copies = iter(shared.ops + F.pad(self.cell_offsets, (0, int(self.search_space.has_extra_skip))))

        def offsetting(cell: Fusible, *given: Any) -> Tensor:
            *inputs, mixing = given
            return engine(cell, *inputs, shared._replace(ops=next(copies)) if mixing is shared else mixing)

        return offsetting

    def training_gradient(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What the weights' step follows."""
        if not self.smoothing:
            return self._aligned_gradient(batch)
        seed_generators(derive_seed(self.seed, "smoothing", self.step_number), self.compute.device)
        offsets = self.smoothing.offsets(
            self._op_weights().detach(),
            self.architecture.logits() > ABSENT,
            self.progress,
            loss=lambda values: _with(self.offsets, values, self.loss_alone, batch)[1][0],
            slope=lambda values: _with(self.offsets, values, self.offset_gradient, batch)[0],
        )
        return _with(self.offsets, offsets, self._aligned_gradient, batch)

    def _aligned_gradient(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.alignment:
            return self.weight_gradient(batch)
        joint, scores = self.cell_gradient(batch)
        gradient, slopes = joint.split([len(self.weights.values), self.cell_offsets.numel()])
        return gradient + self.alignment.gradient(
            slopes.view_as(self.cell_offsets),
            self.progress,
            lambda values: _with(self.cell_offsets, values, self.exact_weight_gradient, batch)[0],
        ), scores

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
        settings, weights, optimiser = self.settings, self.weights, self.model.optimiser
        descent = self.weight_gradient(training)[0]
        with self._moved(optimiser.virtual_step(descent, rate)):
            joint, scores = self.joint_gradient(held_out)
        slope, direct = joint.split([len(weights.values), len(self.architecture.values)])
        direction, reach = optimiser.pulled_back(descent, rate, slope)
        epsilon = settings.probe / direction.norm().clamp(min=1e-30)
        with self._moved(epsilon * direction):
            ahead = self.probe_gradient(training)[0]
        with self._moved(-epsilon * direction):
            behind = self.probe_gradient(training)[0]
        gradient = direct - reach * (ahead - behind) / (2 * epsilon)
        if self.compute.loss_scale:  # an overflow in either pass must reach the optimiser, which then skips the step
            gradient = gradient + 0 * (descent.sum() + slope.sum())
        return gradient, scores

    @contextmanager
    def _moved(self, offset: Tensor) -> Iterator[None]:
        original = self.weights.values.clone()  # subtracting the offset again would not give the same bits
        self.weights.values += offset.nan_to_num(0, 0, 0) if self.compute.loss_scale else offset
        try:
            yield
        finally:
            self.weights.values.copy_(original)

    def _penalty(self) -> Tensor | None:
        alpha, beta = self.architecture.logits(), self.architecture.beta
        terms = [method.penalty(alpha, self.progress) for method in self.methods]
        if self.expected_cost:
            terms.append(self.settings.budget_weight * self.expected_cost.excess(alpha, beta))
        return _sum(terms)

    def scores(self) -> np.ndarray:
        return op_scores(self.architecture.logits(), self.architecture.beta, self.decisions, self.methods)

    def genotype(self) -> AnyGenotype:
        return self.search_space.derive(self.scores())

    def hessian_product(self, batch: Batch, vector: Tensor) -> Tensor:
        """The loss's Hessian in α, times `vector`. Only the plain engine has second derivatives."""
        alpha = self.architecture.alpha

        def slope(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            loss, logits = self.loss(plain_engine, images, labels)
            return torch.autograd.grad(loss, alpha, create_graph=True)[0].flatten() @ vector, logits

        eager = Compute(self.compute.device, PLAIN, ranks=self.compute.ranks)
        return Gradient(slope, [alpha], eager, frozen=self.weights.parameters, exact=True)(batch)[0]

    def state(self) -> dict[str, Tensor]:
        state = self.model.state() | self.architecture.state()
        if self.progression:  # copies: a searcher is built for them, and not restored to them
            state |= {PROGRESSION + name: torch.tensor(value) for name, value in self.progression._asdict().items()}
        return state


def _with(
    offsets: Tensor, values: Tensor, gradient: Callable[[Batch], tuple[Tensor, Tensor]], batch: Batch
) -> tuple[Tensor, Tensor]:
    """The gradient while `offsets` hold `values`. They change in place, as a replayed graph needs."""
    offsets.detach().copy_(values)
    try:
        return gradient(batch)
    finally:
        offsets.detach().zero_()


def _sum(terms: list[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return torch.stack(present).sum() if present else None
