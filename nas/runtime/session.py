"""Opening a run: its device, ranks, folder and data, with everything refused that should be."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch

from nas.common.hooks import Hooks
from nas.config import Config, StageConfig, refused_changes
from nas.config.schema import TORCHVISION
from nas.data import summary
from nas.data.batches import Sharing
from nas.data.catalog import with_stored_choices
from nas.data.changes import changed
from nas.data.opening import open_data
from nas.data.prepared import Data
from nas.data.readers.python import Datasets
from nas.errors import InputError, RunError
from nas.runtime.hardware import choose_device, describe_device, software_versions, tuned_for, workers_for
from nas.runtime.ranks import Ranks, joined_ranks
from nas.runtime.stopping import Stopper
from nas.spaces.base import Space
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")


@dataclass(frozen=True)
class Session:
    config: Config  # with nothing left open
    space: Space
    folder: RunFolder
    data: Data
    device: torch.device
    ranks: Ranks
    stopper: Stopper
    hooks: Hooks = field(default_factory=Hooks)

    def with_config(self, config: Config) -> "Session":
        return replace(self, config=config, space=space_of(config))

    def sharing(self, settings: StageConfig) -> Sharing:
        return Sharing(self.ranks.rank, self.ranks.size, settings.accumulation)


@contextmanager
def open_session(
    config: Config, folder: RunFolder, check: Callable[[Config, RunFolder], None], datasets: Datasets | None = None
) -> Iterator[Session]:
    """`check` may refuse the resolved config, before anything in the folder changes."""
    device = choose_device(config.device)
    workers = workers_for(config)
    data: Data | None = None
    with ExitStack() as stack:
        ranks = stack.enter_context(joined_ranks(device))
        stopper = Stopper(config.runtime, ranks)
        stack.enter_context(tuned_for(config.runtime, device))
        stack.enter_context(memory_advice())

        def set_up() -> tuple[Config, RunFolder]:
            nonlocal data
            stack.enter_context(folder.claimed())
            begun, requested = folder.stages_begun(), continued(config, folder)
            fixed = bool(begun) or _takes_a_studys_data(folder)
            resolved, data = open_data(requested, device, workers, folder.index_file, fixed, datasets)
            if begun:
                check_as_recorded(data, folder)
            check(resolved, folder)
            if not fixed and resolved.train.test_every is not None:
                replace(data, skipped=set()).check_test_images()  # a search counts only those that it meets
            _record(folder, resolved, data, ranks)
            return resolved, folder

        # The leader downloads or lists the data once; the others then read what it left.
        config, folder = ranks.from_leader(set_up)
        data = data or open_data(config, device, workers, folder.index_file, True, datasets, is_checked=True)[1]
        data.workers = workers_for(config)
        yield Session(config, space_of(config), folder, data, device, ranks, stopper)


def _takes_a_studys_data(folder: RunFolder) -> bool:
    """All of a study's trials must split the same images, or one would be tested on what another chose by."""
    study = RunFolder(folder.path.parent.parent)
    if folder.path.parent.name != "trials" or not all(own.index_file.exists() for own in (folder, study)):
        return False
    folder.index_file.unlink()  # it may be from before the study began
    study.share_index_with(folder)
    return True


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


def continued(config: Config, folder: RunFolder) -> Config:
    """Refuses a change that what the folder holds does not allow."""
    if not (begun := folder.stages_begun()):
        return config
    stored = folder.config()
    config = folder.with_own_timings(folder.with_planned_sizes(with_stored_choices(config, stored)))
    for key in ("mean", "std"):  # one value given for all channels is stored once for each
        given, kept = getattr(config.data, key), getattr(stored.data, key)
        config = (
            config.updated({f"data.{key}": kept})
            if given and len(given) == 1 and {*given} == {*(kept or ())}
            else config
        )
    if changes := refused_changes(stored, config, begun):
        raise InputError(
            f"{folder.path} holds a run with other settings: {'; '.join(map(str, changes))}. "
            "Restore them to continue it, or choose another --out."
        )
    return config


def _record(folder: RunFolder, config: Config, data: Data, ranks: Ranks) -> None:
    record_settings(folder, config, data.device, ranks)
    data.inventory.write(folder.index_file)
    folder.write("data.json", summary.record(data))
    log.info(f"Run folder {folder.path}, on {data.device}" + (f" with {ranks.size} ranks" if ranks.size > 1 else ""))
    summary.announce(config, data)


def record_settings(folder: RunFolder, config: Config, device: torch.device, ranks: Ranks) -> None:
    settings = config.data
    root = settings.root or ("data" if settings.name.startswith(("cifar", TORCHVISION)) else None)
    stored = config.updated({"data.root": root and os.path.abspath(os.path.expanduser(root))})
    folder.write_config(stored, space_of(config).has_decisions)
    machine = {**software_versions(device), "device": describe_device(device), "ranks": ranks.size}
    edition = {"recipe_edition": folder.recipe_edition()}
    folder.write("environment.json", folder.read("environment.json") | machine | edition)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "Out of memory. To keep the same batch, raise search.accumulation or train.accumulation, or set "
            "search.recompute=true. Or lower search.batch_size, train.batch_size, the channels or cells, "
            "data.image_size or data.memory_mb."
        ) from error
