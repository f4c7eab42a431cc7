"""`nas bench`."""

import logging
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from nas.benchmark.comparing import compare, compare_extension, launches_on_card
from nas.benchmark.loading import time_loading
from nas.benchmark.own_op import REPLACED
from nas.choosing import Chooser
from nas.common.formats import BENCH
from nas.config import Overrides, load_config
from nas.data.catalog import NAMED_SETS, with_facts
from nas.errors import InputError, suggest
from nas.experiment.settings import choose_genotype, prepare_config, searchable
from nas.jobs import Job
from nas.runtime.hardware import choose_device, describe_device
from nas.spaces.families import space_of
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
# Each is timed against the command's own step.
EXTENSIONS = {"own_loop": CASES["darts"], "own_op": CASES["darts"]}
_LOADING = "loading"  # a case of its own kind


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
        if name not in (known := [*CASES, *EXTENSIONS, _LOADING]):
            raise InputError(f"Unknown benchmark case '{name}'. {suggest(name, known)}")
    timed = CASES | EXTENSIONS
    chosen = {name: timed[name] for name in cases or timed if name in timed}
    first = next(iter(chosen.values()), CASES["retrain_imagenet"])
    chooser = Chooser(choose_device(prepare_config(first.recipe, overrides).device))
    jobs = {name: case_job(case, overrides, on_card=chooser.device.type == "cuda") for name, case in chosen.items()}
    if "own_op" in jobs and REPLACED not in jobs["own_op"].ops:
        raise InputError(f"The case own_op replaces {REPLACED}. Add that to search.space, or name other cases.")
    sides = ["product", "baseline", *["compiled"] * compiled]
    results, extensions, loading = [], [], {}
    if not cases or _LOADING in cases:
        log.info(f"Timing {_LOADING}")
        imagenet = with_facts(load_config(CASES["retrain_imagenet"].recipe, overrides), NAMED_SETS["imagenet"])
        loading[_LOADING] = time_loading(imagenet.data, steps)
    for name, job in jobs.items():
        if name in EXTENSIONS:
            log.info(f"Timing {name}")
            extensions.append({"name": name, **compare_extension(job, chooser, name, steps)})
            continue
        log.info(f"Timing {name}" + ". The first time, torch.compile takes many minutes (see --no-compiled)" * compiled)
        on_card = launches_on_card(case_job(chosen[name], overrides, on_card=True))
        results.append({"name": name, **compare(job, chooser, sides, steps), "on_card": on_card})
    hardware = f"{describe_device(chooser.device)}, torch {torch.__version__}"
    return BENCH.stamped({"hardware": hardware, "cases": results, "extensions": extensions, **loading})


def case_job(case: Case, overrides: Overrides, on_card: bool) -> Job:
    config, section = load_config(case.recipe, case.changes), "search" if case.stage == "search" else "train"
    sized = config.updated({f"{section}.batch_size": case.cuda_batch if on_card else case.cpu_batch})
    requested = load_config(sized, overrides)
    if requested.data.name != config.data.name or requested.model.family != config.model.family:
        raise InputError("A benchmark case keeps its data.name and model.family. Remove them.")
    if case.stage == "search":
        searchable(space_of(requested))
    genotype = None if case.stage == "search" else choose_genotype(space_of(requested), None)
    return Job(case.stage, with_facts(requested, NAMED_SETS[config.data.name]), genotype)
