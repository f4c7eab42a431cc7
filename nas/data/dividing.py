"""From the data's own splits to a run's, so that nothing that is trained on is also scored."""

import numpy as np

from nas.common.seeds import derive_seed
from nas.config import DataConfig
from nas.data.sources import SPLITS, Sources
from nas.data.splits import FEW_GROUPS, Split
from nas.errors import InputError, listed

_NAMED = 3  # images in a note
_MOST_LEFT_OUT = 0.5  # of the training images; splits that share more may be meant to


def divided(data: DataConfig, sources: Sources, digests: dict[str, np.ndarray] | None) -> dict[str, Split]:
    """Without `digests`, copies are not looked for."""
    splits = {name: Split.whole(source) for name, source in sources.splits.items()}
    notes = sources.notes.understood
    if digests is not None or "train" in sources.groups:
        splits["train"] = Split.whole(sources.splits["train"], _groups(sources, digests))
    if digests is not None:
        splits = _without_shared_images(splits, digests, notes)
    if "train" in sources.groups:
        splits["train"] = _without_held_out_groups(splits["train"], sources)

    def hold_out(name: str, fraction: float) -> None:
        splits["train"], splits[name] = splits["train"].hold_out(fraction, derive_seed(data.split_seed, name))
        if not len(splits[name]):
            raise InputError(f"No class has images to spare for a {name} split. {FEW_GROUPS}")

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
        notes.append("The data's own validation split is used, and no other is held out.")
    return splits


def _groups(sources: Sources, digests: dict[str, np.ndarray] | None) -> np.ndarray:
    """For each training image, the first that is tied to it: by a column, as a copy, or by a chain of both."""
    ties = []
    if digests is not None:
        ties.append(_first_alike(digests["train"], digests["train"] != 0))
        if len(copies := np.flatnonzero(ties[0] != np.arange(len(ties[0])))):
            names = listed(map(sources.splits["train"].name, copies[:_NAMED]), _NAMED, len(copies))
            sources.notes.understood.append(
                f"{len(copies):,} image(s) are copies of others, and stay on their side of every split: {names}."
            )
    if (column := sources.groups.get("train")) is not None:
        ties.append(_first_alike(column, column >= 0))
    count = len(ties[0])
    if len(ties) == 1 or (ties[0] == np.arange(count)).all():
        return ties[-1]
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(2 * count, bool), (np.tile(np.arange(count), 2), np.concatenate(ties))), (count, count))
    return _first_alike(csgraph.connected_components(links, directed=False)[1], np.ones(count, bool))


def _first_alike(values: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.where(is_known, firsts[inverse], np.arange(len(values)))


def _without_shared_images(
    splits: dict[str, Split], digests: dict[str, np.ndarray], notes: list[str]
) -> dict[str, Split]:
    """The test split stays whole. Validation chooses among networks, so it gives its copies up too."""
    names = [name for name in SPLITS if name in splits]
    for number, name in enumerate(names[:-1]):
        later = names[number + 1 :]
        is_shared = np.isin(digests[name], np.concatenate([digests[own] for own in later])) & (digests[name] != 0)
        if not len(shared := np.flatnonzero(is_shared)):
            continue
        others = " or ".join(later)
        if is_shared.all():
            raise InputError(
                f"Every {name} image is a copy of a {others} image, so a score would mean nothing. Give other "
                "images for each split, or only training images, of which a share is then held out."
            )
        named = listed(map(splits[name].source.name, shared[:_NAMED]), _NAMED, len(shared))
        notes.append(f"Left out {len(shared):,} {name} image(s) that are copies of {others} images: {named}.")
        splits[name] = splits[name].subset(~is_shared)
    return splits


def _without_held_out_groups(train: Split, sources: Sources) -> Split:
    """Training gives up the groups that the data's own splits share with it, as it does copies."""
    column, groups = sources.group_column, sources.groups["train"][train.indices]
    held_out = [own[own >= 0] for name, own in sources.groups.items() if name != "train"]
    is_shared = np.isin(groups, np.concatenate(held_out)) if held_out else np.zeros(len(train), bool)
    sources.notes.understood.append(
        f"The column '{column}' names {len(np.unique(groups[groups >= 0])):,} groups, and each stays on one side of "
        "every split (data.group_column)."
    )
    if not is_shared.any():
        return train
    shared = f"{is_shared.sum():,} of the {len(train):,} train images share their '{column}' with held-out images"
    if is_shared.mean() > _MOST_LEFT_OUT or len(np.setdiff1d(train.labels, train.labels[~is_shared])):
        raise InputError(
            f"In the data's own splits, {shared}, and training cannot spare them. For a score that holds for a new "
            f"'{column}', remove the splits (a table's with data.split_column=false), and the run makes its own. "
            "If the splits are meant to share them, set data.group_column=false."
        )
    sources.notes.understood.append(f"{shared}, and are left out. data.group_column=false keeps them.")
    return train.subset(~is_shared)
