"""Finding the labels tables that lie among images, and the images that a table is about."""

import os
from pathlib import Path

from nas.config import DataConfig
from nas.data.readers.columns import NotLabels, choose_columns, label_names
from nas.data.readers.finder import Finder
from nas.data.readers.layout import FolderLayout
from nas.data.readers.names import is_sidecar, is_submission, is_usual_split, role, says_labels, words
from nas.data.readers.parquet import Schema
from nas.data.readers.table_text import CELL, Table, TableText
from nas.data.readers.tables import Labelling, table_sources
from nas.data.readers.tree import PARQUET_SUFFIXES, TABLE_SUFFIXES, Folder, Tree
from nas.data.sources import SPLITS, Sources
from nas.errors import InputError, listed

_KAGGLE_SOLUTION = "LOC_val_solution.csv"
_MOST_TABLES = 30  # more in one folder are notes on single images

Found = dict[Path, str | None]  # each table, with the split that it is named after


def named_table_sources(path: Path, data: DataConfig, tree: Tree) -> Sources:
    """`data.root` is a table."""
    if is_submission(path.name):
        raise InputError(f"{path} is a sample submission, whose labels are made up. Give the table of training labels.")
    tree.visited.append(path.name)
    split = role(path.stem) if role(path.stem) in SPLITS else None
    sources = nearby_table_sources({path: split}, Finder(_images_of(path, tree)), data, for_scoring=True)
    siblings = [other.name for other in path.parent.glob(f"*{path.suffix}") if role(other.stem) in SPLITS[1:]]
    if split == "train" and siblings and "test" not in sources.splits:
        sources.notes.understood.append(f"To use {listed(sorted(siblings))} too, set data.root to the folder.")
    return sources


def nearby_table_sources(tables: Found, finder: Finder, data: DataConfig, for_scoring: bool = False) -> Sources:
    """One table for each split. Those that are read are taken out of `tables`."""
    read, reasons = list[Labelling](), list[str]()
    for split in SPLITS:
        own = {path: named for path, named in tables.items() if (named or "train") == split}
        # Beside labels in a column called so, a held-out table with no such column has other facts.
        read += _choose(own, finder, data, reasons, any(columns.is_named_so for _, columns in read))
        if (not read and not for_scoring) or any(not table.split and own.split is not None for table, own in read):
            break  # or else that table has all the splits
    if not read:
        raise NotLabels(f"No table in {finder.folder} labels training images. {' '.join(reasons)}".strip())
    sources = table_sources(read, finder, data)
    for table, _ in read:
        del tables[table.path]
    sources.notes.understood += [f"Not read for labels: {listed(path.name for path in tables)}."] * bool(tables)
    return sources


def held_out_labels(split: str, layout: FolderLayout, data: DataConfig) -> Sources | None:
    """The labels of a split of loose images, beside training images in class folders."""
    nearby = nearby_tables(layout)
    own: Found = {path: split for path, named in nearby.items() if named == split}
    above = layout.trail[0].location.absolute().parents  # Kaggle keeps it three levels up
    if split == "validation" and not any(path.name == _KAGGLE_SOLUTION for path in own):
        own |= {path: split for parent in above[:3] if (path := parent / _KAGGLE_SOLUTION).is_file()}
    # A table that is named after no split may as well hold someone's predictions.
    others: Found = {path: None for path, named in nearby.items() if not named and is_called_labels(path)}
    finder, data = Finder(layout.parts[split].trail[0]), data.model_copy(update={"group_column": False})
    read = _choose(own, finder, data, [], False) or _choose(others, finder, data, [], True)
    try:
        return table_sources(read, finder, data, as_test=True) if read else None
    except NotLabels:
        return None


def nearby_tables(layout: FolderLayout) -> Found:
    places: dict[Folder, str | None] = dict.fromkeys(layout.trail)
    for split, part in layout.parts.items():
        places |= {folder: split for folder in part.trail if folder not in places}
    for folder, named in list(places.items()):
        places |= {inner: named for inner in folder.contents.folders if is_sidecar(inner.name) and not inner.has_images}
    found: Found = {}
    for folder, named in places.items():
        paths = folder.documents(*TABLE_SUFFIXES, *PARQUET_SUFFIXES)
        paths = [path for path in paths if path.suffix.lower() != ".txt" or role(path.stem) or is_called_labels(path)]
        for path in paths if len(paths) <= _MOST_TABLES else ():
            folder.tree.visited.append(folder.path + path.name)
            if not is_submission(path.name) and (own := role(path.stem) or named) in (*SPLITS, None):
                found[path] = own
    return found


def is_called_labels(path: Path) -> bool:
    is_metadata = not {"annotations", "annotation", "metadata"}.isdisjoint(words(path.stem))
    return is_metadata or says_labels(path.stem) or role(path.stem) == "train"


def opened_table(path: Path) -> Schema | TableText:
    return Schema(path) if path.suffix.lower() in PARQUET_SUFFIXES else TableText(path)


def _choose(paths: Found, finder: Finder, data: DataConfig, reasons: list[str], needs_name: bool) -> list[Labelling]:
    """The table that says most clearly that it has labels, if any does. `reasons` gains why others have none."""
    ranked: dict[tuple[bool, ...], list[Table]] = {}
    for path, split in paths.items():
        try:
            table = opened_table(path).table(split, finder, data.image_column)
        except InputError as reason:
            if not isinstance(reason, NotLabels) and (split or is_called_labels(path)):
                raise
            reasons.append(str(reason))
            continue
        is_said = says_labels(path.stem) or bool(label_names(table.header, data))
        ranked.setdefault((is_said, is_usual_split(path.stem), is_called_labels(path)), []).append(table)
    for rank in sorted(ranked, reverse=True):
        usable = []
        for table in ranked[rank]:
            try:
                columns = choose_columns(table.header, table.sample, table.image_columns, data, table.path)
                usable += [(table, columns)] if columns.is_named_so or data.label_column or not needs_name else []
            except InputError as reason:
                if not isinstance(reason, NotLabels) and (rank[0] or not needs_name):
                    raise
                reasons.append(str(reason))
        if len(usable) > 1:
            rivals = listed(table.path for table, _ in usable)
            raise InputError(f"Each of {rivals} could be the labels. Set data.root to one, or move the others away.")
        if usable:
            return usable
    return []


def _images_of(table: Path, tree: Tree) -> Folder:
    """The table's own folder, unless its rows lead out of that, or it lies in a folder of annotations."""
    here = os.path.abspath(tree.base)
    cells = CELL.findall("".join(TableText(table).lines[:20])) if table.suffix.lower() not in PARQUET_SUFFIXES else ()
    paths = {os.path.normpath(os.path.join(here, cell.replace("\\", "/"))) for cell in cells if cell[:1] in ("/", ".")}
    images = [path for path in paths if path.lower().endswith(tuple(tree.suffixes)) and os.path.isfile(path)]
    if any(os.path.commonpath([here, image]) != here for image in images):
        shared = os.path.commonpath(list(map(os.path.dirname, images)))
        return Folder(tree, os.path.relpath(os.path.realpath(shared), os.path.realpath(here)) + "/")
    own = Folder(tree, "")
    return Folder(tree, "../") if not own.has_images and is_sidecar(os.path.basename(here)) else own
