"""The images that a teacher or a run's first weights have trained on, which must not reach its scores."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nas.config import Config, DataConfig, Stage
from nas.data.digests import bytes_of_each, digested
from nas.data.dividing import divided
from nas.data.inventory import Inventory
from nas.data.opening import is_benchmark, open_data
from nas.data.prepared import Data
from nas.data.sources import Sources
from nas.data.splits import Split
from nas.errors import InputError
from nas.runtime.session import Session
from nas.store.run_folder import RunFolder
from nas.training.teacher import places_of_classes, teachers_folder

log = logging.getLogger("nas")

FEWEST_HELD_OUT = 200  # with fewer, chance would decide among the trials
_SPLITTING = ("split_seed", "limit", "test_fraction", "validation_fraction")


def checked_exposure(config: Config, data: Data) -> dict[str, np.ndarray]:
    """For each split, which images the teacher knows. Refuses one that knows any on which a result is scored."""
    places_of_classes(folder := teachers_folder(config.train), config.data, data.classes)
    known = {name: np.zeros(len(split), bool) for name, split in data.splits.items()}
    scored = ("test",) if config.train.trial_epochs else ("test", "validation")
    for run in lineage(folder):
        if (found := _trained_by(run, data)) is None:
            log.warning(
                f"There is no telling which images {run.path} trained on. This run's scores hold only if it saw "
                f"none of the {' or '.join(scored)} images."
            )
            known = {name: mask | (name not in scored) for name, mask in known.items()}
            continue
        for name, split in data.splits.items():
            known[name] |= _seen(split, found[name])
            if name in scored and known[name].any():
                raise InputError(_refusal(run, data, name, int(known[name].sum())))
    if "validation" in known:
        tell_of_trials(known["validation"])
    return known


def check_first_weights(config: Config, stage: Stage, data: Data) -> None:
    """Refuses a stage's `init_from` that has trained on test images, as with other splits of the same data."""
    scored = [name for name in ("test", "validation") if name in data.splits]
    if config.train.test_every is None:
        scored.remove("test")
    named = config.search.init_from if stage == "search" else config.train.init_from
    for run in lineage(_run_named(named)) if named and scored else ():
        if (found := _trained_by(run, data)) is None:  # as for an imported checkpoint
            continue
        for name in scored:
            if not (count := int(_seen(data.splits[name], found[name]).sum())):
                continue
            flattery = f"{stage}.init_from: {_flattery(run, data, name, count)}"
            if name == "validation":
                log.warning(flattery)
                continue
            others = " ".join(_splitting(run.config().data, data.config))
            mend = f"Set {others}, as it has." if others else "Give the data a test split of images that are new to it."
            raise InputError(f"{flattery} {mend} Or set train.test_every=null, and use `nas evaluate --data`.")


def lineage(folder: RunFolder) -> Iterator[RunFolder]:
    """The run, and all that it has learnt from, as far as they are still there."""
    waiting, met = [folder], set[Path]()
    while waiting:
        if (run := waiting.pop()).path.resolve() in met or not run.config_file.exists():
            continue
        met.add(run.path.resolve())
        yield run
        settings = run.config().train
        waiting += [_run_named(named) for named in (settings.teacher, settings.init_from) if named]


def unflattered(session: Session) -> Session:
    """For a trial. It is scored on the images that its teacher does not know, or if they are too few, has none."""
    data, known = session.data, session.data.known_to_teacher.get("validation")
    if known is None or not known.any() or not session.config.train.teacher:
        return session
    if too_few_unknown(known):
        return session.with_config(session.config.updated({"train.teacher": None}))
    splits = data.splits | {"validation": data.splits["validation"].subset(~known)}
    return replace(session, data=replace(data, splits=splits, known_to_teacher={}))


def too_few_unknown(known: np.ndarray) -> bool:
    return bool(known.any() and (~known).sum() < FEWEST_HELD_OUT)


def tell_of_trials(known: np.ndarray) -> None:
    """`known` is of the images on which they are scored."""
    seen = f"The teacher has trained on {known.sum():,} of the {len(known):,} images that score the trials"
    if too_few_unknown(known):
        log.info(
            f"{seen}, so they train without it. For them to distil too, train the teacher with a "
            f"data.validation_fraction that leaves {FEWEST_HELD_OUT} of those unseen."
        )
    elif known.any():
        log.info(f"{seen}, so only the others count.")


def _run_named(named: str) -> RunFolder:
    """By its folder or by a checkpoint."""
    path = Path(named).expanduser()
    return RunFolder(path.parent.parent if path.is_file() else path)


def _seen(split: Split, trained: np.ndarray) -> np.ndarray:
    """Which of its images are among those of its source that were `trained` on, or are of their groups."""
    return (trained if split.groups is None else np.isin(split.groups, split.groups[trained]))[split.indices]


def _trained_by(run: RunFolder, data: Data) -> dict[str, np.ndarray] | None:
    """For each split, which images of its whole source. None if there is no telling."""
    theirs, inventory = run.config(), Inventory.read(run.index_file)
    sources = {name: split.source for name, split in data.splits.items()}
    own = Sources(data.classes, {name: sources[name] for name in sources if sources[name] is not sources["train"]})
    own.splits["train"] = sources["train"]
    is_same_set = (theirs.data.name, theirs.data.edition) == (data.config.name, data.config.edition)
    if is_same_set and is_benchmark(data.config, own):  # the same images, in the same order
        trained = inventory.arrays.get("train.trained")
        if trained is None:
            trained = np.isin(np.arange(len(sources["train"].labels)), divided(theirs.data, own, None)["train"].indices)
        if len(trained) == len(sources["train"].labels):
            return {
                name: trained if source is sources["train"] else np.zeros(len(source.labels), bool)
                for name, source in sources.items()
            }
    if (digests := _training_digests(run, inventory, data)) is None:
        return None
    found: dict[int, np.ndarray] = {}
    for source in sources.values():
        if id(source) not in found:
            values = digested(source, digests[1], data.workers).values
            found[id(source)] = np.isin(values, digests[0]) & (values != 0)
    return {name: found[id(source)] for name, source in sources.items()}


def _training_digests(run: RunFolder, inventory: Inventory, data: Data) -> tuple[np.ndarray, int] | None:
    """With how much of each file they cover. A run that has stored none, or a sample, has its data opened again."""
    if "train.trained" in inventory.arrays:
        values = inventory.arrays["train.digests"][inventory.arrays["train.trained"]]
        if (values != 0).mean() > 0.9:  # unreadable files have none
            return values, inventory.facts["bytes_of_each"]
    config, index = run.config(), run.index_file if run.index_file.exists() else None
    is_there = config.data.name == "fashion_mnist" or (config.data.root and Path(config.data.root).exists())
    if is_there and run.metrics("train"):  # an imported checkpoint was trained elsewhere
        with suppress(InputError):
            split = open_data(config, data.device, data.workers, index, True, is_checked=True)[1].splits["train"]
            most = bytes_of_each(len(split.source.labels))
            return digested(split.source, most, data.workers).values[split.indices], most
    return None


def _refusal(run: RunFolder, data: Data, split: str, count: int) -> str:
    others = _splitting(data.config, run.config().data)
    return f"train.teacher: {_flattery(run, data, split, count)} Train the teacher on this run's own data" + (
        f", with {' '.join(others)}." if others else "."
    )


def _flattery(run: RunFolder, data: Data, split: str, count: int) -> str:
    return (
        f"{run.path} has trained on {count:,} of this run's {len(data.splits[split]):,} {split} images, "
        "or on others of their groups, which would flatter the score."
    )


def _splitting(wanted: DataConfig, given: DataConfig) -> list[str]:
    """The settings that would make `given` split as `wanted` does."""
    values, others = dict(wanted), dict(given)
    keys = [key for key in _SPLITTING if values[key] != others[key]]
    return [f"data.{key}={'null' if values[key] is None else values[key]}" for key in keys]
