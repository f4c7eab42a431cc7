"""From a config to splits that are ready to train on."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nas.common.machine import release_freed_memory
from nas.config import Config, DataConfig
from nas.config.schema import TORCHVISION
from nas.config.unused import refuse_unused
from nas.data.catalog import NAMED_SETS, with_facts
from nas.data.changes import check_unchanged
from nas.data.cifar import RELEASES, cifar_sources
from nas.data.dividing import divided
from nas.data.inventory import LARGE_LISTING, Inventory
from nas.data.mirroring import choose_flip
from nas.data.packing import choose_packing
from nas.data.prepared import Data
from nas.data.readers.python import Datasets, DatasetSource, dataset_sources
from nas.data.readers.root import read_root
from nas.data.readers.vision import torchvision_sources
from nas.data.sources import Sources, embedded_sources
from nas.data.splits import Split
from nas.data.survey import sample_looks, survey
from nas.data.transforms import check_split, was_transformed
from nas.errors import InputError

_BENCHMARK_SAMPLE = 2000  # images of each split that are fingerprinted, beside all the labels


def open_data(
    config: Config,
    device: torch.device,
    workers: int = 0,
    index: Path | None = None,
    fixed: bool = False,
    datasets: Datasets | None = None,
    is_checked: bool = False,
) -> tuple[Config, Data]:
    """The data, and the config with what it left to the data filled in.

    `index` is where a run keeps its inventory. With `fixed`, the run has begun, and the data is held against that.
    `is_checked` says that another rank has done so.
    """
    kept = Inventory.read(index if fixed else None)
    sources, visited = _sources(config.data, kept, datasets)
    if sum(len(source.labels) for source in sources.splits.values()) > LARGE_LISTING:
        release_freed_memory()
    if kept.arrays and not is_checked:
        check_unchanged(sources, kept, config.data, workers)
    _check_sources(config, sources, fixed)
    is_published = is_benchmark(config.data, sources)
    seeks_copies = config.data.edition != 1 and not is_published
    if not kept.arrays and config.data.name != "fashion_mnist":  # which is part of the package
        kept = Inventory.of(sources, config.data, visited)
        if seeks_copies or (index and not fixed):
            kept.add_digests(sources, workers, _BENCHMARK_SAMPLE if is_published else None)
    splits = divided(config.data, sources, (kept.of_splits("digests") or None) if seeks_copies else None)
    if not fixed:
        kept.note_training(splits["train"])
    facts = NAMED_SETS.get(config.data.name) or _facts(config.data, sources, splits)
    facts = facts | {"classes": len(sources.classes), "group_column": sources.group_column or False}
    config = with_facts(config, facts)
    if datasets is not None and not fixed:
        _check_datasets(config, splits)
    data = Data(config.data, sources.classes, splits, device, workers, sources.notes, inventory=kept)
    config = config.updated(_last_choices(data, fixed))
    data.config = config.data
    if datasets is not None:
        scored = splits["test"].source
        is_known = isinstance(scored, DatasetSource) and scored.is_transparent()
        data.from_python = {"fingerprint": fingerprint(sources.splits["train"].labels), "origin_known": is_known}
        data.from_python["has_test_split"] = "test" in sources.splits
    return config, data


def fingerprint(labels: np.ndarray) -> int:
    """Tells a run's own training data from other data, when either comes from Python."""
    return zlib.crc32(labels.astype("<i8").tobytes())


def _sources(data: DataConfig, kept: Inventory, datasets: Datasets | None) -> tuple[Sources, list[str]]:
    """With the paths that were read to list the images, if they were listed now."""
    if datasets is not None:
        return dataset_sources(datasets, data), []
    if data.name == "custom":
        raise InputError("This run's data came from Python. Pass the same `datasets` again, or name a folder.")
    if data.name == "fashion_mnist":
        return embedded_sources(), []
    if data.name in RELEASES:
        return cifar_sources(data.name, Path(data.root or "data").expanduser()), []
    if data.name.startswith(TORCHVISION):
        return torchvision_sources(data), []
    if data.root is None:
        raise InputError(f"data.name is '{data.name}', which needs a folder of images. Add data.root=PATH.")
    root = Path(data.root).expanduser()
    if kept.lists_files:
        return kept.sources(root), []
    return read_root(root, data)


def _check_sources(config: Config, sources: Sources, fixed: bool) -> None:
    data = config.data
    if "train" not in sources.splits:
        cause = " ".join(sources.notes.warnings) or "Set data.root to the folder that has all splits."
        raise InputError(f"{data.root} has no training split. {cause}")
    if data.classes not in (None, len(sources.classes)):
        raise InputError(f"data.classes is {data.classes}, but the data has {len(sources.classes)}. Remove it.")
    if len(sources.classes) < 2:
        raise InputError("The data has one class, and classifying needs at least 2.")
    if data.group_column and not sources.group_column:
        raise InputError(f"data.group_column is '{data.group_column}', but the data has no such column. Remove it.")
    if not fixed:
        refuse_unused(
            config,
            {
                f"data.{own}_fraction": f"as the data has its own {own} split"
                for own in sources.splits
                if own != "train"
            },
        )


def is_benchmark(data: DataConfig, sources: Sources) -> bool:
    """Its scores are compared with published ones, so it stays as it is, copies and all."""
    return data.name in NAMED_SETS or (data.name.startswith(TORCHVISION) and "test" in sources.splits)


def _last_choices(data: Data, fixed: bool) -> dict[str, bool]:
    """Those that need the images as the other choices make them."""
    settings, train, choices = data.config, data.splits["train"], {}
    if settings.packed == "auto" or (settings.packed and not fixed):
        choices["data.packed"] = choose_packing(train, settings, data.streams(), data.notes)
    if settings.flip == "auto":
        choices["data.flip"], reason = choose_flip(train, settings, data.classes)
        choice = "mirrored at random (data.flip=true)" if choices["data.flip"] else "not mirrored (data.flip=false)"
        data.notes.understood.append(f"The training images are {choice}: {reason}.")
    return choices


def _facts(data: DataConfig, sources: Sources, splits: dict[str, Split]) -> dict[str, Any]:
    if data.transformed is None:
        scored = splits["test"].source  # the training data may be augmented
        transformed = data.name == "custom" and isinstance(scored, DatasetSource) and was_transformed(scored, data)
        data = data.model_copy(update={"transformed": transformed})
    chosen = (data.image_size, data.channels, data.mean, data.std, data.range, data.pages, data.channel_axis)
    is_open = None in chosen or "auto" in (*chosen, data.background)
    found = survey(data, splits["train"], sources.notes) if is_open else {}
    return found | {"transformed": data.transformed, "crop": "pad"}


def _check_datasets(config: Config, splits: dict[str, Split]) -> None:
    """Each split has its own transform, and a slip in one would go unseen."""
    for split in splits.values():
        check_split(split, config.data)
    samples = {name: sample_looks(split, config.data, 16).values() for name, split in splits.items()}
    plain = [name for name, own in samples.items() if all(look.is_plain for look in own)]
    rescaled = [name for name, own in samples.items() if any(look.is_rescaled for look in own)]
    if plain and rescaled:
        raise InputError(
            f"The {plain[0]} data holds plain pixels, but the {rescaled[0]} data holds floats on a scale of your own. "
            "Put both through the same normalisation, or neither."
        )
    recolouring = [key for key in ("color_jitter", "trivial_augment") if getattr(config.train, key)]
    if recolouring and any(
        look.is_float_array and not -0.01 < look.low <= look.high < 1.01 for look in samples["train"]
    ):
        raise InputError(
            f"train.{recolouring[0]} needs images from 0 to 1, and these are floats on another scale. "
            "Set it to false, and augment in your own transform."
        )
