"""Labels, splits and groups are read as they were meant, or the run asks and names the key."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml
from data_forms import BRIEF, encoded, save_image, train_on

import nas
from nas.data.readers.python import dataset_sources
from nas.data.readers.root import read_root

COUNT = 40
IMAGES = np.random.RandomState(0).randint(0, 256, (COUNT, 8, 8), np.uint8)
ANIMALS = ["cat", "dog"] * (COUNT // 2)
PATIENTS = [f"P{number // 4}" for number in range(COUNT)]


def cycled(*values):
    return [values[number % len(values)] for number in range(COUNT)]


def table(root, columns, name="labels.csv", rows=slice(None)):
    root.mkdir(exist_ok=True)
    for number, image in enumerate(IMAGES):
        save_image(root / f"img{number}.png", image)
    lines = zip((f"img{number}.png" for number in range(COUNT)), *columns.values(), strict=True)
    lines = [["file", *columns], *list(lines)[rows]]
    (root / name).write_text("".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in lines))
    return root


def parquet(root, columns, name="all.parquet", rows=slice(None)):
    root.mkdir(exist_ok=True)
    columns = {"image": list(map(encoded, IMAGES))} | columns
    pyarrow.parquet.write_table(pyarrow.table({key: cells[rows] for key, cells in columns.items()}), root / name)
    return root


def npz(root, columns):
    root.mkdir(exist_ok=True)
    np.savez(root / "all.npz", images=IMAGES, **columns)
    return root


def folders(root, columns):
    """With the other columns in a table beside them."""
    for number, (image, label) in enumerate(zip(IMAGES, columns["label"], strict=True)):
        (root / label).mkdir(exist_ok=True, parents=True)
        save_image(root / label / f"img{number}.png", image)
    others = {"image": [f"img{number}" for number in range(COUNT)]} | columns
    del others["label"]
    lines = [others, *zip(*others.values(), strict=True)]
    (root / "facts.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return root


def two_tables(root, columns):
    table(root, {"label": columns["label"]})
    return table(root, {name: cells for name, cells in columns.items() if name != "label"}, "metadata.csv")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "data"


def read(root, *changes):
    return read_root(root, nas.load_config("folder", list(changes)).data)[0]


def sizes(sources):
    return {split: len(source.labels) for split, source in sources.splits.items()}


@pytest.mark.parametrize("form", [table, parquet, npz])
def test_a_class_called_na_is_kept(form, root, cli):
    names = ["ha", "ka", "na", "nan", "null"]
    assert train_on(cli, form(root, {"label": cycled(*names)})).classes == names
    assert read(form(root, {"label": cycled("EU", "NA")})).classes == ["EU", "NA"]


@pytest.mark.parametrize(("mark", "count"), [("NA", 20), ("N/A", 10), ("nan", 2), ("-1", 10)])
def test_a_label_that_may_mean_none_is_asked_about(mark, count, root):
    table(root, {"label": [mark] * count + ANIMALS[count:]})
    with pytest.raises(nas.InputError, match=f"'{mark}' could be a class, or mean that an image has no label"):
        read(root)
    assert sorted(read(root, "data.no_label=[]").classes) == sorted([mark, "cat", "dog"])
    found = read(root, f"data.no_label=[{mark}]")
    assert (found.classes, sizes(found)) == (["cat", "dog"], {"train": COUNT - count})


@pytest.mark.parametrize("form", [table, parquet, npz])
def test_nan_among_numbers_is_no_label(form, root):
    found = read(form(root, {"label": cycled(0.0, 1.0, 2.0, float("nan"))}))
    assert (found.classes, sizes(found)) == (["0", "1", "2"], {"train": 30})


@pytest.mark.parametrize("names", [("dog", "hot", "hot dog"), ("[0, 10)", "[10, 20)")])
def test_a_class_that_looks_like_several_labels_is_asked_about(names, root):
    with pytest.raises(nas.InputError, match="could be one class, or several labels"):
        read(table(root, {"label": cycled(*names)}))
    assert read(root, "data.no_label=[]").classes == list(names)


@pytest.mark.parametrize("form", [table, parquet])
@pytest.mark.parametrize("others", ["x y w h", "dx dy", "target_x target_y", "tag", "predicted_label"])
def test_the_y_of_a_box_is_not_the_label(others, form, root, cli):
    numbers = {name: cycled(*range(3 + place)) for place, name in enumerate(others.split())}
    said = train_on(cli, form(root, numbers | {"animal": ANIMALS}), status=2).said
    assert "'animal' could be the label. Choose one with data.label_column" in said
    assert read(root, "data.label_column=animal").classes == ["cat", "dog"]


@pytest.mark.parametrize("names", ["y", "dx dx_type", "dog_breed width", "Label label_source", "outcome patient_id"])
def test_an_ordinary_label_needs_no_key(names, root):
    assert read(table(root, dict(zip(names.split(), (ANIMALS, PATIENTS), strict=False)))).classes == ["cat", "dog"]


OLD_SPLITS = cycled("train", "train", "train", "validation", "test")
OLD_PATHS = [f"/old/{split}/{number}.png" for number, split in enumerate(OLD_SPLITS)]


@pytest.mark.parametrize(("form", "suffix"), [(table, ".csv"), (parquet, ".parquet")])
@pytest.mark.parametrize("old", [{"old_path": OLD_PATHS}, {"split": OLD_SPLITS}])
def test_a_column_of_old_paths_or_splits_does_not_override_the_files(old, form, suffix, root, cli):
    for split, rows in {"train": slice(30), "test": slice(30, None)}.items():
        form(root, old | {"label": ANIMALS}, split + suffix, rows)
    assert train_on(cli, root).images == {"train": 30, "test": 10}


@pytest.mark.parametrize("form", [table, parquet, npz])
def test_only_a_column_that_is_meant_so_gives_the_splits(form, root):
    names = [f"{split}_{number}" for number, split in enumerate(OLD_SPLITS)]
    others = {
        "source": OLD_PATHS,
        "was": names,
        "test_result": cycled(0, 0, 1),
        "seen": cycled("toy train", "test car"),
    }
    for name, cells in others.items():
        assert sizes(read(form(root, {name: cells, "label": ANIMALS}))) == {"train": COUNT}
    form(root, {"label": ANIMALS, "split": OLD_SPLITS})
    assert sizes(read(root)) == {"train": 24, "validation": 8, "test": 8}
    assert sizes(read(root, "data.split_column=false")) == {"train": COUNT}


def test_a_flag_that_would_hold_out_most_images_is_asked_about(root):
    with pytest.raises(nas.InputError, match="'valid' could hold out most images"):
        read(table(root, {"label": ANIMALS, "valid": cycled(1, 1, 1, 0)}))
    assert sizes(read(root, "data.split_column=valid")) == {"train": 10, "test": 30}


SPELLINGS = cycled("big cat", "big\u00a0cat", "big\ncat", "big  cat\u200b", "dog")


@pytest.mark.parametrize("form", [table, parquet, npz, folders])
def test_labels_that_differ_by_a_space_or_a_line_break_are_one_class(form, root, cli):
    found = train_on(cli, form(root, {"label": SPELLINGS}))
    assert (found.classes, sum(found.images.values())) == (["big cat", "dog"], COUNT)


def test_a_quotation_mark_that_swallows_rows_is_named_in_any_column(root):
    text = (table(root, {"label": ANIMALS, "note": cycled("two\nlines", "one")}) / "labels.csv").read_text()
    assert sizes(read(root)) == {"train": COUNT}
    (root / "labels.csv").write_text(text.replace("two\n", "").replace('"', "").replace("5.png,dog,", '5.png,dog,"'))
    with pytest.raises(nas.InputError, match="line 7: a quotation mark is left open"):
        read(root)


def test_parquet_that_names_files_gives_their_present_pixels(root, cli):
    table(root, {})
    (root / "labels.csv").unlink()
    parquet(root, {"image": [{"bytes": None, "path": f"img{n}.png"} for n in range(COUNT)], "label": ANIMALS})
    (root / "img0.png").unlink()
    assert "row 0 of all.parquet" in train_on(cli, root).said
    for number in range(COUNT):
        save_image(root / f"img{number}.png", IMAGES[number] // 2)
    found = train_on(cli, root)
    assert (found.result["skipped_images"], found.data.mean) == (0, pytest.approx([0.25], abs=0.02))


SOFT = np.array(cycled([0.8, 0.2], [0.3, 0.7], [0.6, 0.4]))
MASKS = (IMAGES > 128).astype(np.uint8)


def masks_in_folders(root, name):
    for folder, images in {"images": IMAGES, name: MASKS}.items():
        table(root / folder, {})
        save_image(root / folder / "img0.png", images[0])
        (root / folder / "labels.csv").unlink()


def masks_in_a_table(root):
    masks_in_folders(root, "masks")
    (root / "train.csv").write_text("image,mask\n" + "".join(f"images/img{n}.png,masks/img{n}.png\n" for n in range(9)))


UNSUPPORTED = {
    "soft npz": lambda root: npz(root, {"labels": SOFT}),
    "soft table": lambda root: table(root, {"cat": SOFT[:, 0], "dog": SOFT[:, 1]}),
    "one soft column": lambda root: table(root, {"label": SOFT[:, 0]}),
    "soft Parquet": lambda root: parquet(root, {"label": SOFT.tolist()}),
    "masks npz": lambda root: npz(root, {"masks": MASKS}),
    "masks called labels": lambda root: npz(root, {"labels": MASKS}),
    "masks Parquet": lambda root: parquet(root, {"annotation": list(map(encoded, MASKS))}),
    "masks folder": lambda root: masks_in_folders(root, "annotations"),
    "masks table": masks_in_a_table,
}


@pytest.mark.parametrize("form", UNSUPPORTED)
def test_masks_and_soft_labels_are_said_to_be_unsupported(form, root, cli):
    root.mkdir()
    UNSUPPORTED[form](root)
    assert "soft labels and masks are not supported" in train_on(cli, root, status=2).said


@pytest.mark.parametrize(("labels", "what"), [(MASKS, "masks"), (SOFT, "soft labels")])
def test_masks_and_soft_labels_from_python_are_named(labels, what, tmp_path):
    for datasets in ((IMAGES, labels), list(zip(IMAGES, labels, strict=True))):
        with pytest.raises(nas.InputError, match=f"have {what}. .* not supported"):
            nas.train("folder", BRIEF, datasets=datasets, out=tmp_path)


FACTS = {"label": [ANIMALS[number // 4] for number in range(COUNT)], "sex": cycled(*"mmmmffffffff")}


def numbers(source):
    """Of the images, from their names: `img7.png`, `row 7 of …` or `images[7] of …`."""
    return [int("".join(filter(str.isdigit, source.name(index)))) for index in range(len(source.labels))]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        *(
            ({name: PATIENTS}, name)
            for name in ("PatientID", "Subject", "video", "video_name", "mouse", "leaf_id", "case")
        ),
        *(({name: PATIENTS}, None) for name in ("age", "patient_age", "lesion_type", "width", "fold")),
        *(({name: cycled(*range(4)), "label": sorted(cycled(*"abcde"))}, name) for name in ("subject", "signer")),
        ({"subject": cycled(*"xxyyz"), "label": cycled(*"abcde")}, None),
        ({"age_group": cycled(*range(7)), "color_id": cycled(*range(8)), "country_id": cycled(*range(9))}, None),
        ({"site_id": cycled(1, 2, 3), "group": cycled("control", "treated")}, None),
        ({"id": list(range(COUNT)), "patient_id": list(range(COUNT))}, None),
        ({"frame_id": cycled(*range(8)), "video_id": PATIENTS}, "video_id"),
    ],
)
def test_which_columns_are_groups(columns, expected, root):
    assert read(table(root, FACTS | columns)).group_column == expected


def test_two_columns_of_groups_that_cross_are_asked_about(root):
    with pytest.raises(nas.InputError, match=r"'video_id', 'writer_id'.*data\.group_column"):
        read(table(root, FACTS | {"video_id": cycled(*range(7)), "writer_id": PATIENTS}))


def test_rows_from_python_have_groups_and_an_empty_cell_is_in_none():
    cells = [None, *PATIENTS[1:]]
    rows = [{"image": x, "label": y, "patient": p} for x, y, p in zip(IMAGES, FACTS["label"], cells, strict=True)]
    found = dataset_sources(rows, nas.load_config("folder").data)
    groups = found.groups["train"]
    assert (found.group_column, groups[0], len(set(groups[1:]))) == ("patient", -1, 10)
    assert len(set(zip(groups[1:], cells[1:], strict=True))) == 10


@pytest.mark.parametrize("name", ["labels.csv", "info.csv"])
def test_a_table_that_disagrees_with_class_folders_is_asked_about(name, root, cli):
    folders(root, {"label": ANIMALS, "category": cycled("in", "in", "out", "out")})
    (root / "facts.csv").rename(root / name)
    assert "data.labels=folders" in train_on(cli, root, status=2).said
    assert read(root, "data.labels=folders").classes == ["cat", "dog"]
    assert read(root, "data.label_column=category").classes == ["in", "out"]


@pytest.mark.parametrize(
    ("form", "setting"), [(folders, "label_column=kind"), (folders, "split_column=set"), (npz, "labels=folders")]
)
def test_a_setting_that_the_data_has_no_use_for_is_refused(form, setting, root, cli):
    said = train_on(cli, form(root, {"label": ANIMALS}), f"data.{setting}", status=2).said
    assert f"data.{setting.partition('=')[0]}" in said


def test_a_test_split_that_lacks_some_of_its_files_is_refused(root, cli):
    parquet(root, {"label": ANIMALS}, "train-00000-of-00001.parquet", slice(30))
    parquet(root, {"label": ANIMALS}, "test-00000-of-00002.parquet", slice(30, None))
    assert "Only 1 of the 2 files of the test split" in train_on(cli, root, status=2).said


def test_a_test_split_that_lacks_many_of_its_images_is_refused(root, cli):
    table(root, {"label": ANIMALS, "split": ["train"] * 30 + ["test"] * 10})
    for number in (0, 1, 2, 3, 4, 30):
        (root / f"img{number}.png").unlink()
    assert sizes(read(root)) == {"train": 25, "test": 9}
    for number in (31, 32, 33):
        (root / f"img{number}.png").unlink()
    said = train_on(cli, root, status=2).said
    assert "4 row(s) whose image is missing" in said
    assert "would not be the test split's" in said


def test_a_table_that_may_have_the_groups_is_not_passed_over_as_unreadable(root, cli):
    text = (folders(root, FACTS | {"patient": [f"é{name}" for name in PATIENTS]}) / "facts.csv").read_text()
    (root / "facts.csv").write_text(text, "cp1252")
    assert "save it as UTF-8" in train_on(cli, root, status=2).said


def test_a_released_run_keeps_its_reading(root, cli):
    """The counts are those that the release gave."""
    columns = {"x": cycled(1, 2, 3), "y": cycled("a b", "a\u00a0b", "na", "c"), "old_path": OLD_PATHS}
    for split, rows in {"train": slice(30), "test": slice(30, None)}.items():
        parquet(root, columns, f"{split}.parquet", rows)
    found = train_on(cli, root, "data.edition=1")
    assert (found.classes, found.images) == (["a b", "a\u00a0b", "c"], {"train": 13, "validation": 5, "test": 12})
    stored = yaml.safe_load((found.run / "config.yaml").read_text())
    del stored["data"]["edition"]
    (found.run / "config.yaml").write_text(yaml.safe_dump(stored | {"version": 2}))
    assert nas.evaluate(found.run)["top1"] == found.result["top1"]


@pytest.mark.parametrize(("absent", "split"), [(range(0, COUNT, 10), "train"), ([30], "test")])
def test_a_class_whose_images_are_all_missing_is_refused_until_it_is_left_out(absent, split, root):
    table(root, {"label": cycled(*"abcdefghij"), "split": ["train"] * 30 + ["test"] * 10})
    for number in absent:
        (root / f"img{number}.png").unlink()
    with pytest.raises(nas.InputError, match=rf"every {split} image of 'a' is missing.*data\.no_label"):
        read(root)
    assert read(root, "data.no_label=[a]").classes == list("bcdefghij")
    assert read(root, "data.edition=1").splits


def test_common_spellings_in_several_cases_are_asked_about(root):
    table(root, {"label": cycled("AABB", "AaBb", "aabb", "wild")})
    with pytest.raises(nas.InputError, match=r"data\.merge_case"):
        read(root)
    assert read(root, "data.merge_case=false").classes == ["AABB", "AaBb", "aabb", "wild"]
    assert read(root, "data.merge_case=true").classes == read(root, "data.edition=1").classes == ["AABB", "wild"]


def test_training_rows_that_are_called_otherwise_are_named_as_the_cause(root, cli):
    said = train_on(cli, table(root, {"label": ANIMALS, "split": cycled("learn", "learn", "test")}), status=2).said
    assert "has no training split" in said and "whose split is not train, val or test" in said
