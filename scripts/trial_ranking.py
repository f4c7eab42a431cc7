"""Do continued trials rank networks as well as fresh ones? Random networks get both kinds, and a full training.

The full training has another seed, and is scored on held-out images that no trial sees. Each seed draws its own
networks and halves, as a search does. Seeds that the folder holds already are reused.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
from scipy.stats import bootstrap, spearmanr

import nas
from nas.choosing import Chooser
from nas.common.files import write_json
from nas.common.hooks import Hooks
from nas.config import Config
from nas.experiment.opening import open_session
from nas.experiment.resolving import resolve
from nas.experiment.stages import trial_executor
from nas.searching.setup import SearchSetup
from nas.store.run_folder import RunFolder
from nas.trials.halving import Rungs
from nas.trials.trial import Trial, brief_config

WAYS = ("first rung", "continued", "fresh")


def measure(config: Config, cells: int, scratch: Path) -> list[dict[str, float]]:
    first, last = Rungs.of(config).epochs[-2:]
    with open_session(resolve("search", config, RunFolder(scratch)), Hooks()) as session:
        config, pool = session.config, SearchSetup(session.config.search).pool(session.space)
        on_halves = trial_executor(session, Chooser(session.device, session.ranks), pool)
        splits = on_halves.session.data.splits | {"validation": session.data.splits["validation"]}
        on_unseen = replace(on_halves, session=replace(session, data=replace(session.data, splits=splits)))
        other_seed, rows = config.updated({"seed": config.seed + 10**6}), []
        for number, genotype in enumerate(islice(pool.draws(Random(config.seed)), cells)):
            folders = [RunFolder(scratch / f"{number}-{kind}") for kind in range(4)]
            trials = {
                "first rung": Trial(folders[0], brief_config(config, first), genotype),
                "continued": Trial(folders[1], brief_config(config, last - first), genotype, folders[0], rung=1),
                "fresh": Trial(folders[2], brief_config(config, last), genotype),
            }
            full = Trial(folders[3], brief_config(other_seed, config.train.epochs), genotype)
            on_halves.run(trials.values())
            on_unseen.run([full])
            rows.append({way: trial.outcome().score for way, trial in (trials | {"full": full}).items()})
        return rows


def report(seeds: Sequence[list[dict[str, float]]]) -> None:
    """Scores are taken from their seed's mean, since a search compares only its own candidates."""
    tables = [np.array([[row[way] for way in (*WAYS, "full")] for row in rows]) for rows in seeds]
    *scores, full = np.concatenate([table - table.mean(axis=0) for table in tables]).T
    print(f"{len(full)} networks, whose full trainings have a deviation of {full.std():.2f} points")
    for way, score in zip(WAYS, scores, strict=True):
        print(f"{way:12}Spearman {spearmanr(score, full).statistic:.2f}")

    def lead(continued: np.ndarray, fresh: np.ndarray, full: np.ndarray) -> float:
        return spearmanr(continued, full).statistic - spearmanr(fresh, full).statistic

    samples = (*scores[1:], full)
    low, high = bootstrap(samples, lead, paired=True, method="percentile", random_state=0).confidence_interval
    print(f"continued - fresh: {lead(*samples):+.2f} (95% bootstrap interval: {low:+.2f} to {high:+.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", help="one whose trials have two rungs or more")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--cells", type=int, default=12, help="how many each seed draws")
    arguments = parser.parse_intermixed_args()
    config = nas.load_config(arguments.recipe, ["data.validation_fraction=0.25", *arguments.settings])
    if len(Rungs.of(config).epochs) < 2:
        parser.error("These trials have one rung. Raise search.trials or search.trial_epochs.")
    asked, seeds = {"recipe": arguments.recipe, "settings": arguments.settings, "cells": arguments.cells}, []
    for seed in arguments.seeds:
        if not (file := arguments.out / f"{seed}.json").exists():
            with TemporaryDirectory() as scratch:
                rows = measure(config.updated({"seed": seed}), arguments.cells, Path(scratch))
            write_json(file, {"asked": asked, "rows": rows})
        if (stored := json.loads(file.read_bytes()))["asked"] != asked:
            parser.error(f"{file} was measured with other settings. Choose another --out.")
        seeds.append(stored["rows"])
    report(seeds)


if __name__ == "__main__":
    main()
