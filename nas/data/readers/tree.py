"""Folders of images, on disk or inside an uncompressed tar, each listed once and held compactly."""

import heapq
import os
import re
import tarfile
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from nas.data.pictures import image_suffixes
from nas.data.readers.names import composed
from nas.data.sources import FileSource
from nas.errors import InputError

Member = tuple[int, int, int]  # see `FileSource.members`
Entries = dict[str, Any]  # a folder's names, each with None for a file on disk, a `Member`, or a folder's `Entries`

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_DOCUMENTS = (*TABLE_SUFFIXES, *PARQUET_SUFFIXES, ".npz", ".npy")
_LITTER = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini", "Icon\r"}
_NO_MEMBER = (-1, 0, 0)


@dataclass
class Tree:
    base: Path  # paths are relative to this
    suffixes: frozenset[str] = field(default_factory=image_suffixes)
    visited: list[str] = field(default_factory=list)  # the folders and files on which the listing depends


@dataclass
class Contents:
    folders: list["Folder"] = field(default_factory=list)
    archives: list["Folder"] = field(default_factory=list)
    images: bytearray = field(default_factory=bytearray)  # their names in order, each ended by a null
    members: array = field(default_factory=lambda: array("q"))
    documents: list[str] = field(default_factory=list)  # files that may hold labels or images
    others: Counter[str] = field(default_factory=Counter)  # all that is no image, by suffix


class Folder:
    """On disk. `above` has the real paths of those that lead to it."""

    def __init__(self, tree: Tree, path: str, name: str = "", above: tuple[str, ...] = ()) -> None:
        self.tree, self.path, self.above = tree, path, above  # the path is empty, or ends with a slash
        self.name, self.location = composed(os.fsencode(name).decode(errors="replace")), tree.base / path

    def __str__(self) -> str:
        return os.path.normpath(self.location)

    @cached_property
    def contents(self) -> Contents:
        found, entries = Contents(), self._entries()
        for name in sorted(name for name in entries if name[0] != "." and name not in _LITTER):
            entry, suffix = entries[name], name[name.rfind(".") :].lower() if "." in name else ""
            if isinstance(entry, dict):
                found.folders.append(self._folder(name, entry))
            elif suffix in self.tree.suffixes:
                found.images += os.fsencode(name) + b"\0"
                found.members.extend(entry or ())
            elif suffix == ".tar":
                found.archives.append(Archive(self.tree, f"{self.path}{name}/", name[:-4], entry))
            else:
                found.others[suffix] += 1
                found.documents += [name] * (suffix in _DOCUMENTS and not entry)
        return found

    @cached_property
    def has_images(self) -> bool:
        return bool(self.contents.images or self.children)

    @cached_property
    def children(self) -> list["Folder"]:
        """Those with images. Tars count only where nothing has been unpacked."""
        unpacked = [folder for folder in self.contents.folders if folder.has_images]
        if unpacked or self.contents.images:
            return unpacked
        return [archive for archive in self.contents.archives if archive.has_images]

    def documents(self, *suffixes: str) -> list[Path]:
        return [self.location / name for name in self.contents.documents if name.lower().endswith(suffixes)]

    def walk(self, depth: int = 100) -> Iterator["Folder"]:
        yield self
        for folder in self.contents.folders if depth else ():
            yield from folder.walk(depth - 1)

    def files(self) -> Iterator[tuple[bytes, Any]]:
        """The path and the `Member` of each image in or under this folder, in the order of the names."""
        contents, prefix = self.contents, os.fsencode(self.path)
        members = np.reshape(contents.members, (-1, 3)).tolist() or repeat(None)
        own = zip((prefix + name[0] for name in re.finditer(b"[^\0]+", contents.images)), members, strict=False)
        inner = ((os.fsencode(folder.path[:-1]), folder) for folder in self.children)
        for path, found in heapq.merge(own, inner, key=lambda entry: entry[0]):
            yield from found.files() if isinstance(found, Folder) else [(path, found)]

    def _entries(self) -> Entries:
        if os.path.realpath(self.location) in self.above:  # a link back up
            return {}
        try:
            with os.scandir(self.location) as found:
                entries: Entries = {entry.name: {} if entry.is_dir() else None for entry in found}
        except OSError as error:
            raise InputError(f"Cannot list {self}: {error.strerror}.") from None
        if self.above and {"config.yaml", "data.json"} <= entries.keys():  # a run, whose --out lay among the data
            return {}
        self.tree.visited.append(self.path)
        return entries

    def _folder(self, name: str, entries: Entries) -> "Folder":
        return Folder(self.tree, f"{self.path}{name}/", name, (*self.above, os.path.realpath(self.location)))


class Archive(Folder):
    """A tar on disk, a tar that is a `Member` of one, or a folder of `Entries` in one."""

    def __init__(self, tree: Tree, path: str, name: str, entry: Member | Entries | None = None) -> None:
        super().__init__(tree, path, name)
        self.entry = entry

    def _entries(self) -> Entries:
        if isinstance(self.entry, dict):
            entries, self.entry = self.entry, {}
            return entries
        length, offset, _ = self.entry or (len(os.fsencode(self.path[:-1])), 0, 0)
        name, entries = os.fsdecode(os.fsencode(self.path)[:length]), {}
        self.tree.visited += [name] * (not offset)
        try:
            with (self.tree.base / name).open("rb") as file:
                file.seek(offset)
                tar = tarfile.TarFile(fileobj=file)
                while member := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]  # it would keep a million
                    if member.isreg():
                        folder, (*parents, last) = entries, PurePosixPath(member.name.lstrip("/")).parts
                        for parent in parents:
                            folder = folder.setdefault(parent, {})
                        folder[last] = (length, member.offset_data, member.size)
        except (OSError, tarfile.TarError, AttributeError, TypeError) as error:  # the last two: a file is a folder too
            raise InputError(
                f"Cannot read {self} as an uncompressed tar ({getattr(error, 'strerror', None) or error}). If it is "
                "compressed, unpack it; if it is cut short, download it again."
            ) from None
        return entries

    def _folder(self, name: str, entries: Entries) -> Folder:
        return Archive(self.tree, f"{self.path}{name}/", name, entries)


def top_folder(root: Path, suffixes: frozenset[str] | None = None) -> Folder:
    tree = Tree(root, suffixes or image_suffixes())
    return Folder(tree, "", root.name) if root.is_dir() else Archive(tree, "", root.stem)


def listing(tree: Tree, labelled: list[tuple[Folder, int]]) -> FileSource:
    """Each folder's images, under its label."""
    paths, ends, members, labels = bytearray(), array("q"), array("q"), array("q")
    for folder, label in labelled:
        for path, member in folder.files():
            if member or members:
                members.extend([*_NO_MEMBER * (len(ends) - len(members) // 3), *(member or _NO_MEMBER)])
            paths += path
            ends.append(len(paths))
            labels.append(label)
    places = np.asarray(members).reshape(-1, 3) if members else None
    return FileSource(tree.base, np.frombuffer(paths, np.uint8), np.asarray(ends), np.asarray(labels), places)
