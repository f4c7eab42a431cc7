"""What a search method is, and the registry of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeVar

from pydantic import ValidationError
from torch import Tensor

from nas.common.subclasses import check_overrides
from nas.config import SearchConfig
from nas.config.fields import Section
from nas.config.schema import DEFAULTS
from nas.errors import InputError, suggest
from nas.spaces.base import Space

ABSENT = -100.0  # the α of a pruned option, or past the end of a short row. Minus infinity would give methods NaN.


@dataclass(frozen=True)
class SearchEpoch:
    """A search as it stands at the end of an epoch."""

    epoch: int
    searched_epochs: int  # since the warm-up ended
    history: Sequence[dict[str, Any]]  # the metrics of the epochs before
    alpha: Tensor
    largest_eigenvalue: Callable[[int | None], float]  # of the held-out loss's Hessian in α, on so many images


class Method(Section):
    """A change to the search. Override only what it changes; annotated attributes are its options.

    In the `cells` family `alpha` is (2, edges, ops): the normal cell, then the reduction cell. In the others it is
    (1, decisions, options). `progress` is epoch / epochs, as a 0-dim tensor.
    `mix` and `skip_weight` run inside a step, so they must not read a tensor's value.
    """

    def check(self, settings: SearchConfig) -> None:
        """Raise ValueError for settings that make no sense with this method."""

    def candidates(self, ops: tuple[str, ...]) -> tuple[str, ...]:
        return ops

    def mix(self, weights: Tensor, alpha: Tensor, progress: Tensor) -> Tensor:
        """The ops' weights in one forward pass. `weights` starts as softmax(α)."""
        return weights

    def skip_weight(self, progress: Tensor) -> Tensor | None:
        """The weight of an extra skip connection on every edge, which derivation ignores."""
        return None

    def penalty(self, alpha: Tensor, progress: Tensor) -> Tensor | None:
        """A term of the architecture's loss."""
        return None

    def scores(self, scores: Tensor, alpha: Tensor) -> Tensor:
        """What derivation ranks ops by. `scores` starts as softmax(α), times the edges' weights."""
        return scores

    def review(self, search: SearchEpoch) -> dict[str, float]:
        """Numbers to log. A `chosen_epoch` among them ends the search, with the genotype of that epoch."""
        return {}


class StepMethod(Method):
    """A built-in method that changes the step in ways that no hook offers. It is told by its class, never its name."""

    def check_among(self, methods: Mapping[str, Method], space: Space) -> None:
        """Raise ValueError if it cannot go with the search's other methods, or in that space."""


def refuse_beside(methods: Mapping[str, Method], kind: type | UnionType, because_it: str) -> None:
    for name, method in methods.items():
        if isinstance(method, kind):
            raise ValueError(f"{name} {because_it}. Use one of the two.")


M = TypeVar("M", bound=type[Method])

_OVERRIDABLE = ("check", "candidates", "mix", "skip_weight", "penalty", "scores", "review")
_METHODS: dict[str, type[Method]] = {}


def register_method(name: str) -> Callable[[M], M]:
    """Register a subclass of `Method`, so that `search.methods` can name it."""

    def register(method: M) -> M:
        if not (isinstance(method, type) and issubclass(method, Method)):
            raise InputError(f"Method '{name}' must be a subclass of nas.Method.")
        if is_built_in(name):
            raise InputError(f"'{name}' is a built-in method. Register yours under another name.")
        check_overrides(method, Method, _OVERRIDABLE, called=method.__pydantic_decorators__.model_validators)
        _METHODS[name] = method
        return method

    return register


def registered_methods() -> dict[str, type[Method]]:
    return dict(_METHODS)


def is_built_in(name: str) -> bool:
    return name in _METHODS and _METHODS[name].__module__.startswith("nas.searching.")


def build_methods(space: Space) -> list[Method]:
    unread = [key for key in space.unread_keys() if key.startswith("search.")]  # a borrowed recipe may set them
    settings = space.search.model_copy(update={key.removeprefix("search."): DEFAULTS[key] for key in unread})
    methods = {name: _build(name, options, settings) for name, options in settings.methods.items()}
    for name, method in methods.items():
        try:
            if isinstance(method, StepMethod):
                method.check_among(methods, space)
        except ValueError as error:
            raise InputError(f"search.methods.{name}: {error}") from None
    return list(methods.values())


def _build(name: str, options: dict[str, Any], settings: SearchConfig) -> Method:
    if name not in _METHODS:
        raise InputError(
            f"Unknown method '{name}' in search.methods. {suggest(name, _METHODS)} For a method of your own, "
            "name its module in the config's `plugins`, pass `nas --plugin MODULE`, or import it first."
        )
    kind = _METHODS[name]
    for option in options.keys() - kind.model_fields.keys():
        advice = suggest(option, kind.model_fields) if kind.model_fields else "It takes none."
        raise InputError(f"Unknown option '{option}' of search.methods.{name}. {advice}")
    try:
        method = kind(**options)
        method.check(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"search.methods.{'.'.join([name, *map(str, problem['loc'])])}: {problem['msg']}.") from None
    except ValueError as error:
        raise InputError(f"search.methods.{name}: {error}") from None
    return method
