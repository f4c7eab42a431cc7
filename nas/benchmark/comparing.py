"""One case of the benchmark: its sides take turns, each in its own process."""

import json
import logging
import subprocess
from contextlib import ExitStack
from statistics import median
from typing import Any

from nas.benchmark.launches import count_launches
from nas.engine.backends.triton import triton_version
from nas.errors import RunError
from nas.runtime.processes import child_environment, python_module
from nas.selfcheck import Chooser, Job

log = logging.getLogger("nas")

_IMAGES = {"cifar10": {"train": 50_000, "test": 10_000}, "imagenet": {"train": 1_281_167, "test": 50_000}}


def launches_on_card(job: Job) -> dict[str, int] | None:
    if triton_version() is None or (job.stage == "train" and job.config.train.compile):
        return None
    try:
        return count_launches(job)
    except RuntimeError as error:  # as from a method that draws or reads values
        log.info(f"Launches are not counted, since this step cannot be taken without values: {str(error)[:100]}")
        return None


def compare(job: Job, chooser: Chooser, sides: list[str], steps: int) -> dict[str, Any]:
    compute = chooser.compute(job)
    how = {"backend": compute.backend, "cuda_graphs": compute.replayer is not None}
    # Untimed: the first step makes plans or compiles; on CUDA, later ones tune cuDNN and capture graphs.
    warm_up = 3 if chooser.device.type == "cuda" else 0
    with ExitStack() as stack:
        workers = {side: _Worker(stack, {"side": side, "job": job.to_dict(), **how}) for side in sides}
        for side in sides:
            try:
                workers[side].ask("step")
            except RunError:
                if side != "compiled":
                    raise
                log.warning("torch.compile failed with the error above, so that side is left out.")
                del workers[side]
        rounds = [{side: worker.ask("step") for side, worker in workers.items()} for _ in range(warm_up + steps)]
        timed = {
            side: _timing([times[side] for times in rounds[warm_up:]], job) | worker.ask("finish")
            for side, worker in workers.items()
        }
    product, baseline = timed["product"], timed["baseline"]
    ratios = {
        "speedup": baseline["seconds"] / product["seconds"],
        "memory_ratio": product["peak_mb"] / baseline["peak_mb"],
        "compiled_speedup": timed["compiled"]["seconds"] / product["seconds"] if "compiled" in timed else None,
    }
    return {"batch_size": job.batch_size, **how, **ratios, **timed}


def _timing(steps: list[list[float]], job: Job) -> dict[str, float]:
    """The recipe's time takes the same seconds per image. Warm-up epochs have only a step's last half."""
    settings, totals = job.settings, [sum(halves) for halves in steps]
    images = _IMAGES[job.config.data.name]["test" if job.stage == "score" else "train"]
    warm_up = getattr(settings, "warmup_epochs", 0)
    seconds = warm_up * median(halves[-1] for halves in steps) + (settings.epochs - warm_up) * median(totals)
    hours = seconds * images * getattr(settings, "weight_fraction", 1) / job.batch_size / 3600
    return {"seconds": median(totals), "fastest": min(totals), "slowest": max(totals), "recipe_hours": hours}


class _Worker:
    def __init__(self, stack: ExitStack, case: dict[str, Any]) -> None:
        self.side = case["side"]
        command = python_module("nas.benchmark.worker")
        self.process = stack.enter_context(
            subprocess.Popen(command, env=child_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(self.process.kill)
        print(json.dumps(case), file=self.process.stdin, flush=True)

    def ask(self, request: str) -> Any:
        assert self.process.stdout is not None
        try:
            print(request, file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            raise RunError(
                f"The {self.side}'s process ended early. If it ran out of memory, "
                "lower search.batch_size or train.batch_size."
            ) from None
