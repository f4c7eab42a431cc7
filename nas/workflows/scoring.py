"""`nas score`."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nas.common.progress import progress_bar
from nas.config import Config, ConfigSource, Overrides
from nas.data.opening import open_data
from nas.data.readers.python import Datasets
from nas.errors import InputError
from nas.experiment.settings import choose_genotype, prepare_config, with_datasets
from nas.experiment.shared_weights import supernet_scores
from nas.genotype import AnyGenotype
from nas.runtime.hardware import choose_device, tuned_for
from nas.searching.proxies import BUILT_IN, ProxyScorer, check_proxies, combined
from nas.searching.table import read_table
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")


def score(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    genotypes: Sequence[GenotypeSource] | GenotypeSource = (),
    datasets: Datasets | None = None,
) -> list[dict[str, Any]]:
    """For each genotype, or else the config's own: its `text`, and each of `search.proxies`, by default all of ours.

    Higher is better, and None is a failure. Several genotypes and proxies also give their rank `ensemble`.
    A proxy that `search.table` has is looked up. `datasets` is as in `run`.
    If `config` is the folder of a run with a supernet, `supernet` is the held-out top-1 on its shared weights.
    """
    settings = prepare_config(config, overrides)
    settings = with_datasets(settings, datasets)
    names = BUILT_IN if settings.search.proxies is None else tuple(dict.fromkeys(settings.search.proxies))
    run = RunFolder(Path(config).expanduser()) if isinstance(config, str | os.PathLike) else None
    run = run if run and os.path.isfile(run.checkpoint("search")) else None
    if not names and not run:
        raise InputError("search.proxies is empty. Name some from `nas list proxies`, or set it to null for all.")
    table = read_table(settings.search.table) if settings.search.table else None
    listed = table.proxies(names) if table else {}
    names = tuple(listed) if listed and settings.search.proxies is None else names
    check_proxies(computed := [name for name in names if name not in listed])
    sources = [genotypes] if isinstance(genotypes, str | os.PathLike | AnyGenotype | Mapping) else list(genotypes)
    space = space_of(settings)
    chosen = [choose_genotype(space, source) for source in sources] or [choose_genotype(space, None)]
    texts = [genotype.text if genotype else space.family for genotype in chosen]
    columns = {name: np.array([values.get(text, -math.inf) for text in texts]) for name, values in listed.items()}
    columns |= _computed(settings, datasets, computed, chosen) if computed else {}
    columns = {name: columns[name] for name in names}
    if len(names) > 1 and len(chosen) > 1:
        columns["ensemble"] = combined(np.column_stack(list(columns.values())))
    if run:
        columns["supernet"] = np.array(supernet_scores(run, settings, list(filter(None, chosen)), datasets))
    return [
        {"text": text}
        | {name: float(scores[row]) if math.isfinite(scores[row]) else None for name, scores in columns.items()}
        for row, text in enumerate(texts)
    ]


def _computed(
    config: Config, datasets: Datasets | None, names: Sequence[str], genotypes: list[AnyGenotype | None]
) -> dict[str, np.ndarray]:
    with tuned_for(config.runtime, device := choose_device(config.device)):
        config, data = open_data(config, device, datasets=datasets)
        space = space_of(config)
        for genotype in genotypes:
            check_genotype(space, genotype)
        return _measured(ProxyScorer(space, data, data.splits["train"], config.seed), names, genotypes)


def _measured(scorer: ProxyScorer, names: Sequence[str], genotypes: list[AnyGenotype | None]) -> dict[str, np.ndarray]:
    parts: dict[str, list[list[float]]] = {name: [] for name in names}
    with progress_bar("scoring", len(genotypes)) as advance:
        for genotype in genotypes:
            for name in names:
                parts[name].append(scorer.measure(name, genotype))
            advance(1)
    for name, rows in parts.items():
        if len(rows) == 1 and len(rows[0]) > 1:
            log.info(f"{name} ranks the genotypes that are scored together, so one alone gets 0.")
    return {name: combined(np.array(rows)) for name, rows in parts.items()}
