"""Folders of images, on disk or inside an uncompressed tar, each listed once and held compactly."""

import heapq
import os
import tarfile
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path, PurePosixPath

import numpy as np

from nas.data.pictures import image_suffixes
from nas.data.readers.names import composed
from nas.data.sources import FileSource
from nas.errors import InputError

Member = tuple[int, int, int]  # see `FileSource.members`

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_DOCUMENTS = (*TABLE_SUFFIXES, *PARQUET_SUFFIXES, ".npz", ".npy", ".mat", ".gz")
_LITTER = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini", "Icon\r"}
_RUN_FILES = {"config.yaml", "data.json"}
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
    images: bytes = b""  # their names in order, joined by nulls
    members: np.ndarray | None = None
    documents: list[str] = field(default_factory=list)  # files that may hold labels or images
    others: Counter[str] = field(default_factory=Counter)  # all that is no image, by suffix

    @property
    def image_count(self) -> int:
        return self.images.count(0) + bool(self.images)


class Folder:
    def __init__(self, tree: Tree, path: str, name: str) -> None:
        self.tree, self.path = tree, path  # the path is empty, or ends with a slash
        self.name = composed(os.fsencode(name).decode(errors="replace"))

    def __str__(self) -> str:
        return os.path.normpath(self.location)

    @property
    def location(self) -> Path:
        return self.tree.base / self.path

    def _list(self) -> Contents:
        raise NotImplementedError

    @cached_property
    def contents(self) -> Contents:
        return self._list()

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

    def files(self) -> Iterator[tuple[bytes, Member | None]]:
        """The path of each image in or under this folder, in the order of the names."""
        contents, prefix = self.contents, os.fsencode(self.path)
        members = repeat(None) if contents.members is None else map(tuple, contents.members.tolist())
        own = zip((prefix + name for name in _split(contents.images)), members, strict=False)
        inner = ((os.fsencode(folder.path[:-1]), folder) for folder in self.children)
        for path, found in heapq.merge(own, inner, key=lambda entry: entry[0]):
            if isinstance(found, Folder):
                yield from found.files()
            else:
                yield path, found


class DiskFolder(Folder):
    def __init__(self, tree: Tree, path: str, name: str, above: tuple[str, ...] = ()) -> None:
        super().__init__(tree, path, name)
        self.above = above

    def _list(self) -> Contents:
        if (real := os.path.realpath(self.location)) in self.above:  # a link back up
            return Contents()
        contents, images, folders, archives, marks = Contents(), [], [], [], set()
        try:
            with os.scandir(self.location) as entries:
                for entry in entries:
                    name, suffix = entry.name, _suffix(entry.name)
                    if _is_litter(name):
                        continue
                    if entry.is_dir():
                        folders.append(name)
                    elif suffix in self.tree.suffixes:
                        images.append(os.fsencode(name))
                    elif suffix == ".tar":
                        archives.append(name)
                    else:
                        marks |= {name} & _RUN_FILES
                        contents.others[suffix] += 1
                        contents.documents += [name] * (suffix in _DOCUMENTS)
        except OSError as error:
            raise InputError(f"Cannot list {self}: {error.strerror}.") from None
        if marks == _RUN_FILES and self.above:  # a run, whose --out lay among the data
            return Contents()
        self.tree.visited.append(self.path)
        images.sort()
        contents.images, contents.documents = b"\0".join(images), sorted(contents.documents)
        contents.folders = [DiskFolder(self.tree, f"{self.path}{n}/", n, (*self.above, real)) for n in sorted(folders)]
        contents.archives = [Archive(self.tree, f"{self.path}{name}/", name[:-4]) for name in sorted(archives)]
        return contents


class Archive(Folder):
    """A tar, or with `offset` a tar inside the tar `file`. Its images are read where they lie."""

    def __init__(self, tree: Tree, path: str, name: str, file: str | None = None, offset: int = 0) -> None:
        super().__init__(tree, path, name)
        self.file, self.offset = path[:-1] if file is None else file, offset

    def _list(self) -> Contents:
        self.tree.visited += [self.file] * (not self.offset)
        folders: dict[tuple[str, ...], _Inner] = {(): _Inner(self.tree, self.path, self.name)}

        def folder_at(parts: tuple[str, ...]) -> _Inner:
            if parts not in folders:
                parent = folder_at(parts[:-1])
                folders[parts] = _Inner(self.tree, f"{parent.path}{parts[-1]}/", parts[-1])
                parent.found.folders.append(folders[parts])
            return folders[parts]

        length = len(os.fsencode(self.file))
        for member in self._members():
            *parents, name = parts = PurePosixPath(member.name.lstrip("/")).parts
            if any(map(_is_litter, parts)):
                continue
            folder, suffix = folder_at(tuple(parents)), _suffix(name)
            if suffix in self.tree.suffixes:
                folder.images.append((os.fsencode(name), (length, member.offset_data, member.size)))
            elif suffix == ".tar":
                inner = Archive(self.tree, f"{folder.path}{name}/", name[:-4], self.file, member.offset_data)
                folder.found.archives.append(inner)
            else:
                folder.found.others[suffix] += 1
        return folders[()].contents

    def _members(self) -> Iterator[tarfile.TarInfo]:
        path = self.tree.base / self.file
        try:
            with path.open("rb") as file:
                file.seek(self.offset)
                with tarfile.open(fileobj=file, mode="r:") as tar:
                    while member := tar.next():
                        tar.members.clear()  # type: ignore[attr-defined]  # it would keep a million
                        if member.isreg():
                            yield member
        except (OSError, tarfile.TarError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(
                f"Cannot read {self} as an uncompressed tar ({reason}). If it is compressed, unpack it; "
                "if it is cut short, download it again."
            ) from None


class _Inner(Folder):
    """A folder in a tar, filled as the tar is read."""

    def __init__(self, tree: Tree, path: str, name: str) -> None:
        super().__init__(tree, path, name)
        self.found, self.images = Contents(), list[tuple[bytes, Member]]()

    def _list(self) -> Contents:
        latest = sorted(dict(self.images).items())  # a name that is added again replaces the first
        self.images = []
        self.found.images = b"\0".join(name for name, _ in latest)
        self.found.members = np.array([member for _, member in latest], np.int64)
        for folders in (self.found.folders, self.found.archives):
            folders.sort(key=lambda folder: folder.path[:-1])
        return self.found


def top_folder(root: Path, suffixes: frozenset[str] | None = None) -> Folder:
    tree = Tree(root, suffixes or image_suffixes())
    return DiskFolder(tree, "", root.name) if root.is_dir() else Archive(tree, "", root.stem)


def listing(tree: Tree, labelled: list[tuple[Folder, int]]) -> FileSource:
    """Each folder's images, under its label."""
    paths, ends, members, counts = bytearray(), array("q"), array("q"), []
    for folder, _ in labelled:
        before = len(ends)
        for path, member in folder.files():
            if member or members:
                members.extend(_NO_MEMBER * (len(ends) - len(members) // 3) + (member or _NO_MEMBER))
            paths += path
            ends.append(len(paths))
        counts.append(len(ends) - before)
    labels = np.array([label for _, label in labelled], np.int64).repeat(counts)
    places = np.frombuffer(members, np.int64).reshape(-1, 3) if members else None
    return FileSource(tree.base, np.frombuffer(paths, np.uint8), np.frombuffer(ends, np.int64), labels, places)


def _split(names: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(names):
        end = names.find(0, start) % (len(names) + 1)
        yield names[start:end]
        start = end + 1


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def _is_litter(name: str) -> bool:
    return name[0] == "." or name in _LITTER
