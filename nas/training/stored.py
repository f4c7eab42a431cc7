"""Trained networks, from their run folders."""

import logging
import shlex

import torch
from torch import nn

from nas.common.files import PathLike
from nas.common.generators import seeded
from nas.config import Config
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.layers import fold_convolutions
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import load_genotype
from nas.store.checkpoints import is_finished, restore
from nas.store.run_folder import RunFolder
from nas.training.first_weights import trained_weights, weights_seed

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
    with seeded(weights_seed(config.seed, config.train)), torch.device("cpu"):
        network = space_of(config).network(genotype)
        restore(network.state_dict(), trained_weights(folder.checkpoint("train")), folder.checkpoint("train"))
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
