"""`study.vary`: the config of each combination of its values, checked before any of them trains."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from nas.common.hooks import Hooks
from nas.config import Config, Key, keys_marked
from nas.config.loading import with_overrides
from nas.config.schema import DEFAULTS, Origin, StudyConfig
from nas.config.unused import Unused
from nas.data.catalog import with_stored_choices
from nas.data.readers.python import Datasets
from nas.errors import InputError
from nas.experiment.opening import open_session
from nas.experiment.resolving import Experiment, resolve, with_starting_point
from nas.genotype import AnyGenotype
from nas.spaces.families import space_of
from nas.spaces.genotypes import GenotypeSource, load_genotype
from nas.store.outputs import check_run_apart_from_data
from nas.store.run_folder import RunFolder
from nas.trials.trial import TrialCommand

log = logging.getLogger("nas")

Given = tuple[str, GenotypeSource]  # with its name

_OF_THE_STUDY = ("version", "plugins", "study.", "runtime.ranks", "runtime.pause_", "train.baseline")


@dataclass(frozen=True)
class Combination:
    config: Config
    settings: dict[str, Any]  # every varied key's value, as JSON
    varied: frozenset[str]  # the keys that it sets itself
    given: Given | None
    role: str = ""  # its runs' folders begin with this

    @property
    def name(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.columns.items())

    @property
    def columns(self) -> dict[str, Any]:
        chosen = [key for key in self.settings if self.config.time_limit_minutes and key in self.config.open_keys]
        return self.settings | dict.fromkeys(chosen, "chosen") | ({"genotype": self.given[0]} if self.given else {})

    @property
    def command(self) -> TrialCommand:
        has_network = self.genotype or self.config.train.init_from or not space_of(self.config).takes_genotypes
        return "train" if has_network else "run"

    @cached_property
    def genotype(self) -> AnyGenotype | None:
        said = self.config.written if self.config.train.init_from else self.varied
        named = self.config.model.genotype if "model.genotype" in said else None
        return load_genotype(self.given[1]) if self.given else load_genotype(named) if named else None

    def stored(self) -> dict[str, Any]:
        settings = {key: value for key, value in self.settings.items() if key in self.varied}
        return {"settings": settings, "genotype": self.genotype and self.genotype.to_dict()}


class Combinations:
    """Making them refuses whatever needs no data. Each keeps its number when values or keys are added."""

    def __init__(self, config: Config, folder: RunFolder, datasets: Datasets | None, given: Sequence[Given]) -> None:
        self.folder, self.datasets, self.is_remote = folder, datasets, config.study.slurm is not None
        self.seed = config.seed
        shared = config.updated({"study": StudyConfig().model_dump(), "train.baseline": False})
        record = folder.read("study.json") if folder.stages_begun() else {}
        self.stored, self.origin = record.get("combinations", []), _origin(config.origin, record)
        shared = shared.with_origin(self.origin)
        known = [_identity(shared, each) for each in self.stored]
        self.earlier = {_role(place): config.data for place, (config, _) in enumerate(known)}
        self.asked: list[Combination] = []
        for combination in _every_combination(shared, config.study.vary, given):
            if (identity := _identity(shared, stored := combination.stored())) not in known:
                known.append(identity)
                self.stored.append(stored)
            if (role := _role(known.index(identity))) in (other.role for other in self.asked):
                raise InputError(f"study.vary gives {combination.name} twice. Remove one.")
            self.asked.append(replace(combination, role=role))
        self.experiments = self._resolved()

    def opened(self) -> list[Combination]:
        """A new one's first run opens its data, and its other seeds take that run's images and choices."""
        data = dict(self.earlier)
        for combination, experiment in zip(self.asked, self.experiments, strict=True):
            if combination.role not in self.earlier or not experiment.folder.config_file.exists():
                for stale in self.folder.path.glob(f"trials/{combination.role}-*/{experiment.folder.index_file.name}"):
                    if not RunFolder(stale.parent).stages_begun():
                        stale.unlink()
                alike = [role for role in data if data[role] == combination.config.data]
                self._open(replace(experiment, is_remote=self.is_remote), combination, alike)
            data[combination.role] = combination.config.data
        return list(map(self._settled, self.asked))

    def identity(self) -> dict[str, Any]:
        """For `study.json`."""
        origin = {"written": sorted(self.origin.written), "is_listing": self.origin.is_listing}
        return {"combinations": self.stored, "origin": origin}

    def first_run(self, role: str) -> RunFolder:
        return self.folder.trial(role, self.seed)

    def _settled(self, combination: Combination) -> Combination:
        """Its runs take this config as it is, since they are not told which keys the user wrote."""
        first, given = self.first_run(combination.role), [genotype] if (genotype := combination.genotype) else []
        config = with_starting_point(combination.command, combination.config, first, given)
        before, after = combination.settings, config.flat(as_json=True)
        settings = {key: value if key in combination.varied else after[key] for key, value in before.items()}
        opened = first.config().updated(first.before_planning())  # each run's time limit chooses for itself
        return replace(combination, config=with_stored_choices(config, opened), settings=settings)

    def _open(self, experiment: Experiment, combination: Combination, alike: list[str]) -> None:
        with _naming(combination), open_session(experiment, Hooks()) as session:
            if session.config.train.test_every is None and "validation" not in session.data.splits:
                raise InputError("With train.test_every=null, nothing would be scored. Set data.validation_fraction.")
        ours = experiment.folder.read("data.json")
        for theirs in filter(None, (self.first_run(role).read("data.json") for role in alike)):
            if any(ours[key] != theirs[key] for key in ("classes", "counts")):
                raise InputError(
                    f"The data has changed since the study in {self.folder.path} began, so new runs could not be "
                    "compared with its others. Restore the data, or choose another --out."
                )

    def _resolved(self) -> list[Experiment]:
        """A key that some combinations ignore is refused only if all do."""
        experiments, refusals, read = [], dict[str, Unused](), set[str]()
        for combination in self.asked:
            config, folder, ignored = combination.config, self.first_run(combination.role), set[str]()
            given = [genotype] if (genotype := combination.genotype) else []
            with _naming(combination):
                check_run_apart_from_data(self.folder, config.data)
                while True:
                    origin = replace(config.origin, written=config.written - ignored)
                    try:
                        asked = config.with_origin(origin)
                        experiments.append(resolve(combination.command, asked, folder, self.datasets, given))
                        break
                    except Unused as refusal:
                        if not refusal.keys - ignored:
                            raise
                        ignored |= refusal.keys
                        refusals |= dict.fromkeys(refusal.keys, refusal)
            read |= {key for key, value in config.flat().items() if key not in ignored and value != DEFAULTS[key]}
        for key in sorted(refusals.keys() - read):
            raise refusals[key]
        return experiments


def _origin(now: Origin, record: dict[str, Any]) -> Origin:
    """What earlier commands wrote still counts, or added runs would start otherwise. The seeds are the study's own."""
    before = record.get("origin", {"written": (), "is_listing": now.is_listing})
    return replace(now, written=now.written | {"seed", *before["written"]}, is_listing=before["is_listing"])


def _every_combination(shared: Config, vary: dict[str, tuple], given: Sequence[Given]) -> Iterator[Combination]:
    choices = [dict(zip(vary, values, strict=True)) for values in product(*vary.values())]
    keys = [_with_values(shared.with_origin(Origin()), values).written for values in choices]
    varied = [key for key in DEFAULTS if any(key in each for each in keys)]
    if "seed" in varied:
        raise InputError("study.vary cannot take seed. Set study.searches to the number of seeds.")
    if fixed := [key for key in varied if key.startswith(_OF_THE_STUDY)]:
        raise InputError(f"study.vary cannot take {', '.join(fixed)}, which is one for the whole study. Remove it.")
    if given and "model.genotype" in varied:
        raise InputError("Both --genotype and study.vary name genotypes. Remove one.")
    if replaced := sorted(shared.written.intersection(*keys)):
        log.warning(f"study.vary gives every run its own {', '.join(replaced)}.")
    genotypes: Sequence[Given | None] = given or (None,)
    for genotype, (values, own) in product(genotypes, zip(choices, keys, strict=True)):
        config = _with_values(shared, values)
        flat = config.flat(as_json=True)
        yield Combination(config, {key: flat[key] for key in varied}, own, genotype)


def _identity(shared: Config, stored: dict[str, Any]) -> tuple[Config, dict[str, Any] | None]:
    return _with_values(shared, stored["settings"]), stored["genotype"]


def _role(place: int) -> str:
    return f"combination{place + 1}"


def _with_values(shared: Config, values: dict[str, Any]) -> Config:
    """As if they were written on the command line."""
    if values.get("time_limit_minutes") and shared.time_limit_chooses is None:
        unwritten = [key for key in keys_marked(Key.CHOOSABLE) if key not in shared.written]
        shared = shared.updated({"time_limit_chooses": unwritten})
    return with_overrides(shared, values, "study.vary")


@contextmanager
def _naming(combination: Combination) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"For {combination.name}, of study.vary:", *error.args) from None
