"""Groups that the images' paths give, as in `CLASS/patient_007/1.png`, wherever the labels came from."""

import re
from functools import cache
from itertools import groupby

import numpy as np

from nas.config import DataConfig
from nas.data.readers.groups import cell_key, determines, group_columns, kind_of, with_groups
from nas.data.readers.names import composed, is_container
from nas.data.sources import FileSource, Sources

_COLUMN = "folder"
_SERIAL = re.compile(r"[\W_]([^\W_]*\d.*|.)$")  # as in `patient_b07` and `patient_A`


def with_folder_groups(sources: Sources, data: DataConfig) -> Sources:
    """Folders that are named as groups are; and if there are none, `data.group_column=folder` takes any."""
    files = [source for source in sources.splits.values() if isinstance(source, FileSource)]
    if sources.group_column or not files or not group_columns([_COLUMN], data):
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
    return with_groups(sources, {_COLUMN: keys}, data.model_copy(update={"group_column": _COLUMN}), data.root)
