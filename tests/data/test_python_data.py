"""Data from Python, and one way from any picture to the network: scoring, predicting and exporting agree."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from data_forms import (
    BRIEF,
    CLASSES,
    LEARN,
    coloured,
    encoded,
    stripes,
    tar_folders,
    write_folders,
    write_npz,
    write_parquet,
    write_table,
)
from PIL import Image
from support import TINY, make_images, metrics
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import nas

VALUES = {"train": stripes(30), "test": stripes(12, 1)}
SPLITS = {name: (coloured(values), labels) for name, (values, labels) in VALUES.items()}
LABELS = SPLITS["test"][1]
NORMALISED = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.2)])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("files"), SPLITS)


def train(out, datasets, *changes):
    nas.train("folder", [*BRIEF, *changes], datasets=datasets, out=out)
    return SimpleNamespace(data=nas.load_config(out).data, **json.loads((out / "data.json").read_text()))


def pairs(image=lambda pixels: pixels, label=int):
    return [[(image(x), label(y)) for x, y in zip(*split, strict=True)] for split in SPLITS.values()]


def image_folders(root, transform):
    return [ImageFolder(root / split, transform) for split in SPLITS]


def from_files(write, convert=coloured, *arguments):
    def make(folder):
        splits = {name: (convert(values), labels) for name, (values, labels) in VALUES.items()}
        return (
            [f"data.root={write(folder, splits, *arguments)}", f"data.cache={folder}/.cache"],
            None,
            splits["test"][0],
        )

    return make


def from_arrays(convert):
    def make(folder):
        datasets = [(convert(values), labels) for values, labels in VALUES.values()]
        return [], datasets, datasets[1][0]

    return make


def from_image_folder(transform):
    def make(folder):
        datasets = image_folders(write_folders(folder, SPLITS), transform)
        normalised = transform is NORMALISED
        return [], datasets, np.stack([x.numpy() for x, _ in datasets[1]]) if normalised else SPLITS["test"][0]

    return make


def bands(values):
    return (values[..., None] * np.linspace(100, 3000, 13) + 400).astype(np.uint16)


KINDS = {
    "folders": from_files(write_folders),
    "table": from_files(write_table),
    "npz": from_files(write_npz),
    "Parquet": from_files(write_parquet),
    "tar": from_files(tar_folders),
    "thermal PNG": from_files(write_folders, lambda x: (29990 + 70 * x).astype(np.uint16)),
    "float TIFF": from_files(write_folders, lambda x: (290 + 11 * x).astype(np.float32), ".tif"),
    "pages": from_files(write_folders, lambda x: bands(x).transpose(0, 3, 1, 2), ".tif", tifffile.imwrite),
    "float npz": from_files(write_npz, lambda x: coloured(x).astype(np.float32)),
    "PIL": from_image_folder(None),
    "ToTensor": from_image_folder(transforms.ToTensor()),
    "Normalize": from_image_folder(NORMALISED),
    "byte arrays": from_arrays(coloured),
    "floats to 255": from_arrays(lambda x: coloured(x).astype(np.float32)),
    "13 bands": from_arrays(bands),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_run_evaluate_predict_and_the_export_agree(kind, tmp_path):
    changes, datasets, raw = KINDS[kind](tmp_path / "data")
    run = tmp_path / "run"
    result = nas.train("folder", [*BRIEF, "train.epochs=4", *changes], datasets=datasets, out=run)
    # The loss shows a difference that the accuracy would hide.
    expected = (result["top1"], pytest.approx(metrics(run)[-1]["test_loss"], rel=1e-4))

    def scores(chances):
        return 100 * (chances.argmax(1) == LABELS).sum() / len(LABELS), -np.log(
            chances[range(len(LABELS)), LABELS]
        ).mean()

    def predicted(images):
        names = json.loads((run / "data.json").read_text())["classes"]
        guesses = [{each["class"]: each["probability"] for each in own["classes"]} for own in nas.predict(run, images)]
        return scores(np.array([[own[name] for name in names] for own in guesses]))

    evaluated = [nas.evaluate(run, datasets=datasets)]
    assert predicted(raw) == expected
    if (tmp_path / "data" / "test").is_dir() and kind != "Normalize":
        evaluated.append(nas.evaluate(run, data=tmp_path / "data"))
        assert predicted(tmp_path / "data" / "test") == expected
    assert all((each["top1"], each["loss"]) == expected for each in evaluated)

    described = {"nas": ""}
    program = torch.export.load(nas.export(run, "pt2"), extra_files=described).module()
    steps = json.loads(described["nas"])["preprocessing"]
    images = raw[..., None] if raw.ndim == 3 else raw if raw.shape[1] == 12 else raw.transpose(0, 2, 3, 1)
    images = (images.astype(np.float64) * steps["scale"] - steps["mean"]) / steps["std"]
    assert scores(program(torch.from_numpy(images).permute(0, 3, 1, 2).float()).softmax(1).detach().numpy()) == expected
    assert steps["transformed"] == (kind in ("Normalize", "floats to 255"))


@pytest.mark.parametrize(
    "make",
    [
        lambda root: image_folders(root, NORMALISED),
        lambda root: image_folders(root, transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])),
        lambda root: image_folders(root, transforms.RandomInvert(1)),
        lambda root: [Subset(each, range(len(each))) for each in image_folders(root, NORMALISED)],
        lambda root: [ImageFolder(root / s, loader=lambda p: np.asarray(Image.open(p))[..., ::-1]) for s in SPLITS],
        lambda root: pairs(lambda pixels: pixels.astype(np.float32), CLASSES.__getitem__),
    ],
    ids=["normalised", "cropped", "inverted", "subset", "BGR", "floats to 255"],
)
def test_a_run_on_transformed_images_refuses_files(make, files, tmp_path, cli):
    assert train(tmp_path, make(files)).data.transformed
    for command in (["evaluate", tmp_path, "--data", files], ["predict", tmp_path, files]):
        assert "a transform of your own" in cli(*command, status=2).err


def test_files_are_taken_with_a_warning_where_the_images_origin_is_unknown(files, tmp_path, cli):
    train(tmp_path / "arrays", pairs(label=CLASSES.__getitem__))
    assert "cannot know how they were made" in cli("evaluate", tmp_path / "arrays", "--data", files).err
    augmented = transforms.Compose([transforms.RandomRotation(30), transforms.ToTensor()])
    train(
        tmp_path / "known",
        [ImageFolder(files / "train", augmented), ImageFolder(files / "test", transforms.ToTensor())],
    )
    assert "cannot know" not in cli("predict", tmp_path / "known", files / "test").err


def test_images_of_another_kind_are_refused(files, tmp_path):
    normalised, plain = image_folders(files, NORMALISED), image_folders(files, None)
    unit = image_folders(files, transforms.ToTensor())
    for mixed in ([normalised[0], plain[1]], [normalised[0], unit[1]], [plain[0], normalised[1]]):
        with pytest.raises(nas.InputError, match="holds"):
            train(tmp_path / "mixed", mixed)
    for name, own, other in (("normalised", normalised, plain), ("plain", plain, normalised)):
        train(tmp_path / name, own)
        with pytest.raises(nas.InputError, match="holds"):
            nas.evaluate(tmp_path / name, datasets=other)
        with pytest.raises(nas.InputError, match="holds"):
            nas.predict(tmp_path / name, other[1][0][0])
    with pytest.raises(nas.InputError, match="color_jitter"):
        train(tmp_path / "jitter", normalised, "train.color_jitter=true")


class Hub:
    """As much of a Hugging Face data set as is used."""

    column_names = ("img", "id", "label")
    features = {"label": SimpleNamespace(names=CLASSES)}  # noqa: RUF012

    def __init__(self, images, labels, image):
        self.rows = [{"img": image(x), "id": "x", "label": int(y)} for x, y in zip(images, labels, strict=True)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, key):
        return [row[key] for row in self.rows] if isinstance(key, str) else self.rows[key]


FORMS = {
    "string labels": lambda: pairs(label=CLASSES.__getitem__),
    "(N, 1) labels": lambda: pairs(label=lambda label: np.array([label])),
    "one-hot labels": lambda: pairs(label=lambda label: torch.eye(3)[label]),
    "encoded bytes": lambda: pairs(encoded),
    "dict rows": lambda: [[{"image": Image.fromarray(x), "label": y} for x, y in split] for split in pairs()],
    "hub": lambda: {name: Hub(*split, Image.fromarray) for name, split in SPLITS.items()},
    "undecoded": lambda: [Hub(*split, lambda x: {"bytes": encoded(x), "path": None}) for split in SPLITS.values()],
    "arrays": lambda: [(images, labels[:, None]) for images, labels in SPLITS.values()],
    "tensors": lambda: [TensorDataset(*map(torch.from_numpy, split)) for split in SPLITS.values()],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_rows_and_labels(form, files, tmp_path):
    found = train(tmp_path / "run", FORMS[form]())
    assert found.classes == (CLASSES if form in ("string labels", "hub", "undecoded") else ["0", "1", "2"])
    nas.train("folder", [*BRIEF, f"data.root={files}"], out=tmp_path / "files")
    assert metrics(tmp_path / "run")[-1]["test_loss"] == metrics(tmp_path / "files")[-1]["test_loss"]


@pytest.mark.parametrize("label", [lambda y: [y, 2], lambda y: np.array([1, y > 0, 0]), lambda y: ["a", "b", "c"]])
def test_several_labels_for_one_image_are_refused(label, tmp_path):
    with pytest.raises(nas.InputError, match="several labels"):
        train(tmp_path, pairs(label=label))


def test_a_test_set_that_lacks_a_class_keeps_its_labels(tmp_path):
    root = make_images(tmp_path / "data", {"train/a": 3, "train/b": 3, "train/c": 3, "test/b": 2, "test/c": 1})
    assert train(tmp_path / "run", image_folders(root, None)).counts["test"] == [0, 2, 1]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", [(32, 32, 13), (13, 32, 32), (16, 16, 40), (20, 24, 2)])
def test_channels_may_be_first_or_last(shape, wrap, tmp_path):
    images = np.random.RandomState(0).randint(0, 256, (12, *shape), np.uint8)
    data = train(tmp_path, ([(wrap(image), number % 2) for number, image in enumerate(images)],)).data
    expected = shape if shape[0] == 13 else (shape[2], *shape[:2])
    assert (data.channels, *data.image_size) == expected


def test_an_ambiguous_order_is_asked_about(tmp_path):
    images, labels = np.zeros((12, 8, 8, 8), np.uint8), np.arange(12) % 2
    images[..., 0], images[:, 0, 0, 1] = 255, np.arange(12)
    with pytest.raises(nas.InputError, match=r"ambiguous.*data.channel_axis"):
        train(tmp_path / "cube", (images, labels))
    assert train(tmp_path / "cube", (images, labels), "data.channel_axis=last").data.mean[::2] == (1, 0, 0, 0)
    for oblong in (images[:, :7, :, :6], torch.from_numpy(images[:, :7, :, :6])):
        with pytest.raises(nas.InputError, match="7 channels first, or 6 last"):
            train(tmp_path / "oblong", (oblong, labels))


def test_uint16_arrays_are_learnt(tmp_path):
    datasets = [((29990 + 70 * values).astype(np.uint16), labels) for values, labels in VALUES.values()]
    assert nas.train("folder", [*LEARN, "train.epochs=20"], datasets=datasets, out=tmp_path)["top1"] == 100


def test_a_lone_data_set_is_scored_whole_unless_the_run_held_part_of_it_out(tmp_path):
    own, other = pairs()
    train(tmp_path, own)
    assert nas.evaluate(tmp_path, datasets=(own,))["loss"] == pytest.approx(metrics(tmp_path)[-1]["test_loss"])
    assert [nas.evaluate(tmp_path, datasets=each)["images"] for each in (own, other)] == [6, 12]
    with pytest.raises(nas.InputError, match="`datasets`"):
        nas.evaluate(tmp_path)


def test_study_derive_and_robustness_take_datasets(files, tmp_path):
    datasets = image_folders(files, NORMALISED)
    settings = [*TINY, "search.epochs=1", "train.epochs=1", "study.searches=1", "study.seeds=1", "study.parallel=2"]
    study = nas.study("folder", settings, datasets=datasets, out=tmp_path)
    robustness = nas.robustness(tmp_path / "trials/winner-0", datasets=datasets, repeats=1)
    assert robustness["groups"][0]["errors"]["shear"]["mean"][0] == pytest.approx(100 - study["groups"][-1]["mean"])
    search = tmp_path / "trials/search-0"
    assert len(nas.derive(search, perturb=True, tuning_epochs=0, datasets=datasets).normal) == 4
    with pytest.raises(nas.InputError, match=r"other training data|The data has changed"):
        nas.derive(search, perturb=True, datasets=datasets[::-1])


def test_a_model_that_always_names_the_largest_class_is_not_reported_as_a_plain_90(tmp_path, cli):
    for name, count in {"a": 450, "b": 40, "c": 10}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(count):
            shade = 50 * (number % 5)  # alike in every class; a single shade would leave BN no variance
            Image.new("L", (4, 4), shade).save(tmp_path / "data" / name / f"{number}.png")
    command = ["train", "folder", *BRIEF, f"data.root={tmp_path / 'data'}", "--out", tmp_path / "run"]
    output = cli(*command, "train.epochs=4", "data.padding=0")
    result = json.loads(output.out)
    assert [result[key] for key in ("top1", "balanced_top1", "macro_f1")] == pytest.approx([90, 100 / 3, 6000 / 190])
    for text in (output.err, cli("evaluate", tmp_path / "run").err, (tmp_path / "run/report.html").read_text()):
        assert "no better than always naming the largest class" in text


def test_a_target_transform_that_changes_the_labels_drops_the_folders_names(files, tmp_path):
    def folders(change):
        return [ImageFolder(files / split, target_transform=change) for split in SPLITS]

    assert train(tmp_path / "turned", folders(lambda label: 2 - label)).classes == ["0", "1", "2"]
    assert train(tmp_path / "kept", folders(torch.tensor)).classes == CLASSES


def test_numbers_given_to_a_run_whose_classes_are_numbers_are_not_shifted(tmp_path):
    (images, labels), (test_images, _) = SPLITS.values()
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels + 1, x_test=test_images, y_test=LABELS + 1)
    nas.train("folder", [*BRIEF, f"data.root={tmp_path / 'data.npz'}"], out=tmp_path / "run")
    own = nas.evaluate(tmp_path / "run")
    assert nas.evaluate(tmp_path / "run", datasets=(test_images, LABELS + 1)) == own
    with pytest.raises(nas.InputError, match="Give the names, as text"):
        nas.evaluate(tmp_path / "run", datasets=(test_images[:8], LABELS[:8] + 1))


@pytest.mark.parametrize("form", [str, Image.open, lambda path: np.array(Image.open(path))])
def test_a_list_of_images_and_a_list_of_labels_are_a_data_set(form, files, tmp_path):
    paths = [sorted((files / split).rglob("*.png")) for split in SPLITS]
    found = train(tmp_path / "run", [(list(map(form, own)), [path.parent.name for path in own]) for own in paths])
    assert (found.classes, found.counts) == (CLASSES, {"train": [10, 10, 10], "test": [4, 4, 4]})


def test_predict_takes_the_dict_rows_that_training_does(tmp_path):
    rows = [[{"id": "a", "img": image, "label": label} for image, label in split] for split in pairs(Image.fromarray)]
    train(tmp_path / "run", rows)
    expected = nas.predict(tmp_path / "run", SPLITS["test"][0].copy())
    for given, count in ((rows[1], 12), (rows[1][0], 1)):
        chances = [
            [each["classes"][0]["probability"] for each in own]
            for own in (nas.predict(tmp_path / "run", given), expected)
        ]
        assert chances[0] == pytest.approx(chances[1][:count], abs=1e-5)


def test_predict_names_the_shape_of_an_array_that_is_no_image(files, tmp_path):
    train(tmp_path / "run", pairs(Image.fromarray))
    for given in (np.zeros(192), torch.zeros(192), np.array(1), np.zeros((1, 1, 3, 8, 8))):
        with pytest.raises(nas.InputError, match=re.escape(f"An array of shape {tuple(given.shape)} is no image")):
            nas.predict(tmp_path / "run", given)
    paths = np.array([str(path) for path in (files / "test").rglob("*.png")])
    assert [own["image"] for own in nas.predict(tmp_path / "run", paths)] == paths.tolist()


def test_a_class_with_no_test_image_is_named(tmp_path, caplog):
    training, testing = pairs(Image.fromarray)
    train(tmp_path / "whole", [training, testing])
    assert "no test image" not in caplog.text
    train(tmp_path / "run", [training, [(image, label) for image, label in testing if label != 1]])
    assert "no test image, so the balanced accuracy leaves them out: 1." in caplog.text


@pytest.mark.parametrize("scale", [transforms.Normalize(0.5, 0.2), lambda values: values * 255])
def test_a_run_on_rescaled_floats_refuses_plain_ones(scale, files, tmp_path):
    whole = transforms.Compose([transforms.ToTensor(), scale])
    train(tmp_path / "run", [ImageFolder(files / split, whole) for split in SPLITS])
    plain = ImageFolder(files / "test", transforms.ToTensor())
    with pytest.raises(nas.InputError, match="plain pixels from 0 to 1"):
        nas.evaluate(tmp_path / "run", datasets=plain)
    with pytest.raises(nas.InputError, match="plain pixels from 0 to 1"):
        nas.predict(tmp_path / "run", plain)


def test_a_data_set_that_lacks_the_runs_transform_is_refused(files, tmp_path):
    cropped = [ImageFolder(files / split, transforms.CenterCrop(8)) for split in SPLITS]
    train(tmp_path / "run", cropped)
    nas.evaluate(tmp_path / "run", datasets=cropped)
    with pytest.raises(nas.InputError, match="its files' own pixels"):
        nas.evaluate(tmp_path / "run", datasets=ImageFolder(files / "test"))
    assert "top1" in nas.evaluate(tmp_path / "run", datasets=list(ImageFolder(files / "test")))


def test_a_bright_normalised_image_is_not_taken_for_plain_pixels(tmp_path):
    whole = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    train(tmp_path / "run", pairs(lambda pixels: whole(pixels // 128 * 255)))
    assert len(nas.predict(tmp_path / "run", whole(SPLITS["test"][0][0] // 2 + 128))) == 1
