"""What `data.root` holds, and which reader it needs."""

import glob
from pathlib import Path

from nas.config import DataConfig
from nas.data.readers.columns import NotLabels
from nas.data.readers.folders import folder_sources, has_class_folders, held_out_sources
from nas.data.readers.layout import FolderLayout, find_layout
from nas.data.readers.names import listed
from nas.data.readers.nearby import named_table_sources, nearby_table_sources, overruling_table_sources
from nas.data.readers.npz import npz_sources
from nas.data.readers.parquet import holds_images, parquet_sources
from nas.data.readers.tree import PARQUET_SUFFIXES, TABLE_SUFFIXES, Folder, Tree, top_folder
from nas.data.sources import Sources
from nas.errors import InputError

_FORMS = "a folder of images, a labels table (.csv or .tsv), an .npz, Parquet files or an uncompressed .tar"
_DEEPEST = 3  # folders, in which Parquet and NumPy files are sought


def base_of(root: Path) -> Path:
    """What the paths of the images are relative to."""
    return root if root.is_dir() or root.suffix.lower() == ".tar" else root.parent


def read_root(root: Path, data: DataConfig, known: list[str] | None = None) -> tuple[Sources, list[str]]:
    """The data, and the paths under `base_of(root)` that were listed or read to find its images.

    With the `known` classes of a trained run, there need be no training split.
    """
    if root.is_dir() or (root.is_file() and root.suffix.lower() == ".tar"):
        top = top_folder(root)
        if found := _packed_sources(top, data):
            return found, []
        top = top if top.has_images else top_folder(root, frozenset({".npy"}))
        return _image_sources(top, data, known), top.tree.visited
    files = [root] if root.is_file() else sorted(map(Path, glob.glob(str(root))))
    if not files:
        raise InputError(f"data.root is {root}, which is not a folder or a file. Set it to {_FORMS}.")
    suffixes = {file.suffix.lower() for file in files}
    if suffixes <= {".npz", ".npy"}:
        return npz_sources(files, data), []
    if suffixes <= set(PARQUET_SUFFIXES) and holds_images(files[0]):
        return parquet_sources(files, data), []
    if files == [root] and suffixes <= {*TABLE_SUFFIXES, *PARQUET_SUFFIXES}:
        tree = Tree(root.parent)
        return named_table_sources(root, data, tree), tree.visited
    mend = "Save it as .csv" if suffixes & {".xlsx", ".xls", ".ods"} else "If it is an archive, unpack it"
    raise InputError(f"data.root is {root}, which is not {_FORMS}. {mend}.")


def _packed_sources(top: Folder, data: DataConfig) -> Sources | None:
    """Parquet or NumPy files, unless they lie beside folders of images. A picture for a README is no such folder."""
    if len(top.children) > 1 or any(child.children for child in top.children):
        return None
    folders = list(top.walk(_DEEPEST))
    parquet = [path for folder in folders for path in folder.documents(*PARQUET_SUFFIXES)]
    parquet = parquet if parquet and holds_images(parquet[0]) else []
    arrays = [path for folder in folders for path in folder.documents(".npz")] or top.documents(".npy")
    if top.has_images and top.documents(*TABLE_SUFFIXES[:2]) and not parquet:
        return None
    if parquet and arrays:
        raise InputError(f"{top} holds both {listed(parquet, 3)} and {listed(arrays, 3)}. Set data.root to one kind.")
    if arrays and arrays[0].suffix == ".npy" and top.documents(*TABLE_SUFFIXES[:2]):
        return None  # each is an image
    return parquet_sources(parquet, data) if parquet else npz_sources(arrays, data) if arrays else None


def _image_sources(top: Folder, data: DataConfig, known: list[str] | None) -> Sources:
    layout = find_layout(top, known)
    if known is not None:
        is_named = all(name in known for part in layout.parts.values() for name, _ in part.classes)
        is_by_table = not is_named or not any(part.classes for part in layout.parts.values())
        if found := _table_or_none(layout, data, is_by_table) or held_out_sources(layout, data):
            return found
        raise InputError(f"{top} has no class folders with images, nor labels. Arrange them as DIR/CLASS/image.jpg.")
    if has_class_folders(layout.parts["train"]) and data.label_column is None:
        folders = folder_sources(layout, data)
        return overruling_table_sources(layout, folders, data) or folders
    try:
        return nearby_table_sources(layout, data) or folder_sources(layout, data)
    except NotLabels:
        if len(layout.parts["train"].classes) < 2:
            raise
        return folder_sources(layout, data)


def _table_or_none(layout: FolderLayout, data: DataConfig, is_wanted: bool) -> Sources | None:
    try:
        return nearby_table_sources(layout, data, for_scoring=True) if is_wanted else None
    except NotLabels:
        return None
