"""Which back end a stage takes, and whether it replays its passes as graphs."""

import logging
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace

import torch

from nas.common.machine import keep_freed_memory
from nas.engine import PLAIN
from nas.engine.backends import BACKENDS, CUBLAS, base_of, triton
from nas.engine.backends.cpp.library import SWITCHED_OFF, layers_obstacle
from nas.errors import InputError
from nas.jobs import Job
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer
from nas.runtime.precision import precision_name
from nas.runtime.ranks import Ranks
from nas.selfcheck.verdicts import Check, Verdict
from nas.training.losses import is_replayable

log = logging.getLogger("nas")


def is_proven(device: torch.device) -> bool:
    """The CPU's back ends are tested before each release. No test has met the user's card and driver."""
    return device.type == "cpu"


def obstacles(device: torch.device, precision: torch.dtype, is_layered: bool = False) -> dict[str, str | None]:
    return {name: _obstacle(name, device, precision, is_layered) for name in BACKENDS}


def _obstacle(name: str, device: torch.device, precision: torch.dtype, is_layered: bool) -> str | None:
    return (layers_obstacle if is_layered and name == "cpp" else BACKENDS[name].obstacle)(device, precision)


def kernel_obstacle(job: Job, device: torch.device) -> str | None:
    """Why no back end has kernels for its network there."""
    if job.space.is_layered and is_proven(device) and job.config.runtime.backend in ("auto", "cpp"):
        return None
    return job.space.kernel_obstacle(frozenset(job.ops))


def worth_checking(job: Job, blocked: Container[str]) -> list[str]:
    """The back ends that can run, and Triton's variant if it would run this job in another way."""
    names = [name for name in BACKENDS if name not in blocked]
    return [*names, CUBLAS] if "triton" in names and any(map(triton.has_wide_products, job.plans)) else names


def check_named_backend(name: str, device: torch.device, precision: torch.dtype, is_layered: bool) -> None:
    if name != "auto" and (obstacle := _obstacle(base_of(name), device, precision, is_layered)):
        raise _refusal(name, obstacle)


@dataclass
class Chooser:
    """Serves one run, so that a back end that has failed costs it one check and one warning."""

    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    failed: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)

    def compute(self, job: Job) -> Compute:
        precision = job.precision(self.device)
        check_named_backend(job.config.runtime.backend, self.device, precision, job.space.is_layered)
        if self.device.type == "cpu":
            keep_freed_memory()
        forced = self._without_choice(job)
        names, reason = ([forced[0]], forced[1]) if forced else self._candidates(job, precision)
        backend, replay, scoring = names[0], self._wants_replay(job), False
        if not is_proven(self.device) and (replay or not forced):
            checks = [Check(job, self.device, name, not forced, replay) for name in names]
            verdicts = [self._shared_verdict(check) for check in _with_variants(checks)]
            chosen = self._choose(job, verdicts, compared=not forced)
            backend, replay, scoring = chosen.backend, chosen.replay_seconds is not None, chosen.replays_scoring
            reason = reason if forced else _standing(verdicts, chosen)
        how = precision_name(precision) + (", replayed as CUDA graphs" if replay else "")
        route = "the plain modules" if backend == PLAIN else f"the {backend} back end"
        log.info(f"To {job.stage}: {route}, in {how}, since {reason}.")
        return Compute(self.device, backend, precision, self.ranks, Replayer(self.device) if replay else None, scoring)

    def _without_choice(self, job: Job) -> tuple[str, str] | None:
        """What a job runs on, and why, if it has no use for kernels."""
        if job.settings.engine == "plain":
            return PLAIN, f"{'search' if job.stage == 'search' else 'train'}.engine is plain"
        if obstacle := kernel_obstacle(job, self.device):
            return "torch", obstacle
        if job.changes_path and (self.device.type == "cuda" or base_of(job.config.runtime.backend) == "triton"):
            return "torch", "each pass takes another path, and Triton's tables are made for one"
        if job.stage == "train" and job.config.train.compile:
            return "torch", "torch.compile does its own fusing"
        if job.shares_statistics:
            if job.config.runtime.backend not in ("auto", "torch"):
                raise _refusal(job.config.runtime.backend, "train.sync_bn needs PyTorch's own BN")
            return "torch", "train.sync_bn needs PyTorch's own BN"
        return None

    def _candidates(self, job: Job, precision: torch.dtype) -> tuple[list[str], str]:
        if job.config.runtime.backend != "auto":
            return [job.config.runtime.backend], "runtime.backend names it"
        here = obstacles(self.device, precision, job.space.is_layered)
        if is_proven(self.device):
            here["triton"] = "its interpreter is for tests"
        blocked = {name: why for rank in self.ranks.gather(here) for name, why in rank.items() if why}
        native = "triton" if self.device.type == "cuda" else "cpp"
        names = [name for name in worth_checking(job, blocked) if name not in self.failed] or ["torch"]
        if blocked.get(native) == SWITCHED_OFF:
            return names, SWITCHED_OFF
        if native in blocked:
            self._warn(f"The {native} back end cannot run, so slower PyTorch operators stand in: {blocked[native]}.")
        return names, "it is the fastest that runs here"

    def _wants_replay(self, job: Job) -> bool:
        asked = job.config.runtime.cuda_graphs
        if not asked or job.stage == "score":
            return False
        if job.changes_path:
            if asked is True:
                log.info("Steps run eagerly: each takes another path, which a CUDA graph cannot.")
            return False
        if not is_replayable(job.settings):
            if Replayer.works_on(self.device):
                log.info("Steps run eagerly: your loss is not registered with cuda_graphs=True.")
            return False
        if not job.space.is_portable:
            if Replayer.works_on(self.device):
                log.info(f"Steps run eagerly: to check their replay, register {job.space.family} in a plugin.")
            return False
        possible = Replayer.works_on(self.device) and not job.shares_statistics
        if asked is True and not possible:
            log.info("Steps run eagerly: CUDA graphs need a CUDA device, and cannot hold synchronised BN.")
        return possible

    def _shared_verdict(self, check: Check) -> Verdict:
        """That of the job's stand-ins, if they pass. Their trouble may come of an op that the job lacks."""
        if stand_ins := check.job.stand_ins:
            verdict = max((self._verdict(replace(check, job=job)) for job in stand_ins), key=_badness)
            stands_for_all = check.job.genotype in [job.genotype for job in stand_ins]
            if stands_for_all or not (verdict.problem or verdict.replay_problem):
                return verdict
        return self._verdict(check)

    def _verdict(self, check: Check) -> Verdict:
        """Each rank checks its own card, and the worst verdict stands for all."""
        return max(self.ranks.gather(check.verdict()), key=_badness)

    def _choose(self, job: Job, verdicts: list[Verdict], compared: bool) -> Verdict:
        passed = [verdict for verdict in verdicts if not verdict.problem]
        self.failed |= {verdict.backend for verdict in verdicts if verdict.problem and verdict.conclusive}
        if passed:
            chosen = min(passed, key=lambda verdict: verdict.best_seconds)
        elif compared and job.config.runtime.backend == "auto":
            chosen = Verdict(PLAIN if "torch" in self.failed else "torch")
        elif compared and verdicts[0].conclusive:
            raise _refusal(verdicts[0].backend, f"it failed its check ({verdicts[0].problem})")
        else:
            chosen = Verdict(verdicts[0].backend)  # there is no other to take
        problems = [
            f"The {found.backend} back end failed its check: {found.problem}." for found in verdicts if found.problem
        ]
        if chosen.replay_problem:
            problems.append(f"CUDA graph capture failed its check, so steps run eagerly: {chosen.replay_problem}.")
        if problems:
            self._warn(f"{' '.join(problems)} `nas doctor` checks afresh.")
        return chosen

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            log.warning(message)


def _with_variants(checks: list[Check]) -> Iterator[Check]:
    """One child serves a back end and its variants, whose own checks then find their verdicts kept."""
    for check in checks:
        others = (other.backend for other in checks if other is not check)
        yield replace(check, variants=tuple(name for name in others if base_of(name) == check.backend))


def _badness(verdict: Verdict) -> tuple:
    is_at_fault = verdict.conclusive and bool(verdict.problem)
    troubles = is_at_fault, bool(verdict.problem), bool(verdict.replay_problem), not verdict.replays_scoring
    return *troubles, verdict.best_seconds


def _standing(verdicts: list[Verdict], chosen: Verdict) -> str:
    if chosen not in verdicts:
        return "no back end passed its check"
    times = ", ".join(f"{found.backend} {1000 * found.best_seconds:,.0f} ms" for found in verdicts if not found.problem)
    return f"it is the fastest that agrees with the plain modules (a step: {times})"


def _refusal(name: str, why: str) -> InputError:
    return InputError(f"runtime.backend is {name}, which cannot run here: {why}. Or set runtime.backend=auto.")
