"""Regularised evolution, with the sizes that NAS-Bench-201's authors gave it."""

from nas.genotype import AnyGenotype
from nas.searching.strategies.base import Strategy, register_strategy

_POPULATION, _TOURNAMENT = 10, 3


@register_strategy("evolution")
class Evolution(Strategy):
    """Regularised evolution (Real et al., 2019): mutates the best of a few among the latest trials."""

    default_proxies = None

    def propose(self) -> AnyGenotype | None:
        size = min(_POPULATION, max(self.settings.trials // 2, 1))  # a short search must still get to evolve
        if len(self.trials) < size:
            return self.random()
        parent = max(self.rng.choices(self.trials[-size:], k=_TOURNAMENT), key=lambda trial: trial.score)
        return self.mutation(parent.genotype) or self.random()
