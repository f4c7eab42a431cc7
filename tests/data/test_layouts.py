"""A folder is understood or questioned, never misread."""

import io

import numpy as np
import pytest
from data_forms import encoded, train_on, write_tar
from PIL import Image
from scipy.io import savemat
from support import make_images

TRAIN, TEST = {"cat": 5, "dog": 4}, {"cat": 2, "dog": 1}


def under(prefix, counts):
    return {f"{prefix}/{name}": count for name, count in counts.items()}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Testing"),
        ("archive/train", "archive/test"),
        ("a/b/TrainSet", "a/b/TestSet"),
        ("pets-train", "val"),
        ("train_images", "eval_images"),
        ("train/images", "test/images"),
    ],
)
def test_splits_are_not_taken_for_classes(train, test, tmp_path, cli):
    found = train_on(cli, make_images(tmp_path / "data", under(train, TRAIN) | under(test, TEST)))
    assert (found.classes, found.counts) == (["cat", "dog"], {"train": [5, 4], "test": [2, 1]})
    assert "cat 5/2, dog 4/1" in found.said
    assert train in found.said


def test_each_class_may_hold_its_own_splits(tmp_path, cli):
    counts = {"cat/train": 5, "cat/test": 2, "dog/train": 4, "dog/test": 1}
    assert train_on(cli, make_images(tmp_path / "data", counts)).counts == {"train": [5, 4], "test": [2, 1]}


@pytest.mark.parametrize(
    "loose", ["test", "Test_Images", "test/images", "test/unknown", "unlabeled", "seg_pred/x_pred"]
)
@pytest.mark.parametrize("prefix", [".", "train", "pets"])
def test_loose_images_to_predict_are_left_out_and_the_run_says_so(prefix, loose, tmp_path, cli):
    if loose.startswith("seg"):
        prefix = "seg_train"
    settings = ["data.no_label=[test]"] * ((prefix, loose) == (".", "test"))  # there it could be a class
    found = train_on(cli, make_images(tmp_path / "data", under(prefix, TRAIN) | {loose: 3}), *settings)
    assert (found.classes, sum(found.images.values())) == (["cat", "dog"], 9)
    assert any(loose.split("/")[0] in line and "left out" in line.lower() for line in found.said.splitlines())
    assert "held out" in found.said


@pytest.mark.parametrize("name", ["test", "Validation"])
def test_a_folder_that_could_be_a_class_or_unlabelled_is_asked_about(name, tmp_path, cli):
    root = make_images(tmp_path / "data", dict.fromkeys(["control", name, "treated"], 4))
    said = train_on(cli, root, status=2).said
    assert f"data.labels=folders to keep it as a class, or data.no_label=[{name}]" in said
    assert train_on(cli, root, "data.labels=folders").classes == sorted(["control", name, "treated"])
    assert train_on(cli, root, f"data.no_label=[{name}]").classes == ["control", "treated"]
    assert train_on(cli, root, "data.edition=1").classes == ["control", "treated"]


@pytest.mark.parametrize(
    "names", [["invalid", "valid"], ["control", "test"], ["bullet_train", "cat", "test_tube"], ["1", "10", "2"]]
)
def test_classes_may_sound_like_splits(names, tmp_path, cli):
    assert train_on(cli, make_images(tmp_path / "data", dict.fromkeys(names, 4))).classes == names


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (under("part1", TRAIN) | under("part2", TEST), "not named as classes or as splits"),
        ({"patient_1": 4, "patient_2": 4}, "not named as classes or as splits"),
        ({"images": 4, "masks": 4}, "not named as classes or as splits"),
        ({"train": 4, "test": 4}, "put a .csv"),
        ({"cats_train": 4, "dogs_train": 4, "cats_test": 2, "dogs_test": 2}, "could be the train split"),
        (under("fit", TRAIN) | under("test", TEST), "no 'train'"),
    ],
)
def test_what_cannot_be_understood_is_questioned(counts, message, tmp_path, cli):
    assert message in train_on(cli, make_images(tmp_path / "data", counts), status=2).said


@pytest.mark.parametrize("outer", [("london", "paris"), ("part1", "part2")])
def test_outer_folders_that_hold_the_same_inner_ones_are_asked_about(outer, tmp_path, cli):
    root = make_images(tmp_path / "data", under(outer[0], TRAIN) | under(outer[1], TRAIN))
    said = train_on(cli, root, status=2).said
    assert "data.labels=folders" in said
    assert "data.labels=subfolders" in said
    assert train_on(cli, root, "data.labels=folders").classes == list(outer)
    found = train_on(cli, root, "data.labels=subfolders")
    assert (found.classes, sum(found.images.values())) == (["cat", "dog"], 18)


def test_a_class_of_any_type_that_pillow_reads_is_read(tmp_path, cli):
    root = make_images(tmp_path / "data", {"a": 4})
    for name, suffix in {"b": ".jp2", "c": ".TGA", "d": ".pcx"}.items():
        make_images(root, {name: 4}, suffix=suffix)
    found = train_on(cli, root)
    assert (found.classes, found.result["skipped_images"]) == (list("abcd"), 0)


@pytest.mark.parametrize("name", ["scan.dcm", "photo.heic", "broken.png", "no_suffix"])
@pytest.mark.parametrize("prefix", [".", "train"])
def test_a_class_that_cannot_be_read_is_an_error_that_names_it(prefix, name, tmp_path, cli):
    root = make_images(tmp_path / "data", under(prefix, TRAIN))
    (root / prefix / "ferret").mkdir()
    (root / prefix / "ferret" / name).write_bytes(b"nothing that Pillow knows")
    assert "class 'ferret'" in train_on(cli, root, status=2).said


def test_whatever_is_left_out_is_counted(tmp_path, cli):
    root = make_images(tmp_path / "data", under("train", TRAIN) | under("test", TEST) | {"train": 2, "extra/cat": 1})
    (root / "train/cat/1.heic").write_bytes(b"?")
    said = train_on(cli, root).said
    assert "2 image(s) that lie in" in said
    assert "1 .heic file(s)" in said
    assert "no split is named so: " + str(root / "extra") in said


def test_a_run_among_the_data_is_no_class(tmp_path, cli):
    root = make_images(tmp_path / "data", TRAIN)
    first = train_on(cli, root, out=root / "experiments" / "first")
    make_images(first.run, {"plots": 1})
    assert train_on(cli, root, out=root / "experiments" / "second").classes == ["cat", "dog"]


def flat_validation(root, folder, names):
    """Loose images in the colours of their classes, so that wrong labels would show."""
    (root / folder).mkdir(parents=True)
    for name, synset in names.items():
        source = next(root.rglob(f"train/{synset}")).rglob("0.*")
        (root / folder / name).write_bytes(next(source).read_bytes() + b"no copy")


SYNSETS = {"n01440764": 16, "n01443537": 16, "n01484850": 16}
VALIDATION = {f"ILSVRC2012_val_{n + 1:08}.JPEG": synset for n, synset in enumerate([*reversed(SYNSETS), "n01440764"])}


def assert_imagenet(found):
    assert (found.classes, found.counts) == (list(SYNSETS), {"train": [16] * 3, "test": [2, 1, 1]})
    assert found.result["top1"] == 100


def test_tiny_imagenet(tmp_path, cli):
    root = tmp_path / "tiny-imagenet-200"
    for synset, count in SYNSETS.items():
        make_images(tmp_path / "made", {synset: count}, suffix=".JPEG")
        (root / "train" / synset).mkdir(parents=True)
        (tmp_path / "made" / synset).rename(root / "train" / synset / "images")
        (root / "train" / synset / f"{synset}_boxes.txt").write_text("0.JPEG\t0\t0\t9\t9\n")
    names = {f"val_{number}.JPEG": synset for number, synset in enumerate(VALIDATION.values())}
    flat_validation(root, "val/images", names)
    lines = [
        f"{name}\t{synset}\t{number % 2}\t0\t63\t{40 + number}\n" for number, (name, synset) in enumerate(names.items())
    ]
    (root / "val/val_annotations.txt").write_text("".join(lines))
    (root / "wnids.txt").write_text("\n".join(SYNSETS))
    found = train_on(cli, make_images(root, {"test/images": 3}), "train.epochs=10")
    assert_imagenet(found)
    assert f"{root / 'test'} is left out" in found.said


@pytest.mark.parametrize("given", [".", "ILSVRC/Data/CLS-LOC"])
def test_kaggles_imagenet(given, tmp_path, cli):
    root, inner = tmp_path / "kaggle", tmp_path / "kaggle/ILSVRC/Data/CLS-LOC"
    make_images(inner, under("train", SYNSETS) | {"test": 2}, suffix=".JPEG")
    flat_validation(inner, "val", VALIDATION)
    rows = [f"{name[:-5]},{synset} 1 2 30 40 {synset} 5 6 7 {name[-6]} " for name, synset in VALIDATION.items()]
    (root / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))
    (root / "LOC_sample_submission.csv").write_text("ImageId,PredictionString\n0,n01440764 1 2 3 4\n")
    (root / "ILSVRC/Annotations/val").mkdir(parents=True)
    (root / "ILSVRC/Annotations/val/1.xml").write_text("<annotation/>")
    assert_imagenet(train_on(cli, root / given, "train.epochs=10", out=tmp_path / "run"))


def test_imagenets_official_tars_are_read_where_they_lie(tmp_path, cli):
    made, root = make_images(tmp_path / "made", under("train", SYNSETS), suffix=".JPEG"), tmp_path / "imagenet"
    flat_validation(made, "val", VALIDATION)
    root.mkdir()

    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    inner = {
        f"{name}.tar": write_tar(tmp_path / "x.tar", files(made / "train" / name)).read_bytes() for name in SYNSETS
    }
    write_tar(root / "ILSVRC2012_img_train.tar", inner)
    write_tar(root / "ILSVRC2012_img_val.tar", files(made / "val"))
    assert "ILSVRC2012_devkit_t12.tar.gz" in train_on(cli, root, status=2).said

    order = ["n01443537", "n01484850", "n01440764"]  # the kit's own, which is not the sorted one
    synsets = np.array(list(enumerate(order, 1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets})
    truth = "".join(f"{order.index(synset) + 1}\n" for synset in VALIDATION.values()).encode()
    kit = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth}
    write_tar(root / "ILSVRC2012_devkit_t12.tar.gz", {f"ILSVRC2012_devkit_t12/data/{k}": v for k, v in kit.items()})
    found = train_on(cli, root, "train.epochs=10", "data.memory_mb=0")
    assert_imagenet(found)
    assert "100.00" in cli("evaluate", found.run, f"data.root={root.rename(tmp_path / 'moved')}").out
    assert len(list((tmp_path / "moved").iterdir())) == 3


def test_a_tar_that_is_cut_short_or_compressed_is_explained(tmp_path, cli):
    image = encoded(np.asarray(Image.effect_noise((64, 64), 50)))
    whole = write_tar(tmp_path / "data.tar", {f"{name}/{n}.png": image for name in "ab" for n in range(5)})
    whole.write_bytes(whole.read_bytes()[: 7 * len(image)])
    assert "download it again" in train_on(cli, whole, status=2).said
    assert "unpack it" in train_on(cli, whole.rename(tmp_path / "data.tar.gz"), status=2).said


@pytest.mark.parametrize("place", ["cells", "train"])
def test_a_second_copy_of_the_set_beside_its_classes_is_no_class(place, tmp_path, cli):
    found = train_on(cli, make_images(tmp_path / "data", under(place, TRAIN) | under(f"{place}/cells", TRAIN)))
    assert (found.classes, sum(found.images.values())) == (["cat", "dog"], 9)
    assert "holds the classes beside it once more" in found.said


def test_masks_beside_a_classs_images_are_left_out(tmp_path, cli):
    folders = ["cat/images", "cat/masks", "dog/images", "dog/masks"]
    found = train_on(cli, make_images(tmp_path / "data", dict.fromkeys(folders, 4)))
    assert (found.classes, sum(found.images.values())) == (["cat", "dog"], 8)
    assert "masks are no images of a class" in found.said
