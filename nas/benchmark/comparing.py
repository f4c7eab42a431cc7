"""One case of the benchmark: its sides take turns, each in its own process."""

import json
import logging
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median
from typing import Any

from nas.benchmark.launches import IMAGES, count_launches
from nas.choosing import Chooser
from nas.engine.backends.triton import triton_version
from nas.errors import RunError
from nas.jobs import Job
from nas.runtime.graphs import EAGER_CALLS, Replayer
from nas.runtime.processes import child_environment, python_module

log = logging.getLogger("nas")


def launches_on_card(job: Job) -> dict[str, Any] | None:
    if triton_version() is None or (job.stage == "train" and job.config.train.compile):
        return None
    try:
        return count_launches(job)
    except RuntimeError as error:  # as from a method that draws or reads values
        log.info(f"Launches are not counted, since this step cannot be taken without values: {str(error)[:100]}")
        return None


def compare(job: Job, chooser: Chooser, sides: list[str], steps: int) -> dict[str, Any]:
    compute = chooser.compute(job)
    can_replay = Replayer.works_on(chooser.device)
    replays = {"product": compute.replayer is not None, "compiled": can_replay and bool(job.config.runtime.cuda_graphs)}
    with ExitStack() as stack:
        workers, case = {}, {"job": job.to_dict(), "backend": compute.backend}
        for side in sides:
            start = partial(_Worker, stack, case | {"side": side}, _warm_up(chooser))
            replay = replays.get(side, False)
            if worker := _compiled_worker(start, replay) if side == "compiled" else start(replay):
                workers[side] = worker
        rounds = [{side: worker.ask("step") for side, worker in workers.items()} for _ in range(steps)]
        timed = {
            side: _timing([times[side] for times in rounds], job) | worker.ask("finish")
            for side, worker in workers.items()
        }
    if "compiled" in timed:
        timed["compiled"]["graph_problem"] = None
        if replays["compiled"] and not timed["compiled"]["cuda_graphs"]:
            timed["compiled"]["graph_problem"] = problem = "its capture failed, or had no memory"
            log.warning(f"The compiled side ran without CUDA graphs, which flatters ours: {problem}.")
    how = {"backend": compute.backend, "cuda_graphs": timed["product"]["cuda_graphs"]}
    product, baseline = timed["product"], timed["baseline"]
    ratios = {
        "speedup": baseline["seconds"] / product["seconds"],
        "memory_ratio": product["peak_mb"] / baseline["peak_mb"],
        "compiled_speedup": timed["compiled"]["seconds"] / product["seconds"] if "compiled" in timed else None,
    }
    return {"batch_size": job.batch_size, **how, **ratios, **timed}


def compare_extension(job: Job, chooser: Chooser, side: str, steps: int) -> dict[str, Any]:
    """A step as a user has extended it, beside the command's own."""
    compute = chooser.compute(job)
    case, warm_up = {"job": job.to_dict(), "backend": compute.backend}, _warm_up(chooser)
    replays = {side: compute.replayer is not None and side != "own_loop", "product": compute.replayer is not None}
    with ExitStack() as stack:
        workers = {name: _Worker(stack, case | {"side": name}, warm_up, replay) for name, replay in replays.items()}
        rounds = [[worker.ask("step") for worker in workers.values()] for _ in range(steps)]
    extended, product = (_timing(list(times), job) for times in zip(*rounds, strict=True))
    timed = {"extended": extended, "product": product, "ratio": extended["seconds"] / product["seconds"]}
    return {"batch_size": job.batch_size, "backend": compute.backend, **timed}


def _warm_up(chooser: Chooser) -> int:
    """Untimed steps: the first makes plans or compiles; on CUDA, later ones tune cuDNN and capture graphs."""
    return EAGER_CALLS + 2 if Replayer.works_on(chooser.device) else 1


def _compiled_worker(start: Callable[[bool], "_Worker"], replay: bool) -> "_Worker | None":
    """A broken capture spoils its process, so a new one runs without graphs."""
    for attempt in dict.fromkeys([replay, False]):
        with suppress(RunError):
            return start(attempt)
    log.warning("torch.compile failed with the error above, so that side is left out.")
    return None


def _timing(steps: list[list[float]], job: Job) -> dict[str, Any]:
    """The recipe's time takes the same seconds per image. Warm-up epochs have only a step's last half."""
    settings, totals = job.settings, [sum(halves) for halves in steps]
    images = IMAGES[job.config.data.name]["test" if job.stage == "score" else "train"]
    warm_up = getattr(settings, "warmup_epochs", 0)
    seconds = warm_up * median(halves[-1] for halves in steps) + (settings.epochs - warm_up) * median(totals)
    hours = seconds * images * getattr(settings, "weight_fraction", 1) / job.batch_size / 3600
    return {"seconds": median(totals), "fastest": min(totals), "slowest": max(totals), "recipe_hours": hours}


class _Worker:
    def __init__(self, stack: ExitStack, case: dict[str, Any], warm_up: int, replay: bool) -> None:
        self.side = case["side"]
        command = python_module("nas.benchmark.worker")
        self.process = stack.enter_context(
            subprocess.Popen(command, env=child_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(self.process.kill)
        print(json.dumps(case | {"cuda_graphs": replay}), file=self.process.stdin, flush=True)
        for _ in range(warm_up):
            self.ask("step")

    def ask(self, request: str) -> Any:
        assert self.process.stdout is not None
        try:
            print(request, file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            self.process.kill()  # it may hang as it exits, and holds the card's memory
            raise RunError(
                f"The {self.side}'s process ended early. If it ran out of memory, "
                "lower search.batch_size or train.batch_size."
            ) from None
