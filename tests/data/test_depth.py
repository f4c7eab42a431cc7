"""Images keep their depth, their pages and their bands."""

import json
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from data_forms import LEARN, save_image, stripes, train_on, write_folders
from PIL import Image, ImageOps
from support import CPU, ROOT

import nas
from nas.data.augmentation import DRAWS
from nas.data.decoding import Decoder
from nas.data.opening import open_data

SPLITS = {"train": stripes(48), "test": stripes(12, 1)}


def converted(convert):
    return {name: ([convert(image) for image in images], labels) for name, (images, labels) in SPLITS.items()}


def spanning(low, high, dtype):
    return lambda values: (low + values * (high - low)).round(0 if np.dtype(dtype).kind != "f" else 9).astype(dtype)


def save_png(path, pixels):
    path.write_bytes(imagecodecs.png_encode(pixels))


def save_ppm(path, pixels):
    path.write_bytes(b"P6 12 12 4095\n" + pixels.astype(">u2").tobytes())


def save_jp2(path, pixels):
    path.write_bytes(imagecodecs.jpeg2k_encode(pixels, level=0))


DEEP = {
    "12 bits": (512, 4048, np.uint16, 1, ".png", save_image),
    "thermal": (29990, 30060, np.uint16, 1, ".png", save_image),
    "signed": (-744, 1024, np.int32, 1, ".tif", save_image),
    "kelvin": (290, 301, np.float32, 1, ".tif", save_image),
    "tiny floats": (1e-4, 3e-4, np.float64, 1, ".tif", tifffile.imwrite),
    "huge": (4 * 10**9, 4 * 10**9 + 500, np.uint32, 1, ".tif", tifffile.imwrite),
    "colour PNG": (512, 4048, np.uint16, 3, ".png", save_png),
    "colour TIFF": (512, 4048, np.uint16, 3, ".tiff", tifffile.imwrite),
    "colour PPM": (512, 4048, np.uint16, 3, ".ppm", save_ppm),
    "colour JPEG 2000": (512, 4048, np.uint16, 3, ".jp2", save_jp2),
    "NumPy": (-5, 900, np.int16, 1, ".npy", np.save),
}


def deep_folders(root, form):
    low, high, dtype, channels, suffix, save = DEEP[form]
    return write_folders(
        root, converted(lambda x: spanning(low, high, dtype)(np.dstack([x] * channels).squeeze())), suffix, save
    )


@pytest.mark.parametrize("form", DEEP)
def test_one_range_for_the_data_set_keeps_every_level(form, tmp_path, cli):
    found = train_on(cli, deep_folders(tmp_path / "data", form))
    low, high, dtype, channels, *_ = DEEP[form]
    assert (found.data.range, found.data.channels) == (pytest.approx((low, high)), channels)
    assert f"{low:.10g} to {high:.10g}" in found.said
    data = open_data(nas.load_config(found.run), CPU.device)[1]
    data.hold_in_memory(["test"])
    step = 1e-5 if np.dtype(dtype).kind == "f" else 0.51 / (high - low)
    assert np.abs(data.splits["test"].source.images[:, 0].numpy() - SPLITS["test"][0]).max() < step


@pytest.mark.parametrize("form", ["12 bits", "thermal", "signed", "kelvin"])
def test_deep_images_are_learnt_as_well_as_the_same_pattern_in_bytes(form, tmp_path, cli):
    plain = train_on(cli, write_folders(tmp_path / "bytes", converted(spanning(0, 255, np.uint8))), *LEARN)
    assert train_on(cli, deep_folders(tmp_path / "deep", form), *LEARN).result["top1"] == plain.result["top1"] == 100


def test_images_that_differ_only_in_brightness_stay_different(tmp_path, cli):
    def warmed(images, labels):
        return (30000 + 20 * labels[:, None, None] + 10 * images[:1]).astype(np.uint16), labels

    root = write_folders(tmp_path / "data", {name: warmed(*split) for name, split in SPLITS.items()})
    assert train_on(cli, root, *LEARN).result["top1"] == 100


def test_a_few_16_bit_pictures_among_8_bit_ones_share_their_scale(tmp_path, cli):
    root = write_folders(tmp_path / "data", converted(spanning(0, 255, np.uint8)))
    plain = train_on(cli, root)
    for path in root.glob("*/down/*"):
        save_image(path, np.asarray(Image.open(path)).astype(np.uint16) * 257)
    mixed = train_on(cli, root)
    assert (mixed.data.range, mixed.data.mean, mixed.data.std) == ((0, 65535), plain.data.mean, plain.data.std)


def test_a_picture_of_another_depth_is_refused_or_remarked_on(tmp_path, cli):
    deep = deep_folders(tmp_path / "deep", "thermal")
    plain = write_folders(tmp_path / "bytes", converted(spanning(0, 255, np.uint8)))
    deep_run, plain_run = train_on(cli, deep).run, train_on(cli, plain).run
    assert "29990 to 30060" in cli("predict", deep_run, plain / "test/down/004.png", status=2).err
    assert "29990 to 30060" in cli("evaluate", deep_run, "--data", plain, status=2).err
    assert "squeezed to 8" in cli("predict", plain_run, deep / "test/down/004.png").err
    assert "unlike the training" in cli("evaluate", deep_run, "--data", deep_folders(tmp_path / "ct", "signed")).err


def test_an_image_with_nan_is_named(tmp_path, cli):
    root = deep_folders(tmp_path / "data", "kelvin")
    save_image(root / "train/down/020.tif", np.full((12, 12), np.nan, np.float32))
    assert train_on(cli, root).result["skipped"] == ["train/down/020.tif"]


def test_the_margin_of_a_shifted_image_stays_near_its_values():
    images = 300 + torch.rand(8, 1, 8, 8)
    config = nas.load_config("folder", {"data.name": "custom", "data.padding": 4})
    data = open_data(config, CPU.device, datasets=((images, torch.arange(8) % 2),))[1]
    assert data.augmentation()(images, np.zeros((8, DRAWS))).min() == pytest.approx(-4, abs=0.01)


def save_pages(path, pages):
    first, *others = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=others)


def on_the_last_page(count, dtype):
    noise = np.random.RandomState(0).rand(count - 1, 12, 12)
    return converted(lambda image: spanning(0, 250, dtype)(np.concatenate([noise, image[None]])))


@pytest.mark.parametrize(
    ("count", "dtype", "save"),
    [
        (2, np.uint8, save_pages),
        (3, np.uint16, save_pages),
        (5, np.uint8, lambda path, x: tifffile.imwrite(path, x, photometric="minisblack", planarconfig="separate")),
        (6, np.float32, lambda path, x: tifffile.imwrite(path, x.transpose(1, 2, 0), planarconfig="contig")),
        (7, np.uint16, lambda path, x: tifffile.imwrite(path, x.transpose(1, 2, 0))),
    ],
)
def test_pages_and_bands_are_read_as_channels(count, dtype, save, tmp_path, cli):
    root = write_folders(tmp_path / "data", on_the_last_page(count, dtype), ".tif", save)
    found = train_on(cli, root, *LEARN, "train.epochs=25")
    assert (found.data.channels, found.data.image_size, found.result["top1"]) == (count, (12, 12), 100)
    assert f"as its {count} channels" in found.said


@pytest.mark.parametrize(
    ("suffix", "changes"), [(".gif", []), (".png", []), (".webp", []), (".tif", ["data.pages=first"])]
)
def test_a_run_that_reads_only_the_first_frame_says_so(suffix, changes, tmp_path, cli):
    root = write_folders(tmp_path / "data", on_the_last_page(2, np.uint8), suffix, lambda p, x: save_pages(p, x[::-1]))
    assert train_on(cli, root, *changes).said.count("only the first is read") == 1


def test_one_stack_among_plain_pictures_is_not_passed_over_in_silence(tmp_path, cli):
    root = write_folders(tmp_path / "data", converted(spanning(0, 255, np.uint16)), ".tif")
    save_pages(root / "test/down/004.tif", np.zeros((3, 12, 12), np.uint16))
    assert "test/down/004.tif has several pages" in train_on(cli, root).said


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_a_plain_one_is(orientation, tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(4, 6)
    plain = Image.fromarray(pixels)
    plain.getexif()[274] = orientation
    seen = np.asarray(ImageOps.exif_transpose(plain))
    tifffile.imwrite(tmp_path / "deep.tif", pixels.astype(np.uint16), extratags=[(274, "H", 1, orientation)])
    assert np.allclose(Decoder(seen.shape, 1, range=(0, 100))(tmp_path / "deep.tif")[0] * 100, seen)


RELEASED = ROOT / "tests" / "stored_images" / "version1"


@pytest.mark.parametrize("name", ["16_bits", "floats", "pages"])
def test_a_run_stored_by_the_release_still_gives_its_score(name, tmp_path, cli):
    run, root = shutil.copytree(RELEASED / name / "run", tmp_path / "run"), RELEASED / name / "images"
    expected = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    for scores in (nas.evaluate(run, [f"data.root={root}"]), nas.evaluate(run, data=root)):
        assert (scores["top1"], scores["loss"]) == (
            expected["test_top1"],
            pytest.approx(expected["test_loss"], rel=1e-4),
        )
    assert cli("train", run / "config.yaml", f"data.root={root}", "--out", run).out


@pytest.mark.parametrize("axis", [0, -1])
def test_the_fourth_band_of_a_deep_array_is_no_alpha(axis, tmp_path, cli):
    splits = converted(lambda values: (np.stack([values * 0] * 3 + [values], axis) * 4000).astype(np.uint16))

    def save(path, pixels):  # what tifffile chooses by itself
        tifffile.imwrite(path, pixels, photometric="rgb", planarconfig="contig" if axis else "separate")

    found = train_on(cli, write_folders(tmp_path / "data", splits, ".tif", save))
    assert (found.data.channels, found.data.range) == (4, (0, 4000))
    assert found.data.mean == pytest.approx([0, 0, 0, 0.5], abs=0.02)


@pytest.mark.parametrize(
    ("mark", "dtype"), [(-9999, np.float32), (np.finfo(np.float32).min, np.float32), (-32768, np.int16)]
)
def test_a_mark_for_missing_data_does_not_flatten_the_values(mark, dtype, tmp_path, cli):
    splits = converted(lambda values: np.where(values < 0.02, mark, 290 + 20 * values).astype(dtype))
    root = write_folders(tmp_path / "data", splits, ".tif", tifffile.imwrite)
    tifffile.imwrite(blank := root / "train/plain/blank.tif", np.full((12, 12), mark, dtype))
    found = train_on(cli, root, *LEARN)
    assert found.data.range == pytest.approx((290, 310), abs=1) and "Marks for missing values" in found.said
    assert found.result["top1"] == 100 and not Decoder.of(found.data)(blank).any()


def test_stacks_of_several_depths_are_asked_about(tmp_path, cli):
    def save(path, pages):
        save_pages(path, pages[::-1][: 2 + int(path.stem) % 3])

    root = write_folders(tmp_path / "data", on_the_last_page(4, np.uint8), ".tif", save)
    assert "data.pages=first" in train_on(cli, root, status=2).said
    assert train_on(cli, root, "data.pages=first").data.channels == 1
