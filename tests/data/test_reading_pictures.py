"""Pictures reach the network as a person sees them, and torchvision's sets as they are meant."""

import os
import struct
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from data_forms import BRIEF, train_on
from PIL import Image
from torchvision import datasets

import nas
from nas.data.decoding import Decoder
from nas.data.readers.vision import torchvision_sources

DRAW = np.random.RandomState(0)
SHAPES = DRAW.rand(12, 8, 8) > 0.5


def save_shape(path, shape, ink):
    pixels = np.dstack([shape * ink] * 3 + [shape * 255]).astype(np.uint8)
    if path.suffix == ".tif":
        tifffile.imwrite(path, pixels.astype(np.uint16) * 257, extrasamples=["unassalpha"], metadata=None)
    elif path.stem.endswith("deep"):
        path.write_bytes(imagecodecs.png_encode(pixels.astype(np.uint16) * 257))
    else:
        Image.fromarray(pixels).save(path, lossless=True)


@pytest.mark.parametrize(
    ("inks", "suffix", "background"),
    [
        ((255,), ".png", 0),
        ((0,), ".png", 255),
        ((0, 255), ".gif", 128),
        ((0, 128, 255), ".webp", 64),
        ((0,), "deep.png", 255),
        ((255,), ".tif", 0),
    ],
)
def test_shapes_on_a_transparent_ground_are_kept(inks, suffix, background, tmp_path, cli):
    paths = [tmp_path / "data" / "ab"[number % 2] / f"{number}{suffix}" for number in range(len(SHAPES))]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        save_shape(path, SHAPES[number], inks[number % len(inks)])
    data = train_on(cli, tmp_path / "data").data
    assert data.background == background
    for number, path in enumerate(paths):
        pixels = Decoder.of(data)(path)[0] * (1 if data.range == "bytes" else 255)
        assert np.allclose(pixels, np.where(SHAPES[number], inks[number % len(inks)], background), atol=1)


@pytest.mark.parametrize("orientation", range(5, 9))
def test_a_turned_tiff_is_read_as_the_same_jpeg(orientation, tmp_path, cli):
    exif = Image.Exif()
    exif[274] = orientation
    for number in range(6):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(DRAW.randint(0, 256, (8, 16), np.uint8)).save(jpeg := tmp_path / "same.jpg", exif=exif)
        Image.fromarray(np.asarray(Image.open(jpeg))).save(tiff := folder / f"{number}.tif", exif=exif)
    assert train_on(cli, tmp_path / "data").data.image_size == (16, 8)
    assert torch.equal(*map(Decoder((8, 8), 1, "resized"), (jpeg, tiff)))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_signals_are_refused_with_the_shape_that_works(dtype, tmp_path, cli):
    signals, labels = (DRAW.rand(12, 12, 128) * 255).astype(dtype), np.arange(12) % 2
    np.savez(path := tmp_path / "signals.npz", x=signals, y=labels)
    assert "Give signals as (N, 12, 1, 128)" in train_on(cli, path, status=2).said
    assert train_on(cli, path, "data.channels=1").data.image_size == (12, 128)
    with pytest.raises(nas.InputError, match=r"\(N, 12, 1, 128\)"):
        nas.train("folder", BRIEF, datasets=(signals.transpose(0, 2, 1), labels), out=tmp_path / "python")
    np.savez(path, x=signals[:, :, None], y=labels)
    data = train_on(cli, path).data
    assert (data.channels, data.image_size) == (12, (1, 128))


def test_the_channel_axis_is_obeyed_for_bytes_too(tmp_path, cli):
    np.savez(path := tmp_path / "set.npz", x=DRAW.randint(0, 256, (12, 3, 8, 6), np.uint8), y=np.arange(12) % 2)
    found = train_on(cli, path, "data.channel_axis=last")
    assert (found.data.channels, found.data.image_size) == (6, (3, 8))
    assert nas.evaluate(found.run)["top1"] == found.result["top1"]


def opened(name, root, *changes):
    return torchvision_sources(
        nas.load_config("folder", [f"data.name=torchvision:{name}", f"data.root={root}", *changes]).data
    )


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    """The files below are made up, and would fail their checksums."""

    def refuse(*_, **__):
        raise AssertionError("a download was begun")

    monkeypatch.setattr("urllib.request.urlopen", refuse)
    monkeypatch.setattr(datasets.Omniglot, "_check_integrity", lambda _: True)
    monkeypatch.setattr(datasets.fer2013, "check_integrity", lambda *_, **__: True)


def test_emnist_is_read_upright_and_has_no_empty_class(tmp_path, cli):
    (raw := tmp_path / "data/EMNIST/raw").mkdir(parents=True)
    for split in ("train", "test"):
        upright = DRAW.randint(0, 256, (26, 28, 28), np.uint8)
        content = struct.pack(">4I", 2051, 26, 28, 28) + upright.transpose(0, 2, 1).tobytes()
        (raw / f"emnist-letters-{split}-images-idx3-ubyte").write_bytes(content)
        labels = struct.pack(">2I", 2049, 26) + bytes(range(1, 27))
        (raw / f"emnist-letters-{split}-labels-idx1-ubyte").write_bytes(labels)
    found = train_on(cli, tmp_path / "data", "data.name=torchvision:EMNIST-letters")
    assert ("".join(found.classes), found.counts["train"]) == ("abcdefghijklmnopqrstuvwxyz", [1] * 26)
    assert nas.evaluate(found.run, datasets=(upright, np.arange(26))) == nas.evaluate(found.run)
    released = opened("EMNIST-letters", tmp_path / "data", "data.edition=1")
    assert (len(released.classes), np.array_equal(released.splits["test"].picture(0), upright[0].T)) == (27, True)


def write(root, files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(DRAW.randint(0, 256, (8, 8), np.uint8)).save(root / name)


def omniglot(root):
    classes = [f"{alphabet}/character0{number}" for alphabet in ("Greek", "Latin") for number in (1, 2)]
    write(root / "omniglot-py/images_background", [f"{name}/{n}.png" for name in classes for n in range(10)])
    return classes


def sun397(root):
    write(root / "SUN397", [f"a/{name}/sun_{n}.jpg" for name in ("abbey", "alley") for n in range(20)])
    (root / "SUN397/ClassName.txt").write_text("/a/abbey\n/a/alley\n")
    return ["abbey", "alley"]


def inaturalist(root):
    classes = [f"0000{number}_a_b_c_d_e_f_{name}" for number, name in enumerate(("rufa", "alba"))]
    write(root, [f"2021_{split}/{name}/{n}.jpg" for split in ("train", "valid") for name in classes for n in range(20)])
    return classes


def caltech101(root):
    names = ("BACKGROUND_Google", "ant", "bass")
    write(root / "caltech101/101_ObjectCategories", [f"{c}/image_{n:04}.jpg" for c in names for n in range(1, 21)])
    return ["ant", "bass"]


def imagenette(root):
    names = [f"{split}/{wnid}" for split in ("train", "val") for wnid in ("n01440764", "n02102040")]
    write(root / "imagenette2", [f"{name}/{n}.JPEG" for name in names for n in range(20)])
    return ["tench", "English springer"]


SETS = {"Omniglot": omniglot, "SUN397": sun397, "INaturalist": inaturalist, "Caltech101": caltech101}
SETS["Imagenette"] = imagenette


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_plain_names_and_ignores_the_disks_order(name, tmp_path, cli, monkeypatch):
    classes = SETS[name](root := tmp_path / "data")
    assert train_on(cli, root, f"data.name=torchvision:{name}").classes == classes
    first, listdir, rglob, count = opened(name, root).splits["train"], os.listdir, type(root).rglob, []
    monkeypatch.setattr(os, "listdir", lambda path: listdir(path)[::-1])
    monkeypatch.setattr(type(root), "rglob", lambda *arguments: list(rglob(*arguments))[::-1])
    monkeypatch.setattr(Image, "open", lambda path, open=Image.open, **_: count.append(1) or open(path))
    sources = opened(name, root)
    assert len(count) <= 17 * len(sources.splits)
    second = sources.splits["train"]
    assert np.array_equal(first.labels, second.labels)
    assert all(np.array_equal(first.picture(index), second.picture(index)) for index in range(40))


def test_fer2013s_unlabelled_test_split_is_left_out(tmp_path, cli):
    (folder := tmp_path / "data/fer2013").mkdir(parents=True)
    pixels = [" ".join(map(str, DRAW.randint(0, 256, 48 * 48))) for _ in range(12)]
    (folder / "train.csv").write_text("emotion,pixels\n" + "".join(f"{n % 2},{pixels[n]}\n" for n in range(10)))
    (folder / "test.csv").write_text("\n".join(["pixels", *pixels[10:]]))
    found = train_on(cli, tmp_path / "data", "data.name=torchvision:FER2013")
    assert found.images == {"train": 8, "test": 2}
    assert "The test data is left out" in found.said


def test_pcam_and_lsun_give_their_labels_without_opening_every_image(tmp_path, monkeypatch):
    """Their files need h5py and lmdb, for which these stand in."""
    count = []

    class Images:
        shape = (100,)

        def __len__(self):
            return 100

        def __getitem__(self, index):
            count.append(index)
            return np.zeros((8, 8, 3), np.uint8)

    class Database(Images):
        def __getitem__(self, index):
            return super().__getitem__(index), None

    labels = (np.arange(100) % 2).reshape(-1, 1, 1, 1)
    h5py = SimpleNamespace(File=lambda _: nullcontext({"x": Images(), "y": labels}))
    monkeypatch.setitem(sys.modules, "h5py", h5py)
    monkeypatch.setattr(datasets.PCAM, "_check_exists", lambda _: True)
    monkeypatch.setattr(datasets.lsun, "LSUNClass", lambda **_: Database())
    assert opened("PCAM", tmp_path).splits["test"].labels.tolist() == [0, 1] * 50
    lsun = opened("LSUN", tmp_path)
    assert (lsun.classes[0], np.bincount(lsun.splits["test"].labels).tolist()) == ("bedroom", [100] * 10)
    assert len(count) <= 17 * 5
