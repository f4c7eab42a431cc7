"""Finding the genotype that a user means: a file, a run folder, a shipped name or pasted text."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nas import limits
from nas.errors import InputError, suggest
from nas.files import read_text, shipped
from nas.genotype.cells import Genotype, brief
from nas.genotype.layouts import from_data
from nas.genotype.text import from_text, refuse_name

# What text has and a mistyped path or name does not.
_PASTED = re.compile(r"[\n{]|[=:(]\s?[\[(]| --\w")

GenotypeSource = Genotype | str | os.PathLike[str] | Mapping[str, Any]


def shipped_genotypes() -> list[str]:
    """The names that `load_genotype` knows."""
    return sorted(path.stem for path in shipped("genotypes").glob("*.json"))


def load_genotype(source: GenotypeSource, name: str | None = None) -> Genotype:
    """Read a file, a run folder, a shipped name, pasted text or a mapping. Nothing in it is executed.

    `name` picks one genotype from Python source that defines several.
    """
    if isinstance(source, Genotype | Mapping):
        refuse_name(name)
        return source if isinstance(source, Genotype) else from_data(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A genotype is a file, a run folder, a name or pasted text, not {brief(source)}.")
    given = os.fspath(source)
    if path := _find_file(given):
        return from_text(read_text(path, limits.GENOTYPE_BYTES), str(path), name)
    if _PASTED.search(given):
        if len(given) > limits.GENOTYPE_BYTES:
            raise InputError(f"The pasted genotype is over the limit of {limits.GENOTYPE_BYTES // 2**20} MB.")
        text = given.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        return from_text(text, "The pasted text", name)
    if os.path.isdir(os.path.expanduser(given)):
        raise InputError(f"{given} has no genotype.json. Give the folder of a search, or a genotype's file.")
    raise InputError(
        f"There is no file, run folder or shipped genotype called {given[:300]!r}. "
        + suggest(given.lower(), shipped_genotypes())
    )


def _find_file(given: str) -> Path | None:
    # Unlike pathlib, os.path answers False for pasted text that is too long to be a path.
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        path = os.path.join(path, "genotype.json")
    if os.path.exists(path):
        return Path(path)
    return shipped("genotypes") / f"{given}.json" if given in shipped_genotypes() else None
