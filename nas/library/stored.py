"""A search's supernet, from its run folder."""

import logging

import torch

from nas.common.generators import seeded
from nas.common.seeds import derive_seed
from nas.common.tensor_files import read_tensors
from nas.config import Config
from nas.errors import InputError
from nas.library.supernet import Supernet
from nas.searching.oneshot.phases import stored_progression
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.store.checkpoints import WEIGHTS, is_finished, restore
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")


def stored_supernet(folder: RunFolder, config: Config) -> Supernet:
    if not (checkpoint := folder.checkpoint("search")).exists():
        raise InputError(
            f"{folder.path} holds no supernet. Give the --out of a search whose search.strategy is gradient or "
            "single_path."
        )
    if not is_finished(checkpoint):
        log.warning(f"The search in {folder.path} has not finished; these are its latest weights.")
    progression = stored_progression(SearchSpace(space_of(config)), checkpoint)
    phase = progression.phase if progression else 0
    # Built as it was for the search: a user's network may hold random tensors that are in no checkpoint.
    with seeded(derive_seed(config.seed, "search", "weights", *[phase] * (phase > 0))), torch.device("cpu"):
        supernet = Supernet(config, progression)
    restore(supernet.network.state_dict(), read_tensors(checkpoint, WEIGHTS)[0], checkpoint)
    architecture = dict(supernet.named_parameters(recurse=False))
    if config.search.strategy == "single_path":  # it has no α, and favours no option
        stored = {name: torch.zeros_like(tensor) for name, tensor in architecture.items()}
    else:
        stored = read_tensors(checkpoint)[0]
    restore(architecture, stored, checkpoint)
    supernet.progress.fill_((folder.metrics("search") or [{"epoch": 0}])[-1]["epoch"] / config.search.epochs)
    return supernet.eval()
