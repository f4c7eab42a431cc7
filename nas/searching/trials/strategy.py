"""What a search strategy is, and the registry of them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from random import Random
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import numpy as np

from nas.common.seeds import derive_seed
from nas.common.subclasses import check_overrides
from nas.errors import InputError, suggest
from nas.genotype import AnyGenotype
from nas.searching.oneshot.single_path import SinglePathStage
from nas.searching.oneshot.stage import SearchStage

if TYPE_CHECKING:
    from nas.searching.trials.search import Search


class Trial(NamedTuple):
    genotype: AnyGenotype
    score: float  # higher is better; minus infinity for one that failed


class Strategy:
    """Proposes the candidates of a search. Override `propose`.

    A continued run makes a new one, so a proposal should follow from `trials` and `rng` alone.
    """

    default_proxies: ClassVar[tuple[str, ...] | None] = ()  # for `search.proxies: null`. None takes no proxies at all
    supernet_stage: ClassVar[type[SearchStage | SinglePathStage] | None] = None  # runs before any proposal

    def __init__(self, search: "Search") -> None:
        self._search, self.settings = search, search.settings
        self.trials: list[Trial] = []  # those that have been scored, oldest first
        self.rng = Random()  # seeded anew for each proposal
        self._proposed: set[Hashable] = set()

    def propose(self) -> AnyGenotype | str | None:
        """The next candidate, or None if there is none. For one that `is_new` refuses, it is asked again."""
        raise NotImplementedError

    def is_new(self, genotype: AnyGenotype) -> bool:
        """Whether it is connected, within the limits, and no network that has been proposed before."""
        return genotype in self._search.pool and self._is_untried(genotype)

    def random(self) -> AnyGenotype | None:
        """A new candidate, drawn evenly."""
        return self._first_untried(self._search.pool.draws(self.rng))

    def mutation(self, parent: AnyGenotype) -> AnyGenotype | None:
        """A new candidate that differs from `parent` in one decision."""
        return self._first_untried(self._search.pool.neighbours(parent, self.rng))

    def proxy_ranks(self, genotypes: Sequence[AnyGenotype]) -> np.ndarray:
        """From 0 to 1: how each stands among these, by `search.proxies` and by its size."""
        return self._search.proxy_ranks(genotypes)

    def _is_untried(self, genotype: AnyGenotype) -> bool:
        return self._search.space.identity(genotype) not in self._proposed

    def _first_untried(self, genotypes: Iterable[AnyGenotype]) -> AnyGenotype | None:
        return next(filter(self._is_untried, genotypes), None)

    def _fixed_rng(self, *purpose: str | int) -> Random:
        """For draws that must be the same at whichever proposal they are made."""
        return Random(derive_seed(self._search.seed, "strategy", *purpose))


S = TypeVar("S", bound=type[Strategy])

_STRATEGIES: dict[str, type[Strategy]] = {}
_RESERVED = ("gradient", "single_path", "random", "evolution", "guided")


def register_strategy(name: str) -> Callable[[S], S]:
    """Register a subclass of `Strategy`, so that `search.strategy` can name it."""
    if not isinstance(name, str):
        raise InputError('register_strategy takes the strategy\'s name: @register_strategy("my_strategy").')

    def register(strategy: S) -> S:
        if not (isinstance(strategy, type) and issubclass(strategy, Strategy)):
            raise InputError(f"Strategy '{name}' must be a subclass of nas.Strategy.")
        if name in _RESERVED and not strategy.__module__.startswith(f"{__package__}."):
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
