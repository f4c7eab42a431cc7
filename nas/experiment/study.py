"""A study's rounds of trials."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, count
from random import Random
from typing import Any

from nas.common import limits
from nas.common.files import PathLike
from nas.common.hooks import Hooks
from nas.common.seeds import derive_seed
from nas.config import Config, Stage
from nas.config.changes import changes
from nas.data.readers.python import Datasets
from nas.errors import Diverged, InputError
from nas.experiment.baseline import baseline_config
from nas.experiment.opening import open_session
from nas.experiment.resolving import Experiment, resolve, strategy_configs
from nas.experiment.stopping import continuable
from nas.experiment.study_record import Group, Round, StudyRecord, verdict
from nas.experiment.study_runs import StudyRuns, executor_for
from nas.experiment.table_study import TableJudge
from nas.genotype import AnyGenotype
from nas.reporting.diagram import try_to_render_cells
from nas.runtime.session import Session
from nas.searching.pool import Pool
from nas.searching.setup import SearchSetup
from nas.spaces.genotypes import GenotypeSource
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Candidate, Ledger
from nas.trials.trial import Trial, brief_config

_RANDOM_SEARCH = {"search.strategy": "random", "search.proxies": None}

Networks = Mapping[int, AnyGenotype | None]  # by seed


def run_study(
    config: Config, out: PathLike | None, datasets: Datasets | None, given: Sequence[tuple[str, GenotypeSource]]
) -> dict[str, Any]:
    """`given` are named genotypes to compare. Without any, it searches."""
    folder = RunFolder.named(out, f"{config.origin.name}-study")
    with continuable(folder):
        experiment = resolve("study", config, folder, datasets, [source for _, source in given])
        judge = TableJudge(experiment.config, folder) if experiment.config.search.table and not given else None
        described = [genotype.to_dict() for genotype in experiment.genotypes if genotype]
        if folder.stages_begun() and [*filter(None, folder.read("study.json").get("compared", described))] != described:
            raise InputError(f"{folder.path} holds a study of other genotypes. Give the same, or choose another --out.")

        with open_session(experiment, Hooks()) as session:
            study = Study(experiment, session, described)
            if not experiment.searches_in(session.space):  # a network with nothing to decide is repeated as it is
                study.compare_genotypes([name for name, _ in given] or [session.space.family], experiment.genotypes)
            elif judge:
                study.judge_by_table(judge)
            elif session.config.study.strategies:
                study.compare_strategies()
            else:
                study.search_and_choose()
        return folder.read("study.json") | {"run": str(folder.path)}


class Study:
    def __init__(self, experiment: Experiment, session: Session, described: list[dict[str, Any]]) -> None:
        self.session, self.folder, self.settings = session, session.folder, session.config.study
        self.config = config = session.config.updated({"train.baseline": False})  # the study has one for all
        self.seeds = range(config.seed, config.seed + self.settings.searches)
        self.runs = StudyRuns(self.folder, config, executor_for(experiment))
        self.record = StudyRecord(self.folder, config, described)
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

    def judge_by_table(self, judge: TableJudge) -> None:
        """Nothing is retrained, so there is no ResNet to hold it against."""
        groups = []
        for number, (name, config) in enumerate(strategy_configs(self.config).items(), 1):
            if SearchSetup(config.search).needs_images:
                searches = self._search(f"search{number}", config)
                groups.append(judge.group(name, _found(searches), self._pool, searches))
            else:
                groups.append(judge.searched_in_memory(name, self.session.with_config(config), self.seeds))
        self.record.compare([*groups, judge.group("no search", self._random_cells(), self._pool)])
        self.record.finish(None, self.searches)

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

    def _conclude(self, group: Group, headline: Group | None) -> None:
        """The ResNet has the seeds and the mean MACs of `group`."""
        if self.settings.baseline and group["trials"]:
            self.record.save()
            config = baseline_config(self.config, group["macs"])
            role = self._role("resnet", lambda folder: folder.config().model == config.model)
            resnets = self._trials(role, config, {row["seed"]: None for row in group["trials"]})
            try:
                (baseline,) = self._finish([Round(f"ResNet-{config.model.depth}", resnets)])
                self.record.say(verdict(group, baseline), baseline=baseline)
            except Diverged:
                self.record.say("Every ResNet diverged, so there is no baseline.")
        self.record.finish(headline, self.searches)

    def _trials(self, role: str, config: Config, networks: Networks, stage: Stage = "train") -> list[Trial]:
        return [
            Trial(self._folder(role, seed), config.updated({"seed": seed}), genotype, stage=stage)
            for seed, genotype in networks.items()
        ]

    def _random_cells(self) -> Networks:
        """One that is stored stands."""
        return {
            seed: self._folder("random", seed).genotype()
            or next(self._pool.draws(Random(derive_seed(seed, "random cell"))))
            for seed in self.seeds
        }

    @cached_property
    def _pool(self) -> Pool:
        session = self.session.with_config(self.config.updated(_RANDOM_SEARCH))
        return SearchSetup(session.config.search).pool(session.space)

    def _role(self, name: str, is_same: Callable[[RunFolder], bool]) -> str:
        """More searches may bring another network. Its trials are then numbered, and the earlier one's are kept."""
        roles = chain([name], (f"{name}{number}" for number in count(2)))
        return next(role for role in roles if all(map(is_same, self._stored(role))))

    def _stored(self, *roles: str) -> Iterable[RunFolder]:
        files = (file for role in roles for file in self.folder.path.glob(f"trials/{role}-[0-9]*/config.yaml"))
        return (RunFolder(file.parent) for file in files)

    def _folder(self, role: str, seed: int) -> RunFolder:
        return RunFolder(self.folder.path / "trials" / f"{role}-{seed}")


def _found(searches: list[Trial]) -> Networks:
    return {search.config.seed: search.folder.genotype() for search in searches if not search.has_diverged()}
