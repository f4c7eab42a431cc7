"""Users' functions under their names. Their further parameters are options, which a config sets."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from nas.config.fields import NameWithOptions, name_and_options
from nas.errors import InputError, suggest

F = TypeVar("F", bound=Callable[..., Any])

_VALIDATION = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)


@dataclass
class Registry:
    noun: str
    decorator: str
    arguments: tuple[str, ...]  # those that each function takes first
    built_in: Collection[str]
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def register(self, name: str) -> Callable[[F], F]:
        if not isinstance(name, str) or not name or "." in name:
            raise InputError(f'@nas.{self.decorator} takes a name without dots, as in @nas.{self.decorator}("mine").')
        if name in self.built_in:
            raise InputError(f"'{name}' is a built-in {self.noun}. Register yours under another name.")

        def register(function: F) -> F:
            try:
                inspect.signature(function).bind_partial(*self.arguments)
            except TypeError:
                raise InputError(
                    f"The {self.noun} '{name}' must be a function of ({', '.join(self.arguments)})."
                ) from None
            self.functions[name] = function
            return function

        return register

    def knows(self, choice: NameWithOptions) -> bool:
        return name_and_options(choice)[0] in (*self.built_in, *self.functions)

    def options_of(self, name: str) -> dict[str, inspect.Parameter]:
        if name not in self.functions:
            return {}
        further = list(inspect.signature(self.functions[name]).parameters.values())[len(self.arguments) :]
        return {each.name: each for each in further if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}

    def chosen(self, choice: NameWithOptions, key: str, **offered: Any) -> Callable[..., Any] | None:
        """With its options, and those of `offered` that it takes. None for a built-in one."""
        name, given = name_and_options(choice)
        if not self.knows(choice):
            raise InputError(
                f"Unknown {self.noun} '{name}' in {key}. {suggest(name, [*self.built_in, *self.functions])} For one "
                "of your own, name its module in `plugins`, pass `nas --plugin MODULE`, or import it first."
            )
        options = self.options_of(name)
        taken = {option: value for option, value in offered.items() if options.pop(option, None)}
        for option in given.keys() - options.keys():
            advice = suggest(option, options) if options else "It takes none."
            raise InputError(f"Unknown option '{option}' of {key}.{name}. {advice}")
        for option, parameter in options.items():
            if option in given:
                taken[option] = _validated(given[option], self.functions[name], parameter, f"{key}.{name}.{option}")
            elif parameter.default is parameter.empty:
                raise InputError(f"{key}.{name}.{option} has no default. Set it.")
        return partial(self.functions[name], **taken) if name in self.functions else None


def _validated(value: Any, function: Callable[..., Any], parameter: inspect.Parameter, key: str) -> Any:
    kind = parameter.annotation
    if kind is parameter.empty:
        return value
    if isinstance(kind, str):  # the other annotations may name what only a type checker imports
        alone = type("Option", (), {"__annotations__": {"kind": kind}})
        kind = get_type_hints(alone, vars(inspect.getmodule(function) or inspect), include_extras=True)["kind"]
    try:
        return TypeAdapter(tuple[kind], config=_VALIDATION).validate_python((value,))[0]  # type: ignore[valid-type]
    except ValidationError as error:
        raise InputError(f"{key}: {error.errors()[0]['msg']}.") from None
