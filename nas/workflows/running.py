"""`nas run`, `nas search` and `nas train`."""

from typing import Any

from nas.common.files import PathLike
from nas.config import ConfigSource, Overrides
from nas.data.readers.python import Datasets
from nas.runs.execution import execute
from nas.spaces.genotypes import GenotypeSource


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Search, then retrain the cell found. Returns `result.json`, with the folder's path as `run`.

    `datasets` replaces the config's data with your own (train, test, validation) `Dataset`s, of which only
    the first is needed. The same call again continues the run in `out`; a pause or a signal raises `Paused`.
    """
    return execute(("search", "train"), config, overrides, out, datasets)


def search(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Search and derive a genotype. See `run`."""
    return execute(("search",), config, overrides, out, datasets)


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    genotype: GenotypeSource | None = None,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Train a network from scratch, and test it. See `run`."""
    return execute(("train",), config, overrides, out, datasets, genotype)
