"""Strategies are asked for candidates, and told their scores. They know nothing of how a trial runs."""

from nas.searching.strategies import evolution, from_supernet, guided, local, random_search  # noqa: F401 (registers them)
from nas.searching.strategies.base import Strategy, register_strategy, registered_strategies

__all__ = ["Strategy", "register_strategy", "registered_strategies"]
