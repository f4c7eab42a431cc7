"""The weights' update in every stage. Each optimiser works on the whole network as one vector."""

from collections.abc import Callable
from typing import Any

from nas.config import StageConfig
from nas.config.fields import name_and_options
from nas.runtime.weights import FlatWeights
from nas.training.optimisers.adamw import AdamW
from nas.training.optimisers.base import Optimiser
from nas.training.optimisers.muon import Muon
from nas.training.optimisers.registered import Registered
from nas.training.optimisers.sgd import Sgd
from nas.training.registry import F, Registry

__all__ = ["OPTIMISERS", "Optimiser", "build_optimiser", "register_optimizer", "users_optimiser", "vectors_kept"]

_BUILT_IN: dict[str, type[Optimiser]] = {"sgd": Sgd, "adamw": AdamW, "muon": Muon}
OPTIMISERS = Registry("optimiser", "register_optimizer", ("named_parameters", "settings"), _BUILT_IN)


def register_optimizer(name: str) -> Callable[[F], F]:
    """Register a function `(named_parameters, settings) -> torch.optim.Optimizer`.

    `search.optimizer` and `train.optimizer` can then name it.
    """
    return OPTIMISERS.register(name)


def users_optimiser(settings: StageConfig) -> Callable[..., Any] | None:
    return OPTIMISERS.chosen(settings.optimizer, f"{settings.stage}.optimizer")


def build_optimiser(weights: FlatWeights, settings: StageConfig, seed: int = 0) -> Optimiser:
    if function := users_optimiser(settings):
        return Registered(weights, settings, function, seed)
    return _BUILT_IN[name_and_options(settings.optimizer)[0]](weights, settings)


def vectors_kept(settings: StageConfig) -> int:
    return _BUILT_IN.get(name_and_options(settings.optimizer)[0], Registered).vectors
