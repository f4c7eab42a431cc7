import json
import multiprocessing
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from support import CPU, TINY, assert_same_bits, make_images, metrics
from torch.utils.data import Dataset, get_worker_info
from torchvision.datasets import ImageFolder

import nas
from nas.data.decoding import Decoder
from nas.data.opening import open_data
from nas.data.sources import Unreadable

TWO_CLASSES = {"train/cat": 9, "train/dog": 8, "test/cat": 3, "test/dog": 2}


def opened(root, *changes):
    return open_data(nas.load_config("folder", [f"data.root={root}", *changes]), CPU.device)


def sizes(data):
    return {name: len(split) for name, split in data.splits.items()}


@pytest.mark.parametrize(
    ("size", "stem"),
    [
        ((33, 33), "small"),
        ((30, 30), "small"),
        ((28, 45), "small"),
        ((16, 16), "small"),
        ((64, 64), "medium"),
        ((224, 224), "large"),
        ((3, 5), "small"),
    ],
)
def test_any_size_searches_and_retrains_at_an_odd_width(size, stem, tmp_path, cli):
    root = make_images(tmp_path / "images", TWO_CLASSES, size)
    odd = ["search.channels=9", "search.channel_divisor=3", "model.channels=9", "search.epochs=1", "train.epochs=1"]
    output = cli(
        "run", "folder", *TINY, *odd, "train.auxiliary_weight=0.4", f"data.root={root}", "--out", tmp_path / "run"
    )
    config, result = nas.load_config(tmp_path / "run"), json.loads(output.out)
    assert (config.data.image_size, config.search.stem, config.model.stem) == (size, stem, stem)
    assert config.train.auxiliary_weight > 0
    assert f"{size[0]}×{size[1]}" in output.err
    assert f"{stem} stem" in output.err
    assert "top1" in result
    assert "top5" not in result
    assert [line["steps"] for line in metrics(tmp_path / "run")] == [1, 2]  # no last batch of one image


def test_the_normalisation_and_channels_are_the_datas(tmp_path):
    make_images(tmp_path, TWO_CLASSES)
    pixels = np.stack([np.asarray(Image.open(path)) for path in tmp_path.glob("train/*/*")]).reshape(-1, 3) / 255
    data = opened(tmp_path)[0].data
    assert (data.mean, data.std) == (pytest.approx(pixels.mean(0), abs=1e-3), pytest.approx(pixels.std(0), abs=1e-3))
    for path in tmp_path.glob("*/*/*"):
        Image.open(path).convert("L").resize((300, 600)).save(path)
    data = opened(tmp_path)[0].data
    assert (data.channels, data.image_size, len(data.mean)) == (1, (224, 112), 1)


def test_images_are_read_as_a_person_sees_them(tmp_path):
    seen = np.full((20, 30, 3), 255, np.uint8)
    seen[:10, :10] = 0
    seen[10:, 20:] = 128
    image, exif = Image.fromarray(seen), Image.Exif()
    exif[0x0112] = 6
    clear = np.dstack([np.where(seen == 255, 0, seen), np.where(seen[..., 0] == 255, 0, 255)]).astype(np.uint8)
    image.convert("L").save(tmp_path / "grey.png")
    image.quantize(4).save(tmp_path / "palette.gif")
    image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=100)
    image.resize((600, 400), Image.Resampling.NEAREST).rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=exif)
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(clear).save(tmp_path / "rgba.png")
    Image.fromarray(seen[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for path in tmp_path.iterdir():
        assert np.abs(Decoder((20, 30), 3)(path).permute(1, 2, 0).numpy() - seen.astype(int)).mean() < 4, path.name


def test_mixed_modes_and_sizes_train(tmp_path):
    root = make_images(tmp_path / "images", TWO_CLASSES, suffix=".tiff")
    for number, path in enumerate(sorted(root.glob("*/*/*"))):
        mode = ["RGB", "L", "P", "RGBA", "CMYK"][number % 5]
        Image.open(path).convert(mode).resize((12 + number, 40 - number)).save(path)
    result = nas.train("folder", [*TINY, f"data.root={root}"], genotype="darts_v2", out=tmp_path / "run")
    data = nas.load_config(tmp_path / "run").data
    assert (result["skipped_images"], data.channels, data.image_size[0]) == (0, 3, data.image_size[1])


@pytest.mark.parametrize(
    ("train", "test"), [("train", "val"), ("Train", "VALID"), ("TRAIN", "Validation"), ("train", "Test")]
)
def test_splits_are_found_by_any_usual_name(train, test, tmp_path):
    make_images(tmp_path, {f"{train}/a": 3, f"{train}/b": 3, f"{test}/a": 1, f"{test}/b": 1})
    assert sizes(opened(tmp_path)[1]) == {"train": 6, "test": 2}


def test_with_val_and_test_each_keeps_its_role(tmp_path):
    make_images(tmp_path, TWO_CLASSES | {"val/cat": 1})
    assert sizes(opened(tmp_path)[1]) == {"train": 17, "validation": 1, "test": 5}


def test_class_folders_alone_get_a_seeded_split_and_the_run_says_so(tmp_path, cli):
    root = make_images(tmp_path / "images", {"a": 20, "b": 10})
    data = opened(root)[1]
    assert np.bincount(data.splits["test"].labels).tolist() == [4, 2]
    assert not set(data.splits["test"].indices) & set(data.splits["train"].indices)
    held = [opened(root, change)[1].splits["test"].indices.tolist() for change in ("seed=1", "data.split_seed=1")]
    assert data.splits["test"].indices.tolist() == held[0] != held[1]
    assert (
        "held out"
        in cli("train", "folder", *TINY, f"data.root={root}", "--genotype", "darts_v2", "--out", tmp_path / "run").err
    )
    assert "held out" in (tmp_path / "run" / "data.json").read_text()


def test_a_validation_split_comes_out_of_the_training_images(tmp_path):
    data = open_data(nas.load_config("quickstart", ["data.validation_fraction=0.1"]), CPU.device)[1]
    assert not set(data.splits["validation"].indices) & set(data.splits["train"].indices)
    assert sizes(data)["train"] + sizes(data)["validation"] == 6000
    result = nas.train("quickstart", [*TINY, "data.validation_fraction=0.25"], genotype="darts_v2", out=tmp_path)
    assert [line["val_images"] for line in metrics(tmp_path)] == [10, 10]
    assert result["val_top1"] == metrics(tmp_path)[-1]["val_top1"]


def test_litter_is_ignored_and_odd_names_are_read(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "crème brûlée") for form in ("NFC", "NFD"))
    make_images(
        tmp_path,
        {f"train/{composed}": 2, "train/b/nested": 2, f"test/{decomposed}": 1, "train/b/.ipynb_checkpoints": 1},
    )
    make_images(tmp_path, {"train/b": 1, "train/.ipynb_checkpoints": 1}, suffix=" é.JPG")
    for name in (".DS_Store", "train/.DS_Store", "train/b/._0.png", "train/b/Thumbs.db", "train/b/notes.txt"):
        (tmp_path / name).write_text("litter")
    (tmp_path / "train" / "empty").mkdir()
    (tmp_path / "train" / "b" / "loop").symlink_to(tmp_path / "train" / "b")
    data = opened(tmp_path)[1]
    data.hold_in_memory(["train", "test"])
    assert (data.classes, data.skipped) == (["b", composed], set())
    assert data.splits["train"].labels.tolist() == [0, 0, 0, 1, 1]
    assert data.splits["test"].labels.tolist() == [1]  # although class 0 is missing there


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"train/n01": 2, "train/n02": 2, "val": 3}, "Move each image into a folder named as its class"),
        ({"train/a": 2, "train/b": 2, "test/c": 1}, "training split lacks"),
        ({"train/a": 2, "test/a": 1}, "at least 2"),
        ({".": 4}, "Arrange the images"),
        ({"a": 1, "b": 1}, "No class has images to spare"),
        ({}, "not a folder"),
    ],
)
def test_a_folder_in_the_wrong_shape_is_explained(counts, message, tmp_path, cli):
    root = make_images(tmp_path / "images", counts)
    assert message in cli("run", "folder", f"data.root={root}", "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("memory", [0, 100])
def test_unreadable_images_are_named_counted_and_survived(memory, tmp_path, cli):
    root = make_images(tmp_path / "images", TWO_CLASSES)
    (root / "train/cat/1.png").write_text("not a picture")
    (root / "test/dog/0.png").write_bytes((root / "test/dog/0.png").read_bytes()[:200])
    command = ["train", "folder", *TINY, f"data.root={root}", f"data.memory_mb={memory}", "--genotype", "darts_v2"]
    output = cli(*command, "--out", tmp_path / "run")
    result = json.loads(output.out)
    assert (result["skipped_images"], result["skipped"]) == (2, ["test/dog/0.png", "train/cat/1.png"])
    assert output.err.count("train/cat/1.png") == 1
    assert metrics(tmp_path / "run")[-1]["test_images"] == 4


def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path):
    Image.new("1", (13_000, 12_000)).save(tmp_path / "huge.png")
    with pytest.raises(Unreadable, match="limit"):
        Decoder((8, 8), 3)(tmp_path / "huge.png")


def test_workers_and_memory_change_no_bit(tmp_path):
    root = make_images(tmp_path / "images", TWO_CLASSES)
    ways = {
        "memory": [],
        "here": ["data.memory_mb=0", "runtime.workers=0"],
        "workers": ["data.memory_mb=0", "runtime.workers=2"],
    }
    for name, changes in ways.items():
        nas.run("folder", [*TINY, f"data.root={root}", "train.color_jitter=true", *changes], out=tmp_path / name)
    assert_same_bits(tmp_path / "here", tmp_path / "workers")
    assert_same_bits(tmp_path / "here", tmp_path / "memory")


def test_a_restart_keeps_its_listing_and_follows_moved_data(tmp_path, cli, monkeypatch):
    root = make_images(tmp_path / "images", TWO_CLASSES)
    command = ["train", "folder", *TINY, "--genotype", "darts_v2"]
    cli(*command, f"data.root={root}", "--out", tmp_path / "whole")
    cli(*command, f"data.root={root}", "runtime.pause_after_epochs=1", "--out", tmp_path / "paused")
    moved = make_images(root.rename(tmp_path / "moved"), {"train/added since": 5})
    monkeypatch.setattr("nas.data.opening.read_root", None)
    assert "are missing" in cli(*command, f"data.root={root}", "--out", tmp_path / "paused", status=2).err
    assert "5 image(s) were added" in cli(*command, f"data.root={moved}", "--out", tmp_path / "paused").err
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["train"])


def test_a_tilde_in_a_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(make_images(tmp_path, {"images/a": 3, "images/b": 3})))
    assert opened("~/images")[1].classes == ["a", "b"]


def test_the_imagenet_recipe_searches_and_trains_at_224(tmp_path):
    root = make_images(tmp_path / "images", {"train/n01": 20, "train/n02": 20, "val/n01": 2}, (90, 120), ".JPEG")
    nas.run("pc_darts_circle_imagenet", [*TINY, f"data.root={root}", "train.epochs=1"], out=tmp_path / "run")
    assert [line["steps"] for line in metrics(tmp_path / "run")] == [1, 1, 5]
    assert nas.load_model(tmp_path / "run")(torch.zeros(1, 3, 224, 224)).shape == (1, 2)


class Shades(Dataset):
    classes = ("dark", "light")

    def __init__(self, convert, first=40):
        self.convert, self.first = convert, first

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.convert(np.full((10, 12, 3), self.first + 150 * (index % 2) + index, np.uint8)), index % 2


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        Image.fromarray,
        lambda x: torch.from_numpy(x).permute(2, 0, 1) / 255 + 0.05 * torch.randn(3, 10, 12),
    ],
    ids=["array", "PIL", "random floats"],
)
def test_a_users_datasets_train_and_resume(convert, tmp_path):
    def train(out, *changes):
        settings = [*TINY, "train.epochs=8", "runtime.workers=0", *changes]
        return nas.train(
            "folder", settings, genotype="darts_v2", datasets=(Shades(convert), Shades(convert, 41)), out=tmp_path / out
        )

    assert train("whole")["top1"] == 100
    with pytest.raises(nas.Paused):
        train("paused", "runtime.pause_after_epochs=3")
    train("paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["train"])
    assert json.loads((tmp_path / "whole" / "data.json").read_text())["classes"] == ["dark", "light"]
    assert nas.load_config(tmp_path / "whole").data.image_size == (10, 12)


def test_a_class_may_be_called_train(tmp_path):
    assert opened(make_images(tmp_path, {"bus": 3, "train": 3}))[1].classes == ["bus", "train"]


def test_a_corrupt_file_in_a_users_dataset_is_skipped(tmp_path):
    root = make_images(tmp_path / "images", {"a": 6, "b": 6})
    (root / "a" / "0.png").write_text("not a picture")
    result = nas.train("folder", TINY, genotype="darts_v2", datasets=(ImageFolder(root),), out=tmp_path / "run")
    assert result["skipped"] == ["training item 0"]


def test_an_error_in_a_worker_leaves_no_worker_behind(tmp_path):
    def convert(pixels):
        if get_worker_info():
            raise ZeroDivisionError
        return pixels

    settings = [*TINY, "data.memory_mb=0", "runtime.workers=2"]
    with pytest.raises(ZeroDivisionError) as error:  # kept, with its traceback
        nas.train("folder", settings, genotype="darts_v2", datasets=(Shades(convert),), out=tmp_path)
    assert "worker" in str(error.value)
    assert multiprocessing.active_children() == []
