"""`nas run`, `nas search` and `nas train`."""

from collections.abc import Iterable
from typing import Any

from nas.common.files import PathLike
from nas.common.hooks import Hook, Hooks
from nas.config import ConfigSource, Overrides, load_config
from nas.data.readers.python import Datasets
from nas.experiment.pipeline import run_experiment
from nas.spaces.genotypes import GenotypeSource


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
    hooks: Hook | Iterable[Hook] = (),
) -> dict[str, Any]:
    """Search, then retrain the cell found. Returns `result.json`, with the folder's path as `run`.

    `datasets` replaces the config's data with your own (train, test, validation) `Dataset`s, of which only
    the first is needed. `hooks` hear each epoch's metrics and the result. The same call again continues the run
    in `out`; a pause or a signal raises `Paused`.
    """
    return run_experiment("run", load_config(config, overrides), out, datasets, Hooks(hooks))


def search(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
    hooks: Hook | Iterable[Hook] = (),
) -> dict[str, Any]:
    """Search and derive a genotype. See `run`."""
    return run_experiment("search", load_config(config, overrides), out, datasets, Hooks(hooks))


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    genotype: GenotypeSource | None = None,
    out: PathLike | None = None,
    datasets: Datasets | None = None,
    hooks: Hook | Iterable[Hook] = (),
) -> dict[str, Any]:
    """Train a network from scratch, and test it. See `run`."""
    given = [] if genotype is None else [genotype]
    return run_experiment("train", load_config(config, overrides), out, datasets, Hooks(hooks), given)
