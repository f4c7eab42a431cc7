"""The packed cache: training images shrunk once, so that each pass decodes far less."""

import io
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from nas.common.progress import progress_bar
from nas.config import DataConfig
from nas.data.blobs import build_once, cached_path, file_stamp, read_blob
from nas.data.decoding import CENTRE_SHARE, Decoder
from nas.data.pictures import Remark, opened, seen_shape
from nas.data.readers.parquet import Shard
from nas.data.readers.rows import RowSource
from nas.data.sources import FileSource, Notes, Picture, Unreadable
from nas.data.splits import Split
from nas.errors import InputError

_SHARD = 1024  # images; a stop loses at most one shard for each thread
_QUALITY = 90
_JPEG_SHARE = 0.2  # of the input's bytes: a photograph took 25 kB, for an input of 150 kB
_DISK_SHARE = 0.9  # of what is free; the run's checkpoints need some too
_UNPACKABLE = "only 8-bit pictures from files, tars and Parquet can be packed. Give the data as those"


@dataclass(frozen=True)
class PackedSource:
    """A split's images in order. For the `pad` crop they are the decoder's own bytes, and else small JPEGs."""

    split: Split
    decoder: Decoder
    shards: list[Path]
    labels: np.ndarray

    def picture(self, index: int, seed: int = 0) -> Picture:
        import imagecodecs

        try:
            packed = read_blob(self.shards[index // _SHARD], index % _SHARD)
        except Unreadable:  # the cache was cleared during the run
            packed = b""
        packed = packed or _pack(self.split.source.picture(self.split.indices[index]), self.decoder)
        if self.decoder.crop == "resized":
            pixels = np.atleast_3d(imagecodecs.jpeg8_decode(packed))
        else:
            pixels = np.frombuffer(bytearray(packed), np.uint8).reshape(*self.decoder.size, -1)
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def name(self, index: int) -> str:
        return self.split.source.name(self.split.indices[index])


def can_pack(split: Split, data: DataConfig) -> bool:
    is_parquet = isinstance(split.source, RowSource) and isinstance(split.source.parts[0], Shard)
    return (isinstance(split.source, FileSource) or is_parquet) and (data.range, data.pages) == ("bytes", "first")


def choose_packing(split: Split, data: DataConfig, streams: bool, notes: Notes) -> bool:
    """Settles `auto`, and refuses a `true` that cannot be obeyed."""
    if not data.packed or (data.packed == "auto" and not streams):
        return False
    obstacle = _lack_of_room(split, data) if can_pack(split, data) else _UNPACKABLE
    if obstacle and data.packed is True:
        raise InputError(f"data.packed is true, but {obstacle}. Or set data.packed=false.")
    if obstacle:
        notes.warnings.append(f"The training images are not packed, and may load slowly: {obstacle}.")
    return not obstacle


def _lack_of_room(split: Split, data: DataConfig) -> str | None:
    decoder, folder = Decoder.of(data), cached_path(data, "packed", None).parent
    each = decoder.image_bytes * (_JPEG_SHARE if decoder.crop == "resized" else 1)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        free = shutil.disk_usage(folder).free
    except OSError as error:  # a cache that others built may still serve
        free, lack = 0, f"cannot be written ({error.strerror})"
    else:
        lack = f"has {free / 1e9:,.1f} GB free"
    needed = each * len(split)
    if needed > _DISK_SHARE * free:
        needed = each * sum(len(group) for group in _shards(split) if not os.path.exists(_path(split, group, data)))
    if needed <= _DISK_SHARE * free:
        return None
    return f"the cache needs about {needed / 1e9:,.1f} GB, and {folder} {lack}. Set data.cache to another folder"


def _shards(split: Split) -> list[np.ndarray]:
    return np.split(split.indices, range(_SHARD, len(split), _SHARD))


def _path(split: Split, group: np.ndarray, data: DataConfig) -> Path:
    decoder = Decoder.of(data)
    settings = (decoder.size, decoder.channels, decoder.crop, decoder.background, decoder.edition, _QUALITY)
    return cached_path(data, "packed", (settings, [_stamp(split, index) for index in group]))


def packed(split: Split, data: DataConfig, threads: int, remark: Callable[[str, str], None]) -> Split:
    """Builds the shards that are missing. Runs that want the same ones share the work."""
    decoder, groups = Decoder.of(data), _shards(split)

    def contents(group: np.ndarray) -> Iterator[bytes]:
        for index in group:
            try:
                yield _pack(split.source.picture(index), decoder, partial(remark, split.source.name(index)))
            except Unreadable:
                yield b""  # it is named when a step asks for it

    def try_shard(group: np.ndarray) -> Path:
        path = _path(split, group, data)
        build_once(path, partial(contents, group), wait=False)
        return path

    shards, pool = [], ThreadPoolExecutor(max(threads, 1))
    # The threads' own filters of warnings would otherwise outlive them.
    with warnings.catch_warnings(action="ignore"), progress_bar("packing the training images", len(groups)) as advance:
        try:
            for path in pool.map(try_shard, groups):
                shards.append(path)
                advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
    for path, group in zip(shards, groups, strict=True):  # those that another run was building
        build_once(path, partial(contents, group))
    return split.kept_in(PackedSource(split, decoder, shards, split.labels))


def _stamp(split: Split, index: int) -> object:
    assert isinstance(split.source, FileSource | RowSource)
    return split.source.name(index), file_stamp(split.source.file(index))


def _pack(picture: Picture, decoder: Decoder, remark: Remark = lambda _: None) -> bytes:
    if decoder.crop != "resized":
        return decoder(picture, remark=remark).permute(1, 2, 0).contiguous().numpy().tobytes()
    with opened(picture, deep=False, all_pages=False) as image:
        if not isinstance(image, Image.Image):
            raise Unreadable("an array cannot be packed")
        _, height, width = seen_shape(image)
    # As large as the central crop needs, which is 256 on the short side for 224. Never enlarged.
    scale = min(max(decoder.size[0] / height, decoder.size[1] / width) / CENTRE_SHARE, 1)
    whole = replace(decoder, size=(max(round(height * scale), 1), max(round(width * scale), 1)), crop="pad")
    pixels, content = whole(picture, remark=remark).permute(1, 2, 0).squeeze(2).numpy(), io.BytesIO()
    try:
        Image.fromarray(pixels).save(content, "JPEG", quality=_QUALITY)
    except OSError as error:  # longer than a JPEG can be
        raise Unreadable(str(error)) from None
    return content.getvalue()
