"""Under the defaults, neither a flip nor a crop takes away what tells the classes apart."""

import string
import struct
from pathlib import Path
from random import Random

import matplotlib
import numpy as np
import pytest
from data_forms import LEARN, train_on
from PIL import Image, ImageDraw, ImageFont
from support import CPU, assert_same_bits, make_images

import nas
from nas.data.opening import open_data

SHIPPED = Path(matplotlib.get_data_path())
PHOTOGRAPH = Image.open(SHIPPED / "sample_data" / "grace_hopper.jpg")


def scenery(draw):
    """A piece of a photograph, turned any way."""
    side = draw.randint(60, 200)
    left, top = draw.randrange(512 - side), draw.randrange(600 - side)
    piece = PHOTOGRAPH.resize((24, 24), box=(left, top, left + side, top + side))
    return piece.transpose(draw.choice(list(Image.Transpose)))


def sign(text):
    def picture(draw):
        ink, paper = draw.sample([(250, 240, draw.randrange(256)), (draw.randrange(90), 0, 40)], 2)
        font = ImageFont.truetype(SHIPPED / "fonts/ttf/DejaVuSans-Bold.ttf", draw.randint(15, 20))
        image = Image.new("RGB", (24, 24), paper)
        ImageDraw.Draw(image).text((draw.randint(9, 15), draw.randint(10, 14)), text, ink, font, "mm")
        return image.rotate(draw.uniform(-10, 10), Image.Resampling.BILINEAR, fillcolor=paper)

    return picture


def write(root, painters, count):
    draw = Random(0)
    for label, paint in enumerate(painters):
        (root / str(label)).mkdir(parents=True)
        for number in range(count):
            paint(draw).save(root / str(label) / f"{number}.png")
    return root


@pytest.mark.parametrize(
    ("painters", "count", "flip", "reason"),
    [
        ([scenery] * 3, 40, True, "where chance gives 50%"),
        ([sign(text) for text in "23457"], 15, False, "could be told"),
        ([sign(text) for text in "bdpq"], 25, False, "could be told"),
        ([sign(text) for text in "←↑→↓"], 15, False, "could be told"),
        ([*[scenery] * 20, sign("←"), sign("→")], 20, False, "could be told"),
        ([scenery] * 2, 10, False, "too few"),
        ([scenery] * 50, 5, True, "where chance gives 50%"),
        ([sign(text) for text in string.ascii_letters], 5, False, "could be told"),
    ],
    ids=["photographs", "digits", "letters", "arrows", "two arrows", "few", "few of each", "few of each letter"],
)
def test_images_are_mirrored_only_where_that_is_harmless(painters, count, flip, reason, tmp_path, cli):
    found = train_on(cli, write(tmp_path / "data", painters, count), "train.batch_size=128")
    assert found.data.flip is flip
    assert f"(data.flip={str(flip).lower()})" in found.said and reason in found.said


def test_arrows_are_learnt_and_the_key_is_obeyed(tmp_path, cli):
    root = write(tmp_path / "data", [sign("◀"), sign("▶")], 80)
    auto, off, on = (train_on(cli, root, *LEARN, *own) for own in ([], ["data.flip=false"], ["data.flip=true"]))
    assert_same_bits(auto.run, off.run, ["train"])
    assert auto.result["top1"] > 90 > 75 > on.result["top1"]


def test_torchvisions_digits_are_never_mirrored(tmp_path, cli):
    (raw := tmp_path / "data/MNIST/raw").mkdir(parents=True)
    for seed, split in enumerate(("train", "t10k")):
        pixels = np.random.RandomState(seed).bytes(60 * 28 * 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 60, 28, 28) + pixels)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 60) + bytes(range(10)) * 6)
    assert train_on(cli, tmp_path / "data", "data.name=torchvision:MNIST").data.flip is False


def test_memory_does_not_choose_the_crop_and_a_picture_is_scored_whole(tmp_path, cli):
    root = make_images(tmp_path / "data", {"a": 5, "b": 5}, (130, 200))
    runs = [train_on(cli, root, "model.width=0.25", f"data.memory_mb={memory}") for memory in (0, 100)]
    assert [found.data.crop for found in runs] == ["pad", "pad"]
    assert_same_bits(runs[0].run, runs[1].run, ["train"])
    plain = np.array(Image.open(root / "a/0.png"))
    marked = plain.copy()
    marked[:, :8] = 255
    first, second = nas.predict(runs[0].run, [plain, marked])
    assert first["classes"] != second["classes"]


def test_a_set_whose_pictures_are_all_alike_is_refused(tmp_path, cli):
    root = write(tmp_path / "data", [lambda draw: Image.new("RGB", (draw.randint(8, 99), 20), "white")] * 2, 10)
    assert "alike" in train_on(cli, root, status=2).said


@pytest.mark.parametrize(
    ("classes", "arrows", "reason"), [(100, 15, "told"), (3, 3, "too few"), (310, 25, "told"), (310, 1, "chance")]
)
def test_only_a_class_with_hardly_any_images_is_passed_over_in_choosing_to_mirror(classes, arrows, reason):
    halves = np.random.RandomState(0).randint(0, 256, (classes * 21, 8, 4), np.uint8)
    left = np.random.RandomState(1).randint(0, 50, (2 * arrows, 8, 8), np.uint8)
    left[:, 2:6, :3] = 255
    images = np.concatenate([np.dstack([halves, halves[..., ::-1]]), left[:arrows], left[arrows:, :, ::-1]])
    labels = np.repeat(range(classes + 2), [21] * classes + [arrows] * 2)
    config, data = open_data(
        nas.load_config("folder", ["data.test_fraction=0.05"]), CPU.device, datasets=(images, labels)
    )
    assert config.data.flip is (reason == "chance") and reason in data.notes.understood[-1]
