"""Finding the genotypes in lists and dicts, naming each by its place, and choosing one."""

import shlex
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from nas.common import limits
from nas.errors import InputError
from nas.genotype.cells import brief
from nas.genotype.documents import holds_genotype, is_positional
from nas.genotype.logs import last_printed

_Place = tuple[str, ...]
_MOST_LISTED = 100


def entries(data: Any) -> dict[str, Any]:
    """The genotypes inside `data`, valid or not, by name. There are none when it is itself meant as one."""
    found = list(_walk(data, (), set()))
    places = [place for place, _ in found]
    if places in ([], [()]) or (len(places) == 1 and _is_misspelt(places[0][0])):
        return {}
    named: dict[str, Any] = {}
    for place, (_, value) in zip(_shortened(places), found, strict=True):
        if (name := "/".join(place)) in named:
            raise InputError(f"Two genotypes are called {brief(name)}. Rename one.")
        named[name] = value
    return named


def chosen_name(genotypes: Mapping[str, Any], name: str | None) -> str:
    """`name` if it is there. Without one, the only genotype's."""
    names = [known for known in genotypes if known]
    if name is None:
        first, *others = genotypes
        if any(genotypes[other] is not genotypes[first] for other in others):  # aliases of one need no choice
            raise InputError(f"There are several genotypes. Choose one with --name: {_listed(names)}.")
        return first
    if name in names:
        return name
    if near := get_close_matches(name[:100], [] if name.isdigit() else names, n=1):
        mend = f"Did you mean {brief(near[0])}?"
    else:
        mend = f"Choose from: {_listed(names)}." if names else "Leave the name out."
    raise InputError(f"No genotype is called {brief(name)}. {mend}")


def _listed(names: list[str]) -> str:
    def shown(name: str) -> str:
        return shlex.quote(name) if name.isprintable() and len(name) <= 200 else brief(name)

    if len(names) <= _MOST_LISTED:
        return ", ".join(map(shown, names))
    return f"{', '.join(map(shown, names[:_MOST_LISTED]))} and {len(names) - _MOST_LISTED} more, to {shown(names[-1])}"


def _walk(data: Any, place: _Place, seen: set[int]) -> Iterator[tuple[_Place, Any]]:
    if isinstance(data, str):
        if "(" in data and last_printed(data):
            yield place, data
    elif holds_genotype(data) or is_positional(data):
        # What lies beside a `genotype` key, such as its parent, is not offered.
        is_record = isinstance(data, Mapping) and "genotype" in data and "normal" not in data
        inside = list(_walk_items(data["genotype"], place, seen)) if is_record else []
        yield from inside or [(place, data)]
    else:
        yield from _walk_items(data, place, seen)


def _walk_items(data: Any, place: _Place, seen: set[int]) -> Iterator[tuple[_Place, Any]]:
    if not isinstance(data, Mapping | list | tuple) or holds_genotype(data) or is_positional(data):
        return
    if len(place) >= limits.NESTING or id(data) in seen:  # Python's names can put one list in countless places
        return
    seen.add(id(data))
    for key, item in data.items() if isinstance(data, Mapping) else enumerate(data):
        if not isinstance(item, int | float):
            yield from _walk(item, (*place, key if isinstance(key, str) else brief(key)), seen)


def _is_misspelt(key: str) -> bool:
    return "genotype" not in key.lower() and bool(get_close_matches(key[:100], ["genotype"], cutoff=0.8))


def _shortened(places: list[_Place]) -> list[_Place]:
    """Without the first and last keys that all of them share."""
    if len(places) == 1:
        return [places[0][:1]]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, places)) > 1 and len({place[end] for place in places}) == 1:
            places = [place[rest] for place in places]
    return places
