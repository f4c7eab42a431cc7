"""A study's rounds of runs."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from operator import attrgetter
from random import Random
from statistics import fmean
from typing import Any

from nas.common import limits
from nas.common.seeds import derive_seed
from nas.common.significance import mean_and_deviation
from nas.config import Config, Stage
from nas.data.readers.python import Datasets
from nas.errors import Diverged
from nas.genotype import AnyGenotype
from nas.reporting.diagram import try_to_render_cells
from nas.reporting.page import write_report
from nas.reporting.tables import metric_of
from nas.runs.baseline import baseline_config
from nas.runs.groups import Group, group_of, mean_curve, verdict
from nas.runs.searching import checked_pool
from nas.runs.table_study import TableJudge, searched_in_memory
from nas.runs.trial_runs import TrialRun, TrialRunner
from nas.searching.trials.lookups import Lookups
from nas.searching.trials.pool import Pool
from nas.spaces.families import space_of
from nas.spaces.genotypes import load_genotype
from nas.store.run_folder import RunFolder

_RANDOM_SEARCH = {"search.strategy": "random", "search.proxies": None}


def strategy_configs(config: Config) -> dict[str, Config]:
    """Those that the study compares. Without any, it retrains the best cell that its searches find."""
    names = config.study.strategies or ((config.search.strategy,) if config.search.table else ())
    if config.search.table and config.study.random_search:  # a look-up takes no time, so it gets as many trials
        names = (*names, "random")
    return {name: config.updated({"search.strategy": name}) for name in names}


class Study:
    def __init__(self, config: Config, folder: RunFolder, compared: list, datasets: Datasets | None) -> None:
        self.config, self.folder = config.updated({"train.baseline": False}), folder  # the study has one for all
        self.runner = TrialRunner(folder, config, datasets)
        self.seeds = range(config.seed, config.seed + config.study.searches)
        self.record: dict[str, Any] = {"groups": [], "verdicts": [], "finished": False, "compared": compared}
        self.stored = folder.read("study.json")
        self.metric = "balanced_top1" if config.train.balance_classes else "top1"
        if self.stored.get("groups"):  # it goes on as it began
            self.metric = metric_of(self.stored["groups"][0])

    def search_and_choose(self) -> None:
        config, settings = self.config, self.config.study
        # The searches do not see the images that will judge their cells.
        held_out = config.updated(
            {"data.validation_fraction": config.data.validation_fraction or settings.validation_fraction}
        )
        self._save()
        searches = self._searches("search", held_out)
        rivals = self._random_searches(held_out, searches) if settings.random_search else []

        epochs = min(settings.trial_epochs or math.ceil(config.train.epochs / 6), config.train.epochs)
        # The ramp keeps its length: scaled down it would vanish, and a trial would judge who survives the full rate.
        brief = held_out.updated({"train.epochs": epochs, "train.test_every": None})
        runs = {"searched": self._retrainings("searched", brief, searches), "random": self._random_cells(brief)}
        runs |= {"random search": self._retrainings("random-searched", brief, rivals)} if rivals else {}
        self._run(everyone := [run for group in runs.values() for run in group])
        efforts = {"searched": _effort(searches), "random search": _effort(rivals)}
        groups = [self._group(name, group, "validation") | efforts.get(name, {}) for name, group in runs.items()]
        winner = max(
            (run for run in everyone if not run.diverged), key=lambda run: run.scores("validation")[self.metric]
        )
        choice = f"The winner on the held-out images is {winner.folder.path.name}."
        verdicts = [*(verdict(groups[0], other) for other in groups[1:]), choice]
        self.record |= {"groups": groups, "verdicts": verdicts, "winner": winner.folder.path.name}
        assert winner.genotype is not None
        winner.genotype.save(self.folder.genotype_file, chosen_from=winner.folder.path.name)
        try_to_render_cells(winner.genotype, self.folder.path / "cells")
        self._save()

        role = self._role("winner", lambda folder: folder.genotype() in (None, winner.genotype))
        finals = self._with_each_seed(role, winner.genotype)
        self._run(finals)
        final = self._group("winner", finals, "test")
        self.record |= {"groups": [*groups, final]}
        self._hold_against_resnet(final)
        self._finish(final)

    def compare_strategies(self) -> None:
        """Nothing is chosen, so all that is found may be tested."""
        config, configs = self.config, strategy_configs(self.config)
        self._save()
        if config.search.table:
            groups = self._judged_by_table(configs)
        else:
            searches = {
                name: self._searches(f"search{number}", own) for number, (name, own) in enumerate(configs.items(), 1)
            }
            if config.study.random_search:
                searches["random, same time"] = self._random_searches(config, next(iter(searches.values())))
            runs = {
                name: self._retrainings(f"found{number}", config, own)
                for number, (name, own) in enumerate(searches.items(), 1)
            }
            runs["no search"] = self._random_cells(config)
            self._run([run for group in runs.values() for run in group])
            groups = [self._group(name, own, "test") | _effort(searches.get(name, [])) for name, own in runs.items()]
        self._conclude(groups, None)

    def compare(self, genotypes: Sequence[tuple[str, AnyGenotype | None]]) -> None:
        runs = [
            self._with_each_seed(f"genotype{number}" if genotype else "seed", genotype)
            for number, (_, genotype) in enumerate(genotypes, 1)
        ]
        self._save()
        self._run([run for group in runs for run in group])
        groups = [self._group(name, group, "test") for (name, _), group in zip(genotypes, runs, strict=True)]
        self._conclude(groups, groups[0] if len(groups) == 1 else None)

    def _judged_by_table(self, configs: dict[str, Config]) -> list[Group]:
        judge, groups = TableJudge(self.config), []
        for number, (name, config) in enumerate(configs.items(), 1):
            if Lookups(config.search).need_images:
                searches = self._searches(f"search{number}", config)
                found = [(run.config.seed, load_genotype(run.folder.genotype_file)) for run in searches]
                groups.append(judge.group(name, found, self._pool) | _effort(searches))
            else:
                groups.append(searched_in_memory(name, config, self.seeds, judge))
        return [*groups, judge.group("no search", [(seed, self._drawn(seed)) for seed in self.seeds], self._pool)]

    # The runs of each round

    def _searches(self, role: str, config: Config) -> list[TrialRun]:
        return self._searched([self._trial_run(role, config, seed, searching=True) for seed in self.seeds])

    def _random_searches(self, config: Config, searches: list[TrialRun]) -> list[TrialRun]:
        """Each has the time that the search of its seed took, its supernet and proxies included."""
        runs = []
        for search in searches:
            time = {
                "search.trials": limits.TRIALS,
                "search.trial_minutes": search.result["search_seconds"] / 60 or 1e-4,
            }
            own = config.updated(_RANDOM_SEARCH | time)
            runs.append(self._trial_run("random-search", own, search.config.seed, searching=True))
        return self._searched(runs)

    def _searched(self, runs: list[TrialRun]) -> list[TrialRun]:
        self._run(runs)
        runs = [run for run in runs if not run.diverged]
        seconds = self.record.get("search_seconds", 0) + sum(run.result["search_seconds"] for run in runs)
        self.record["search_seconds"] = round(seconds, 2)
        return runs

    def _retrainings(self, role: str, config: Config, searches: list[TrialRun]) -> list[TrialRun]:
        return [self._trial_run(role, config, s.config.seed, load_genotype(s.folder.genotype_file)) for s in searches]

    def _random_cells(self, config: Config) -> list[TrialRun]:
        """One that is stored stands, as an earlier release drew it."""
        stored = {seed: self._folder("random", seed).genotype() for seed in self.seeds}
        return [self._trial_run("random", config, seed, own or self._drawn(seed)) for seed, own in stored.items()]

    def _with_each_seed(self, role: str, genotype: AnyGenotype | None) -> list[TrialRun]:
        seeds = range(self.config.seed, self.config.seed + self.config.study.seeds)
        return [self._trial_run(role, self.config, seed, genotype) for seed in seeds]

    def _trial_run(
        self, role: str, config: Config, seed: int, genotype: AnyGenotype | None = None, searching: bool = False
    ) -> TrialRun:
        stage: Stage = "search" if searching else "train"
        return TrialRun(self._folder(role, seed), config.updated({"seed": seed}), stage, genotype)

    def _role(self, name: str, is_same: Callable[[RunFolder], bool]) -> str:
        """More searches may bring another network. Its runs are then numbered, and the earlier one's are kept."""
        for number in count(1):
            role = f"{name}{number}" if number > 1 else name
            stored = (RunFolder(path.parent) for path in self.folder.path.glob(f"trials/{role}-*/config.yaml"))
            if all(map(is_same, stored)):
                break
        return role

    def _folder(self, role: str, seed: int) -> RunFolder:
        return RunFolder(self.folder.path / "trials" / f"{role}-{seed}")

    @cached_property
    def _pool(self) -> Pool:
        plain = self.config.updated(_RANDOM_SEARCH)
        return checked_pool(space_of(plain), Lookups(plain.search))

    def _drawn(self, seed: int) -> AnyGenotype:
        return next(self._pool.draws(Random(derive_seed(seed, "random cell"))))

    def _run(self, runs: list[TrialRun]) -> None:
        self.runner.run(runs)
        if diverged := [run.folder.path.name for run in runs if run.diverged]:
            self.record["diverged"] = self.record.get("diverged", []) + diverged

    # The record

    def _group(self, name: str, runs: list[TrialRun], split: str) -> Group:
        rows = []
        for run in (run for run in runs if not run.diverged):
            row: dict[str, Any] = {"run": f"trials/{run.folder.path.name}", "seed": run.config.seed}
            row |= run.scores(split)
            rows.append(row | {key: run.result[key] for key in ("parameters", "macs", "train_seconds")})
        return group_of(name, split, runs[0].config.train.epochs, rows, self.metric)

    def _conclude(self, groups: list[Group], headline: Group | None) -> None:
        self.record |= {"groups": groups, "verdicts": [verdict(groups[0], other) for other in groups[1:]]}
        self._hold_against_resnet(groups[0])
        self._finish(headline)

    def _hold_against_resnet(self, group: Group) -> None:
        """With the group's seeds and mean MACs. What a table judged was not trained here, and gets none."""
        if not self.config.study.baseline or group["epochs"] is None or not group["trials"]:
            return
        self._save()
        config = baseline_config(self.config, group["macs"])
        size = attrgetter("model.depth", "model.width")
        role = self._role("resnet", lambda folder: size(folder.config()) == size(config))
        runs = [self._trial_run(role, config, trial["seed"]) for trial in group["trials"]]
        try:
            self._run(runs)
        except Diverged:
            self.record["verdicts"].append("Every ResNet diverged, so there is no baseline.")
        else:
            self.record["baseline"] = self._group(f"ResNet-{config.model.depth}", runs, "test")
            self.record["verdicts"].append(verdict(group, self.record["baseline"]))

    def _finish(self, headline: Group | None) -> None:
        seconds = round(sum(trial["train_seconds"] for group in self.record["groups"] for trial in group["trials"]), 2)
        result = {"train_seconds": seconds, "search_seconds": self.record.get("search_seconds", 0)}
        if headline:
            for key in dict.fromkeys(("top1", self.metric)):
                result[key], result[f"{key}_std"] = mean_and_deviation([trial[key] for trial in headline["trials"]])
            result |= {key: headline[key] for key in ("parameters", "macs")}
        self.folder.write("result.json", result)
        if diverged := self.record.get("diverged"):
            self.record["verdicts"].append(f"These trials diverged, and are in no mean: {', '.join(diverged)}.")
        self.record["finished"] = True
        self._save()

    def _save(self) -> None:
        """What an earlier command found stays until there is something to put in its place."""
        is_first = self.record["groups"] or not self.stored.get("groups")
        self.folder.write("study.json", self.record if is_first else self.stored | {"finished": False})
        write_report(self.folder, self.folder.path / "report.html")


def _effort(searches: list[TrialRun]) -> dict[str, Any]:
    """The mean time of one, and their mean best score as it went by."""
    if not searches:
        return {}
    curve = mean_curve([run.folder.best_so_far() for run in searches])
    return {"search_seconds": round(fmean(run.result["search_seconds"] for run in searches), 2), "curve": curve}
