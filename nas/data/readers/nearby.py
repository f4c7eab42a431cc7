"""Finding the labels tables that lie among images, and the images that a table is about."""

import os
from pathlib import Path

import numpy as np

from nas.config import DataConfig
from nas.data.readers.columns import NotLabels, names_labels
from nas.data.readers.finder import Finder
from nas.data.readers.layout import FolderLayout
from nas.data.readers.names import is_sidecar, is_submission, is_usual_split, listed, role, words
from nas.data.readers.parquet import parquet_table
from nas.data.readers.table_text import TableText
from nas.data.readers.tables import Labelling, table_sources
from nas.data.readers.tree import PARQUET_SUFFIXES, TABLE_SUFFIXES, DiskFolder, Folder, Tree
from nas.data.sources import SPLITS, FileSource, Sources
from nas.errors import InputError

_ONLY_LABELS_FILE = {"label", "labels", "truth", "groundtruth", "gt", "solution"}
_LABELS_FILE = {*_ONLY_LABELS_FILE, "annotations", "annotation", "metadata"}
_KAGGLE_SOLUTION = "LOC_val_solution.csv"
_MOST_TABLES = 30  # more in one folder are notes on single images

Found = dict[Path, str | None]  # each table, with the split that it is named after


def named_table_sources(path: Path, data: DataConfig, tree: Tree) -> Sources:
    """`data.root` is a table."""
    if is_submission(path.name):
        raise InputError(f"{path} is a sample submission, whose labels are made up. Give the table of training labels.")
    tree.visited.append(path.name)
    finder = Finder(_images_of(path, tree))
    split = role(path.stem) if role(path.stem) in SPLITS else None
    sources = table_sources([_labelling(path, split, finder, data)], finder)
    siblings = [other.name for other in path.parent.glob(f"*{path.suffix}") if role(other.stem) in SPLITS[1:]]
    if split == "train" and siblings and "test" not in sources.splits:
        sources.notes.understood.append(f"To use {listed(sorted(siblings))} too, set data.root to the folder.")
    return sources


def nearby_table_sources(layout: FolderLayout, data: DataConfig, for_scoring: bool = False) -> Sources | None:
    """The images are in no class folders. None if there is no table either."""
    if not (tables := _nearby(layout)):
        return None
    finder = Finder(layout.trail[0])
    chosen, passed_over = _choose(tables, finder, data)
    if "train" not in chosen and None not in chosen and not (chosen and for_scoring):
        reasons = " ".join(passed_over.values())
        raise NotLabels(f"No table in {layout.trail[0]} labels training images. {reasons}".strip())
    whole = chosen.pop(None, None)
    if whole and "train" not in chosen:
        chosen = {"train": whole} | ({} if whole.columns.split is not None else chosen)
    used = [chosen[split] for split in SPLITS if split in chosen]
    sources = table_sources(used, finder)
    if unread := [path.name for path in tables if path not in [each.table.path for each in used]]:
        sources.notes.understood.append(f"Not read for labels: {listed(unread)}.")
    return sources


def held_out_labels(split: str, layout: FolderLayout, data: DataConfig) -> Sources | None:
    """The labels of a split of loose images, beside training images in class folders."""
    tables = {path: own for path, own in _nearby(layout).items() if own in (split, None)}
    above = layout.trail[0].location.absolute().parents  # Kaggle keeps it three levels up
    if split == "validation" and not any(path.name == _KAGGLE_SOLUTION for path in tables):
        tables |= {path: split for parent in above[:3] if (path := parent / _KAGGLE_SOLUTION).is_file()}
    if not tables:
        return None
    finder = Finder(layout.parts[split].trail[0])
    chosen, _ = _choose(tables, finder, data)
    if None in chosen and not (chosen[None].columns.is_named_so and _is_called_labels(chosen[None].table.path)):
        del chosen[None]  # such as someone's predictions
    try:
        labelling = chosen.get(split) or chosen.get(None)
        return table_sources([labelling], finder, as_one="test") if labelling else None
    except NotLabels:
        return None


def overruling_table_sources(layout: FolderLayout, folders: Sources, data: DataConfig) -> Sources | None:
    """Where there are both class folders and a table: the table's reading, if the folders only hold the files."""
    tables = [path for path, split in _nearby(layout).items() if split in ("train", None) and _has_label_column(path)]
    if not tables:
        return None
    try:
        found = nearby_table_sources(layout, data)
    except NotLabels:  # such as a table of the classes' names
        return None
    except InputError as doubt:
        folders.notes.warnings.append(f"The folders are taken for the classes, as their table is unclear. {doubt}")
        return None
    if found is None or "train" not in found.splits:
        return None
    by_folder, by_table = _shared_labels(folders, found)
    if 2 * len(by_table) < len(folders.splits["train"].labels):
        return None
    pairs = np.unique(np.stack([by_folder, by_table]), axis=1)
    labels_in_folder, folders_of_label = (np.bincount(row)[np.unique(row)] for row in pairs)
    if labels_in_folder.max() == 1 == folders_of_label.max():  # they agree, but the table may know the splits
        return found if len(found.splits) > len(folders.splits) == 1 else None
    if not any(map(_is_called_labels, tables)):
        folders.notes.warnings.append(f"{listed(tables)} gives other labels. To use those, set data.root to that file.")
        return None
    if 2 * (labels_in_folder > 1).sum() >= len(labels_in_folder) and not set(found.classes) & set(folders.classes):
        return found
    raise InputError(
        f"The folders in {layout.parts['train'].folder} ({listed(folders.classes, 5)}) and {listed(tables)} "
        f"({listed(found.classes, 5)}) label the images differently. To use the table, set data.root to that file; "
        "to use the folders, move the table away."
    )


def _shared_labels(folders: Sources, table: Sources) -> tuple[np.ndarray, np.ndarray]:
    def hashed(sources: Sources) -> tuple[np.ndarray, np.ndarray]:
        parts = [source for source in sources.splits.values() if isinstance(source, FileSource)]
        names = np.fromiter((hash(name) for source in parts for name in source.names()), np.int64)
        return names, np.concatenate([source.labels for source in parts])

    (ours, our_labels), (theirs, their_labels) = hashed(folders), hashed(table)
    _, first, second = np.intersect1d(ours, theirs, return_indices=True)
    return our_labels[first], their_labels[second]


def _has_label_column(path: Path) -> bool:
    """From its first lines, so that a large table of something else is not read."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            head = file.read(2000).replace(b"\0", b"").decode(errors="replace")
    except OSError:
        return False
    return any(names_labels(word) for word in words(head))


def _is_called_labels(path: Path) -> bool:
    return role(path.stem) == "train" or not _LABELS_FILE.isdisjoint(words(path.stem))


def _nearby(layout: FolderLayout) -> Found:
    places: dict[Folder, str | None] = dict.fromkeys(layout.trail)
    if layout.has_split_folders:
        places |= {
            folder: split for split, part in layout.parts.items() for folder in part.trail if folder not in places
        }
    for folder, split in list(places.items()):
        inner = [child for child in folder.contents.folders if is_sidecar(child.name) and not child.has_images]
        places |= dict.fromkeys(inner, split)
    found: Found = {}
    for folder, split in places.items():
        paths = folder.documents(*TABLE_SUFFIXES, *PARQUET_SUFFIXES)
        paths = [path for path in paths if path.suffix.lower() != ".txt" or role(path.stem) or _is_called_labels(path)]
        for path in paths if len(paths) <= _MOST_TABLES else ():
            folder.tree.visited.append(folder.path + path.name)
            if not is_submission(path.name) and (own := role(path.stem) or split) in (*SPLITS, None):
                found[path] = own
    return found


def _choose(tables: Found, finder: Finder, data: DataConfig) -> tuple[dict[str | None, Labelling], dict[Path, str]]:
    """One table for each split, and why others label nothing."""
    chosen, passed_over = dict[str | None, Labelling](), dict[Path, str]()
    for split in (*SPLITS, None):
        paths = [path for path, own in tables.items() if own == split]
        # The likeliest names first, so that a doubt about some other table is not raised.
        ranks = {path: _rank(path) for path in paths}
        for rank in sorted(set(ranks.values()), reverse=True) if split or "train" not in chosen else ():
            usable = []
            for path in (path for path in paths if ranks[path] == rank):
                try:
                    usable.append(_labelling(path, split, finder, data))
                except NotLabels as reason:
                    passed_over[path] = str(reason)
                except InputError:
                    if split not in SPLITS[1:] or "train" not in chosen or _has_label_column(path):
                        raise  # or else it has the unlabelled images' other facts
            usable = [each for each in usable if _labels_as_training_does(each, chosen.get("train"))]
            if len(usable) > 1:
                names = listed(each.table.path for each in usable)
                raise InputError(f"Each of {names} could be the labels. Set data.root to one, or move the others away.")
            if usable:
                chosen[split] = usable[0]
                break
    return chosen, passed_over


def _rank(path: Path) -> tuple[bool, ...]:
    """Beside `train_labels.csv`, a `train.csv` with no column of that name has other facts, such as age and sex."""
    is_usual, has_labels = is_usual_split(path.stem), _has_label_column(path)
    is_said = not _ONLY_LABELS_FILE.isdisjoint(words(path.stem))
    is_likely_metadata = has_labels and _is_called_labels(path) and not role(path.stem)
    return is_usual and has_labels, is_said or is_likely_metadata, is_usual, _is_called_labels(path)


def _labels_as_training_does(labelling: Labelling, train: Labelling | None) -> bool:
    return train is None or labelling.columns.is_named_so or not train.columns.is_named_so


def _labelling(path: Path, split: str | None, finder: Finder, data: DataConfig) -> Labelling:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return Labelling.of(parquet_table(path, finder, data.image_column), split, data)
    return Labelling.of(TableText(path).table(finder, data.image_column), split, data)


def _images_of(table: Path, tree: Tree) -> Folder:
    """The table's own folder, unless its rows lead out of that, or it lies in a folder of annotations."""
    here = os.path.abspath(tree.base)
    cells = TableText(table).cells() if table.suffix.lower() not in PARQUET_SUFFIXES else ()
    paths = {os.path.normpath(os.path.join(here, cell.replace("\\", "/"))) for cell in cells if cell[:1] in ("/", ".")}
    folders = [
        os.path.dirname(path) for path in paths if path.lower().endswith(tuple(tree.suffixes)) and os.path.isfile(path)
    ]
    if any(os.path.commonpath([here, folder]) != here for folder in folders):
        # Only a sample was seen, so a folder that holds files itself may have siblings.
        shared = os.path.commonpath(folders)
        return DiskFolder(tree, os.path.relpath(os.path.realpath(shared), os.path.realpath(here)) + "/", "")
    own = DiskFolder(tree, "", "")
    return DiskFolder(tree, "../", "") if not own.has_images and is_sidecar(os.path.basename(here)) else own
