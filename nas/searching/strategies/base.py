"""What a search strategy is, and the registry of them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from random import Random
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from nas.common.seeds import derive_seed
from nas.common.subclasses import check_overrides
from nas.errors import InputError, suggest
from nas.genotype import AnyGenotype
from nas.searching.estimator import Estimator
from nas.searching.oneshot.single_path import SinglePathStage
from nas.searching.oneshot.stage import SearchStage
from nas.searching.pool import Pool
from nas.spaces.genotypes import load_genotype

_REFUSALS = 1000  # of proposals in a row


class Observation(NamedTuple):
    genotype: AnyGenotype
    score: float  # higher is better; minus infinity for a trial that failed


class Strategy:
    """Proposes the candidates of a search. Override `propose`.

    A continued run makes a new one and tells it every trial again, so a proposal should follow from those and `rng`.
    """

    default_proxies: ClassVar[tuple[str, ...] | None] = ()  # for `search.proxies: null`. None takes no proxies at all
    supernet_stage: ClassVar[type[SearchStage | SinglePathStage] | None] = None  # runs before any proposal
    starts_from_guess: ClassVar[bool] = False  # it first proposes the family's guess, if there is one

    def __init__(self, pool: Pool, estimator: Estimator, seed: int) -> None:
        self._pool, self._estimator, self._seed, self.settings = pool, estimator, seed, pool.space.search
        self.trials: list[Observation] = []  # what it has been told, oldest first
        self.rng = Random()  # seeded anew each time that it is asked
        self._proposed: set[Hashable] = set()

    def ask(self) -> AnyGenotype | None:
        """The next candidate that `is_new`, or None if there is none."""
        self.rng = Random(derive_seed(self._seed, "proposal", len(self._proposed)))
        for _ in range(_REFUSALS):
            if (proposed := self.propose()) is None:
                break
            if self.is_new(genotype := load_genotype(proposed)):
                self._proposed.add(self._pool.space.identity(genotype))
                return genotype
        return None

    def tell(self, genotype: AnyGenotype, score: float) -> None:
        """A candidate's score at the first rung."""
        self.trials.append(Observation(genotype, score))
        self._proposed.add(self._pool.space.identity(genotype))

    def propose(self) -> AnyGenotype | str | None:
        """A candidate, or None if there is none. For one that `is_new` refuses, it is called again."""
        raise NotImplementedError

    def is_new(self, genotype: AnyGenotype) -> bool:
        """Whether it is connected, within the limits, and no network that has been proposed before."""
        return genotype in self._pool and self._is_untried(genotype)

    def random(self) -> AnyGenotype | None:
        """A new candidate, drawn evenly."""
        return self._first_untried(self._pool.draws(self.rng))

    def mutation(self, parent: AnyGenotype) -> AnyGenotype | None:
        """A new candidate that differs from `parent` in one decision."""
        return self._first_untried(self._pool.neighbours(parent, self.rng))

    def proxy_ranks(self, genotypes: Sequence[AnyGenotype]) -> np.ndarray:
        """From 0 to 1: how each stands among these, by `search.proxies` and by its size."""
        return self._estimator.proxy_ranks(genotypes)

    def _is_untried(self, genotype: AnyGenotype) -> bool:
        return self._pool.space.identity(genotype) not in self._proposed

    def _first_untried(self, genotypes: Iterable[AnyGenotype]) -> AnyGenotype | None:
        return next(filter(self._is_untried, genotypes), None)

    def _fixed_rng(self, *purpose: str | int) -> Random:
        """For draws that must be the same at whichever proposal they are made."""
        return Random(derive_seed(self._seed, "strategy", *purpose))


S = TypeVar("S", bound=type[Strategy])

_STRATEGIES: dict[str, type[Strategy]] = {}


def register_strategy(name: str) -> Callable[[S], S]:
    """Register a subclass of `Strategy`, so that `search.strategy` can name it."""
    if not isinstance(name, str):
        raise InputError('register_strategy takes the strategy\'s name: @register_strategy("my_strategy").')

    def register(strategy: S) -> S:
        if not (isinstance(strategy, type) and issubclass(strategy, Strategy)):
            raise InputError(f"Strategy '{name}' must be a subclass of nas.Strategy.")
        if name in _STRATEGIES and _STRATEGIES[name].__module__.startswith("nas."):
            raise InputError(f"'{name}' is a built-in strategy. Register yours under another name.")
        check_overrides(strategy, Strategy, ("propose", "default_proxies"))
        if strategy.propose is Strategy.propose:
            raise InputError(f"Strategy '{name}' must override `propose`.")
        _STRATEGIES[name] = strategy
        return strategy

    return register


def registered_strategies() -> dict[str, type[Strategy]]:
    return dict(_STRATEGIES)


def strategy_named(name: str, key: str = "search.strategy") -> type[Strategy]:
    if name not in _STRATEGIES:
        raise InputError(
            f"Unknown strategy '{name}' in {key}. {suggest(name, _STRATEGIES)} For a strategy of your own, "
            "name its module in the config's `plugins`, pass `nas --plugin MODULE`, or import it first."
        )
    return _STRATEGIES[name]
