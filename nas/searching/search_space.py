"""A space as one search sees it: narrowed by its methods, and held to its cap and budgets."""

from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from nas.common.seeds import derive_seed, uniform_draws
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.ops import NONE, SKIP
from nas.ops.plan import Running
from nas.searching.latency.prediction import latency_limit
from nas.searching.latency.table import Timings
from nas.searching.methods.base import Method, build_methods
from nas.searching.methods.progressive import Progressive
from nas.spaces.base import Space
from nas.spaces.decisions import CostTable, Pick
from nas.spaces.derivation import AnyLimit, JointLimit, Limit, best_picks

M = TypeVar("M", bound=Method)


class SearchSpace:
    def __init__(self, space: Space) -> None:
        self.space, self.settings = space, space.search
        self.methods, self.decisions = build_methods(space), space.decisions()
        for method in self.methods:
            self.decisions = self.decisions.narrowed(method.candidates)
        self.has_extra_skip = any(method.skip_weight(torch.zeros(())) is not None for method in self.methods)
        if not space.knows_skips and (self.has_extra_skip or self.settings.max_skips is not None):
            what = "A method that adds a skip, such as darts_minus," if self.has_extra_skip else "search.max_skips"
            raise InputError(f"{what} needs to know what a skip is, which '{space.family}' does not say. Remove it.")

    def method(self, kind: type[M]) -> M | None:
        return next((method for method in self.methods if isinstance(method, kind)), None)

    @property
    def progressive(self) -> Progressive | None:
        return self.method(Progressive)

    def space_in(self, phase: int) -> Space:
        """A progressive search resizes its supernet from phase to phase."""
        return self.progressive.phases[phase].resized(self.space) if self.progressive else self.space

    def op_weights(self, alpha: Tensor, progress: Tensor) -> Tensor:
        ops = alpha.softmax(dim=-1)
        for method in self.methods:
            ops = method.mix(ops, alpha, progress)
        return ops

    def with_extra_skip(self, ops: Tensor, progress: Tensor) -> Tensor:
        """The ops' weights, and last that of the skip that methods add, if they add one."""
        skips = [skip for method in self.methods if (skip := method.skip_weight(progress)) is not None]
        return torch.cat([ops, torch.stack(skips).sum().expand(*ops.shape[:2], 1)], dim=-1) if skips else ops

    def running(self, columns: list[list[int]]) -> Running:
        """Those columns of each row, and the extra skip."""
        return tuple((*row, *[self.decisions.shape[2]] * self.has_extra_skip) for row in columns)

    def survivors(self, pruned: np.ndarray) -> list[Running]:
        return [self.running([np.flatnonzero(~row).tolist() for row in kind]) for kind in pruned]

    @cached_property
    def costs(self) -> CostTable:
        return self.space.cost_table(self.decisions)

    @cached_property
    def budgets(self) -> list[AnyLimit]:
        """On the retrained network."""
        counts = (("macs", "MACs", self.settings.max_macs), ("parameters", "parameters", self.settings.max_parameters))
        budgets = [self._budget(field, unit, most) for field, unit, most in counts if most]
        return [*budgets, self.latency] if self.settings.max_latency_ms else budgets

    def _budget(self, field: str, unit: str, most: int) -> AnyLimit:
        """`field` is one of a `Cost`."""
        key, space = f"search.max_{field}", self.space
        if space.costs_add_up:
            return Limit(key, unit, most, getattr(self.costs.base, field), getattr(self.costs, field))
        return JointLimit(
            key, unit, most, lambda picks: getattr(space.cost(space.genotype_of([*picks], self.decisions)), field)
        )

    @cached_property
    def timings(self) -> Timings:
        return Timings(self.space)

    @cached_property
    def latency(self) -> AnyLimit:
        return latency_limit(self.timings, self.decisions)

    def predicted_ms(self, genotype: AnyGenotype) -> float:
        return self.latency.used(self.space.picks_of(genotype, self.decisions)) / 1000

    @cached_property
    def limits(self) -> list[AnyLimit]:
        if self.settings.max_skips is None:
            return self.budgets
        skips = np.zeros(self.decisions.shape, np.int64)
        skips[0] = self.decisions.where(SKIP.__eq__)
        return [*self.budgets, Limit("search.max_skips", "skip connections", self.settings.max_skips, 0, skips)]

    def picks(self, scores: np.ndarray, *more: Limit) -> list[Pick]:
        if self.progressive:  # a pruned option scores 0, and is taken only if the limits leave no other way
            scores = np.where(scores == 0, scores.min() - scores[..., 0].size * np.ptp(scores), scores)
        return best_picks(scores, self.decisions, [*self.limits, *more], self.space.noun)

    def favoured(self, scores: np.ndarray) -> AnyGenotype:
        """The best within the limits, even if no path leads through it."""
        return self.space.genotype_of(self.picks(scores), self.decisions)

    def derive(self, scores: np.ndarray) -> AnyGenotype:
        """The best that is connected and within the limits."""
        if self.space.is_connected(genotype := self.favoured(scores)):
            return genotype
        connected = []
        for rows in self.space.paths():
            cuts = np.zeros(self.decisions.shape, np.int64)
            cuts[0, rows] = self.decisions.where(NONE.__eq__)[rows]
            with suppress(InputError):
                connected.append(self.picks(scores, Limit("search.space", "cuts", 0, 0, cuts)))
        if not connected:
            raise InputError(
                f"No {self.space.noun} of search.space is connected and within the limits. Raise them, or add ops."
            )
        best = max(connected, key=lambda picks: sum(scores[pick] for pick in picks))
        return self.space.genotype_of(best, self.decisions)

    def check_limits(self) -> None:
        """Refuses limits that no genotype can meet."""
        self.derive(np.zeros(self.decisions.shape))

    def random_genotype(self, seed: int) -> AnyGenotype:
        """Drawn evenly from the space, and then held to the limits."""
        kinds, rows, columns = self.decisions.shape
        draws = uniform_draws(derive_seed(seed, "random cell"), np.arange(kinds * rows), columns)
        return self.favoured(draws.reshape(kinds, rows, columns))
