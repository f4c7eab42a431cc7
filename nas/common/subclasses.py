"""Users' subclasses, in which a misspelt override would never be called."""

import difflib
import inspect
from collections.abc import Collection, Iterator
from types import CodeType

from nas.errors import InputError

_NEAR = 0.8  # by `difflib`'s ratio: a letter or two away


def check_overrides(
    kind: type, base: type, overridable: Collection[str], prefix: str | None = None, called: Collection[str] = ()
) -> None:
    """Refuses a member that looks like one of `overridable`, or starts with `prefix`, and that the class never uses.

    In a class that overrides nothing, any such method is taken for a mistake. Something else uses the `called` ones.
    """
    users = [
        parent for parent in reversed(kind.__mro__) if parent is not object and not parent.__module__.startswith("nas.")
    ]
    members = {name: value for parent in users if issubclass(parent, base) for name, value in vars(parent).items()}
    functions = [getattr(value, "fget", None) or getattr(value, "func", value) for value in members.values()]
    used = {
        name
        for function in functions
        if inspect.isfunction(function)
        for name in _names_in(inspect.unwrap(function).__code__)
    }
    left = [name for name in overridable if getattr(kind, name) is getattr(base, name)]
    for name, value in members.items():
        if name.startswith("_") or name in {*used, *called} or hasattr(base, name) or inspect.isdatadescriptor(value):
            continue
        is_method, spelling = inspect.isfunction(value), name.lower()
        is_near = difflib.get_close_matches(spelling, left, 1, _NEAR)
        is_meant = spelling.startswith((*left, *filter(None, [prefix]))) or len(left) == len(overridable)
        if is_near or (is_method and is_meant):
            begins = [override for override in left if spelling.startswith(override)]
            nearest = (begins or difflib.get_close_matches(spelling, left or overridable, 1, 0))[0]
            raise InputError(
                f"{kind.__name__}.{name} would never be used. Did you mean '{nearest}'? A {base.__name__} may "
                f"override {', '.join(overridable)}. If it is a helper of your own, start its name with _."
            )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
