"""`nas doctor`."""

from dataclasses import asdict, replace
from typing import Any

import torch

from nas.choosing.chooser import kernel_obstacle, obstacles, worth_checking
from nas.common.formats import DOCTOR
from nas.config import Config, ConfigSource, Overrides, load_config
from nas.engine.backends import base_of
from nas.engine.backends.triton import triton_version
from nas.errors import InputError, suggest
from nas.experiment.settings import configured_genotype, prepare_config, searchable, with_data_facts
from nas.jobs import Job
from nas.runtime.cards import card_count, missing_code
from nas.runtime.graphs import Replayer
from nas.runtime.hardware import choose_device, describe_device, software_versions
from nas.runtime.precision import choose_precision, precision_name
from nas.selfcheck.building import build_kernels
from nas.selfcheck.verdicts import Check, forget_failures
from nas.spaces.families import check_genotype, space_of

_CARD_RECIPE, _CPU_RECIPE = "pc_darts_circle_cifar10", "quickstart"

# The kilobytes of shared memory that one block may use, as NVIDIA publishes them.
_CARDS = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}


def doctor(
    config: ConfigSource | None = None, overrides: Overrides = (), *, compile: str | None = None
) -> dict[str, Any]:
    """The devices, the back ends, and a fresh self-check of each on the config's stages, which later runs trust.

    With `compile`, such as "sm_90", it instead builds the config's Triton kernels for that card.
    """
    if config is None:
        has_card = compile is not None or card_count(load_config(_CPU_RECIPE, overrides).device)
        config = _CARD_RECIPE if has_card else _CPU_RECIPE
    settings = prepare_config(config, overrides)
    jobs = _jobs(with_data_facts(settings))
    return DOCTOR.stamped(_examine(jobs) if compile is None else _compile(jobs, compile))


def _jobs(config: Config) -> list[Job]:
    space = space_of(config)
    if not space.is_portable:
        raise InputError(
            f"The checks run in new processes, which find '{space.family}' only in a plugin. Move it to one."
        )
    if not space.has_decisions:
        return [Job("train", config), Job("score", config)]
    decisions = searchable(space).decisions
    genotype = configured_genotype(space) or space.with_every_op(decisions)
    check_genotype(space, genotype)
    searching = [Job("search", config)] if space.costs_add_up else []  # a supernet has one size
    return [*searching, Job("train", config, genotype), Job("score", config, genotype)]


def _examine(jobs: list[Job]) -> dict[str, Any]:
    config = jobs[0].config
    device = choose_device(config.device)
    precision = choose_precision(config.runtime.precision, device)
    blocked = obstacles(device, precision, jobs[0].space.is_layered)
    replay = bool(config.runtime.cuda_graphs) and Replayer.works_on(device)
    forget_failures()
    checks = [
        {"stage": job.stage, **asdict(Check(job, device, name, True, replay and job.stage != "score").fresh_verdict())}
        for job in jobs
        for name in _backends(job, device, [name for name, obstacle in blocked.items() if obstacle])
    ]
    return {
        "software": software_versions(device),
        "devices": _devices(),
        "device": str(device),
        "precision": precision_name(precision),
        "backends": [{"name": name, "problem": obstacle} for name, obstacle in blocked.items()],
        "checks": checks,
    }


def _backends(job: Job, device: torch.device, blocked: list[str]) -> list[str]:
    named = job.config.runtime.backend
    if kernel_obstacle(job, device):
        return ["torch"]
    if named == "auto":
        return worth_checking(job, blocked)
    return [] if base_of(named) in blocked else [named]


def _devices() -> list[dict[str, Any]]:
    devices: list[dict[str, Any]] = [{"device": "cpu", "name": describe_device(torch.device("cpu")), "problem": None}]
    for index in range(card_count("cuda")):
        card = torch.cuda.get_device_properties(index)
        name = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GB"
        devices.append({"device": f"cuda:{index}", "name": name, "problem": missing_code(index)})
    return devices


def _compile(jobs: list[Job], card: str) -> dict[str, Any]:
    if card not in _CARDS:
        raise InputError(f"Unknown card '{card}' for --compile. {suggest(card, _CARDS)}")
    if all(reasons := [job.space.kernel_obstacle(frozenset(job.ops)) for job in jobs]):
        raise InputError(f"This config has no kernels to compile, since {reasons[0]}.")
    if triton_version() is None:
        raise InputError("--compile needs Triton, which comes with PyTorch's CUDA builds for Linux. Install one.")
    capability, precision = int(card.removeprefix("sm_")), jobs[0].config.runtime.precision
    if precision == "bfloat16" and capability < 80:
        raise InputError(f"runtime.precision is bfloat16, which {card} lacks. Set it to auto.")
    if precision == "auto":
        precision = "bfloat16" if capability >= 80 else "float16"
    # Methods need no kernel of their own, and may need values, which a rehearsal lacks.
    jobs = [replace(job, config=job.config.updated({"search.methods": {}, "train.compile": False})) for job in jobs]
    kernels = build_kernels(jobs, capability, precision)
    return {"card": card, "precision": precision, "shared_limit_bytes": 1024 * _CARDS[card], "kernels": kernels}
