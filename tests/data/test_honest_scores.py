"""No image, copy or group is on both sides of a split, and a run knows when its data has changed."""

import json
import os
import shutil
import zlib

import numpy as np
import pytest
import torch
from data_forms import (
    BRIEF,
    coloured,
    stripes,
    tar_folders,
    train_on,
    write_folders,
    write_npz,
    write_parquet,
    write_table,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from support import CPU, TINY, assert_same_bits, make_images, metrics

import nas
from nas.data import digests
from nas.data.opening import open_data
from nas.data.sources import ArraySource
from nas.data.splits import Split

FORMS = [write_folders, write_table, write_npz, write_parquet, tar_folders]
IMAGES, LABELS = coloured(stripes(30)[0]), stripes(30)[1]
THRICE = np.tile(IMAGES, (3, 1, 1, 1)), np.tile(LABELS, 3)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("nas.data.blobs.cache_folder", lambda: tmp_path / "cache")


def sides(config, datasets=None, of=lambda image: image.numpy().tobytes()):
    """What the test split, the validation split and the search's two halves hold."""
    data = open_data(config, CPU.device, datasets=datasets)[1]
    data.hold_in_memory(list(data.splits))
    splits = [data.splits["test"], data.splits["validation"], *data.splits["train"].halves(0.5, 0.5, 0)]
    return [{of(split.source.images[index]) for index in split.indices} for split in splits]


def assert_apart(found):
    assert all(found) and len(set().union(*found)) == sum(map(len, found))


def write_lesions(root, column="lesion_id"):
    """Four photographs of each of 30 lesions. An image's first pixel is its lesion's number."""
    (root / "images").mkdir(parents=True)
    lines = [f"{column},image_id,dx,sex"]
    for number in range(120):
        lesion, pixels = number // 4, np.random.RandomState(number).randint(0, 256, (8, 8), np.uint8)
        pixels[0, 0] = lesion
        Image.fromarray(pixels).save(root / "images" / f"{number}.png")
        lines.append(f"L{lesion},{number},{'ab'[lesion % 2]},{'fm'[lesion % 3 % 2]}")
    (root / "metadata.csv").write_text("\n".join(lines))
    return root


@pytest.mark.parametrize("changes", [[], ["data.limit=60"], ["data.split_seed=3"]])
def test_a_group_stays_on_one_side_of_every_split(changes, tmp_path, cli):
    found = train_on(cli, write_lesions(tmp_path / "data"), "data.validation_fraction=0.2", *changes)
    assert found.data.group_column == "lesion_id" and "'lesion_id' names 30 groups" in found.said
    assert found.counts["test"] == [12, 12]
    assert_apart(sides(nas.load_config(found.run), of=lambda image: int(image[0, 0, 0])))
    assert nas.evaluate(found.run)["loss"] == pytest.approx(metrics(found.run)[-1]["test_loss"])


@pytest.mark.parametrize(
    ("name", "changes"), [("patient_", []), ("subject_b", []), ("x", ["data.group_column=folder"])]
)
def test_inner_folders_are_groups(name, changes, tmp_path):
    for path in list((write_lesions(tmp_path / "flat") / "images").iterdir()):
        lesion = int(path.stem) // 4
        os.renames(path, tmp_path / "data" / "ab"[lesion % 2] / f"{name}{lesion}" / path.name)
    config = nas.load_config("folder", [f"data.root={tmp_path / 'data'}", "data.validation_fraction=0.2", *changes])
    for own in (config, open_data(config, CPU.device)[0]):
        assert_apart(sides(own, of=lambda image: int(image[0, 0, 0])))


def test_the_column_of_groups_is_obeyed_or_refused(tmp_path, cli):
    root = write_lesions(tmp_path / "data", "thing")
    assert train_on(cli, root, "data.label_column=dx").data.group_column is False
    named = train_on(cli, root, "data.label_column=dx", "data.group_column=thing", "data.validation_fraction=0.2")
    assert_apart(sides(nas.load_config(named.run), of=lambda image: int(image[0, 0, 0])))
    folders = make_images(tmp_path / "folders", {"a": 5, "b": 5})
    assert "data.group_column" in train_on(cli, folders, "data.group_column=patient", status=2).said


def test_training_gives_up_the_groups_of_the_users_test_split_or_asks(tmp_path, cli):
    table = write_lesions(root := tmp_path / "data") / "metadata.csv"
    header, *rows = table.read_text().splitlines()

    def hold_out(chosen):
        marked = [f"{row},{'test' if number in chosen else 'train'}" for number, row in enumerate(rows)]
        table.write_text("\n".join([f"{header},split", *marked]))

    hold_out(range(10))  # two lesions, and half of a third
    found = train_on(cli, root)
    assert found.images == {"train": 108, "test": 10} and "2 of the 110 train images share" in found.said
    hold_out(range(0, 120, 4))
    assert "data.group_column=false" in train_on(cli, root, status=2).said
    assert train_on(cli, root, "data.group_column=false").images == {"train": 90, "test": 30}
    assert train_on(cli, root, "data.split_column=false").images == {"train": 96, "test": 24}


def test_a_search_and_its_trials_see_no_group_on_both_sides(tmp_path):
    seen = []

    def spy(self, *arguments):
        seen.append(
            [{int(self.source.images[row, 0, 0, 0]) for row in half.indices} for half in halves(self, *arguments)]
        )
        return halves(self, *arguments)

    halves, root = Split.halves, write_lesions(tmp_path / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Split, "halves", spy)
        settings = [*TINY, "data.limit=null", "search.epochs=1", "search.trials=1", "search.trial_epochs=1"]
        nas.search("folder", [*settings, "search.batch_size=48", f"data.root={root}"], out=tmp_path / "run")
    assert len(seen) >= 2 and all(own == seen[0] for own in seen)
    assert_apart(seen[0])


@given(
    rows=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=2, max_size=60),
    fraction=st.sampled_from([0.1, 0.2, 0.5, 0.9]),
)
def test_groups_of_mixed_classes_stay_whole_and_every_class_is_trained_on(rows, fraction):
    labels, groups = np.array(rows).T
    split = Split.whole(ArraySource(torch.empty(0), labels), groups)
    rest, held = split.hold_out(fraction, 0)
    assert len(rest) + len(held) == len(split) and set(rest.labels) == set(labels)
    assert not set(groups[rest.indices]) & set(groups[held.indices])
    try:
        first, second = split.halves(fraction, 1 - fraction, 0)
    except nas.InputError:
        assume(False)
    assert set(first.labels) == set(labels) and not set(groups[first.indices]) & set(groups[second.indices])


def test_a_huge_group_is_not_the_one_that_is_held_out():
    groups = np.r_[np.zeros(80, int), np.arange(1, 21)]
    split = Split.whole(ArraySource(torch.empty(0), np.zeros(100, int)), groups)
    assert {len(split.hold_out(0.1, seed)[1]) for seed in range(40)} == {10}


def test_copies_from_python_stay_on_one_side():
    assert_apart(sides(nas.load_config("folder", ["data.validation_fraction=0.2"]), THRICE))


@pytest.mark.parametrize("form", FORMS)
def test_copies_stay_on_one_side_in_every_form(form, tmp_path, cli):
    found = train_on(cli, form(tmp_path / "data", {"train": THRICE}), "data.validation_fraction=0.2")
    assert "60 image(s) are copies" in found.said and found.counts["test"] == [6, 6, 6]
    assert_apart(sides(nas.load_config(found.run)))


def test_copies_tie_their_groups_together(tmp_path):
    root = write_lesions(tmp_path / "data")
    for lesion in range(0, 28, 4):
        shutil.copy(root / f"images/{4 * lesion}.png", root / f"images/{4 * lesion + 8}.png")
    for seed in range(4):
        config = nas.load_config(
            "folder", [f"data.root={root}", "data.validation_fraction=0.2", f"data.split_seed={seed}"]
        )
        assert_apart(sides(config, of=lambda image: int(image[0, 0, 0])))


@pytest.mark.parametrize("form", FORMS)
def test_training_drops_its_copies_of_the_users_held_out_images(form, tmp_path, cli):
    parts = {"train": slice(0, 30, 1), "val": slice(0, 30, 5), "test": slice(0, 30, 10)}
    found = train_on(cli, form(tmp_path / "data", {name: (IMAGES[own], LABELS[own]) for name, own in parts.items()}))
    assert found.images == {"train": 24, "validation": 3, "test": 3}
    assert "Left out 6 train image(s)" in found.said and "Left out 3 validation image(s)" in found.said


def test_a_test_split_that_is_the_training_split_is_refused(tmp_path):
    with pytest.raises(nas.InputError, match="Every train image is a copy"):
        nas.train("folder", BRIEF, datasets=((IMAGES, LABELS), (IMAGES, LABELS)), out=tmp_path)


def test_a_named_benchmark_keeps_its_copies(tmp_path, cli):
    root = write_folders(tmp_path / "data", {"train": (IMAGES, LABELS), "val": (IMAGES[::5], LABELS[::5])})
    assert train_on(cli, root, "data.name=imagenet", "data.image_size=12").images == {"train": 30, "test": 6}


def test_files_that_are_read_in_part_are_copies_only_if_they_are_whole(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(digests, "_READ_BYTES", 0)
    monkeypatch.setattr(digests, "_LEAST_BYTES", 64)
    images = np.zeros((30, 12, 12, 3), np.uint8)
    images[:, 6, 3, 0] = np.r_[np.arange(29), 28]
    found = train_on(cli, root := write_folders(tmp_path / "data", {"train": (images, LABELS)}, ".bmp"))
    assert "1 image(s) are copies" in found.said
    assert "changed" not in cli("evaluate", found.run, f"data.root={shutil.copytree(root, tmp_path / 'copy')}").err


def paused(cli, root):
    command = ["train", "folder", *BRIEF, "train.epochs=2", f"data.root={root}", "--out", root.parent.parent / "run"]
    cli(*command, "runtime.pause_after_epochs=1")
    return command


def rewritten(form, folder, images, labels):
    shutil.rmtree(folder, ignore_errors=True)
    return form(folder, {"train": (images, labels)})


@pytest.mark.parametrize("form", FORMS)
def test_other_pixels_or_another_order_are_refused_and_a_mere_copy_is_not(form, tmp_path, cli):
    folder = tmp_path / "within" / "data"
    command = paused(cli, rewritten(form, folder, IMAGES, LABELS))
    within_classes = np.arange(30).reshape(3, 10)[:, ::-1].flatten()
    for images, message in ((IMAGES[within_classes], "each other's places"), (255 - IMAGES, "other content")):
        rewritten(form, folder, images, LABELS)
        assert message in cli(*command, status=2).err
    rewritten(form, folder, IMAGES, LABELS)
    assert "changed" not in cli(*command).err
    rewritten(form, folder, IMAGES[within_classes], LABELS)
    assert "The data has changed" in cli("evaluate", command[-1], status=2).err


@pytest.mark.parametrize("form", [write_npz, write_parquet])
def test_other_labels_or_rows_are_refused(form, tmp_path, cli):
    command = paused(cli, rewritten(form, folder := tmp_path / "within" / "data", IMAGES, LABELS))
    for rows, message in ((slice(None, None, -1), "another order"), (slice(1, None), "now has 29")):
        rewritten(form, folder, IMAGES[rows], LABELS[rows])
        assert message in cli(*command, status=2).err


def test_changed_data_from_python_is_refused(tmp_path):
    with pytest.raises(nas.Paused):
        nas.train(
            "folder",
            [*BRIEF, "train.epochs=2", "runtime.pause_after_epochs=1"],
            datasets=(IMAGES, LABELS),
            out=tmp_path,
        )
    with pytest.raises(nas.InputError, match="The data has changed"):
        nas.train("folder", [*BRIEF, "train.epochs=2"], datasets=(255 - IMAGES, LABELS), out=tmp_path)


def test_corrected_labels_and_a_few_retouched_images_are_named(tmp_path, cli):
    root = write_lesions(tmp_path / "data")
    run = train_on(cli, root).run
    (table := root / "metadata.csv").write_text(table.read_text().replace("L3,12,b", "L3,12,a"))
    assert "1 image(s) (images/12.png) have other labels" in cli("evaluate", run).err
    before = (image := root / "images/7.png").stat()
    Image.new("L", (8, 8)).save(image)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "1 image(s) (images/7.png) have other content" in cli("evaluate", run).err


def test_scoring_the_images_that_a_run_trained_on_leaves_them_out(tmp_path, cli):
    found = train_on(cli, root := write_folders(tmp_path / "data", {"train": (IMAGES, LABELS)}))
    assert "trained on 24 of these 30 images" in cli("evaluate", found.run, "--data", root / "train").err
    result = nas.evaluate(found.run, data=root)
    assert (result["images"], result["trained_images"]) == (6, 24)
    assert result["loss"] == pytest.approx(nas.evaluate(found.run)["loss"])
    test = open_data(nas.load_config(found.run), CPU.device)[1].splits["test"]
    for index in test.indices:
        (root / test.source.name(index)).unlink()
    assert "trained on all 24" in cli("evaluate", found.run, "--data", root, status=2).err


@pytest.mark.parametrize("form", ["table", "beside", "folders", "npz", "python"])
def test_other_images_of_a_trained_group_are_not_scored(form, tmp_path, cli):
    def images_of(patients, name):
        """Two of each patient, unlike any others."""
        root, ids = tmp_path / name, [f"patient_{number}" for number in patients for _ in range(2)]
        images = np.random.RandomState(zlib.crc32(name.encode())).randint(0, 256, (len(ids), 8, 8), np.uint8)
        rows = list(zip(images, ["ab"[int(patient[-1]) % 2] for patient in ids], ids, strict=True))
        if form == "python":
            return {"datasets": [dict(zip(("image", "label", "patient_id"), row, strict=True)) for row in rows]}
        root.mkdir()
        if form == "npz":
            np.savez(root / "all.npz", images=images, labels=[row[1] for row in rows], patient_id=ids)
            return {"data": root}
        for number, (image, label, patient) in enumerate(rows):
            folder = root / {"table": "", "beside": label, "folders": f"{label}/{patient}"}[form]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.png")
        if form != "folders":
            lines = [f"{number}.png,{label},{patient}" for number, (_, label, patient) in enumerate(rows)]
            (root / "labels.csv").write_text("\n".join(["file,label,patient_id", *lines]))
        return {"data": root}

    own, run = images_of(range(10), "own"), tmp_path / "run"
    root = [f"data.root={own.pop('data')}"] if "data" in own else []
    nas.train("folder", [*BRIEF, *root], out=run, **own)
    later = images_of(range(13), "later")
    result = nas.evaluate(run, **later)
    assert (result["images"], result["trained_images"]) == (2 * (2 + 3), 2 * 8)
    assert nas.evaluate(run, ["data.group_column=false"], **later)["images"] == 26
    with pytest.raises(nas.InputError, match="only for other images"):
        nas.evaluate(run, ["data.group_column=false"], **own)


def test_a_studys_later_trials_split_the_images_that_it_began_with(tmp_path, cli):
    root = make_images(tmp_path / "data", {"a": 10, "b": 10})
    command = ["study", "folder", *BRIEF, "study.seeds=2", "study.baseline=false", f"data.root={root}"]
    cli(*command, "runtime.pause_after_epochs=1", "--out", tmp_path / "study")
    make_images(root, {"a": 20})
    cli(*command, "--out", tmp_path / "study")
    facts = [json.loads(path.read_text())["images"] for path in tmp_path.glob("study/trials/*/data.json")]
    assert facts == [{"train": 16, "test": 4}] * 2


def spoil(root, names):
    for name in names:
        (root / name).write_bytes((root / name).read_bytes()[:100] + name.encode())


TEST_HEAVY = {"train/a": 6, "train/b": 6, "train/c": 6, "test/a": 30, "test/b": 30, "test/c": 1}


@pytest.mark.parametrize("memory", [0, 100])
@pytest.mark.parametrize(
    ("names", "message"),
    [([f"test/a/{n}.png" for n in range(20)], "20 of the 61 test images"), (["test/c/0.png"], "whole class 'c'")],
)
def test_too_many_unreadable_test_images_give_no_score(names, message, memory, tmp_path, cli):
    root = make_images(tmp_path / "data", TEST_HEAVY)
    run = train_on(cli, shutil.copytree(root, tmp_path / "sound")).run
    spoil(root, names)
    for said in (
        train_on(cli, root, f"data.memory_mb={memory}", status=2, out=tmp_path / "refused").said,
        cli("evaluate", run, "--data", root, status=2).err,
    ):
        assert message in said and "no score" in said and said.count("Skipping") <= 10
    assert not (tmp_path / "refused").exists()


def test_test_images_that_vanish_after_a_run_give_no_score(tmp_path, cli):
    run = train_on(cli, root := make_images(tmp_path / "data", TEST_HEAVY)).run
    shutil.rmtree(root / "test/a")
    assert "30 of the 61 test images" in cli("evaluate", run, status=2).err


def test_a_few_unreadable_images_are_counted_and_memory_changes_no_bit(tmp_path, cli):
    spoil(root := make_images(tmp_path / "data", TEST_HEAVY), ["test/a/1.png", "test/b/2.png", "train/a/3.png"])
    runs = [train_on(cli, root, "train.epochs=2", "train.test_every=1", f"data.memory_mb={mb}") for mb in (0, 100)]
    assert_same_bits(runs[0].run, runs[1].run, ["train"])
    for said in (runs[0].said, runs[1].said, cli("evaluate", runs[0].run).err):
        assert said.count("2 of the 61 test images cannot be read") == 1
        assert said.count("Skipping test/a/1.png") == 1


@pytest.mark.parametrize(("folder", "split"), [("train", "train"), ("val", "validation")])
def test_a_run_does_not_start_on_mostly_unreadable_images(folder, split, tmp_path, cli):
    root = make_images(tmp_path / "data", {f"{own}/{name}": 5 for own in ("train", "val", "test") for name in "ab"})
    spoil(root, [f"{folder}/{name}/{number}.png" for name in "ab" for number in range(1, 5)])
    assert f"8 of the 10 {split} images cannot be read" in train_on(cli, root, status=2).said
