"""A study's rounds of trials, and its verdicts."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from nas.common.significance import mean_and_deviation, welch_p_value
from nas.config import Config
from nas.data.readers.python import Datasets
from nas.genotype import AnyGenotype
from nas.reporting.diagram import try_to_render_cells
from nas.reporting.page import write_report
from nas.runs.trials import Trial, TrialRunner
from nas.searching.problem import Problem
from nas.spaces.families import space_of
from nas.spaces.genotypes import load_genotype
from nas.store.run_folder import RunFolder

Group = dict[str, Any]

_SIGNIFICANCE = 0.05


def verdict(first: Group, second: Group) -> str:
    if lost := [group["name"] for group in (first, second) if not group["trials"]]:
        return f"{first['name']} against {second['name']}: every trial of {' and of '.join(lost)} diverged."
    scores = [[trial["top1"] for trial in group["trials"]] for group in (first, second)]
    gap, p = first["mean"] - second["mean"], welch_p_value(*scores)
    difference = f"{first['name']} against {second['name']}: {gap:+.2f} points"
    if p is None:
        return f"{difference}. The runs are too few, or too alike, to tell whether that is noise."
    judgement = "exceeds the noise" if p < _SIGNIFICANCE else "does not exceed the noise"
    return f"{difference}, which {judgement} (Welch's t-test, p = {p:.2g})."


class Study:
    def __init__(self, config: Config, folder: RunFolder, compared: list, datasets: Datasets | None) -> None:
        self.config, self.folder = config, folder
        self.runner = TrialRunner(folder, config, datasets)
        self.record: dict[str, Any] = {"groups": [], "verdicts": [], "finished": False, "compared": compared}

    def search_and_choose(self) -> None:
        config, settings = self.config, self.config.study
        seeds = range(config.seed, config.seed + settings.searches)
        # The searches do not see the images that will judge their cells.
        held_out = config.updated(
            {"data.validation_fraction": config.data.validation_fraction or settings.validation_fraction}
        )
        searches = [self._trial("search", held_out, seed) for seed in seeds]
        self._save()
        self._run(searches)
        searches = [trial for trial in searches if not trial.diverged]

        epochs = min(settings.trial_epochs or math.ceil(config.train.epochs / 6), config.train.epochs)
        # The ramp keeps its length: scaled down it would vanish, and a trial would judge who survives the full rate.
        brief = held_out.updated({"train.epochs": epochs, "train.test_every": None})
        searched = [
            self._trial("searched", brief, s.config.seed, load_genotype(s.folder.genotype_file)) for s in searches
        ]
        problem = Problem(space_of(config))
        random = [self._trial("random", brief, seed, problem.random_genotype(seed)) for seed in seeds]
        self._run(searched + random)
        groups = [self._group("searched", searched, "validation"), self._group("random", random, "validation")]
        scored = [trial for trial in searched + random if not trial.diverged]
        winner = max(scored, key=lambda trial: trial.folder.read("result.json")["val_top1"])
        search_seconds = round(sum(trial.folder.read("result.json")["search_seconds"] for trial in searches), 2)
        choice = f"The winner on the held-out images is {winner.folder.path.name}."
        self.record |= {"groups": groups, "verdicts": [verdict(*groups), choice], "winner": winner.folder.path.name}
        assert winner.genotype is not None
        winner.genotype.save(self.folder.genotype_file, chosen_from=winner.folder.path.name)
        try_to_render_cells(winner.genotype, self.folder.path / "cells")
        self._save()

        finals = self._seeds("winner", winner.genotype)
        self._run(finals)
        final = self._group("winner", finals, "test")
        self.record |= {"groups": [*groups, final], "search_seconds": search_seconds}
        self._finish(final)

    def compare(self, genotypes: Sequence[tuple[str, AnyGenotype | None]]) -> None:
        trials = [
            self._seeds(f"genotype{number}" if genotype else "seed", genotype)
            for number, (_, genotype) in enumerate(genotypes, 1)
        ]
        self._save()
        self._run([trial for group in trials for trial in group])
        groups = [self._group(name, group, "test") for (name, _), group in zip(genotypes, trials, strict=True)]
        self.record |= {"groups": groups, "verdicts": [verdict(groups[0], other) for other in groups[1:]]}
        self._finish(groups[0] if len(groups) == 1 else None)

    def _run(self, trials: list[Trial]) -> None:
        self.runner.run(trials)
        if diverged := [trial.folder.path.name for trial in trials if trial.diverged]:
            self.record["diverged"] = self.record.get("diverged", []) + diverged

    def _trial(self, role: str, config: Config, seed: int, genotype: AnyGenotype | None = None) -> Trial:
        folder = RunFolder(self.folder.path / "trials" / f"{role}-{seed}")
        genotype = folder.genotype() or genotype if role == "random" else genotype  # as an earlier release drew it
        return Trial(folder, config.updated({"seed": seed}), "search" if role == "search" else "train", genotype)

    def _seeds(self, role: str, genotype: AnyGenotype | None) -> list[Trial]:
        first = self.config.seed
        return [
            self._trial(role, self.config, seed, genotype) for seed in range(first, first + self.config.study.seeds)
        ]

    def _group(self, name: str, trials: list[Trial], split: str) -> Group:
        rows = []
        for trial in (trial for trial in trials if not trial.diverged):
            result = trial.folder.read("result.json")
            row: dict[str, Any] = {"run": f"trials/{trial.folder.path.name}", "seed": trial.config.seed}
            row |= {"top1": result["top1" if split == "test" else "val_top1"]}
            rows.append(row | {key: result[key] for key in ("parameters", "macs", "train_seconds")})
        mean, deviation = mean_and_deviation([row["top1"] for row in rows]) if rows else (None, None)
        costs = {key: round(fmean(row[key] for row in rows)) if rows else None for key in ("parameters", "macs")}
        epochs = trials[0].config.train.epochs
        return {"name": name, "split": split, "epochs": epochs, "mean": mean, "std": deviation, **costs, "trials": rows}

    def _finish(self, headline: Group | None) -> None:
        seconds = round(sum(trial["train_seconds"] for group in self.record["groups"] for trial in group["trials"]), 2)
        result = {"train_seconds": seconds, "search_seconds": self.record.get("search_seconds", 0)}
        if headline:
            result |= {"top1": headline["mean"], "top1_std": headline["std"]}
            result |= {key: headline[key] for key in ("parameters", "macs")}
        self.folder.write("result.json", result)
        if diverged := self.record.get("diverged"):
            self.record["verdicts"].append(f"These trials diverged, and are in no mean: {', '.join(diverged)}.")
        self.record["finished"] = True
        self._save()

    def _save(self) -> None:
        self.folder.write("study.json", self.record)
        write_report(self.folder, self.folder.path / "report.html")
