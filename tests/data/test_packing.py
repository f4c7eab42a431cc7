"""The packed cache: built once, resumable, and shared."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from data_forms import BRIEF, coloured, stripes, train_on, write_npz
from PIL import Image
from support import CPU, NAS, assert_same_bits, make_images

import nas
from nas.common.seeds import uniform_draws
from nas.config import recipe_names
from nas.data import packing
from nas.data.decoding import CROP_DRAWS, Decoder
from nas.data.opening import open_data

COUNTS = {"train/cat": 9, "train/dog": 8, "test/cat": 3, "test/dog": 2}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_SHARD", 4)
    return make_images(tmp_path / "data", COUNTS, (40, 50), ".jpg")


def settings(root, crop="resized"):
    return [
        "data.packed=true",
        f"data.cache={root.parent / 'cache'}",
        "data.memory_mb=0",
        "data.image_size=14",
        f"data.crop={crop}",
    ]


def shards(root):
    return {path: path.stat().st_mtime_ns for path in root.parent.glob("cache/packed/*.v1")}


def test_with_the_pad_crop_packing_changes_no_bit(root, cli):
    packed = train_on(cli, root, *settings(root, "pad"), "runtime.workers=2")
    assert len(shards(root)) == 5
    assert_same_bits(packed.run, train_on(cli, root, *settings(root, "pad"), "data.packed=false").run, ["train"])


def test_a_packed_photograph_gives_nearly_the_crop_of_its_file(tmp_path):
    rows, columns = np.mgrid[:600, :900]
    pixels, exif = np.dstack([rows / 2.4, columns / 3.6, (rows + columns) / 6]).astype(np.uint8), Image.Exif()
    exif[0x0112] = 6
    root = make_images(tmp_path / "data", {"train/b": 1, "test/b": 1, "train/a": 0})
    Image.fromarray(pixels).save(root / "train/a/turned.jpg", exif=exif)
    config = nas.load_config("folder", [f"data.root={root}", *settings(root), "data.image_size=224"])
    data = open_data(config, CPU.device)[1]
    data.hold_in_memory(["train"])
    packed, decode = data.splits["train"].source.picture(0), Decoder.of(data.config)
    assert packed.shape == (3, 384, 256)
    for draws in uniform_draws(0, np.arange(5), CROP_DRAWS):
        assert (decode(packed, draws).float() - decode(root / "train/a/turned.jpg", draws)).abs().mean() < 1.5


def test_the_cache_is_built_once_resumes_and_follows_the_files(root, cli, monkeypatch):
    whole, built = train_on(cli, root, *settings(root)), shards(root)
    lost, cut, *kept = built
    lost.rename(lost.with_suffix(".partial"))
    cut.write_bytes(cut.read_bytes()[:-9])
    assert_same_bits(whole.run, train_on(cli, root, *settings(root)).run, ["train"])
    assert [path for path, time in shards(root).items() if time == built[path]] == [
        p for p in shards(root) if p in kept
    ]

    (root / "train/cat/0.jpg").write_text("no longer a picture")
    assert train_on(cli, root, *settings(root)).result["skipped"] == ["train/cat/0.jpg"]
    assert len(shards(root)) == 6


def test_a_cache_that_is_cleared_during_a_run_changes_nothing(root):
    data = open_data(nas.load_config("folder", [f"data.root={root}", *settings(root)]), CPU.device)[1]
    data.hold_in_memory(["train"])
    before = data.splits["train"].source.picture(5)
    for path in shards(root):
        path.unlink()
    assert data.splits["train"].source.picture(5).equal(before)


def test_a_cache_that_cannot_be_written_is_explained(root, cli):
    (root.parent / "cache").write_text("a file")
    assert "data.cache" in train_on(cli, root, *settings(root), status=2).said


def test_the_imagenet_recipes_pack_where_they_can():
    recipes = [nas.load_config(name).data for name in recipe_names()]
    assert {(data.name == "imagenet", data.packed) for data in recipes} == {(True, "auto"), (False, False)}


def test_auto_packs_unless_the_disk_is_full_and_the_run_keeps_its_choice(root, cli, monkeypatch):
    auto, usage = [*settings(root), "data.packed=auto"], shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    unpacked = train_on(cli, root, *auto)
    assert unpacked.data.packed is False and "not packed" in unpacked.said and not shards(root)
    assert "data.cache" in train_on(cli, root, *settings(root), status=2).said

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert train_on(cli, root, *auto, out=unpacked.run).data.packed is False
    assert train_on(cli, root, *auto).data.packed is True and len(shards(root)) == 5

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert train_on(cli, root, *auto).data.packed is True  # what is built needs no room


def test_packing_is_obeyed_or_refused(root, tmp_path, cli):
    small = [*settings(root, "pad"), "data.memory_mb=100"]
    assert train_on(cli, root, *small, "data.packed=auto").data.packed is False and not shards(root)
    assert train_on(cli, root, *small).data.packed is True and shards(root)
    values, labels = stripes(12)
    arrays = write_npz(tmp_path / "arrays", {"train": (coloured(values), labels)})
    assert "can be packed" in train_on(cli, arrays, *settings(root), status=2).said
    assert train_on(cli, arrays, *settings(root), "data.packed=auto").data.packed is False


@pytest.mark.slow
def test_runs_and_ranks_that_share_a_cache_agree(tmp_path):
    root = make_images(tmp_path / "data", {"a": 1400, "b": 1400}, (20, 20), ".jpg")
    command = [*NAS, "train", "folder", *BRIEF, "train.batch_size=256", f"data.root={root}", *settings(root)]
    runs = [subprocess.Popen([*command, "runtime.ranks=2", "--out", tmp_path / name]) for name in "xy"]
    assert [run.wait(200) for run in runs] == [0, 0]
    assert_same_bits(tmp_path / "x", tmp_path / "y", ["train"])
    assert len(shards(root)) == 3


def test_bench_times_the_loader(root, cli):
    result = json.loads(cli("bench", "loading", f"data.root={root}", "data.image_size=16", "--steps", 1, "--json").out)
    loading = result["loading"]
    assert (result["cases"], loading["photographs"]) == ([], 22)
    assert loading["speedup"] == loading["packed_per_second"] / loading["files_per_second"]
    assert "packed/s" in cli("bench", "loading", "data.image_size=16", "--steps", 1).out
