"""Telling a folder's splits from its classes, and both from the folders that only wrap them."""

from dataclasses import dataclass, field
from operator import attrgetter

from nas.config import DataConfig
from nas.data.readers.labels import spelt
from nas.data.readers.names import UNLABELLED, is_container, is_only_a_split, is_usual_split, role, without_role
from nas.data.readers.tree import TABLE_SUFFIXES, Folder
from nas.data.sources import SPLITS, Notes
from nas.errors import InputError, listed

Division = tuple[dict[str, Folder], list[Folder]]  # the folders that are splits, and the others that have images


@dataclass
class Part:
    """One split's images."""

    trail: list[Folder]  # from the split's folder down to the one that holds its classes or loose images
    classes: list[Folder] = field(default_factory=list)  # none, where the images are loose

    @property
    def folder(self) -> Folder:
        return self.trail[-1]

    @property
    def names(self) -> list[str]:
        return [folder.name for folder in self.classes]


@dataclass
class FolderLayout:
    trail: list[Folder]  # from the root down to the folder that holds the splits, or the classes
    parts: dict[str, Part]  # by split; without split folders, all is "train"
    notes: Notes  # which hold if the folders give the labels


def find_layout(top: Folder, data: DataConfig, known: list[str] | None = None) -> FolderLayout:
    """With the `known` classes of a trained run, there need be no training split."""
    layout = _find(top, data, known)
    for part in layout.parts.values():
        # Other data for a run may have its classes one level up.
        if data.labels == "subfolders" and set(part.names).isdisjoint(known or ()):
            part.classes = sorted((inner for outer in part.classes for inner in outer.children), key=attrgetter("name"))
        for folder in part.classes:
            folder.name = spelt(folder.name, data)
        if unlabelled := [folder for folder in part.classes if folder.name in (data.no_label or ())]:
            layout.notes.understood.append(f"Left out, as data.no_label says: {listed(unlabelled)}.")
            part.classes = [folder for folder in part.classes if folder not in unlabelled]
    return layout


def _find(top: Folder, data: DataConfig, known: list[str] | None) -> FolderLayout:
    trail, notes = [top], Notes()
    while True:
        splits, others = _split_folders(trail[-1], notes, known, data.labels == "folders" and not known)
        if splits or not (inner := _wrapped(trail[-1], others, known)):
            break
        trail.append(inner)
    top = trail[-1]
    if not splits:
        others = _without_copies(others, notes)
        return FolderLayout(trail, _splits_within_classes(top, others) or {"train": Part([top], others)}, notes)
    if others:
        notes.warnings.append(f"Left out, as no split is named so: {listed(others)}.")
    parts = {"train": _part(splits["train"], known)} if "train" in splits else {}
    known = known or parts["train"].names
    parts |= {split: _part(folder, known) for split, folder in splits.items() if split != "train"}
    for part in parts.values():
        part.classes = _without_copies(part.classes, notes)
    return FolderLayout(trail, parts, notes)


def _split_folders(top: Folder, notes: Notes, known: list[str] | None, keeps_loose: bool) -> Division:
    """With `keeps_loose`, a folder of loose images is a class whatever it is called."""
    present = {role(child.name) for child in top.children}
    packed = [archive for archive in top.contents.archives if role(archive.name) not in {*present, None}]
    children = top.children + [archive for archive in packed if "train" in present and archive.has_images]
    named = [child for child in children if _is_split(child, children) and child.name not in (known or ())]
    others = [child for child in children if child not in named]
    training = [child for child in named if role(child.name) == "train"]
    if any(_has_classes(child) or not others for child in training) or (known and any(map(_has_classes, named))):
        return _one_for_each(named, others)
    if nested := [child for child in named if _has_classes(child) and role(child.name) != UNLABELLED]:
        raise InputError(
            f"{top} has the split '{nested[0].name}' but no 'train' with class folders. Name the training split so."
        )
    # What is left are classes, which may be called train or valid, and perhaps loose images to predict.
    names = {child.name.lower() for child in children}
    loose = [child for child in named if child not in training and f"in{child.name.lower()}" not in names]
    classes = [child for child in children if child not in loose]
    if keeps_loose or not (len(classes) > 1 or any(child.children for child in classes)):
        return {}, children
    notes.warnings += [f"{child} is left out, as its images are in no class folders." for child in loose]
    return {}, classes


def _is_split(folder: Folder, siblings: list[Folder]) -> bool:
    split = role(folder.name)
    if split is None or is_only_a_split(folder.name):
        return split is not None
    rest = without_role(folder.name)
    is_paired = any(role(other.name) not in (None, split) and without_role(other.name) == rest for other in siblings)
    roles = {role(other.name) for other in siblings}
    return is_paired or (_has_classes(folder) and None not in roles and len(roles) > 1)


def _one_for_each(named: list[Folder], others: list[Folder]) -> Division:
    splits = {}
    for split in SPLITS:
        matches = [folder for folder in named if role(folder.name) == split]
        matches = [folder for folder in matches if is_usual_split(folder.name)] or matches
        matches = [folder for folder in matches if _has_classes(folder)] or matches
        if len(matches) > 1:
            raise InputError(f"Both {matches[0]} and {matches[1]} could be the {split} split. Rename or move one.")
        if matches:
            splits[split] = matches[0]
    return splits, others + [folder for folder in named if folder not in splits.values()]


def _has_classes(folder: Folder) -> bool:
    return bool(_part(folder, None).classes)


def _part(folder: Folder, known: list[str] | None) -> Part:
    trail = [folder]
    while inner := _wrapped(trail[-1], trail[-1].children, known):
        trail.append(inner)
    children = trail[-1].children
    if len(children) == 1 and children[0].name not in (known or ()):
        name = children[0].name
        if is_container(name) or role(name) or name.lower() == "unknown" or trail[-1].contents.images:
            return Part(trail)
    return Part(trail, children)


def _wrapped(folder: Folder, children: list[Folder], known: list[str] | None) -> Folder | None:
    """The only folder with images, if it is itself arranged: as unzipping leaves one."""
    if len(children) != 1 or children[0].name in (known or ()):
        return None
    return children[0] if children[0].children or children[0].documents(*TABLE_SUFFIXES[:2]) else None


def _without_copies(classes: list[Folder], notes: Notes) -> list[Folder]:
    """Many of Kaggle's archives hold the whole set once more, in a folder beside the classes."""
    names = {folder.name for folder in classes}
    copies = [each for each in classes if {child.name for child in each.children} == names - {each.name}]
    if len(copies) != 1 or len(classes) < 3:
        return classes
    notes.warnings.append(f"{copies[0]} is left out, as it holds the classes beside it once more.")
    return [folder for folder in classes if folder not in copies]


def _splits_within_classes(top: Folder, classes: list[Folder]) -> dict[str, Part]:
    """As in `cat/train` and `cat/test`."""

    def is_divided(folder: Folder) -> bool:
        roles = [role(child.name) if is_only_a_split(child.name) else None for child in folder.children]
        return "train" in roles and set(roles) <= set(SPLITS) and not folder.contents.images

    if not classes or not all(map(is_divided, classes)):
        return {}
    parts: dict[str, Part] = {}
    for folder in classes:
        for child in folder.children:
            parts.setdefault(role(child.name) or "", Part([top])).classes.append(child)
            child.name = folder.name
    return parts
