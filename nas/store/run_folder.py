"""The files of a run. Reading them needs no torch."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from nas.common import formats
from nas.common.files import PathLike, write_atomically, write_json
from nas.common.locks import Busy, leased
from nas.config import STAGES, Config, Stage, dump_config, load_config
from nas.config.loading import RUN_HEADER
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.spaces.genotypes import load_genotype, stored_genotype

_CHECKPOINTS: dict[Stage, str] = {"search": "search.safetensors", "train": "train.safetensors"}
LEDGER_FILE = "checkpoints/trials.json"
JOBS_FILE = "jobs.json"
PAGES = ("report.html", "mistakes.html")
SUBFOLDERS = ("checkpoints", "epochs", "cells", "tensorboard", "baseline", "trials", "export", "jobs")
FILES = (
    *("config.yaml", "genotype.json", "metrics.jsonl", "candidates.jsonl"),
    *("result.json", "data.json", "study.json", "review.json", "plan.json", "clock.json", "latency.json"),
    *(JOBS_FILE, *PAGES),
)
_FORMATS = {
    "result.json": formats.RESULT,
    "data.json": formats.DATA,
    "environment.json": formats.ENVIRONMENT,
    "study.json": formats.STUDY,
    "review.json": formats.REVIEW,
    "plan.json": formats.PLAN,
    "clock.json": formats.CLOCK,
    "diverged.json": formats.DIVERGED,
    LEDGER_FILE: formats.LEDGER,
    JOBS_FILE: formats.JOBS,
}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: PathLike) -> "RunFolder":
        folder = cls(Path(path).expanduser())
        if not os.path.isfile(folder.config_file):
            raise InputError(f"{path} is not a run folder: it has no config.yaml. Give the --out of a run.")
        return folder

    @classmethod
    def named(cls, out: PathLike | None, recipe: str) -> "RunFolder":
        """The folder `out`, or without one, a new one under `runs`."""
        if out is not None:
            return cls(Path(out).expanduser())
        # The jobs of an array start within one second.
        return cls(Path("runs", f"{recipe}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"))

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def genotype_file(self) -> Path:
        return self.path / "genotype.json"

    @property
    def index_file(self) -> Path:
        return self.path / "files.safetensors"

    @property
    def unfinished_trials(self) -> Path:
        return self.path / "checkpoints" / "trials"

    @property
    def winners_weights(self) -> Path:
        return self.path / "checkpoints" / "winner.safetensors"

    @property
    def study(self) -> "RunFolder | None":
        """The one whose trial this is."""
        above = RunFolder(self.path.parent.parent)
        return above if self.path.parent.name == "trials" and (above.path / "study.json").exists() else None

    @property
    def timings_file(self) -> Path:
        return self.path / "latency.json"

    @property
    def baseline(self) -> "RunFolder":
        return RunFolder(self.path / "baseline")

    def trial(self, role: str, seed: int) -> "RunFolder":
        """One of a study's runs."""
        return RunFolder(self.path / "trials" / f"{role}-{seed}")

    def share_index_with(self, other: "RunFolder") -> None:
        """So that a run within this one reads the same images, and need not list them."""
        if self.index_file.exists() and not other.index_file.exists():
            other.path.mkdir(parents=True, exist_ok=True)
            try:
                os.link(self.index_file, other.index_file)
            except OSError:
                shutil.copyfile(self.index_file, other.index_file)

    def checkpoint(self, stage: Stage) -> Path:
        return self.path / "checkpoints" / _CHECKPOINTS[stage]

    def genotype(self) -> AnyGenotype | None:
        return load_genotype(self.genotype_file) if self.genotype_file.exists() else None

    def epoch_file(self, epoch: int) -> Path:
        """The genotype, α and β after a search epoch."""
        return self.path / "epochs" / f"{epoch:03}.json"

    def classes(self) -> list[str]:
        """Their names, in the order of the network's outputs."""
        return self.read("data.json").get("classes") or list(map(str, range(self.config().data.classes or 0)))

    def epochs(self) -> list[dict[str, Any]]:
        """The epoch files of the search so far. One without α has none."""
        return [self.read_epoch(line["epoch"]) for line in self.metrics("search") if "entropy" in line]

    def read_epoch(self, epoch: int) -> dict[str, Any]:
        path = self.epoch_file(epoch)
        if not path.exists():
            raise InputError(f"{path} is missing. Restore it from a copy.")
        record = {"genotype_version": 1} | _parse(path, path.read_bytes(), formats.EPOCH)
        return record | stored_genotype(record).to_dict() | {"genotype_version": formats.GENOTYPE.version}

    def write_epoch(self, epoch: int, genotype: AnyGenotype, **search: Any) -> None:
        record = {"genotype_version": formats.GENOTYPE.version, **genotype.to_dict(), "epoch": epoch, **search}
        write_atomically(self.epoch_file(epoch), json.dumps(formats.EPOCH.stamped(record)) + "\n")

    def choose_epoch(self, epoch: int) -> None:
        """Make that epoch's genotype the run's."""
        record = self.read_epoch(epoch)
        stored_genotype(record).save(self.genotype_file, **_without_genotype(record))

    def supernet_record(self) -> dict[str, Any]:
        """α and β of the epoch that a gradient search chose."""
        last = (self.metrics("search") or [{}])[-1]
        return _without_genotype(self.read_epoch(last.get("chosen_epoch", last["epoch"]))) if "entropy" in last else {}

    def checkpointed(self) -> list[Stage]:
        return [stage for stage in STAGES if self.checkpoint(stage).exists()]

    def stages_begun(self) -> list[str]:
        """Those with something stored. "trials" is among them while those are under way, and "study" for good."""
        study, stored = self.read("study.json"), self.checkpointed()
        ledger = {} if study else self.read(LEDGER_FILE)
        has_tried = bool(ledger.get("candidates") or ledger.get("measurements"))
        begun = {
            "search": "search" in stored or has_tried or ledger.get("finished"),
            "trials": has_tried and not ledger.get("finished"),
            "train": "train" in stored,
            "study": any(self.path.glob("trials/*/checkpoints/*.*")) or study.get("groups") or self.read(JOBS_FILE),
        }
        return [name for name, has_begun in begun.items() if has_begun]

    def config(self) -> Config:
        return self.with_own_timings(load_config(self.config_file))

    def with_own_timings(self, config: Config) -> Config:
        is_timed = config.search.max_latency_ms and self.timings_file.exists()
        return config.updated({"search.latency_table": os.path.abspath(self.timings_file)}) if is_timed else config

    def planned(self) -> dict[str, dict[str, Any]]:
        """For each key that a time limit set in the stages that have begun, `chosen` and `instead_of`."""
        plan = self.read("plan.json")
        return {key: choice for stage in self.stages_begun() for key, choice in plan.get(stage, {}).items()}

    def before_planning(self) -> dict[str, Any]:
        """The values that a time limit has replaced."""
        plan = self.read("plan.json")
        return {key: choice["instead_of"] for stage in STAGES[::-1] for key, choice in plan.get(stage, {}).items()}

    def with_planned_sizes(self, config: Config) -> Config:
        """What a time limit chose for the stages that have begun stands, unless the user now asks for another."""
        asked, planned = config.flat(), self.planned()
        unchanged = [key for key, choice in planned.items() if asked[key] == choice["instead_of"]]
        keys = [key for key in unchanged if key in config.open_keys or not config.time_limit_minutes]
        return config.updated({key: planned[key]["chosen"] for key in keys})

    def write_config(self, config: Config, has_genotype: bool) -> None:
        """It names the run's own genotype, so that it repeats this run and not the recipe's published cell."""
        genotype = self.genotype_file.name if has_genotype else None
        if config.search.latency_table == os.path.abspath(self.timings_file) and self.config_file.exists():
            # The folder may be moved, so the file goes on naming the user's table and not the run's copy.
            config = config.updated({"search.latency_table": load_config(self.config_file).search.latency_table})
        write_atomically(self.config_file, RUN_HEADER + dump_config(config.updated({"model.genotype": genotype})))

    def read(self, name: str) -> dict[str, Any]:
        """One of the folder's JSON files, or nothing if it is not there yet."""
        path = self.path / name
        return _parse(path, path.read_bytes(), _FORMATS[name]) if path.exists() else {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.path / name, _FORMATS[name].stamped(content))

    def metrics(self, stage: str | None = None) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        texts = path.read_bytes().splitlines() if path.exists() else []
        lines = [_parse(path, text, formats.METRICS) for text in texts if text]
        return [line for line in lines if stage in (None, line.get("stage"))]

    def write_metrics(self, stage: str, epochs: list[dict[str, Any]]) -> None:
        """Rewritten from the checkpoint's record, so that no kill can drop or repeat a line."""
        lines = [line for name in STAGES for line in (epochs if name == stage else self.metrics(name))]
        write_atomically(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other processes out. A folder in which no run was set up is not left behind."""
        self.check_usable()
        lock, is_new = self.path / ".lock", not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = lock.open("w")
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        with file, ExitStack() as lease:
            try:
                try:
                    # Unlike flock, this is not inherited by loader workers, which outlive a killed run for a while.
                    os.lockf(file.fileno(), os.F_TLOCK, 0)
                except (BlockingIOError, PermissionError):
                    raise Busy from None
                except OSError:  # some cluster file systems have no locks
                    lease.enter_context(leased(lock, f"running in {self.path}", wait=False))
            except Busy:
                raise InputError(f"Another process is running in {self.path}. Wait, or choose another --out.") from None
            try:
                yield
            finally:
                lease.close()
                if is_new and not self.config_file.exists():
                    lock.unlink()
                    self.index_file.unlink(missing_ok=True)
                    with suppress(OSError):
                        self.path.rmdir()

    def check_usable(self) -> None:
        """A stage without its checkpoint would count as not begun, and its records would be written over."""
        self._check_ours()
        for folder in (self, self.baseline, *map(RunFolder, sorted(self.path.glob("trials/*/")))):
            if lost := folder._lost_checkpoint():
                reuse = f", with --genotype {self.path} to retrain its network" * self.genotype_file.exists()
                raise InputError(
                    f"{self.path} holds results that would be overwritten, since {lost} is gone and the run cannot "
                    f"continue. Restore that file, or choose another --out{reuse}."
                )

    def _lost_checkpoint(self) -> Path | None:
        result, ledger = self.read("result.json"), self.path / LEDGER_FILE
        if self.read("study.json"):
            return None  # its trials have them
        is_trained = result.keys() & {"train_seconds", "imported_from"} or self.baseline.config_file.exists()
        needed = {
            self.checkpoint("train"): is_trained or self.metrics("train"),
            self.checkpoint("search"): self.metrics("search"),
            ledger: (result or self.metrics("train")) and (self.path / "candidates.jsonl").exists(),
        }
        return next((path for path, is_needed in needed.items() if is_needed and not path.exists()), None)

    def _check_ours(self) -> None:
        if os.path.isfile(self.config_file) and self.config_file.read_bytes().startswith(RUN_HEADER.strip().encode()):
            return
        for name in FILES:
            if os.path.exists(self.path / name):
                raise InputError(
                    f"{self.path} is not a run folder, and its {name} would be lost. Choose another --out."
                )


def _without_genotype(record: dict[str, Any]) -> dict[str, Any]:
    return {key: record[key] for key in ("epoch", "ops", "options", "alpha", "beta") if key in record}


def _parse(path: Path, text: bytes, format: formats.Format) -> dict[str, Any]:
    content = None
    with suppress(ValueError, RecursionError):
        content = json.loads(text)
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it is not the JSON that nas wrote. Restore it, or remove it.")
    return format.upgraded(content, path)
