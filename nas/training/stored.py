"""Trained networks, from their run folders."""

import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from nas.common.files import PathLike
from nas.common.generators import seeded
from nas.common.tensor_files import read_tensors
from nas.config import Config
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.layers import fold_convolutions
from nas.spaces.base import Space
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import load_genotype
from nas.store.checkpoints import AVERAGE, WEIGHTS, is_finished, restore
from nas.store.run_folder import RunFolder
from nas.training.trainer import weights_seed

log = logging.getLogger("nas")


def load_model(run: PathLike) -> nn.Module:
    """A run's trained network on the CPU, in eval mode: normalised images in, logits out.

    Circular kernels are folded into plain convolutions, and there is no auxiliary head.
    """
    folder = RunFolder.existing(run)
    config, genotype = trained_setup(folder)
    if not is_finished(folder.checkpoint("train")):
        log.warning(f"The training in {folder.path} has not finished; these are its latest weights.")
    # Built as it was for training: a user's network may hold random tensors that are in no checkpoint.
    with seeded(weights_seed(config.seed)), torch.device("cpu"):
        network = space_of(config).network(genotype)
        restore(network.state_dict(), _stored_weights(folder), folder.checkpoint("train"))
        return fold_convolutions(network.eval()).eval()


def trained_setup(folder: RunFolder) -> tuple[Config, AnyGenotype | None]:
    """The config and genotype of a run that has trained weights."""
    if not folder.checkpoint("train").exists():
        path = shlex.quote(str(folder.path))
        if folder.read("study.json"):
            raise InputError(f"{folder.path} is a study. Give one of the trained runs in {folder.path / 'trials'}.")
        reason = "holds a search, whose supernet is not a trained model" if folder.stages_begun() else "has no weights"
        raise InputError(f"{folder.path} {reason}. Retrain its cell first: nas train {path}/config.yaml --out {path}")
    config = folder.config()
    space = space_of(config)
    genotype = load_genotype(folder.genotype_file) if space.has_decisions else None
    check_genotype(space, genotype, str(folder.genotype_file))
    return config, genotype


def start_from(
    network: nn.Module, space: Space, genotype: AnyGenotype | None, classes: list[str], folder: RunFolder
) -> None:
    """Take another run's weights. Its heads are taken too if it has the same classes, in whatever order."""
    live, stored, heads = network.state_dict(), _stored_weights(folder), space.head_names(genotype)
    theirs, kept = folder.classes(), set()
    if sorted(theirs) == sorted(classes):
        kept = {name for name, tensor in live.items() if name in stored and stored[name].shape == tensor.shape}
        if theirs != classes:
            order = torch.tensor(list(map(theirs.index, classes)))
            for name, axis in _axes_of_classes(live, space, genotype):
                if name in kept and stored[name].shape[axis] == len(order):
                    stored[name] = stored[name].index_select(axis, order)
                else:
                    kept.discard(name)
    log.info(f"The classifier {'is that of' if kept else 'starts afresh: the classes are not those of'} {folder.path}.")
    taken = {name: tensor for name, tensor in live.items() if name in kept or not name.startswith(heads)}
    restore(taken, stored, folder.checkpoint("train"))


def _axes_of_classes(live: dict[str, Tensor], space: Space, genotype: AnyGenotype | None) -> Iterator[tuple[str, int]]:
    """Those that grow with the number of classes."""
    wider = type(space)(space.model, space.search, replace(space.task, classes=space.task.classes + 1))
    with torch.random.fork_rng(devices=[]):
        grown = wider.network(genotype, auxiliary=True).state_dict()
    for name in live.keys() & grown.keys():
        sizes = zip(live[name].shape, grown[name].shape, strict=True)
        yield from ((name, axis) for axis, (own, other) in enumerate(sizes) if own != other)


def _stored_weights(folder: RunFolder) -> dict[str, Tensor]:
    """Their moving average, if the run kept one."""
    path = folder.checkpoint("train")
    return read_tensors(path, WEIGHTS)[0] | read_tensors(path, AVERAGE)[0]
