"""From a config or a run folder to a module for the user's own loop."""

import logging
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from nas.common.files import PathLike
from nas.common.generators import seeded
from nas.common.seeds import derive_seed
from nas.config import Config, ConfigSource, Key, Overrides
from nas.config.unused import refuse_unused
from nas.experiment.reopening import stored_settings
from nas.experiment.settings import choose_genotype, prepare_config, with_data_facts
from nas.library.network import network_on_kernels
from nas.library.stored import stored_supernet
from nas.library.supernet import Supernet
from nas.searching.methods.base import StepMethod
from nas.spaces.families import check_genotype, space_of
from nas.spaces.genotypes import GenotypeSource
from nas.store.run_folder import RunFolder
from nas.training.first_weights import weights_seed

log = logging.getLogger("nas")


def build_network(config: ConfigSource, overrides: Overrides = (), genotype: GenotypeSource | None = None) -> nn.Module:
    """The untrained network that `model` and the genotype describe: normalised images in, logits out.

    It is an ordinary module whose cells or blocks run on the kernels. It has no auxiliary head. A timm model that
    you name comes with its pretrained weights.
    """
    settings = prepare_config(config, overrides)
    refuse_unused(settings, {"train.init_from": "by build_network. nas.load_model gives a run's weights"})
    chosen = choose_genotype(space_of(settings), genotype)
    check_genotype(space_of(settings := with_data_facts(settings)), chosen)
    with _drawing(settings, weights_seed(settings.seed, settings.train)):
        network = network_on_kernels(settings, chosen)
    if "model.family" in settings.written and (weights := space_of(settings).pretrained_weights()):
        heads = space_of(settings).head_names(chosen)
        network.load_state_dict({name: weights[name] for name in weights if not name.startswith(heads)}, strict=False)
    return network


def build_supernet(config: ConfigSource, overrides: Overrides = ()) -> Supernet:
    """The untrained supernet that `search` describes."""
    settings = with_data_facts(prepare_config(config, overrides, searching=True))
    refuse_unused(settings, {"search.init_from": "by build_supernet. nas.load_supernet gives a run's weights"})
    with _drawing(settings, derive_seed(settings.seed, "search", "weights")):
        supernet = Supernet(settings)
    methods = zip(settings.search.methods, supernet.search_space.methods, strict=True)
    if names := [name for name, method in methods if isinstance(method, StepMethod)]:
        log.warning(f"What search.methods {', '.join(names)} change in the search's steps is left to your loop.")
    return supernet


def load_supernet(run: PathLike, overrides: Overrides = ()) -> Supernet:
    """A search's supernet on the CPU, in eval mode, with its last weights, α and β.

    Overrides may choose the engine or the back end, and the limits that its `genotype()` keeps to.
    """
    folder = RunFolder.existing(run)
    return stored_supernet(folder, stored_settings(folder, overrides, free=Key.LIMIT | Key.COST))


def _drawing(config: Config, seed: int) -> AbstractContextManager:
    """Like any module's, the first weights follow PyTorch's generator. A `seed` that the user wrote gives a run's."""
    return seeded(seed) if "seed" in config.written else nullcontext()
