"""A user's network may hold random tensors that no checkpoint has. Trained weights are useless beside other ones."""

import torch
from torch import Tensor

from nas.common.generators import seeded
from nas.config import Config
from nas.errors import InputError
from nas.experiment.shared_weights import supernet_source
from nas.genotype import AnyGenotype
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder
from nas.training.first_weights import weights_seed


def check_nothing_is_redrawn(config: Config, genotype: AnyGenotype | None) -> None:
    """For a run with `train.init_from`."""
    assert config.train.init_from
    seed = weights_seed(config.seed, config.train)
    if not (ours := _unsaved_tensors(config, genotype, seed)):
        return
    others, mend = _unsaved_tensors(config, genotype, seed + 1), ""
    if not (drawn := [name for name in ours if not ours[name].equal(others[name])]):
        return
    if not supernet_source(config.train.init_from):  # which has a seed of its own
        source = RunFolder.existing(config.train.init_from).config()
        theirs = _unsaved_tensors(source, genotype, weights_seed(source.seed, source.train))
        drawn = [name for name in drawn if name in theirs and not ours[name].equal(theirs[name])]
        mend = f" Or try its seed={source.seed}." if source.seed != config.seed else ""
    if drawn:
        raise InputError(
            f"The network's '{drawn[0]}' is random and in no checkpoint, so it would not be the one that "
            f"{config.train.init_from} was trained with. Make it a persistent buffer, and train that run again.{mend}"
        )


def _unsaved_tensors(config: Config, genotype: AnyGenotype | None, seed: int) -> dict[str, Tensor]:
    with seeded(seed), torch.device("cpu"):
        network = space_of(config).network(genotype)
    held = dict(network.named_buffers())
    for path, module in network.named_modules():
        held |= {f"{path}.{name}".lstrip("."): own for name, own in vars(module).items() if isinstance(own, Tensor)}
    saved = network.state_dict().keys()
    # `weight_norm` and its like keep a weight that they compute from saved ones.
    return {name: own for name, own in held.items() if {name, f"{name}_v", f"{name}_orig"}.isdisjoint(saved)}
