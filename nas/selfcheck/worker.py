"""One back end's check, in a process of its own: a bad address spoils a process's CUDA context for good.

It reads a request from the file named first, and appends what it finds, as lines of JSON, to the second.
"""

import faulthandler
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nas.common.plugins import load_plugins
from nas.config.fields import name_and_options
from nas.engine.dispatch import switch_backend
from nas.jobs import Halves, Job, Workload
from nas.ops import OpContext, op_names, register_op
from nas.ops.plan import FusibleNetwork
from nas.runtime.compute import Compute
from nas.runtime.hardware import seed_generators, synchronise, tuned_for
from nas.searching.methods.base import registered_methods
from nas.searching.search_space import SearchSpace
from nas.selfcheck.agreement import disagreement, images_to_compare
from nas.selfcheck.replaying import ComparingReplayer, replays_scoring, step_findings
from nas.training.losses import LOSSES
from nas.training.optimisers import OPTIMISERS

Tell = Callable[..., None]

_TIMED_STEPS, _TIMED_SECONDS = 5, 2.0  # whichever ends first
_CALM_SCALE = 64.0  # a run's first passes in float16 overflow, and would leave nothing to compare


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
    job, strangers = _with_stand_ins(job, request["ops"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    tell(started=True)

    replayer = ComparingReplayer(device) if request["replay"] and not strangers else None
    compute = Compute(device, request["backend"], job.precision(device), replayer=replayer)
    if compute.loss_scale:
        compute.loss_scale.value.fill_(_CALM_SCALE)
    excuse = f"a new process cannot load {', '.join(strangers)}; name a module in `plugins`"
    unloaded = {"replay_problem": excuse} if request["replay"] and strangers else {}
    with tuned_for(job.config.runtime, device):
        workload, found = job.workload(compute), dict[str, Any]()
        for findings in _findings(job, workload, compute, request["compare"], tell):
            found |= findings
            tell(**findings)
        tell(**unloaded, finished=True)
        with suppress(MemoryError, torch.OutOfMemoryError):  # which says nothing of the first
            # A wrong kernel may have spoilt any tensor here. So what fails, and what follows it, is checked anew.
            for variant in request["variants"] if "problem" not in found else ():
                switch_backend(workload.engine, variant)
                parts = _findings(job, workload, replace(compute, backend=variant), request["compare"], tell)
                found = {key: value for findings in parts for key, value in findings.items()}
                if "problem" in found:
                    return
                tell(**{variant: found | unloaded | {"started": True}})


def _findings(job: Job, workload: Workload, compute: Compute, compare: bool, tell: Tell) -> Iterator[dict[str, Any]]:
    """Of one back end, each as soon as it is known: the next part may end the process."""
    if compare and (problem := _compare(job, workload.network, compute, tell)):
        yield {"problem": problem}
        return
    *_, scores = (half() for half in workload.halves)
    if not scores.isfinite().all():
        yield {"problem": "a whole batch's loss is not finite"}
        return
    yield {"seconds": _time(workload.halves, compute.device, tell)}
    if not isinstance(replayer := compute.replayer, ComparingReplayer):
        return
    if trouble := step_findings(workload, replayer, tell):
        yield trouble
    else:
        yield {"replay_seconds": _time(workload.halves, compute.device, tell)}
        yield {"replays_scoring": job.stage == "train" and replays_scoring(job, workload, replayer, tell)}
    replayer.start_again()


def _with_stand_ins(job: Job, ops: dict[str, list[str]]) -> tuple[Job, list[str]]:
    """What a script registered for itself is unknown here. Returns a job without those, and their names."""
    strangers = [name for name in ops if name not in op_names()]
    for name in strangers:
        register_op(name)(partial(_stand_in, ops[name]))
    methods = job.config.search.methods if job.stage == "search" else {}
    known = {name: options for name, options in methods.items() if name in registered_methods()}
    changes: dict[str, Any] = {"search.methods": known}
    if not LOSSES.knows(job.settings.loss):
        changes[f"{job.settings.stage}.loss"] = "cross_entropy"
        strangers.append(name_and_options(job.settings.loss)[0])
    if not OPTIMISERS.knows(job.settings.optimizer):  # it is never captured
        changes[f"{job.settings.stage}.optimizer"] = "sgd"
    return replace(job, config=job.config.updated(changes)), [*strangers, *methods.keys() - known]


def _stand_in(parts: list[str], channels: int, stride: int, context: OpContext) -> nn.Module:
    """The built-in parts of a user's op, which the kernels run, and then a module that they call."""
    names = [*parts, "conv_7x1_1x7"]
    return nn.Sequential(*(context.op(name, channels, 1 if place else stride) for place, name in enumerate(names)))


def _compare(job: Job, network: nn.Module, compute: Compute, tell: Tell) -> str | None:
    if not isinstance(network, FusibleNetwork):
        return None  # it runs as plain modules
    seed_generators(0, compute.device)
    count = images_to_compare(job.batch_size // (job.ranks * job.settings.accumulation))
    images = torch.randn(count, *job.space.task.input_shape, device=compute.device)
    dropping = job.stage != "score" and job.settings.drop_path > 0
    problem = disagreement(network, images, compute, dropping, tell)
    if not problem and job.stage == "search" and SearchSpace(job.space).progressive:
        return disagreement(network, images, compute, dropping, tell, pruning=True)
    return problem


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


if __name__ == "__main__":
    main(*sys.argv[1:])
