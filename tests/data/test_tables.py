"""Labels tables, as Kaggle hands them out and as people save them."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from data_forms import train_on
from PIL import Image
from support import CPU, make_images

import nas
from nas.common import limits
from nas.data.opening import open_data

LABELS = {f"{number:03}": "cat" if number % 3 else "dög" for number in range(30)}


def loose(folder, names, suffix=".png"):
    """Each image is the grey of its number, so that it can be told which one a row was given."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("L", (8, 8), int(name)).save(folder / f"{name}{suffix}")


def rows(form="{},{}", labels=LABELS):
    return "".join(form.format(name, label) + "\n" for name, label in labels.items())


def read(root, *changes):
    data = open_data(nas.load_config("folder", [f"data.root={root}", *changes]), CPU.device)[1]
    data.hold_in_memory(list(data.splits))
    pairs = (zip(split.source.images[:, 0, 0, 0].tolist(), split.labels, strict=True) for split in data.splits.values())
    return {f"{grey:03}": data.classes[label] for split in pairs for grey, label in split}


@pytest.fixture
def root(tmp_path):
    loose(tmp_path / "data" / "images", LABELS)
    return tmp_path / "data"


@pytest.mark.parametrize("given", [".", "train.csv"])
def test_kaggles_layout(given, tmp_path, cli):
    root = tmp_path / "data"
    loose(root / "train", LABELS)
    make_images(root, {"test": 4})
    for path in list((root / "test").iterdir()):
        path.rename(path.with_stem(f"00{path.stem}"))  # the same ids as training images have
    (root / "train.csv").write_text("id,label\n" + rows())
    (root / "test.csv").write_text("id\n000\n001\n")
    (root / "sample_submission.csv").write_text("id,label\n000,cat\n001,dög\n002,cat\n003,cat\n")
    found = train_on(cli, root / given, out=tmp_path / "run")
    assert (found.classes, found.counts) == (["cat", "dög"], {"train": [16, 8], "test": [4, 2]})
    assert "held out" in found.said
    assert "4 in test/" in found.said
    assert read(root / given) == LABELS
    assert "sample submission" in train_on(cli, root / "sample_submission.csv", status=2).said

    (root / "train" / "001.png").unlink()
    assert "001" not in read(root / given)  # and test/001.png does not stand in for it


TABLES = {
    "clean": "id,label\n" + rows(),
    "semicolons": "id;label\n" + rows("{};{}"),
    "tabs": "id\tlabel\n" + rows("{}\t{}"),
    "spaces, no header": rows("images/{}.png {}"),
    "no header": rows(),
    "mark and CRLF": "\ufeffid,label\r\n" + rows("{},{}\r"),
    "title": "Labels of the pets, by class\n\nid,label\n" + rows(),
    "padded title": "Pets;\n;\nFoto;Tier\n" + rows("{};{}\n;"),
    "separator line": "sep=;\nid;label\n" + rows("{};{}"),
    "other names": " File Name , Breed \n" + rows(" {}.PNG , {} "),
    "label first": "animal,picture\n" + rows("{1},{0}"),
    "quoted": '"id","label"\n' + rows('"{}","{}"'),
    "empty columns": ",id,,label,\n" + rows(",{},,{},"),
    "Windows paths": "path,label\n" + rows("C:\\Users\\me\\pets\\images\\{}.png,{}"),
    "relative paths": "path,label\n" + rows("./images/{},{}"),
    "another suffix": "path,label\n" + rows("{}.jpg,{}"),
    "other columns": "id,width,label,source\n"
    + "".join(f"{n},{int(n) % 4},{c},web{n[-1]}\n" for n, c in LABELS.items()),
    "index": ",id,label\n" + "".join(f"{100 - int(n)},{n},{c}\n" for n, c in LABELS.items()),
    "name and number": "id,class_id,class\n" + "".join(f"{n},{len(set(c) & {'a'})},{c}\n" for n, c in LABELS.items()),
    "one-hot": "id,cat,dög\n" + "".join(f"{n},{c == 'cat':d}.0,{c != 'cat':d}.0\n" for n, c in LABELS.items()),
    "one-hot, with exponents": "id,cat,dög\n"
    + "".join(f"{n},{c == 'cat':.1E},{c != 'cat':.18e}\n" for n, c in LABELS.items()),
    "letter case": "id,label\n" + rows().replace("001,cat", "001,Cat"),
    "a row twice": "id,label\n" + rows() + "001,cat\n",
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it_reads_as_a_clean_one(form, root):
    (root / "labels.csv").write_text(TABLES[form], newline="")
    assert read(root / "labels.csv") == read(root) == LABELS


def test_the_rows_order_and_the_encoding_change_nothing(root, cli):
    (root / "labels.csv").write_text("id,label\n" + rows())
    clean = train_on(cli, root)
    (root / "labels.csv").write_text("id\tlabel\n" + rows("{}\t{}", dict(reversed(LABELS.items()))), "utf-16")
    assert train_on(cli, root).result["top1"] == clean.result["top1"]
    assert (clean.run / "files.safetensors").read_bytes()[-500:] == (
        clean.run.with_name("run-1") / "files.safetensors"
    ).read_bytes()[-500:]


def test_ids_stay_text(tmp_path):
    loose(tmp_path, ["7", "8", "9"])
    for name in ("007", "008", "009"):
        Image.new("L", (8, 8), 100 + int(name)).save(tmp_path / f"{name}.png")
    (tmp_path / "labels.csv").write_text("id,label\n007,a\n008,a\n009,a\n7,b\n8,b\n9,b\n")
    assert read(tmp_path) == {"107": "a", "108": "a", "109": "a", "007": "b", "008": "b", "009": "b"}


def test_numbered_images_are_not_mistaken_for_an_index_or_for_labels(tmp_path):
    loose(tmp_path / "img", map(str, range(24)))
    (tmp_path / "t.csv").write_text(",image_id,label\n" + "".join(f"{n},{23 - n},{n % 12}.0\n" for n in range(24)))
    assert read(tmp_path) == {f"{23 - n:03}": str(n % 12) for n in range(24)}
    data = open_data(nas.load_config("folder", [f"data.root={tmp_path}"]), CPU.device)[1]
    assert data.classes == list(map(str, range(12)))


@pytest.mark.parametrize(
    ("column", "values", "counts"),
    [
        ("split", ["train", "Train", "TRAIN", "val", "test"], {"train": 18, "validation": 6, "test": 6}),
        ("Usage", ["Training", "Training", "PublicTest"], {"train": 20, "test": 10}),
        ("is_valid", ["False", "False", "False", "False", "True"], {"train": 24, "test": 6}),
    ],
)
def test_a_column_gives_the_splits(column, values, counts, root, cli):
    lines = [f"{name},{values[int(name) % len(values)]},{'ab'[int(name) % 2]}" for name in LABELS]
    (root / "labels.csv").write_text("\n".join([f"id,{column},kind", *lines]))
    assert train_on(cli, root).images == counts


def test_a_table_for_each_split_and_no_test_image_is_trained_on(root, cli):
    names = list(LABELS.items())
    (root / "train.csv").write_text("id,label\n" + rows(labels=dict(names[:25])))
    (root / "test.csv").write_text("id,label\n" + rows(labels=dict(names[24:])))
    found = train_on(cli, root)
    assert found.images == {"train": 24, "test": 6}
    assert "'024' (train.csv, line 26)" in found.said
    assert (
        json.loads(cli("evaluate", found.run, "--data", root / "test.csv", "--json").out)["top1"]
        == found.result["top1"]
    )


@pytest.mark.parametrize("names", [("species", "breed"), ("label", "category"), ("colour", "coat")])
def test_two_columns_that_could_be_the_label_are_both_named(names, root, cli):
    lines = [f"{name},{label},{'xy'[int(name) % 2]}" for name, label in LABELS.items()]
    (root / "labels.csv").write_text("\n".join([f"id,{','.join(names)}", *lines]))
    said = train_on(cli, root, status=2).said
    assert f"'{names[0]}', '{names[1]}'" in said
    assert "data.label_column" in said
    assert train_on(cli, root, f"data.label_column={names[1].upper()}").classes == ["x", "y"]
    assert "no such column" in train_on(cli, root, "data.label_column=nope", status=2).said


def test_two_columns_that_could_be_the_image_are_both_named(root, cli):
    (root / "labels.csv").write_text(
        "left,right,label\n" + "".join(f"{n},{29 - int(n):03},{c}\n" for n, c in LABELS.items())
    )
    assert "'left', 'right'" in train_on(cli, root, status=2).said
    assert read(root, "data.image_column=left") == LABELS


def test_faulty_rows_are_named_and_counted(root, cli):
    table = "id,label\nlost,cat\n" + rows().replace("004,cat", "004,").replace("005,cat", "005,cat;dög") + "007,dög\n"
    (root / "labels.csv").write_text(table)
    found = train_on(cli, root)
    assert sum(found.images.values()) == 27
    for line in (
        "1 row(s) whose image is missing: 'lost' (labels.csv, line 2)",
        "1 row(s) with an empty label: '004' (labels.csv, line 7)",
        "3 row(s) for images with several labels: '005' (labels.csv, line 8), '007' (labels.csv, line 10), '007'",
    ):
        assert line in found.said
        assert any(line in note for note in found.notes)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,label\n" + rows() + rows("{},pet"), "one class"),
        ("id,labels\n" + rows("{},{}|pet"), "one class"),
        ("id,labels\n" + rows().replace("1,cat", "1,cat dög").replace("2,cat", "2,dög cat"), "one class"),
        ("id,label\n" + rows("{},{},pet"), "one class"),
        ("id,furry,small\n" + "".join(f"{n},{int(n) % 2},{int(n) % 3 // 2}\n" for n in LABELS), "one class"),
        ("id,label\n" + rows().replace("004,", '004,"'), "line 6: a quotation mark"),
        ("id,label\n" + "".join(f"x{n},{c}\n" for n, c in LABELS.items()), "No column"),
        ("id,label,site\n" + rows("{},,{}"), "has no labels. If another column has, set data.label_column"),
        ("id,a,b\n000,#REF!,0\n" + "".join(f"{n:03},{n % 2},{1 - n % 2}\n" for n in range(1, 30)), "hold '#REF!'"),
        ("id\n" + rows("{}"), "no column of labels"),
        ("id,label\n" + rows("{0},c{0}"), "hardly classes"),
        ("id,label,split\n" + "".join(f"{n},{c},{int(n) % 5}\n" for n, c in LABELS.items()), "name no split"),
        ("", "no rows"),
    ],
)
def test_a_table_that_cannot_be_trained_on_is_explained(table, message, root, cli):
    (root / "labels.csv").write_text(table)
    assert message in train_on(cli, root / "labels.csv", status=2).said


def test_names_that_fit_several_images_are_questioned(root, cli):
    loose(root / "masks", LABELS)
    (root / "labels.csv").write_text("id,label\n" + rows())
    assert "images/000.png or masks/000.png" in train_on(cli, root, status=2).said
    (root / "labels.csv").write_text("id,label\n" + rows("images/{},{}"))
    assert read(root) == LABELS


@pytest.mark.parametrize("form", ["../images/{}.png,{}", "ROOT/images/{}.png,{}", "{},{}"])
def test_the_images_may_lie_outside_the_tables_folder(form, root):
    (root / "annotations").mkdir()
    (root / "annotations" / "all.csv").write_text("file,label\n" + rows(form.replace("ROOT", str(root))))
    assert read(root / "annotations" / "all.csv") == read(root) == LABELS


def test_a_parquet_file_may_be_a_table_of_names(root):
    pyarrow.parquet.write_table(pyarrow.table({"id": list(LABELS), "label": list(LABELS.values())}), root / "t.parquet")
    assert read(root) == read(root / "t.parquet") == LABELS


@pytest.mark.parametrize("folders", [("images_part_1", "images_part_2"), ("patient_01", "patient_02")])
def test_folders_that_only_hold_the_files_give_way_to_the_table(folders, tmp_path):
    for folder, names in zip(folders, np.array_split(list(LABELS), 2), strict=True):
        loose(tmp_path / folder, names)
    (tmp_path / "metadata.csv").write_text("image_id,dx\n" + rows())
    assert read(tmp_path) == LABELS


def test_class_folders_and_a_table_that_disagree_are_questioned(tmp_path, cli):
    root = tmp_path / "data"
    for name, label in LABELS.items():
        loose(root / label, [name])
    (root / "labels.csv").write_text("id,label\n" + rows())
    assert read(root) == LABELS
    (root / "labels.csv").write_text("id,label\n" + rows(labels=LABELS | {"001": "dög"}))
    assert "label the images differently" in train_on(cli, root, status=2).said
    assert read(root / "labels.csv")["001"] == "dög"


def test_a_table_past_the_limit_is_refused_unread(root, cli):
    with (root / "labels.csv").open("wb") as file:
        file.truncate(limits.TABLE_BYTES + 1)
    assert "limit of 512 MB" in train_on(cli, root / "labels.csv", status=2).said


def test_a_restart_keeps_the_table_as_it_was(root, cli):
    (root / "labels.csv").write_text("id,label\n" + rows())
    command = ["train.epochs=2", "runtime.pause_after_epochs=1"]
    whole = train_on(cli, root / "labels.csv", "train.epochs=2", out=root.parent / "whole")
    with pytest.raises(nas.Paused):
        nas.train(whole.run, command, out=root.parent / "paused")
    (root / "labels.csv").write_text("id,label\n" + rows("{},other"))
    assert train_on(cli, root / "labels.csv", "train.epochs=2", out=root.parent / "paused").counts == whole.counts


def test_an_unclear_table_does_not_leave_the_folders_as_classes_in_silence(tmp_path, cli):
    root = tmp_path / "data"
    loose(root / "HAM_images_part_1", list(LABELS)[:15])
    loose(root / "HAM_images_part_2", list(LABELS)[15:])
    lines = (f"{name},{label},{'ab'[int(name) % 2]}\n" for name, label in LABELS.items())
    (root / "HAM_metadata.csv").write_text("image_id,dx,category\n" + "".join(lines))
    assert "each of 'dx', 'category' could be the label" in train_on(cli, root, status=2).said
    assert read(root, "data.label_column=dx") == LABELS

    for folder, name in zip(sorted(root.glob("*part*")), ("north", "south"), strict=True):
        folder.rename(root / name)
    assert "(in 'dx', 'category') label the images differently" in train_on(cli, root, status=2).said
    assert train_on(cli, root, "data.labels=folders").classes == ["north", "south"]
    assert read(root, "data.label_column=dx") == LABELS


@pytest.mark.parametrize(
    ("labels", "facts"), [("train_labels.csv", "train.csv"), ("Training_GroundTruth.csv", "Training_Metadata.csv")]
)
def test_a_table_of_other_facts_gives_way_to_the_table_of_labels(labels, facts, root):
    (root / labels).write_text("id,animal\n" + rows())
    (root / facts).write_text("id,sex\n" + rows(labels={name: "mf"[int(name) % 2] for name in LABELS}))
    assert read(root) == LABELS


def test_a_column_about_the_labels_is_not_taken_for_them(root, cli):
    lines = (f"{name},{label},{'ab'[int(name) % 2]}\n" for name, label in LABELS.items())
    (root / "labels.csv").write_text("id,animal,label_source\n" + "".join(lines))
    assert "each of 'animal', 'label_source' could be the label" in train_on(cli, root, status=2).said


def test_a_sample_solution_is_not_read_as_labels(tmp_path, cli):
    root = make_images(tmp_path / "data", {"train/cat": 5, "train/dög": 5})
    loose(root / "test", LABELS)
    (root / "sample_solution.csv").write_text("id,label\n" + rows())
    assert train_on(cli, root).images == {"train": 8, "test": 2}


def test_tags_that_never_stand_alone_are_several_labels_but_names_of_two_words_are_not(root, cli):
    def write(names):
        labels = {name: names[int(name) % len(names)] for name in LABELS}
        (root / "labels.csv").write_text("id,tags\n" + rows(labels=labels))
        return labels

    write([f"{sky} forest{more}" for sky in ("clear", "haze") for more in ("", " road", " water", " road water")])
    assert "several labels" in train_on(cli, root, status=2).said
    labels = write([f"{colour} {shape}" for colour in ("red", "blue", "tan") for shape in ("box", "ball")])
    assert read(root) == labels


@pytest.mark.parametrize("odd", ["1.000000000000000000e+00", "1E+00", "\uff11"])
def test_a_number_spelt_another_way_is_the_same_class(odd, root):
    labels = {name: str(int(name) % 2) for name in LABELS}
    (root / "labels.csv").write_text("id,label\n" + rows(labels=labels | {"001": odd}))
    assert read(root) == labels


def test_a_full_width_split_is_read_and_a_class_of_minus_one_is_asked_about(root, cli):
    wide = "\uff54est"
    lines = (f"{name},{int(name) % 3 - 1},{'train' if int(name) > 5 else wide}\n" for name in LABELS)
    (root / "labels.csv").write_text("id,label,split\n" + "".join(lines))
    assert "'-1' could be a class, or mean that an image has no label" in train_on(cli, root, status=2).said
    assert train_on(cli, root, "data.no_label=[]").counts == {"train": [8, 8, 8], "test": [2, 2, 2]}
    assert train_on(cli, root, "data.no_label=[-1]").counts == {"train": [8, 8], "test": [2, 2]}
