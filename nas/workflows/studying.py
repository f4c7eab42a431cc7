"""`nas study`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from nas.common.files import PathLike
from nas.config import ConfigSource, Overrides, load_config
from nas.data.readers.python import Datasets
from nas.errors import InputError
from nas.experiment.study_pipeline import run_study
from nas.genotype import AnyGenotype
from nas.spaces.genotypes import GenotypeSource, load_genotype


def study(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    genotypes: Sequence[GenotypeSource] = (),
    names: Sequence[str] = (),
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Search with several seeds, compare the cells with random ones on held-out images, and retrain the best.

    With `study.vary`, run every combination of its values with several seeds, and add the result's `table`.
    With `study.strategies` or `search.table`, compare strategies by all that they find instead.
    With `genotypes`, train each of those with several seeds instead; likewise a hand-designed network.
    `names` picks from the first of them, when that has several. `datasets` is as in `run`. Returns `study.json`.
    """
    return run_study(load_config(config, overrides), out, datasets, _labelled(genotypes, names))


def _labelled(genotypes: Sequence[GenotypeSource], names: Sequence[str]) -> list[tuple[str, GenotypeSource]]:
    sources = [genotypes] if isinstance(genotypes, str | os.PathLike | AnyGenotype | Mapping) else genotypes
    labelled = [(_label(source, number), source) for number, source in enumerate(sources, 1)]
    if not names:
        return labelled
    if not sources:
        raise InputError("--name chooses among the genotypes of a file. Give that file with --genotype.")
    names = [names] if isinstance(names, str) else names
    return [*((name, load_genotype(sources[0], name)) for name in names), *labelled[1:]]


def _label(source: GenotypeSource, number: int) -> str:
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    return text if text.isidentifier() or os.path.exists(os.path.expanduser(text)) else f"genotype {number}"
