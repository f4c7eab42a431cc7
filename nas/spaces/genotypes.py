"""Finding the genotype that a user means: a file, a run folder, a shipped name or pasted text."""

import json
import logging
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from nas.common import limits
from nas.common.files import read_text, shipped
from nas.common.formats import GENOTYPE
from nas.errors import InputError, suggest
from nas.genotype import AnyGenotype
from nas.genotype.cells import Genotype, brief
from nas.genotype.documents import Reading
from nas.genotype.op_names import retranslated, translated
from nas.genotype.text import FENCE_OR_COMMENT, from_document, from_text, refuse_name
from nas.spaces import modules_named

log = logging.getLogger("nas")

# What text has and a mistyped path or name does not.
_PASTED = re.compile(r"[\n{]|[=:(]\s?[\[(]| --\w")
_RUN_FILES = ("config.yaml", "data.json")
_GIVEN, _PASTED_TEXT = "The genotype given", "The pasted text"

GenotypeSource = AnyGenotype | str | os.PathLike[str] | Mapping[str, Any]


def shipped_genotypes() -> list[str]:
    """The names that `load_genotype` knows."""
    return sorted(path.stem for path in shipped("genotypes").glob("*.json"))


def load_genotype(source: GenotypeSource, name: str | None = None) -> AnyGenotype:
    """Read a file, a run folder, a shipped name, pasted text or a mapping. Nothing in it is executed.

    `name` picks one genotype from a source that has several: by its variable, its key or its place in a list.
    """
    name = None if name is None else str(name)
    if isinstance(source, AnyGenotype):
        refuse_name(name)
        return retranslated(source) if isinstance(source, Genotype) else source
    if isinstance(source, Mapping) and (found := _of_another_family(source, _GIVEN, name)):
        return found
    if _is_flat(source) and (found := _of_another_family(repr(source), _GIVEN, name)):  # read as it prints
        return found
    if isinstance(source, Mapping) or (isinstance(source, tuple) and hasattr(source, "_fields")):
        return _accepted(from_document(source, _GIVEN, name), _GIVEN)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A genotype is a file, a run folder, a name or pasted text, not {brief(source)}.")
    given = os.fspath(source)
    if path := _find_file(given):
        text, origin = read_text(path, limits.GENOTYPE_BYTES), str(path)
        found = _of_another_family(text, origin, name)
        return found or _accepted(from_text(text, origin, name), origin, _is_in_a_run(path))
    if len(given) > limits.GENOTYPE_BYTES:
        raise InputError(f"The pasted genotype is over the limit of {limits.GENOTYPE_BYTES // 2**20} MB.")
    text = given.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if found := _of_another_family(text, _PASTED_TEXT, name):
        return found
    if _PASTED.search(given):
        return _accepted(from_text(text, _PASTED_TEXT, name), _PASTED_TEXT)
    if os.path.isdir(os.path.expanduser(given)):
        raise InputError(f"{given} has no genotype.json. Give the folder of a search, or a genotype's file.")
    raise InputError(
        f"There is no file, run folder or shipped genotype called {given[:300]!r}. "
        + suggest(given.lower(), shipped_genotypes())
    )


def genotype_in_text(text: str, origin: str) -> AnyGenotype:
    """The one-line form of any family's. It is never taken for a path."""
    if found := _of_another_family(text, origin):
        return found
    if not _PASTED.search(text):
        raise InputError(f"{origin}: {brief(text)} is not the text of a genotype.")
    return _accepted(from_text(text, origin), origin)


def stored_genotype(data: Mapping[str, Any]) -> AnyGenotype:
    """The inverse of any family's `to_dict`."""
    return _of_another_family(data, "The genotype") or Genotype.from_dict(data)


def _of_another_family(source: str | Mapping[str, Any], origin: str, name: str | None = None) -> AnyGenotype | None:
    """These have a one-line and a stored form. All else is left to the readers of DARTS's many forms."""
    kinds = _other_kinds()
    source = FENCE_OR_COMMENT.sub("", source) if isinstance(source, str) else source
    try:
        if isinstance(source, str) and '"family"' not in source:
            readings = (kind.from_text(source.strip().strip("'\"")) for kind in kinds)
        elif data := _stored_form(source):
            readings = (kind.from_stored(data) for kind in kinds)
            if not any(kind.from_stored(data) for kind in kinds) and "text" in data:
                known = [kind.family for kind in kinds if hasattr(kind, "family")]
                advice = suggest(str(data["family"]), known)
                raise InputError(f"The family {brief(data['family'])} has no genotype of 'text' alone. {advice}")
        else:
            return None
        if found := next(filter(None, readings), None):
            refuse_name(name)
        return found
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _is_flat(source: object) -> bool:
    values = source.values() if isinstance(source, dict) else source if isinstance(source, list | tuple) else [None]
    return all(isinstance(value, str | int) for value in values)


@cache
def _other_kinds() -> list[type[AnyGenotype]]:
    return [module.GENOTYPE for module in modules_named("genotype")]


def _stored_form(source: str | Mapping[str, Any]) -> dict[str, Any] | None:
    data: Any = source
    try:
        data = json.loads(source) if isinstance(source, str) else source
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and not re.search("normal|Genotype", error.doc):
            raise InputError(f"It is not valid JSON: {error.msg}, on line {error.lineno}.") from None
    if isinstance(data, Mapping) and "family" not in data:
        data = data.get("genotype")  # as an export holds it
    if not isinstance(data, Mapping) or "family" not in data or "normal" in data:
        return None
    return GENOTYPE.upgraded({**data, "version": data.get("genotype_version", data.get("version", 1))}, "The genotype")


def _accepted(reading: Reading, origin: str, is_in_a_run: bool = False) -> Genotype:
    for warning in reading.warnings:
        log.warning("%s: %s", origin, warning)
    if reading.is_a_runs or is_in_a_run:  # it was built with these names, so Katib's are a plugin's ops
        return reading.genotype
    return translated(reading.genotype, origin)


def _is_in_a_run(path: Path) -> bool:
    return path.name == "genotype.json" and all(path.with_name(mark).exists() for mark in _RUN_FILES)


def _find_file(given: str) -> Path | None:
    # Unlike pathlib, os.path answers False for pasted text that is too long to be a path.
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        path = os.path.join(path, "genotype.json")
    if os.path.exists(path):
        return Path(path)
    return shipped("genotypes") / f"{given}.json" if given in shipped_genotypes() else None
