"""`nas bench`."""

import json
import logging
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any, NamedTuple

import torch

from nas.config import Config, Overrides, load_config
from nas.data.catalog import NAMED_SETS, with_facts
from nas.errors import InputError, RunError, suggest
from nas.plugins import loaded_plugins
from nas.runtime.hardware import choose_device, describe_device
from nas.workflows.preparing import check_searchable, choose_genotype, prepare_config

log = logging.getLogger("nas")


class Case(NamedTuple):
    recipe: str
    stage: str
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
}
_TRAINING_IMAGES = {"cifar10": 50_000, "imagenet": 1_281_167}
_SIDES = ("product", "baseline")


def bench(cases: Sequence[str] = (), overrides: Overrides = (), *, steps: int = 5) -> dict[str, Any]:
    """Times steps of the product and of the textbook baseline in turn, each in its own process."""
    if steps < 1:
        raise InputError(f"--steps is {steps}, but must be at least 1.")
    cases = [cases] if isinstance(cases, str) else cases
    for name in cases:
        if name not in CASES:
            raise InputError(f"Unknown benchmark case '{name}'. {suggest(name, CASES)}")
    configs = {name: _config(CASES[name], overrides) for name in cases or CASES}
    device = choose_device(next(iter(configs.values())).device)
    # Untimed: the first step makes plans; on CUDA, later ones tune cuDNN and capture graphs.
    warm_up = 4 if device.type == "cuda" else 1
    results = [_compare(name, config, warm_up, steps) for name, config in configs.items()]
    return {"version": 1, "hardware": f"{describe_device(device)}, torch {torch.__version__}", "cases": results}


def _config(case: Case, overrides: Overrides) -> Config:
    config = load_config(case.recipe, case.changes)
    on_cuda = choose_device(prepare_config(config, overrides).device).type == "cuda"
    sized = config.updated({f"{case.stage}.batch_size": case.cuda_batch if on_cuda else case.cpu_batch})
    requested = load_config(sized, overrides)
    if requested.data.name != config.data.name or requested.model.family != "cells":
        raise InputError("A benchmark case keeps its data.name and model.family. Remove them.")
    if case.stage == "search":
        check_searchable(requested)
    else:
        choose_genotype(requested, None)
    return with_facts(requested, NAMED_SETS[config.data.name]).updated({"plugins": loaded_plugins()})


def _compare(name: str, config: Config, warm_up: int, steps: int) -> dict[str, Any]:
    stage = CASES[name].stage
    log.info(f"Timing {name}")
    with ExitStack() as stack:
        workers = {
            side: _Worker(stack, {"side": side, "stage": stage, "config": config.model_dump()}) for side in _SIDES
        }
        rounds = [{side: worker.ask("step") for side, worker in workers.items()} for _ in range(warm_up + steps)]
        sides = {
            side: _timing([times[side] for times in rounds[warm_up:]], config, stage) | worker.ask("finish")
            for side, worker in workers.items()
        }
    product, baseline = sides.values()
    ratios = {
        "speedup": baseline["seconds"] / product["seconds"],
        "memory_ratio": product["peak_mb"] / baseline["peak_mb"],
    }
    return {"name": name, "batch_size": getattr(config, stage).batch_size, **ratios, **sides}


def _timing(steps: list[list[float]], config: Config, stage: str) -> dict[str, float]:
    """The recipe's time takes the same seconds per image. Warm-up epochs have only a step's last half."""
    settings, totals = getattr(config, stage), [sum(halves) for halves in steps]
    images = _TRAINING_IMAGES[config.data.name] * getattr(settings, "weight_fraction", 1)
    warm_up = getattr(settings, "warmup_epochs", 0)
    seconds = warm_up * median(halves[-1] for halves in steps) + (settings.epochs - warm_up) * median(totals)
    hours = seconds * images / settings.batch_size / 3600
    return {"seconds": median(totals), "fastest": min(totals), "slowest": max(totals), "recipe_hours": hours}


class _Worker:
    def __init__(self, stack: ExitStack, case: dict[str, Any]) -> None:
        self.side = case["side"]
        command = [sys.executable, "-m", "nas.benchmark.worker"]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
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
