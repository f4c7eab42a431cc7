"""One back end's check, in a process of its own: a bad address spoils a process's CUDA context for good.

It reads a request from the file named first, and appends what it finds, as lines of JSON, to the second.
"""

import faulthandler
import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nas.models.building import input_shape
from nas.models.skeleton import CellNetwork
from nas.plugins import load_plugins
from nas.runtime.compute import Compute
from nas.runtime.graphs import EAGER_CALLS, Pass, Replayer
from nas.runtime.hardware import seed_generators, synchronise, tuned_for
from nas.searching.method import registered_methods
from nas.selfcheck.agreement import IMAGES, disagreement
from nas.selfcheck.jobs import Halves, Job
from nas.space import build_op, op_names, register_op

Tell = Callable[..., None]

_TIMED_STEPS, _TIMED_SECONDS = 5, 2.0  # whichever ends first
_REPLAY_TOLERANCE = 0.02  # cuDNN's backward passes add in any order


def main(request_file: str, findings_file: str) -> None:
    request = json.loads(Path(request_file).read_text(encoding="utf-8"))

    def tell(**findings: Any) -> None:
        with open(findings_file, "a", encoding="utf-8") as file:
            print(json.dumps(findings), file=file)
        # The parent ends a silent check. This ends one whose parent was killed.
        faulthandler.dump_traceback_later(2 * request["patience"], exit=True)

    tell()
    try:
        _check(request, tell)
    except (MemoryError, torch.OutOfMemoryError):
        tell(out_of_memory=True)


def _check(request: dict[str, Any], tell: Tell) -> None:
    job, device = Job.from_dict(request["job"]), torch.device(request["device"])
    load_plugins(job.config.plugins)
    job, strangers = _with_stand_ins(job, request["ops"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    tell(started=True)

    compute = Compute(device, request["backend"], job.precision(device))
    with tuned_for(job.config, device):
        if request["compare"] and (problem := _compare(job, compute, tell)):
            tell(problem=problem)
            return
        tell(seconds=_time(job.workload(compute).halves, 1, device, tell))
        if request["replay"] and strangers:
            tell(replay_problem=f"a new process cannot load {', '.join(strangers)}; name a module in `plugins`")
        elif request["replay"]:
            tell(**_check_replay(job, compute, tell))


def _with_stand_ins(job: Job, ops: list[str]) -> tuple[Job, list[str]]:
    """What a script registered for itself is unknown here. Returns a job without those, and their names."""
    strangers = [name for name in ops if name not in op_names()]
    for name in strangers:
        register_op(name)(partial(build_op, "conv_7x1_1x7"))
    methods = job.config.search.methods if job.stage == "search" else {}
    known = {name: options for name, options in methods.items() if name in registered_methods()}
    return replace(job, config=job.config.updated({"search.methods": known})), [*strangers, *methods.keys() - known]


def _compare(job: Job, compute: Compute, tell: Tell) -> str | None:
    network = job.workload(compute).network
    assert isinstance(network, CellNetwork)
    seed_generators(0, compute.device)
    images = torch.randn(IMAGES, *input_shape(job.config), device=compute.device)
    return disagreement(network, images, compute, job.stage == "train" and job.config.train.drop_path > 0, tell)


def _time(halves: Halves, warm_up: int, device: torch.device, tell: Tell) -> float:
    """The seconds of the fastest step."""
    seconds: list[float] = []
    while len(seconds) < warm_up + _TIMED_STEPS and sum(seconds[warm_up:]) < _TIMED_SECONDS:
        start = time.perf_counter()
        for half in halves:
            half()
        synchronise(device)
        seconds.append(time.perf_counter() - start)
        tell()
    return min(seconds[warm_up:])


def _check_replay(job: Job, compute: Compute, tell: Tell) -> dict[str, Any]:
    replayer = _ComparingReplayer(compute.device)
    halves = job.workload(replace(compute, replayer=replayer)).halves
    for half in (EAGER_CALLS + 3) * halves:
        half()
        tell()
    if replayer.failed:
        return {"out_of_memory": True}
    if not replayer.worst <= _REPLAY_TOLERANCE:
        return {"replay_problem": f"a replayed pass is off by {replayer.worst:.0%}"}
    replayer.comparing = False
    return {"replay_seconds": _time(halves, 0, compute.device, tell)}


class _ComparingReplayer(Replayer):
    """Also takes each pass eagerly. Images, weights and seed change between passes, as a stale graph must show."""

    comparing, worst, passes = True, 0.0, 0

    def wrap(self, function: Pass) -> Pass:
        replay = super().wrap(function)

        def both(images: Tensor, labels: Tensor) -> Tensor:
            if not self.comparing:
                return replay(images, labels)
            self.passes += 1
            results = []
            for run in (function, replay):
                seed_generators(self.passes, self.device)
                results.append(run(torch.randn_like(images), labels))
            # Under loss scaling both may overflow. The scores at the end would outweigh a small gradient.
            eager, replayed = (result.nan_to_num(0, 0, 0)[:-3] for result in results)
            self.worst = max(self.worst, float((replayed - eager).norm() / eager.norm().clamp(min=1e-30)))
            return results[1]

        return both


if __name__ == "__main__":
    main(*sys.argv[1:])
