"""One back end's check, in a process of its own: a bad address spoils a process's CUDA context for good.

It reads a request from the file named first, and appends what it finds, as lines of JSON, to the second.
"""

import faulthandler
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nas.common.plugins import load_plugins
from nas.ops import build_op, op_names, register_op
from nas.ops.plan import FusibleNetwork
from nas.runtime.compute import Compute
from nas.runtime.graphs import EAGER_CALLS, Pass, Replayer
from nas.runtime.hardware import seed_generators, synchronise, tuned_for
from nas.searching.oneshot.method import is_built_in, registered_methods
from nas.searching.problem import Problem
from nas.selfcheck.agreement import disagreement, images_to_compare
from nas.selfcheck.jobs import Halves, Job

Tell = Callable[..., None]

_TIMED_STEPS, _TIMED_SECONDS = 5, 2.0  # whichever ends first
_CALM_SCALE = 64.0  # a run's first passes in float16 overflow, and would leave nothing to compare
_REPLAY_TOLERANCE = 0.02  # cuDNN's backward passes add in any order


def main(request_file: str, findings_file: str) -> None:
    request = json.loads(Path(request_file).read_text(encoding="utf-8"))

    def tell(**findings: Any) -> None:
        if os.getppid() != request["parent"]:
            os._exit(1)  # no one is waiting, and the card is wanted
        with open(findings_file, "a", encoding="utf-8") as file:
            print(json.dumps(findings), file=file)
        # The parent ends a silent check. This ends one that hangs after its parent was killed.
        faulthandler.dump_traceback_later(2 * request["patience"], exit=True)

    tell()
    try:
        _check(request, tell)
    except (MemoryError, torch.OutOfMemoryError):
        tell(out_of_memory=True)


def _check(request: dict[str, Any], tell: Tell) -> None:
    job, device = Job.from_dict(request["job"]), torch.device(request["device"])
    load_plugins(job.config.plugins)
    job, strangers = _with_stand_ins(job, request["ops"], request["users_methods"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    tell(started=True)

    compute = Compute(device, request["backend"], job.precision(device))
    with tuned_for(job.config.runtime, device):
        problem = _compare(job, compute, tell) if request["compare"] else None
        findings = {"problem": problem} if problem else _first_steps(job, compute, tell)
        tell(**findings)
        if "problem" in findings or not request["replay"]:
            return
        if strangers:
            tell(replay_problem=f"a new process cannot load {', '.join(strangers)}; name a module in `plugins`")
        else:
            tell(**_check_replay(job, compute, tell))


def _with_stand_ins(job: Job, ops: list[str], users_methods: list[str]) -> tuple[Job, list[str]]:
    """What a script registered for itself is unknown here. Returns a job without those, and their names."""
    strangers = [name for name in ops if name not in op_names() and job.space.uses_registered_ops]
    for name in strangers:
        register_op(name)(partial(build_op, "conv_7x1_1x7"))
    methods = job.config.search.methods if job.stage == "search" else {}
    loaded = registered_methods().keys() - filter(is_built_in, users_methods)  # ours may have the name of theirs
    known = {name: options for name, options in methods.items() if name in loaded}
    return replace(job, config=job.config.updated({"search.methods": known})), [*strangers, *methods.keys() - known]


def _compare(job: Job, compute: Compute, tell: Tell) -> str | None:
    network = job.workload(compute).network
    if not isinstance(network, FusibleNetwork):
        return None  # it runs as plain modules
    seed_generators(0, compute.device)
    count = images_to_compare(job.batch_size // (job.ranks * job.settings.accumulation))
    images = torch.randn(count, *job.space.task.input_shape, device=compute.device)
    problem = disagreement(network, images, compute, job.stage == "train" and job.config.train.drop_path > 0, tell)
    if not problem and job.stage == "search" and Problem(job.space).progressive:
        return disagreement(network, images, compute, False, tell, pruning=True)
    return problem


def _first_steps(job: Job, compute: Compute, tell: Tell) -> dict[str, Any]:
    halves = job.workload(compute).halves
    *_, scores = (half() for half in halves)
    if not scores.isfinite().all():
        return {"problem": "a whole batch's loss is not finite"}
    return {"seconds": _time(halves, compute.device, tell)}


def _time(halves: Halves, device: torch.device, tell: Tell) -> float:
    """The seconds of the fastest step."""
    seconds: list[float] = []
    while len(seconds) < _TIMED_STEPS and sum(seconds) < _TIMED_SECONDS:
        start = time.perf_counter()
        for half in halves:
            half()
        synchronise(device)
        seconds.append(time.perf_counter() - start)
        tell()
    return min(seconds)


def _check_replay(job: Job, compute: Compute, tell: Tell) -> dict[str, Any]:
    replayer = _ComparingReplayer(compute.device)
    compute = replace(compute, replayer=replayer)
    if compute.loss_scale:
        compute.loss_scale.value.fill_(_CALM_SCALE)
    halves = job.workload(compute).halves
    for half in (EAGER_CALLS + 3) * halves:
        half()
        tell()
    if replayer.failed:
        return {"out_of_memory": True}
    if replayer.diverged:
        return {"replay_problem": "eager passes gave nothing finite to compare with", "inconclusive": True}
    if wrong := [error for error in replayer.errors if not error <= _REPLAY_TOLERANCE]:
        return {"replay_problem": f"a replayed pass is off by {wrong[0]:.0%}"}
    replayer.comparing = False
    return {"replay_seconds": _time(halves, compute.device, tell)}


class _ComparingReplayer(Replayer):
    """Also takes each pass eagerly. Images, weights and seed change between passes, as a stale graph must show."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.comparing, self.diverged = True, False
        self.errors: list[float] = []

    def wrap(self, function: Pass) -> Pass:
        replay = super().wrap(function)

        def both(images: Tensor, labels: Tensor) -> Tensor:
            if not self.comparing:
                return replay(images, labels)
            results = []
            for run in (function, replay):
                seed_generators(len(self.errors), self.device)
                results.append(run(torch.randn_like(images), labels))
            eager, replayed = results
            self.diverged |= not eager.isfinite().all()
            for part in (slice(None, -3), slice(-3, -2)):  # the gradient, then the loss
                self.errors.append(float((replayed - eager)[part].norm() / eager[part].norm().clamp(min=1e-30)))
            return results[1]

        return both


if __name__ == "__main__":
    main(*sys.argv[1:])
