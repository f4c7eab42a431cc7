"""Hill climbing from a network that is known to be good."""

from nas.genotype import AnyGenotype
from nas.searching.strategies.base import Strategy, register_strategy


@register_strategy("local")
class Local(Strategy):
    """Starts from the family's first guess, and tries changes to the best so far, the boldest first."""

    default_proxies = None
    starts_from_guess = True

    def propose(self) -> AnyGenotype | None:
        if (guess := self._pool.first_guess) is None and not self.trials:
            return self.random()
        if guess and self._is_untried(guess):
            return guess
        best = max(self.trials, key=lambda trial: trial.score).genotype if self.trials else guess
        assert best is not None
        bold = filter(self.is_new, self._pool.space.variations(best))
        return next(bold, None) or self.mutation(best) or self.random()
