"""A study's rounds of trials."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, count
from random import Random
from typing import Any

from nas.common import limits
from nas.common.seeds import derive_seed
from nas.config import Config
from nas.config.changes import changes
from nas.errors import Diverged
from nas.experiment.baseline import baseline_config
from nas.experiment.combinations import Combination
from nas.experiment.resolving import strategy_configs
from nas.experiment.study_record import Group, Round, StudyRecord, verdict
from nas.experiment.study_runs import StudyRuns
from nas.experiment.table_study import TableJudge
from nas.genotype import AnyGenotype
from nas.reporting.diagram import try_to_render_cells
from nas.runtime.session import Session
from nas.searching.pool import Pool
from nas.searching.setup import SearchSetup
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder
from nas.trials.executors import Executor
from nas.trials.ledger import Candidate, Ledger
from nas.trials.trial import Trial, TrialCommand, brief_config

_OF_THE_IMAGES = "data.image_size", "data.padding", "train.mixup"  # a time limit chooses them for a search alone
_RANDOM_SEARCH = {"search.strategy": "random", "search.proxies": None}

Networks = Mapping[int, AnyGenotype | None]  # by seed


class Study:
    def __init__(self, config: Config, folder: RunFolder, executor: Executor, identity: dict[str, Any]) -> None:
        self.folder, self.settings = folder, config.study
        self.config = config = config.updated({"train.baseline": False})  # the study has one for all
        self.seeds = range(config.seed, config.seed + self.settings.searches)
        self.runs = StudyRuns(folder, config, executor)
        self.record = StudyRecord(folder, config, identity)
        self.searches: list[Trial] = []
        self.record.save()

    def search_and_choose(self) -> None:
        """The searches do not see the held-out images that judge their cells, and only the winner is tested."""
        config, settings = self.config, self.settings
        fraction = config.data.validation_fraction or settings.validation_fraction
        held_out = config.updated({"data.validation_fraction": fraction})
        searches, brief = self._search("search", held_out), self._brief(held_out)
        rounds = [self._retraining("searched", "searched", brief, searches), self._random_round("random", brief)]
        if settings.random_search:
            rivals = self._search_as_long(held_out, searches)
            rounds.append(self._retraining("random search", "random-searched", brief, rivals))
        self.record.compare(self._finish(rounds, "val"))
        winner = self._choose([trial for round in rounds for trial in round.trials if not trial.has_diverged()])

        role = self._role("winner", lambda folder: folder.genotype() in (None, winner))
        (final,) = self._finish([self._repeating("winner", role, winner)])
        self.record.content["groups"].append(final)
        self._conclude(final, headline=final)

    def compare_strategies(self) -> None:
        """Nothing is chosen, so all that is found may be tested."""
        configs = enumerate(strategy_configs(self.config).items(), 1)
        searches = {name: self._search(f"search{number}", config) for number, (name, config) in configs}
        if self.settings.random_search:
            searches["random, same time"] = self._search_as_long(self.config, next(iter(searches.values())))
        rounds = [
            self._retraining(name, f"found{number}", self.config, searches[name])
            for number, name in enumerate(searches, 1)
        ]
        self.record.compare(groups := self._finish([*rounds, self._random_round("no search", self.config)]))
        self._conclude(groups[0], headline=None)

    def compare_genotypes(self, names: Sequence[str], genotypes: Sequence[AnyGenotype | None]) -> None:
        rounds = [
            self._repeating(name, f"genotype{number}" if genotype else "seed", genotype)
            for number, (name, genotype) in enumerate(zip(names, genotypes or [None], strict=True), 1)
        ]
        self.record.compare(groups := self._finish(rounds))
        self._conclude(groups[0], headline=groups[0] if len(groups) == 1 else None)

    def judge_by_table(self, judge: TableJudge, session: Session) -> None:
        """Nothing is retrained, so there is no ResNet to hold it against."""
        groups = []
        for number, (name, config) in enumerate(strategy_configs(self.config).items(), 1):
            if SearchSetup(config.search).needs_images:
                searches = self._search(f"search{number}", config)
                groups.append(judge.group(name, _found(searches), self._pool, searches))
            else:
                groups.append(judge.searched_in_memory(name, session.with_config(config), self.seeds))
        self.record.compare([*groups, judge.group("no search", self._random_cells(), self._pool)])
        self.record.finish(None, self.searches)

    def compare_combinations(self, combinations: Sequence[Combination]) -> None:
        """Each run is a whole one, so none waits for another's search. The table has the p-values."""
        rounds = []
        for each in combinations:
            trials = self._trials(each.role, each.config, dict.fromkeys(self.seeds, each.genotype), each.command)
            for trial in trials:
                trials[0].folder.share_index_with(trial.folder)
            rounds.append(Round(each.name, trials, trials))
        self.searches = [trial for round in rounds for trial in round.trials]
        self.runs.finish(self.searches)
        groups = self.record.content["groups"]
        for each, round in zip(combinations, rounds, strict=True):
            groups.append(self.record.group(*round, _split(each.config)) | {"settings": each.columns})
        first, planned = combinations[0], rounds[0].trials[0].folder.planned()
        images = {key: planned[key]["chosen"] for key in _OF_THE_IMAGES if key in planned}
        self._conclude(groups[0], None, first.config.updated(images), f"{first.role}-resnet")

    def _search(self, role: str, config: Config) -> list[Trial]:
        return self._searched(self._trials(role, config, dict.fromkeys(self.seeds), "search"))

    def _search_as_long(self, config: Config, searches: list[Trial]) -> list[Trial]:
        """At random, for the time that the search of each seed took, its supernet and proxies included."""
        rivals = []
        for search in (search for search in searches if not search.has_diverged()):
            minutes = search.folder.read("result.json")["search_seconds"] / 60 or 1e-4
            timed = config.updated(_RANDOM_SEARCH | {"search.trials": limits.TRIALS, "search.trial_minutes": minutes})
            rivals += self._trials("random-search", timed, {search.config.seed: None}, "search")
        return self._searched(rivals)

    def _searched(self, searches: list[Trial]) -> list[Trial]:
        self.runs.finish(searches)
        self.searches += searches
        return searches

    def _retraining(self, name: str, role: str, config: Config, searches: list[Trial]) -> Round:
        return Round(name, self._trials(role, config, _found(searches)), searches)

    def _random_round(self, name: str, config: Config) -> Round:
        return Round(name, self._trials("random", config, self._random_cells()))

    def _repeating(self, name: str, role: str, genotype: AnyGenotype | None) -> Round:
        seeds = range(self.config.seed, self.config.seed + self.settings.seeds)
        return Round(name, self._trials(role, self.config, dict.fromkeys(seeds, genotype)))

    def _finish(self, rounds: list[Round], split: str = "test") -> list[Group]:
        self.runs.finish([trial for round in rounds for trial in round.trials])
        return [self.record.group(*round, split) for round in rounds]

    def _brief(self, config: Config) -> Config:
        """A round that has begun goes on as it began, so that all its trials are alike."""
        brief = brief_config(config, self.settings.trial_epochs or math.ceil(config.train.epochs / 6))
        for folder in (folder for folder in self._stored("searched", "random") if folder.stages_begun()):
            return brief.updated(
                {key: old for key, old, _ in changes(folder.config(), brief) if key.startswith("train.")}
            )
        return brief

    def _choose(self, trials: list[Trial]) -> AnyGenotype:
        ledger, ended = Ledger(self.folder, has_all_candidates=True, finished=True), 0.0
        for trial in trials:
            assert trial.genotype is not None
            outcome, result = trial.outcome(self.record.metric), trial.folder.read("result.json")
            outcome.ended = ended = ended + outcome.seconds
            ledger.candidates.append(Candidate(trial.genotype, result["parameters"], result["macs"], [outcome]))
        ledger.save()
        winner = ledger.best_first()[0]
        name = trials[ledger.candidates.index(winner)].folder.path.name
        self.record.say(f"The winner on the held-out images is {name}.", winner=name)
        winner.genotype.save(self.folder.genotype_file, chosen_from=name)
        try_to_render_cells(winner.genotype, self.folder.path / "cells")
        self.record.save()
        return winner.genotype

    def _conclude(
        self, group: Group, headline: Group | None, trained: Config | None = None, role: str = "resnet"
    ) -> None:
        """The ResNet has the seeds, the images and the mean MACs of `group`, which was `trained` so."""
        if self.settings.baseline and group["trials"]:
            self.record.save()
            config = baseline_config(trained or self.config, group["macs"])
            role = self._role(role, lambda folder: folder.config().model == config.model)
            resnets = self._trials(role, config, {row["seed"]: None for row in group["trials"]})
            for resnet in resnets:
                RunFolder(self.folder.path / group["trials"][0]["run"]).share_index_with(resnet.folder)
            try:
                (baseline,) = self._finish([Round(f"ResNet-{config.model.depth}", resnets)], _split(config))
                if settings := group.get("settings"):
                    baseline["settings"] = settings | {"model.family": config.model.family}
                self.record.say(verdict(group, baseline), baseline=baseline)
            except Diverged:
                self.record.say("Every ResNet diverged, so there is no baseline.")
        self.record.finish(headline, self.searches)

    def _trials(self, role: str, config: Config, networks: Networks, command: TrialCommand = "train") -> list[Trial]:
        return [
            Trial(self.folder.trial(role, seed), config.updated({"seed": seed}), genotype, command=command)
            for seed, genotype in networks.items()
        ]

    def _random_cells(self) -> Networks:
        """One that is stored stands."""
        return {
            seed: self.folder.trial("random", seed).genotype()
            or next(self._pool.draws(Random(derive_seed(seed, "random cell"))))
            for seed in self.seeds
        }

    @cached_property
    def _pool(self) -> Pool:
        config = self.config.updated(_RANDOM_SEARCH)
        return SearchSetup(config.search).pool(space_of(config))

    def _role(self, name: str, is_same: Callable[[RunFolder], bool]) -> str:
        """More searches may bring another network. Its trials are then numbered, and the earlier one's are kept."""
        roles = chain([name], (f"{name}{number}" for number in count(2)))
        return next(role for role in roles if all(map(is_same, self._stored(role))))

    def _stored(self, *roles: str) -> Iterable[RunFolder]:
        files = (file for role in roles for file in self.folder.path.glob(f"trials/{role}-[0-9]*/config.yaml"))
        return (RunFolder(file.parent) for file in files)


def _split(config: Config) -> str:
    return "val" if config.train.test_every is None else "test"


def _found(searches: list[Trial]) -> Networks:
    return {search.config.seed: search.folder.genotype() for search in searches if not search.has_diverged()}
