"""The baseline that every other strategy has to beat."""

from nas.genotype import AnyGenotype
from nas.searching.strategies.base import Strategy, register_strategy


@register_strategy("random")
class RandomSearch(Strategy):
    """Draws each candidate evenly from those within the limits."""

    default_proxies = None

    def propose(self) -> AnyGenotype | None:
        return self.random()
