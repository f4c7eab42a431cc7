"""`nas bench`."""

import json
import logging
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any, Literal, NamedTuple

import torch

from nas.benchmark.launches import count_launches
from nas.benchmark.loading import time_loading
from nas.common.formats import BENCH
from nas.config import Overrides, load_config
from nas.data.catalog import NAMED_SETS, with_facts
from nas.engine.backends.triton import triton_version
from nas.errors import InputError, RunError, suggest
from nas.runs.preparing import check_searchable, choose_genotype, prepare_config
from nas.runtime.hardware import choose_device, describe_device
from nas.runtime.processes import child_environment, python_module
from nas.selfcheck import Chooser, Job
from nas.training.scoring import SCORING_BATCH

log = logging.getLogger("nas")


class Case(NamedTuple):
    recipe: str
    stage: Literal["search", "train", "score"]
    cpu_batch: int
    cuda_batch: int
    changes: tuple[str, ...] = ()


CASES = {
    "pc_darts_circle": Case("pc_darts_circle_cifar10", "search", 64, 256),
    "darts": Case("darts_first_order_cifar10", "search", 32, 64),
    "darts_circle": Case("darts_circle_cifar10", "search", 32, 256),
    "second_order": Case("darts_cifar10", "search", 16, 64),
    "full_space": Case("pc_darts_circle_cifar10", "search", 64, 256, ("search.space=full",)),
    "retrain_cifar": Case("pc_darts_circle_cifar10", "train", 32, 96),
    "retrain_imagenet": Case("pc_darts_circle_imagenet", "train", 16, 128),
    "score_cifar": Case("pc_darts_circle_cifar10", "score", SCORING_BATCH, SCORING_BATCH),
}
_LOADING = "loading"  # a case of its own kind
_IMAGES = {"cifar10": {"train": 50_000, "test": 10_000}, "imagenet": {"train": 1_281_167, "test": 50_000}}


def bench(
    cases: Sequence[str] = (), overrides: Overrides = (), *, steps: int = 5, compiled: bool = True
) -> dict[str, Any]:
    """Times steps of the product, the textbook baseline and the compiled plain modules, each in its own process.

    Compiling takes minutes for each case; `compiled=False` leaves that side out.
    """
    if steps < 1:
        raise InputError(f"--steps is {steps}, but must be at least 1.")
    cases = [cases] if isinstance(cases, str) else cases
    for name in cases:
        if name not in (*CASES, _LOADING):
            raise InputError(f"Unknown benchmark case '{name}'. {suggest(name, [*CASES, _LOADING])}")
    chosen = {name: CASES[name] for name in cases or CASES if name in CASES}
    first = next(iter(chosen.values()), CASES["retrain_imagenet"])
    chooser = Chooser(choose_device(prepare_config(first.recipe, overrides).device))
    jobs = {name: _job(case, overrides, on_card=chooser.device.type == "cuda") for name, case in chosen.items()}
    sides = ["product", "baseline", *["compiled"] * compiled]
    results, loading = [], {}
    if not cases or _LOADING in cases:
        log.info(f"Timing {_LOADING}")
        imagenet = with_facts(load_config(CASES["retrain_imagenet"].recipe, overrides), NAMED_SETS["imagenet"])
        loading[_LOADING] = time_loading(imagenet.data, steps)
    for name, job in jobs.items():
        log.info(f"Timing {name}" + ". The first time, torch.compile takes many minutes (see --no-compiled)" * compiled)
        on_card = _launches(_job(chosen[name], overrides, on_card=True))
        results.append({"name": name, **_compare(job, chooser, sides, steps), "on_card": on_card})
    hardware = f"{describe_device(chooser.device)}, torch {torch.__version__}"
    return BENCH.stamped({"hardware": hardware, "cases": results, **loading})


def _job(case: Case, overrides: Overrides, on_card: bool) -> Job:
    config, section = load_config(case.recipe, case.changes), "search" if case.stage == "search" else "train"
    sized = config.updated({f"{section}.batch_size": case.cuda_batch if on_card else case.cpu_batch})
    requested = load_config(sized, overrides)
    if requested.data.name != config.data.name or requested.model.family != "cells":
        raise InputError("A benchmark case keeps its data.name and model.family. Remove them.")
    if case.stage == "search":
        check_searchable(requested)
    genotype = None if case.stage == "search" else choose_genotype(requested, None)
    return Job(case.stage, with_facts(requested, NAMED_SETS[config.data.name]), genotype)


def _launches(job: Job) -> dict[str, int] | None:
    if triton_version() is None or (job.stage == "train" and job.config.train.compile):
        return None
    try:
        return count_launches(job)
    except RuntimeError as error:  # as from a method that draws or reads values
        log.info(f"Launches are not counted, since this step cannot be taken without values: {str(error)[:100]}")
        return None


def _compare(job: Job, chooser: Chooser, sides: list[str], steps: int) -> dict[str, Any]:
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
