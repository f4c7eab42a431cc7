"""Propose cheaply, then verify: strategies name candidates, and short trainings or a table choose among them."""

from nas.searching.trials import evolution, from_supernet, guided, random_search  # noqa: F401 (registers them)
from nas.searching.trials.strategy import Strategy, register_strategy, registered_strategies

__all__ = ["Strategy", "register_strategy", "registered_strategies"]
