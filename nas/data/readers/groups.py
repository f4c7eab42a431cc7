"""The column or the folders that say which images belong together, such as those of one patient or video."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from hashlib import blake2b
from itertools import groupby
from typing import Any

import numpy as np

from nas.config import DataConfig
from nas.data.readers.names import composed, is_container, words
from nas.data.sources import FileSource, Sources
from nas.errors import InputError, listed

FOLDER = "folder"  # the column that folders stand for
_ID = r" ?(?P<id>u?id|identifier|no|nr|num|number|code|name|key|idx|index|file|filename|path|url)?"
_KINDS = (  # the likeliest last
    "case|study|series|scan|exam|session|sequence|seq|scene|track|sample|group|plant|eye|volume|folder|.* u?id|[pu]?id"
    "|mouse|rat|leaf|tree|burst|episode|encounter|biopsy|movie",
    "lesion|tumou?r|nodule|video|vid|clip|recording|specimen|slide|wsi|writer|author|speaker|signer|user",
    "patient|subject|participant|person|individual|donor",
)
_CATEGORY = "age|sex|gender|race|ethnic(ity)?|blood|risk|treatment|colou?r|country|language|size|type|class|category"
_UNKNOWN = {"", "nan", "na", "n/a", "null", "none", "unknown", "-1"}
_SERIAL = re.compile(r"[\W_]([^\W_]*\d.*|.)$")  # as in `patient_b07` and `patient_A`
_FEW = 5  # values make a category, such as a sex or a site


def kind_of(name: str) -> tuple[int, bool]:
    """Its place in `_KINDS`, or -1; and whether the name says that the cells are identifiers."""
    plain = re.sub(f"(.* )?\\b({_CATEGORY})( group)?( id)?$", "", " ".join(words(name)))  # a category is no group
    matches = [(kind, re.fullmatch(f"(.* )?({pattern}){_ID}", plain)) for kind, pattern in enumerate(_KINDS)]
    return max(((kind, bool(match["id"])) for kind, match in matches if match), default=(-1, False))


def surely_names_groups(name: str) -> bool:
    """`subject_id` does, but `subject` may be the label."""
    kind, is_id = kind_of(name)
    return kind > 0 and (is_id or words(name) in (["patient"], ["video"]))


def group_columns(header: Sequence[str], data: DataConfig) -> list[int]:
    """Those to read. Only all their cells can tell whether they hold groups."""
    if data.group_column is None:
        return [column for column, name in enumerate(header) if kind_of(name)[0] >= 0]
    wanted = data.group_column and data.group_column.strip().lower()
    return [column for column, name in enumerate(header) if name.strip().lower() == wanted]


def cell_key(value: Any) -> int:
    """A million cells stay small as their hashes. 0 is an empty one."""
    cell = " ".join(str(value.tolist() if hasattr(value, "tolist") else value).casefold().split()).removesuffix(".0")
    digest = b"" if cell in _UNKNOWN else blake2b(cell.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def with_groups(sources: Sources, columns: Mapping[str, np.ndarray], data: DataConfig, origin: object) -> Sources:
    """Each of the `columns` has a `cell_key` for every image of `sources`, split after split."""
    ends = np.cumsum([len(source.labels) for source in sources.splits.values()])
    groups = {name: np.where(keys, keys & (2**63 - 1), -1) for name, keys in columns.items()}
    if data.group_column is None:
        groups = {name: own for name, own in groups.items() if _holds_groups(name, own, sources)}
    if not groups:
        return sources
    best = max(groups, key=lambda name: (kind_of(name)[0], -len(np.unique(groups[name][groups[name] >= 0]))))
    whole = np.where(groups[best] < 0, -1 - np.arange(ends[-1]), groups[best])  # an empty cell is a group of one
    for name, own in groups.items():
        # A lesser kind, such as a patient's visit, may count from 1 in each group. It matters only outside them.
        rows = (own >= 0) & ((whole < 0) | (kind_of(name)[0] == kind_of(best)[0]))
        if not determines(own[rows], whole[rows]):
            raise InputError(
                f"In {origin}, each of {listed(map(repr, (best, name)))} could say which images belong together, and "
                "neither covers the other. Choose one with data.group_column, or set it to false."
            )
    by_split = dict(zip(sources.splits, np.split(groups[best], ends[:-1]), strict=True))
    return replace(sources, group_column=best, groups={split: own for split, own in by_split.items() if own.max() >= 0})


def _holds_groups(name: str, groups: np.ndarray, sources: Sources) -> bool:
    kind, labels = kind_of(name)[0], [source.labels for source in sources.splits.values()]
    groups = groups if kind else groups[: len(labels[0])]  # each split may number its rows from 0
    own, fewest = groups[groups >= 0], 2 if kind else max(len(sources.classes), _FEW)
    is_label = kind and determines(np.concatenate(labels)[groups >= 0], own)
    return (0 if surely_names_groups(name) else len(own) if is_label else fewest) < len(np.unique(own)) < len(own)


def determines(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether rows that agree in the `first` agree in the `second` too."""
    _, representatives, inverse = np.unique(first, return_index=True, return_inverse=True)
    return bool((second == second[representatives][inverse]).all())


def with_folder_groups(sources: Sources, data: DataConfig) -> Sources:
    """As in `CLASS/patient_007/1.png`. If no folders are named so, `data.group_column=folder` takes any."""
    files = [source for source in sources.splits.values() if isinstance(source, FileSource)]
    if sources.group_column or not files or not group_columns([FOLDER], data):
        return sources
    classes = set(sources.classes)

    @cache
    def keys_of(folder: str) -> tuple[int, int]:
        """Of the folder that is named as a group, and of the first below the class's, or else the image's own."""
        names = composed(folder).split("/")
        kinds = {name: kind_of(_SERIAL.sub("", name))[0] for name in names if name not in classes}
        numbered = [name for name, kind in kinds.items() if kind > 0 and not name.isalpha()]
        below = next((names[place + 1 :] for place, name in enumerate(names) if name in classes), names[-1:])
        first = next((name for name in below if not is_container(name)), below[-1] if below else "")
        return cell_key(max(numbered, key=kinds.__getitem__, default="")), cell_key(first)

    folders = (name.rpartition("/")[0] for source in files for name in source.names())
    runs = np.array([(*keys_of(folder), sum(1 for _ in images)) for folder, images in groupby(folders)], np.int64)
    keys, inner = (column.repeat(runs[:, 2]) for column in runs.T[:2])
    if determines(np.concatenate([source.labels for source in files])[keys != 0], keys[keys != 0]):  # or there are none
        if not data.group_column or not inner.any():
            return sources
        keys = inner
    return with_groups(sources, {FOLDER: keys}, data.model_copy(update={"group_column": FOLDER}), data.root)
