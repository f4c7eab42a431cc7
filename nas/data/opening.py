"""From a config to splits that are ready to train on."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nas.common.seeds import derive_seed
from nas.config import Config, DataConfig
from nas.config.schema import TORCHVISION
from nas.data.catalog import NAMED_SETS, with_facts
from nas.data.cifar import RELEASES, cifar_sources
from nas.data.file_index import indexed_sources
from nas.data.packing import choose_packing
from nas.data.prepared import Data
from nas.data.readers.python import Datasets, DatasetSource, dataset_sources
from nas.data.readers.vision import torchvision_sources
from nas.data.sources import Sources, embedded_sources
from nas.data.splits import Split
from nas.data.survey import sample_looks, survey
from nas.data.transforms import check_split, was_transformed
from nas.errors import InputError


def open_data(
    config: Config,
    device: torch.device,
    workers: int = 0,
    index: Path | None = None,
    fixed: bool = False,
    datasets: Datasets | None = None,
) -> tuple[Config, Data]:
    """The data, and the config with what it left to the data filled in. See `indexed_sources` for `index`."""
    sources = _sources(config.data, index, fixed, datasets)
    if "train" not in sources.splits:
        raise InputError(f"{config.data.root} has no training split. Set data.root to the folder that has all splits.")
    if config.data.classes not in (None, len(sources.classes)):
        raise InputError(f"data.classes is {config.data.classes}, but the data has {len(sources.classes)}. Remove it.")
    if len(sources.classes) < 2:
        raise InputError("The data has one class, and classifying needs at least 2.")
    splits = _splits(config.data, sources)
    facts = NAMED_SETS.get(config.data.name) or _facts(config.data, sources, splits)
    config = with_facts(
        config, facts | {"classes": len(sources.classes), "group_column": sources.group_column or False}
    )
    data = Data(config.data, sources.classes, splits, device, workers, sources.notes)
    if config.data.packed == "auto" or (config.data.packed and not fixed):
        config = config.updated(
            {"data.packed": choose_packing(splits["train"], data.config, data.streams(), data.notes)}
        )
        data.config = config.data
    if datasets is not None:
        scored = splits["test"].source
        is_known = isinstance(scored, DatasetSource) and scored.is_transparent()
        data.from_python = {"fingerprint": fingerprint(sources.splits["train"].labels), "origin_known": is_known}
        data.from_python["has_test_split"] = "test" in sources.splits
        if not fixed:
            _check_datasets(config, splits)
    return config, data


def fingerprint(labels: np.ndarray) -> int:
    """Tells a run's own training data from other data, when either comes from Python."""
    return zlib.crc32(labels.astype("<i8").tobytes())


def _sources(data: DataConfig, index: Path | None, fixed: bool, datasets: Datasets | None) -> Sources:
    if datasets is not None:
        return dataset_sources(datasets, data)
    if data.name == "custom":
        raise InputError("This run's data came from Python. Pass the same `datasets` again, or name a folder.")
    if data.name == "fashion_mnist":
        sources = embedded_sources()
        if data.root:
            sources.notes.warnings.append(
                f"data.root is ignored, as data.name is the embedded set. For the images in {data.root}, "
                "train with the `folder` recipe, or evaluate with --data."
            )
        return sources
    if data.name in RELEASES:
        return cifar_sources(data.name, Path(data.root or "data").expanduser())
    if data.name.startswith(TORCHVISION):
        return torchvision_sources(data)
    if data.root is None:
        raise InputError(f"data.name is '{data.name}', which needs a folder of images. Add data.root=PATH.")
    return indexed_sources(Path(data.root).expanduser(), data, index, fixed)


def _facts(data: DataConfig, sources: Sources, splits: dict[str, Split]) -> dict[str, Any]:
    if data.transformed is None:
        scored = splits["test"].source  # the training data may be augmented
        transformed = data.name == "custom" and isinstance(scored, DatasetSource) and was_transformed(scored, data)
        data = data.model_copy(update={"transformed": transformed})
    chosen = (data.image_size, data.channels, data.mean, data.std, data.crop, data.range, data.pages, data.channel_axis)
    is_open = None in chosen or "auto" in chosen
    found = survey(data, splits["train"], sum(map(len, splits.values())), sources.notes) if is_open else {}
    return found | {"transformed": data.transformed, "flip": True}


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


def _splits(data: DataConfig, sources: Sources) -> dict[str, Split]:
    splits = {name: Split.whole(source) for name, source in sources.splits.items()}
    notes = sources.notes.understood

    def hold_out(name: str, fraction: float) -> None:
        splits["train"], splits[name] = splits["train"].hold_out(fraction, derive_seed(data.split_seed, name))
        if not len(splits[name]):
            raise InputError(f"No class has images to spare for a {name} split. Add images, or raise data.limit.")

    if "test" not in splits:
        hold_out("test", data.test_fraction)
        notes.append(
            f"The data has no test split, so {data.test_fraction:.0%} of each class is held out as one "
            f"(data.split_seed={data.split_seed})."
        )
    splits = {name: split.limited(data.limit, derive_seed(data.split_seed, "limit")) for name, split in splits.items()}
    if data.validation_fraction and "validation" not in splits:
        hold_out("validation", data.validation_fraction)
    elif data.validation_fraction:
        notes.append("The data has its own validation split, so data.validation_fraction holds out nothing.")
    return splits
