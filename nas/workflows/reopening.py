"""A finished run's config and data, for commands that read it and change nothing."""

import torch

from nas.config import Config, Overrides, load_config, refused_changes
from nas.data.opening import Data, open_data
from nas.errors import InputError
from nas.plugins import load_plugins
from nas.run_folder import RunFolder
from nas.runtime.hardware import choose_device, loader_workers


def stored_config(folder: RunFolder, overrides: Overrides, free: tuple[str, ...] = ()) -> tuple[Config, torch.device]:
    """Overrides may say how or where to run, or set the `free` keys.

    The stored device and back end are dropped, as the run may have moved, and so are the stored plugins.
    """
    stored = folder.config().updated({"device": "auto", "plugins": (), "runtime.backend": "auto"})
    config = load_config(stored, overrides)
    if changes := [line for line in refused_changes(stored, config, ["study"]) if not line.startswith(free)]:
        raise InputError(f"These settings of {folder.path} cannot change here: {'; '.join(changes)}.")
    load_plugins(config.plugins)
    return config, choose_device(config.device)


def stored_data(folder: RunFolder, config: Config, device: torch.device) -> Data:
    index = folder.index_file if folder.index_file.exists() else None
    return open_data(config, device, loader_workers(config.runtime.workers), index, fixed=True)[1]
