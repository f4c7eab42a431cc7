"""A finished run's config and data, for commands that read it and change nothing."""

import torch

from nas.common.plugins import load_plugins
from nas.config import Config, Key, Overrides, keys_marked, load_config, refused_changes
from nas.data import summary
from nas.data.changes import changed
from nas.data.opening import open_data
from nas.data.prepared import Data
from nas.data.readers.python import Datasets
from nas.data.transforms import check_split
from nas.errors import InputError
from nas.runtime.hardware import choose_device, workers_for
from nas.store.run_folder import RunFolder


def stored_config(folder: RunFolder, overrides: Overrides, free: Key) -> tuple[Config, torch.device]:
    config = stored_settings(folder, overrides, free)
    return config, choose_device(config.device)


def stored_settings(folder: RunFolder, overrides: Overrides, free: Key) -> Config:
    """Overrides may say how or where to run, or set the keys marked `free`.

    The stored device and back end are dropped, as the run may have moved, and so are the stored plugins.
    """
    stored = folder.config().updated({"device": "auto", "plugins": (), "runtime.backend": "auto"})
    config = load_config(stored, overrides)
    if "data.root" in config.written and config.data.name in ("fashion_mnist", "custom"):
        raise InputError(f"{folder.path} has no data.root to move. To score other images, give them with --data.")
    changes = [change for change in refused_changes(stored, config, ["study"]) if change.key not in keys_marked(free)]
    if changes:
        raise InputError(f"These settings of {folder.path} cannot change here: {'; '.join(map(str, changes))}.")
    load_plugins(config.plugins)
    return config


def stored_data(folder: RunFolder, config: Config, device: torch.device, datasets: Datasets | None = None) -> Data:
    """The run's own data, split as it was. `datasets` are those that it was given."""
    facts, index = folder.read("data.json"), folder.index_file if folder.index_file.exists() else None
    if datasets is not None and config.data.name != "custom":
        raise InputError(f"{folder.path} did not get its data from Python, and finds it itself. Leave out `datasets`.")
    data = open_data(config, device, workers_for(config), index, True, datasets)[1]
    check_as_recorded(data, folder)
    if datasets is not None:
        if facts.get("fingerprint") not in (None, data.from_python["fingerprint"]):
            raise InputError(f"`datasets` has other training data than {folder.path} had. Give the same.")
        for split in data.splits.values():
            check_split(split, config.data)
    return data


def check_as_recorded(data: Data, folder: RunFolder) -> None:
    """Against `data.json`, which is all that runs without digests have."""
    facts = folder.read("data.json")
    if not facts.get("unnamed"):
        data.check_classes(folder.classes(), folder.path)
    if data.config.limit == folder.config().data.limit:
        now = summary.record(data)
        for split, counts in facts.get("counts", facts.get("images", {})).items():
            if counts != now["counts" if "counts" in facts else "images"].get(split):
                raise changed(f"its {split} split has other numbers of images")
