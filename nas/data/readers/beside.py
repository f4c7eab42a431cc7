"""What other tables say of images that have their labels already: their groups, and perhaps other labels."""

from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from nas.config import DataConfig
from nas.data.readers.columns import NotLabels, Row, choose_columns, label_names, refuse_settings
from nas.data.readers.finder import Finder
from nas.data.readers.groups import cell_key, determines, group_columns, with_groups
from nas.data.readers.names import says_labels
from nas.data.readers.nearby import Found, nearby_table_sources, opened_table
from nas.data.readers.table_text import Table
from nas.data.readers.tables import found_rows
from nas.data.sources import FileSource, Sources
from nas.errors import InputError, listed


def checked_folders(folders: Sources, tables: Found, finder: Finder, data: DataConfig) -> Sources:
    """Class folders, unless a table beside them gives other labels, or the same ones and the splits too."""

    def rivals(header: Row, path: Path) -> list[int]:
        named = [header.index(name) for name in label_names(header, data)]
        return named or list(range(len(header) if says_labels(path.stem) else 0))

    labels = np.concatenate([source.labels for source in folders.splits.values()])
    training = {path: split for path, split in tables.items() if split in ("train", None)}
    for table, columns in _columns(training if data.labels == "auto" else {}, finder, folders, data, rivals):
        covered = {name: keys for name, keys in columns.items() if 2 * np.count_nonzero(keys) >= len(labels)}
        pairs = {name: (keys[keys != 0], labels[keys != 0]) for name, keys in covered.items() if np.ptp(keys)}
        agreeing = [name for name, pair in pairs.items() if determines(*pair) and determines(*pair[::-1])]
        if pairs and not agreeing:
            raise InputError(
                f"The folders in {finder.folder} ({listed(folders.classes, 5)}) and {table.path} (in "
                f"{listed(map(repr, pairs))}) label the images differently. Set data.labels=folders to use the "
                "folders, or name the table's column with data.label_column."
            )
        if agreeing and len(folders.splits) == 1:
            settings = data.model_copy(update={"label_column": agreeing[0], "group_column": False})
            if choose_columns(table.header, table.sample, table.image_columns, settings, table.path).split is not None:
                return nearby_table_sources({table.path: table.split}, finder, settings)
    refuse_settings(data, ["split_column"], f"the reading of {finder.folder} as class folders")
    return folders


def with_groups_beside(sources: Sources, tables: Found, finder: Finder, data: DataConfig) -> Sources:
    if sources.group_column or data.group_column is False:
        return sources
    groups: dict[str, np.ndarray] = {}
    for _, columns in _columns(tables, finder, sources, data, lambda header, _: group_columns(header, data)):
        groups |= {name: np.where(keys, keys, groups.get(name, 0)) for name, keys in columns.items()}
    return with_groups(sources, groups, data, listed(tables))


def _columns(
    tables: Found, finder: Finder, sources: Sources, data: DataConfig, choose: Callable[[Row, Path], list[int]]
) -> Iterator[tuple[Table, dict[str, np.ndarray]]]:
    """The chosen columns of each table that names images, with a `cell_key` for every image of `sources`."""
    for path, split in tables.items():
        try:  # its first lines tell whether to list the images for it
            if not choose((file := opened_table(path)).plain, path):
                continue
            table = file.table(split, finder, data.image_column)
        except NotLabels:  # such as a table of the classes' names
            continue
        except InputError as error:
            raise InputError(f"{error} It may give the images' labels or groups. If not, move it away.") from None
        chosen, images = [each for each in choose(table.header, path) if each not in table.image_columns], array("i")
        cells = array("q", (cell_key(row[each]) for row in found_rows(table, finder, None, images) for each in chosen))
        keys = np.zeros((len(chosen), len(finder.files.labels) + 1), np.int64)  # the last is for what is not found
        keys[:, np.maximum(images, -1)] = np.reshape(cells, (len(images), len(chosen))).T
        keys[:, -1] = 0
        files = (source for source in sources.splits.values() if isinstance(source, FileSource))
        places = finder.places(name for source in files for name in source.names())
        yield table, {table.header[column]: own[places] for column, own in zip(chosen, keys, strict=True)}
