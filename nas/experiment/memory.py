"""Refusing a network that cannot fit, before any long work. The counts are lower bounds, so what passes may not."""

import os
import resource
from contextlib import suppress
from pathlib import Path

import torch

from nas.config import Config
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.runtime.precision import choose_precision
from nas.runtime.ranks import launched_ranks
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.training.optimisers import vectors_kept

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_supernet_fits(config: Config, device: torch.device) -> None:
    search_space = SearchSpace(space_of(config))
    parameters = search_space.space.supernet_parameters(search_space.decisions)
    advice = "Lower search.channels or search.cells, or search fewer ops."
    _check(f"The supernet has {parameters:,} parameters", 3 * 4 * parameters, device, advice)


def check_training_fits(config: Config, genotype: AnyGenotype | None, device: torch.device) -> None:
    """Without a genotype, a random one within the limits stands for what the search will find."""
    space, settings, subject = space_of(config), config.train, "The network to train"
    if genotype is None and space.has_decisions:
        genotype, subject = SearchSpace(space).random_genotype(0), "A typical network of this search"
    parameters, activations = space.footprint(genotype)
    subject += f" has {parameters:,} parameters"
    copies = 2 + vectors_kept(settings) + bool(settings.average_decay)  # with the weights and their gradient
    weights = copies * 4 * parameters
    _check(
        subject, weights, device, "Make it smaller with the `model` settings, such as model.channels or model.cells."
    )
    images = -(-settings.batch_size // (settings.accumulation * launched_ranks()))
    images = min(images, config.data.limit or images)
    kept = images * activations * choose_precision(config.runtime.precision, device).itemsize
    advice = "Raise train.accumulation, or lower train.batch_size, model.cells, model.channels or data.image_size."
    _check(f"{subject} and takes {images} images at once", weights + kept, device, advice)


def _check(subject: str, needed: int, device: torch.device, advice: str) -> None:
    if needed > (there := memory_bytes(device)):
        raise InputError(
            f"{subject}, which needs at least {needed / 2**30:,.1f} GB of memory, and {device} has "
            f"{there / 2**30:,.1f} GB. {advice}"
        )


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # it says "max" where there is none
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)
