"""Images that are labelled by the folders that they lie in."""

from collections import Counter
from dataclasses import replace

import numpy as np

from nas.config import DataConfig
from nas.data.pictures import opened
from nas.data.readers.groups import cell_key, group_columns, surely_names_groups, with_groups
from nas.data.readers.imagenet import devkit_labels
from nas.data.readers.labels import ONE_LABEL_EACH
from nas.data.readers.layout import FolderLayout, Part
from nas.data.readers.names import is_container, is_masks, is_sidecar, listed, speaks_of_pictures, words
from nas.data.readers.nearby import held_out_labels
from nas.data.readers.tree import Folder, listing
from nas.data.sources import FileSource, Notes, Source, Sources, Unreadable
from nas.errors import InputError

_TRIED = 50  # of a class's files, for one that can be read
_TEXT_SUFFIXES = {"", ".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".py", ".ipynb", ".html", ".log"}


def folder_sources(layout: FolderLayout, data: DataConfig) -> Sources:
    train, notes = layout.parts["train"], layout.notes
    _check_no_class_is_lost(train, layout)
    _check_are_classes(train, data)
    _leave_out_masks(layout)
    classes = list(dict.fromkeys(name for name, _ in train.classes))
    splits: dict[str, Source] = {"train": (files := _list_classes(train, classes))}
    _check_readable(files, classes)
    loose = {}
    for split in ("validation", "test"):
        if not (part := layout.parts.get(split)):
            continue
        if part.classes:
            _check_no_class_is_lost(part, layout)
            splits[split] = _list_classes(part, classes)
        elif labelled := _label_loose(split, layout, data):
            splits[split] = _in_classes(labelled, classes, part)
        else:
            loose[split] = part.trail[0]
    if "validation" in loose and len(splits) == 1:
        raise InputError(
            f"{loose['validation']} has no class folders with images, and no table beside it gives their labels. "
            f"Move each image into a folder named as its class is in the training split, such as "
            f"{loose['validation'].location / classes[0]}. For ImageNet's flat val, put LOC_val_solution.csv or "
            f"ILSVRC2012_devkit_t12.tar.gz in {layout.trail[-1]}."
        )
    notes.warnings += [f"{folder} is left out, as its images have no labels." for folder in loose.values()]
    places = [f"{split}: {part.folder}" for split, part in layout.parts.items() if split in splits]
    notes.understood.insert(0, f"Each folder is a class ({'; '.join(places)}).")
    _note_left_out(layout, [part for split, part in layout.parts.items() if split in splits and part.classes])
    sources, parts = Sources(classes, dict(splits), notes), [layout.parts[split] for split in splits]
    if data.labels != "subfolders" or not group_columns(["folder"], data) or not all(each.classes for each in parts):
        return sources
    outer = [(folder, cell_key(folder.location.parent.name)) for part in parts for _, folder in part.classes]
    return with_groups(sources, {"folder": listing(train.folder.tree, outer).labels}, data, train.folder)


def held_out_sources(layout: FolderLayout, data: DataConfig) -> Sources | None:
    """What a trained run is to be scored on: the labelled test or validation split, or else all there is."""
    _leave_out_masks(layout)
    for split in ("test", "validation", "train"):
        if not (part := layout.parts.get(split)):
            continue
        if part.classes:
            _check_no_class_is_lost(part, layout)
            _note_left_out(layout, [part])
            classes = list(dict.fromkeys(name for name, _ in part.classes))
            layout.notes.understood.append(f"Each folder in {part.folder} is a class.")
            return Sources(classes, {"test": _list_classes(part, classes)}, layout.notes)
        if split != "train" and (labelled := _label_loose(split, layout, data)):
            return labelled
        if split != "train":
            layout.notes.warnings.append(f"{part.trail[0]} is left out, as its images have no labels.")
    return None


def has_class_folders(part: Part) -> bool:
    """And not `images` and `masks`, or `HAM_part_1` and `HAM_part_2`, or one for each patient."""
    names = [name for name, _ in part.classes]
    if len(names) < 2 or all(is_container(name) or is_masks(name) for name in names):
        return False
    first = words(names[0])
    is_part = first[-1:] in (["part"], ["batch"], ["shard"], ["chunk"]) or surely_names_groups(names[0])
    return not is_part or any(words(name) != first for name in names)


def _list_classes(part: Part, classes: list[str]) -> FileSource:
    labels = {name: label for label, name in enumerate(classes)}
    for name, folder in part.classes:
        if name not in labels:
            raise InputError(f"{folder} is a class that the training split lacks. Rename or remove it.")
    return listing(part.folder.tree, [(folder, labels[name]) for name, folder in part.classes])


def _label_loose(split: str, layout: FolderLayout, data: DataConfig) -> Sources | None:
    found = held_out_labels(split, layout, data) or devkit_labels(layout.parts[split].folder, layout.trail)
    if found:
        layout.notes.understood += found.notes.understood
        layout.notes.warnings += found.notes.warnings
    return found and replace(found, notes=layout.notes)


def _in_classes(labelled: Sources, classes: list[str], part: Part) -> FileSource:
    """A table's 7 is the folder 00007."""
    labels = {name.lstrip("0") or "0": label for label, name in enumerate(classes) if name.isdecimal()}
    labels |= {name: label for label, name in enumerate(classes)}
    if unknown := [repr(name) for name in labelled.classes if name not in labels]:
        raise InputError(f"The labels of {part.folder} include {listed(unknown)}, which the training split lacks.")
    source = labelled.splits["test"]
    assert isinstance(source, FileSource)
    return replace(source, labels=np.array([labels[name] for name in labelled.classes])[source.labels])


def _check_are_classes(train: Part, data: DataConfig) -> None:
    folders = [folder for _, folder in train.classes]
    if len(folders) < 2:
        raise InputError(
            f"Found {len(folders)} class folder(s) with images in {train.folder}, and need at least 2. "
            "Arrange the images as ROOT/train/CLASS/image.jpg or ROOT/CLASS/image.jpg, and set data.root=ROOT; "
            "or put a .csv of file names and labels beside them."
        )
    if data.labels != "auto":
        return
    inner = [{child.name for child in folder.children} for folder in folders]
    names = [name for name, _ in train.classes]
    if not has_class_folders(train) and (any(inner) or any(map(speaks_of_pictures, names))):
        masks = f" {ONE_LABEL_EACH}" if any(map(is_masks, names)) else ""
        raise InputError(
            f"The folders in {train.folder} ({listed(names)}) are not named as classes or as splits. Set data.root to "
            "the one that holds the classes, name them train and test, or put a .csv of labels beside them. Or set "
            f"data.labels=folders if they are the classes, or data.labels=subfolders if the folders in them are.{masks}"
        )
    counts = Counter(name for each in inner for name in each if not is_container(name) and not is_masks(name))
    if len(shared := sorted(name for name, count in counts.items() if 2 * count > len(inner))) > 1:
        how_many = "each holds" if all(each == inner[0] for each in inner) else "most hold"
        raise InputError(
            f"The classes in {train.folder} could be {listed(names)}, but {how_many} the same folders: "
            f"{listed(shared)}. Set data.labels=folders for the first, or data.labels=subfolders for the second."
        )


def _leave_out_masks(layout: FolderLayout) -> None:
    """Where most classes keep a folder of them beside their images."""
    for part in layout.parts.values():
        holders = [folder for _, folder in part.classes if len(folder.children) > 1 or folder.contents.images]
        masks = {folder: inner for folder in holders for inner in folder.children if is_masks(inner.name)}
        if 2 * len(masks) > len(part.classes):
            layout.notes.understood.append(f"Left out, as masks are no images of a class: {listed(masks.values(), 3)}.")
            for folder, inner in masks.items():
                folder.children.remove(inner)


def _check_no_class_is_lost(part: Part, layout: FolderLayout) -> None:
    """A folder beside the classes that holds files but no images."""
    for folder in part.folder.contents.folders:
        if folder.has_images or is_sidecar(folder.name):
            continue
        kinds = sum((inner.contents.others for inner in folder.walk()), Counter[str]())
        if not kinds:
            continue
        if kinds.keys() <= _TEXT_SUFFIXES and not layout.has_split_folders and "" not in kinds:
            layout.notes.warnings.append(f"{folder} is no class, as it holds no images: only {_counted(kinds)}.")
        else:
            raise InputError(
                f"The class '{folder.name}' has no image that can be read: {folder} holds only {_counted(kinds)}. "
                "Convert them to PNG, JPEG or TIFF, or move the folder away."
            )


def _check_readable(files: FileSource, classes: list[str]) -> None:
    order, counts = np.argsort(files.labels, kind="stable"), np.bincount(files.labels)
    for name, indices in zip(classes, np.split(order, counts.cumsum()[:-1]), strict=True):
        for index in indices[:: len(indices) // _TRIED + 1]:
            try:
                with opened(files.picture(index), deep=False, all_pages=False):
                    break
            except Unreadable as error:
                problem = f"{files.name(index)}: {error}"
            try:  # Pillow does not open every TIFF
                with opened(files.picture(index), deep=True, all_pages=False):
                    break
            except Unreadable:
                continue
        else:
            raise InputError(
                f"The class '{name}' has no image that can be read ({problem}). Convert them to PNG, JPEG or TIFF, "
                "or move the folder away."
            )


def _note_left_out(layout: FolderLayout, parts: list[Part]) -> None:
    notes: Notes = layout.notes
    above: list[Folder] = list(dict.fromkeys([*layout.trail, *(folder for part in parts for folder in part.trail)]))
    for folder in above:
        if count := folder.contents.image_count:
            notes.warnings.append(f"Left out {count:,} image(s) that lie in {folder} itself, in no class folder.")
    for part in parts:
        names = {name for name, _ in part.classes}
        if packed := [archive for archive in part.folder.contents.archives if archive.name not in names]:
            notes.warnings.append(f"Left out, as the folders beside them are unpacked: {listed(packed)}.")
    inside = [inner for part in parts for _, folder in part.classes for inner in folder.walk()]
    if kinds := sum((folder.contents.others for folder in inside), Counter[str]()):
        where = notes.understood if kinds.keys() <= _TEXT_SUFFIXES else notes.warnings
        where.append(f"Left out of the class folders, as they are not images that can be read: {_counted(kinds)}.")


def _counted(kinds: Counter[str]) -> str:
    return listed(f"{count:,} {suffix or 'suffixless'} file(s)" for suffix, count in kinds.most_common())
