"""What `data.root` holds, and which reader it needs."""

import glob
from contextlib import suppress
from pathlib import Path

from nas.config import DataConfig
from nas.data.readers.beside import checked_folders, with_groups_beside
from nas.data.readers.columns import NotLabels, refuse_settings
from nas.data.readers.finder import Finder
from nas.data.readers.folders import folder_sources, has_class_folders, held_out_sources
from nas.data.readers.groups import with_folder_groups
from nas.data.readers.layout import FolderLayout, find_layout
from nas.data.readers.nearby import Found, named_table_sources, nearby_table_sources, nearby_tables
from nas.data.readers.npz import npz_sources
from nas.data.readers.parquet import Schema, parquet_sources
from nas.data.readers.tree import PARQUET_SUFFIXES, TABLE_SUFFIXES, Folder, Tree, top_folder
from nas.data.sources import Sources
from nas.errors import InputError, listed

_FORMS = "a folder of images, a labels table (.csv or .tsv), an .npz, Parquet files or an uncompressed .tar"
_DEEPEST = 3  # folders, in which Parquet and NumPy files are sought


def base_of(root: Path) -> Path:
    """What the paths of the images are relative to."""
    return root if root.is_dir() or root.suffix.lower() == ".tar" else root.parent


def read_root(root: Path, data: DataConfig, known: list[str] | None = None) -> tuple[Sources, list[str]]:
    """The data, and the paths under `base_of(root)` that were listed or read to find its images.

    With the `known` classes of a trained run, there need be no training split.
    """
    if known is not None:  # it names a column of the run's own data
        data = data.model_copy(update={"split_column": data.split_column and None})
    packed, is_folder = [], root.is_dir() or (root.is_file() and root.suffix.lower() == ".tar")
    if is_folder and not (packed := _packed_files(top := top_folder(root))):
        top = top if top.has_images else top_folder(root, frozenset({".npy"}))
        layout = find_layout(top, data, known)
        nearby = nearby_tables(layout), Finder(layout.trail[0]), data
        sources = _scored_sources(layout, *nearby, known) if known else _image_sources(layout, *nearby)
        return with_folder_groups(with_groups_beside(sources, *nearby), data), top.tree.visited
    refuse_settings(data, [] if known else ["labels"], root)
    files = packed or ([root] if root.is_file() else sorted(map(Path, glob.glob(str(root)))))
    if not files:
        raise InputError(f"data.root is {root}, which is not a folder or a file. Set it to {_FORMS}.")
    suffixes = {file.suffix.lower() for file in files}
    if suffixes <= {".npz", ".npy"}:
        return npz_sources(files, data), []
    if suffixes <= set(PARQUET_SUFFIXES) and Schema(files[0]).images:
        return parquet_sources(files, data), []
    if files == [root] and suffixes <= {*TABLE_SUFFIXES, *PARQUET_SUFFIXES}:
        return with_folder_groups(named_table_sources(root, data, tree := Tree(root.parent)), data), tree.visited
    mend = "Save it as .csv" if suffixes & {".xlsx", ".xls", ".ods"} else "If it is an archive, unpack it"
    raise InputError(f"data.root is {root}, which is not {_FORMS}. {mend}.")


def _packed_files(top: Folder) -> list[Path]:
    """Parquet or NumPy files, unless they lie beside folders of images. A picture for a README is no such folder."""
    if len(top.children) > 1 or any(child.children for child in top.children):
        return []
    parquet = [path for folder in top.walk(_DEEPEST) for path in folder.documents(*PARQUET_SUFFIXES)]
    parquet = parquet if parquet and Schema(parquet[0]).images else []
    arrays = [path for folder in top.walk(_DEEPEST) for path in folder.documents(".npz")]
    if top.documents(*TABLE_SUFFIXES[:2]) and not parquet and (top.has_images or not arrays):
        return []  # the table names images, which may be .npy files
    if (arrays := arrays or top.documents(".npy")) and parquet:
        raise InputError(f"{top} holds both {listed(parquet, 3)} and {listed(arrays, 3)}. Set data.root to one kind.")
    return parquet or arrays


def _image_sources(layout: FolderLayout, tables: Found, finder: Finder, data: DataConfig) -> Sources:
    if data.labels != "auto" or not tables:
        refuse_settings(data, ["label_column"], f"the reading of {finder.folder} as class folders")
    elif data.label_column or not has_class_folders(layout.parts["train"]):
        try:
            return nearby_table_sources(tables, finder, data)
        except NotLabels:
            if data.label_column or len(layout.parts["train"].classes) < 2:
                raise
    return checked_folders(folder_sources(layout, data), tables, finder, data)


def _scored_sources(layout: FolderLayout, tables: Found, finder: Finder, data: DataConfig, known: list[str]) -> Sources:
    names = {name for part in layout.parts.values() for name in part.names}
    if not names or not names <= set(known):
        with suppress(NotLabels):
            return nearby_table_sources(tables, finder, data, for_scoring=True)
    return held_out_sources(layout, data)
