"""Images that are labelled by the folders that they lie in."""

from collections import Counter
from dataclasses import replace
from typing import cast

import numpy as np

from nas.config import DataConfig
from nas.data.readers.groups import FOLDER, cell_key, group_columns, surely_names_groups, with_groups
from nas.data.readers.imagenet import devkit_labels
from nas.data.readers.labels import ONE_LABEL_EACH
from nas.data.readers.layout import FolderLayout, Part
from nas.data.readers.names import is_container, is_masks, is_sidecar, is_usual_split, words
from nas.data.readers.nearby import held_out_labels
from nas.data.readers.tree import Folder, listing
from nas.data.sources import SPLITS, FileSource, Source, Sources
from nas.errors import InputError, listed

_TEXT_SUFFIXES = {"", ".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".py", ".ipynb", ".html", ".log"}


def folder_sources(layout: FolderLayout, data: DataConfig) -> Sources:
    found = {split: own for split in SPLITS if (own := _labelled(split, layout, data))}
    _check_are_classes(train := layout.parts["train"], data)
    classes = found["train"][0]
    if "validation" in layout.parts and len(found) == 1:
        loose = layout.parts["validation"].trail[0]
        raise InputError(
            f"{loose} has no class folders with images, and no table beside it gives their labels. Move each image "
            f"into a folder named as its class is in the training split, such as {loose.location / classes[0]}. For "
            f"ImageNet's flat val, put LOC_val_solution.csv or ILSVRC2012_devkit_t12.tar.gz in {layout.trail[-1]}."
        )
    labels = {name.lstrip("0") or "0": label for label, name in enumerate(classes) if name.isdecimal()}  # 7 is 00007
    labels |= {name: label for label, name in enumerate(classes)}
    splits, parts = dict[str, Source](), [layout.parts[split] for split in found]
    for (split, (names, files)), part in zip(found.items(), parts, strict=True):
        if unknown := [part.folder.location / name for name in names if name not in labels]:
            raise InputError(f"{listed(unknown)} is a class that the training split lacks. Rename or remove it.")
        splits[split] = replace(files, labels=np.array([labels[name] for name in names])[files.labels])
    places = "; ".join(f"{split}: {layout.parts[split].folder}" for split in found)
    layout.notes.understood.insert(0, f"Each folder is a class ({places}).")
    sources = Sources(classes, splits, layout.notes)
    if data.labels != "subfolders" or not group_columns([FOLDER], data) or not all(each.classes for each in parts):
        return sources
    outer = [(folder, cell_key(folder.location.parent.name)) for part in parts for folder in part.classes]
    return with_groups(sources, {FOLDER: listing(train.folder.tree, outer).labels}, data, train.folder)


def held_out_sources(layout: FolderLayout, data: DataConfig) -> Sources:
    """What a trained run is to be scored on: the labelled test or validation split, or else all there is."""
    for split in reversed(SPLITS):
        if found := _labelled(split, layout, data):
            return Sources(found[0], {"test": found[1]}, layout.notes)
    raise InputError(f"{layout.trail[0]} has no class folders with images, nor labels. Use DIR/CLASS/image.jpg.")


def has_class_folders(part: Part) -> bool:
    """And not `images` and `masks`, or `HAM_part_1` and `HAM_part_2`, or one for each patient."""
    if len(names := part.names) < 2 or all(is_container(name) or is_masks(name) for name in names):
        return False
    first = words(names[0])
    is_part = first[-1:] in (["part"], ["batch"], ["shard"], ["chunk"]) or surely_names_groups(names[0])
    return not is_part or any(words(name) != first for name in names)


def _labelled(split: str, layout: FolderLayout, data: DataConfig) -> tuple[list[str], FileSource] | None:
    """A split's own classes and its images: in class folders, or loose and labelled by a table."""
    if not (part := layout.parts.get(split)):
        return None
    if part.classes or split == "train":
        _check_no_class_is_lost(part, layout)
        _note_left_out(layout, part)
        labels = {name: label for label, name in enumerate(dict.fromkeys(part.names))}
        files = listing(part.folder.tree, [(folder, labels[folder.name]) for folder in part.classes])
        return (list(labels), files) if labels else None
    if not (found := held_out_labels(split, layout, data) or devkit_labels(part.folder, layout.trail)):
        layout.notes.warnings.append(f"{part.trail[0]} is left out, as its images have no labels.")
        return None
    layout.notes.understood += found.notes.understood
    layout.notes.warnings += found.notes.warnings
    return found.classes, cast(FileSource, found.splits["test"])


def _check_are_classes(train: Part, data: DataConfig) -> None:
    if len(names := train.names) < 2:
        raise InputError(
            f"Found {len(names)} class folder(s) with images in {train.folder}, and need at least 2. "
            "Arrange the images as ROOT/train/CLASS/image.jpg or ROOT/CLASS/image.jpg, and set data.root=ROOT; "
            "or put a .csv of file names and labels beside them."
        )
    if data.labels != "auto":
        return
    inner = [{child.name for child in folder.children} for folder in train.classes]
    if not has_class_folders(train):
        masks = f" {ONE_LABEL_EACH}" if any(map(is_masks, names)) else ""
        raise InputError(
            f"The folders in {train.folder} ({listed(names)}) are not named as classes or as splits. Set data.root to "
            "the one that holds the classes, name them train and test, or put a .csv of labels beside them. Or set "
            f"data.labels=folders if they are the classes, or data.labels=subfolders if the folders in them are.{masks}"
        )
    left_out = {each.name for each in train.folder.children if each.contents.images} - {*names, *(data.no_label or ())}
    if data.edition != 1 and (doubtful := min(filter(is_usual_split, left_out), default=None)):
        raise InputError(
            f"{train.folder.location / doubtful} could be a class beside {listed(names, 5)}, or hold images with no "
            f"labels. Set data.labels=folders to keep it as a class, or data.no_label=[{doubtful}] to leave it out."
        )
    counts = Counter(name for each in inner for name in each if not is_container(name) and not is_masks(name))
    if len(shared := sorted(name for name, count in counts.items() if 2 * count > len(inner))) > 1:
        how_many = "each holds" if all(each == inner[0] for each in inner) else "most hold"
        raise InputError(
            f"The classes in {train.folder} could be {listed(names)}, but {how_many} the same folders: "
            f"{listed(shared)}. Set data.labels=folders for the first, or data.labels=subfolders for the second."
        )


def _check_no_class_is_lost(part: Part, layout: FolderLayout) -> None:
    """A folder beside the classes that holds files but no images."""
    for folder in part.folder.contents.folders:
        if folder.has_images or is_sidecar(folder.name) or not (kinds := _other_files([folder])):
            continue
        if not kinds.keys() <= _TEXT_SUFFIXES - {""} or part.trail[0] not in layout.trail:
            mend = "Convert them to PNG, JPEG or TIFF, or move the folder away."
            raise InputError(f"The class '{folder.name}' has no image: {folder} holds only {_counted(kinds)}. {mend}")
        layout.notes.warnings.append(f"{folder} is no class, as it holds no images: only {_counted(kinds)}.")


def _note_left_out(layout: FolderLayout, part: Part) -> None:
    """Masks are left out here, where most classes keep a folder of them beside their images."""
    notes, names = layout.notes, set(part.names)
    holders = [folder for folder in part.classes if len(folder.children) > 1 or folder.contents.images]
    masks = {folder: inner for folder in holders for inner in folder.children if is_masks(inner.name)}
    if 2 * len(masks) > len(part.classes):
        notes.understood.append(f"Left out, as masks are no images of a class: {listed(masks.values(), 3)}.")
        for folder, inner in masks.items():
            folder.children.remove(inner)
    for folder in (*layout.trail, *part.trail):
        note = f"Left out {folder.contents.images.count(0):,} image(s) that lie in {folder} itself, in no class folder."
        notes.warnings += [note] * (bool(folder.contents.images) and note not in notes.warnings)
    if packed := [archive for archive in part.folder.contents.archives if archive.name not in names]:
        notes.warnings.append(f"Left out, as the folders beside them are unpacked: {listed(packed)}.")
    if kinds := _other_files(part.classes):
        where = notes.understood if kinds.keys() <= _TEXT_SUFFIXES else notes.warnings
        where.append(f"Left out of the class folders, as they are not images that can be read: {_counted(kinds)}.")


def _other_files(folders: list[Folder]) -> Counter[str]:
    return sum((inner.contents.others for folder in folders for inner in folder.walk()), Counter[str]())


def _counted(kinds: Counter[str]) -> str:
    return listed(f"{count:,} {suffix or 'suffixless'} file(s)" for suffix, count in kinds.most_common())
