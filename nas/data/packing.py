"""The packed cache: training images shrunk once, so that each pass decodes far less."""

import io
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
from nas.data.readers.parquet import ParquetSource
from nas.data.sources import FileSource, Picture, Unreadable
from nas.data.splits import Split

_SHARD = 1024  # images; a stop loses at most one shard for each thread
_QUALITY = 90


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
    return isinstance(split.source, FileSource | ParquetSource) and (data.range, data.pages) == ("bytes", "first")


def packed(split: Split, data: DataConfig, threads: int, remark: Callable[[str, str], None]) -> Split:
    """Builds the shards that are missing. Runs that want the same ones share the work."""
    decoder = Decoder.of(data)
    groups = np.split(split.indices, range(_SHARD, len(split), _SHARD))
    settings = (decoder.size, decoder.channels, decoder.crop, _QUALITY)

    def contents(group: np.ndarray) -> Iterator[bytes]:
        for index in group:
            try:
                yield _pack(split.source.picture(index), decoder, partial(remark, split.source.name(index)))
            except Unreadable:
                yield b""  # it is named when a step asks for it

    def try_shard(group: np.ndarray) -> Path:
        path = cached_path(data, "packed", (settings, [_stamp(split, index) for index in group]))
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
    return Split.whole(PackedSource(split, decoder, shards, split.labels))


def _stamp(split: Split, index: int) -> object:
    assert isinstance(split.source, FileSource | ParquetSource)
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
