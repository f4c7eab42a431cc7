"""Running a back end's check, and keeping what it found."""

import gc
import hashlib
import json
import logging
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from nas.common.files import cache_folder, write_json
from nas.common.plugins import plugin_files
from nas.errors import InputError
from nas.jobs import Job
from nas.ops.registry import parts_of
from nas.runtime.hardware import describe_device, software_versions
from nas.runtime.processes import child_environment, python_module

log = logging.getLogger("nas")

_PATIENCE = "NAS_CHECK_SECONDS"
_COMPILING_PATIENCE = 12  # times the usual: `train.compile` is silent until it has built the whole network
_MEMORY_ERRORS = ("out of memory", "alloc_failed", "allocation_failed", "allocate memory")  # CUDA's, cuBLAS's, …
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Verdict:
    backend: str
    problem: str | None = None
    seconds: float | None = None  # of a step
    replay_problem: str | None = None
    replay_seconds: float | None = None
    replays_scoring: bool = False
    check_seconds: float = 0.0
    conclusive: bool = True  # false if the machine was at fault, not the back end

    @property
    def best_seconds(self) -> float:
        return self.replay_seconds or self.seconds or float("inf")


@dataclass(frozen=True)
class Check:
    job: Job
    device: torch.device
    backend: str
    compare: bool  # with the plain engine
    replay: bool
    variants: tuple[str, ...] = ()  # of the back end. The same child goes on to them, and keeps those that pass

    def verdict(self) -> Verdict:
        """The one kept from before, or else a fresh one."""
        return _kept(self._cache_file()) or self.fresh_verdict()

    def fresh_verdict(self) -> Verdict:
        log.info(f"Checking the {self.backend} back end on {describe_device(self.device)}, to {self.job.stage}")
        gc.collect()
        torch.cuda.empty_cache()  # what an earlier stage has freed is still this process's, until now
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            findings, ending = self._run(Path(scratch))
        seconds = round(time.monotonic() - start, 1)
        for variant in (variant for variant in self.variants if variant in findings):
            replace(self, backend=variant)._concluded(findings[variant], ending, seconds)
        return self._concluded(findings, ending, seconds)

    def _concluded(self, findings: dict[str, Any], ending: str, seconds: float) -> Verdict:
        verdict = self._judge(findings, ending, seconds)
        if verdict.conclusive:
            with suppress(OSError):  # a read-only home only costs the check again
                write_json(self._cache_file(), asdict(verdict))
        return verdict

    def _run(self, scratch: Path) -> tuple[dict[str, Any], str]:
        """What the child found, and how it ended."""
        job, patience = self.job, _patience()
        patience *= _COMPILING_PATIENCE if job.stage == "train" and job.config.train.compile else 1
        request, findings, output = (scratch / name for name in ("request.json", "findings.jsonl", "output.txt"))
        settings: dict[str, Any] = {"backend": self.backend, "compare": self.compare, "replay": self.replay}
        settings |= {"variants": self.variants, "patience": patience, "parent": os.getpid()}
        width = (job.config.search if job.stage == "search" else job.config.model).channels
        ops = {name: parts_of(name, width) for name in job.ops if job.space.uses_registered_ops}
        write_json(request, {**settings, "job": job.to_dict(), "ops": ops, "device": str(self.device)})
        findings.touch()
        command = [*python_module("nas.selfcheck.worker"), str(request), str(findings)]
        with output.open("wb") as file:
            child = subprocess.Popen(
                command, env=child_environment(), stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        try:
            status = _wait_while_it_grows(child, findings, patience)
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may take long to go
                child.wait(10)
        lines = findings.read_text(encoding="utf-8").splitlines()
        found = {key: value for line in lines for key, value in json.loads(line).items()}
        if "finished" in found:
            return found, ""  # how it ended concerns a variant
        if status is None:
            return found, f"it hung for {patience:g} seconds"
        if status < 0:
            # The system's killer of large processes, or the user, is no fault of the back end's.
            interrupted = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
            return found | {"inconclusive": interrupted}, f"it crashed with {signal.Signals(-status).name}"
        return found, f"it failed with {_last_error(output.read_text(encoding='utf-8', errors='replace'))}"

    def _judge(self, findings: dict[str, Any], ending: str, check_seconds: float) -> Verdict:
        ending = "it ran out of memory" if "out_of_memory" in findings else ending
        if "seconds" not in findings:
            findings.setdefault("problem", ending)
        elif self.replay and "replay_seconds" not in findings:
            findings.setdefault("replay_problem", ending)
        lacked_memory = any(words in ending.lower() for words in _MEMORY_ERRORS)
        conclusive = "started" in findings and not (lacked_memory or findings.get("inconclusive"))
        found = {field.name: findings[field.name] for field in fields(Verdict) if field.name in findings}
        return Verdict(self.backend, **found, check_seconds=check_seconds, conclusive=conclusive)

    def _cache_file(self) -> Path:
        sources = [path for path in sorted(_PACKAGE.rglob("*")) if path.suffix in (".py", ".h", ".cpp")]
        machine = describe_device(self.device), software_versions(self.device)
        asked = self.backend, self.compare, self.replay, self.job.precision(self.device), self.job.facts
        digest = hashlib.sha256(repr((machine, asked)).encode())
        for path in (*sources, *plugin_files()):
            digest.update(path.read_bytes())
        return cache_folder() / "verdicts" / f"{digest.hexdigest()[:24]}.json"


def forget_failures() -> None:
    """Of every job, since their cause may have been mended."""
    for file in (cache_folder() / "verdicts").glob("*.json"):
        if (verdict := _kept(file)) and (verdict.problem or verdict.replay_problem):
            with suppress(OSError):
                file.unlink()


def _kept(file: Path) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(file.read_bytes()))
    return None


def _patience() -> float:
    text = os.environ.get(_PATIENCE, "300")
    with suppress(ValueError):
        if 0 < float(text) <= 10**6:
            return float(text)
    raise InputError(f"{_PATIENCE} is '{text}'. Set it to a number of seconds, such as 300.")


def _wait_while_it_grows(child: subprocess.Popen, findings: Path, patience: float) -> int | None:
    """The exit status, or None if the child has been silent for too long."""
    size, heard = 0, time.monotonic()
    while time.monotonic() - heard < patience:
        with suppress(subprocess.TimeoutExpired):
            return child.wait(0.2)
        if findings.stat().st_size > size:
            size, heard = findings.stat().st_size, time.monotonic()
    return None


def _last_error(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()] or ["no message"]
    # CUDA's errors go on for lines of advice. The first exception is the cause: ending a broken capture raises again.
    errors = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception")) and line[0] != " "]
    return (errors[0] if errors else lines[-1])[:300].rstrip(".")
