"""NumPy's and Parquet files, and torchvision's sets."""

import functools
import http.server
import threading
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from data_forms import (
    BRIEF,
    CLASSES,
    coloured,
    encoded,
    stripes,
    tar_folders,
    train_on,
    write_folders,
    write_npz,
    write_parquet,
    write_table,
)
from scipy.io import savemat
from support import CPU, assert_same_bits
from torchvision import datasets
from torchvision.datasets.utils import calculate_md5

import nas
from nas.data.opening import open_data
from nas.data.readers import npz, vision

SPLITS = {
    name: (coloured(values), labels) for name, (values, labels) in {"train": stripes(18), "test": stripes(6, 1)}.items()
}
(IMAGES, LABELS), (TEST_IMAGES, TEST_LABELS) = SPLITS.values()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    from nas.data import blobs

    monkeypatch.setattr(blobs, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.parametrize("size", [12, 9])
def test_the_same_images_in_every_form_give_the_same_run(size, tmp_path, cli):
    forms = [write_folders, write_table, write_npz, write_parquet, tar_folders]
    runs = [train_on(cli, form(tmp_path / form.__name__, SPLITS), f"data.image_size={size}") for form in forms]
    for found in runs:
        assert (found.classes, found.counts) == (CLASSES, {"train": [6, 6, 6], "test": [2, 2, 2]})
        assert_same_bits(runs[0].run, found.run, ["train"])
        data = open_data(nas.load_config(found.run), CPU.device)[1]
        data.hold_in_memory(["test"])
        if size == 12:
            assert torch.equal(data.splits["test"].source.images.permute(0, 2, 3, 1), torch.from_numpy(TEST_IMAGES))
        assert nas.evaluate(runs[0].run, data=found.data.root) == nas.evaluate(runs[0].run)


NPZ = {
    "MedMNIST": {
        "train_images": IMAGES,
        "train_labels": LABELS[:, None].astype(np.uint8),
        "test_images": TEST_IMAGES,
        "test_labels": TEST_LABELS[:, None],
        "val_images": 255 - IMAGES[:3],
        "val_labels": LABELS[:3, None],
    },
    "Keras": {"x_train": IMAGES[..., 0], "y_train": LABELS, "x_test": TEST_IMAGES[..., 0], "y_test": TEST_LABELS},
    "one-hot, channels first": {
        "X_train": IMAGES.transpose(0, 3, 1, 2),
        "Y_train": np.eye(3)[LABELS],
        "X_valid": TEST_IMAGES.transpose(0, 3, 1, 2),
        "Y_valid": np.eye(3)[TEST_LABELS],
    },
    "floats": {"x_train": IMAGES / 255, "y_train": LABELS * 1.0, "x_test": TEST_IMAGES / 255, "y_test": TEST_LABELS},
}


@pytest.mark.parametrize("form", NPZ)
def test_an_npz_is_read_with_its_own_splits(form, tmp_path, cli):
    (tmp_path / "data").mkdir()
    np.savez_compressed(tmp_path / "data" / "set.npz", **NPZ[form])
    found = train_on(cli, tmp_path / "data")
    assert (found.classes, found.counts["train"], found.counts["test"]) == (["0", "1", "2"], [6, 6, 6], [2, 2, 2])
    assert ("validation" in found.counts, found.data.channels) == (form == "MedMNIST", 1 if form == "Keras" else 3)


def test_arrays_may_be_unnamed_or_in_a_file_each(tmp_path, cli):
    np.savez(tmp_path / "plain.npz", IMAGES, LABELS + 1)
    found = train_on(cli, tmp_path / "plain.npz")
    assert (found.classes, found.images) == (["1", "2", "3"], {"train": 15, "test": 3})
    (tmp_path / "data").mkdir()
    for name, array in NPZ["Keras"].items():
        np.save(tmp_path / "data" / name, array)
    assert train_on(cli, tmp_path / "data").images == {"train": 18, "test": 6}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "labels": np.stack([LABELS > 0, LABELS > 1], 1)}, "several labels"),
        ({"images": IMAGES, "labels": LABELS[:-1]}, "a label for each of its 18 images"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "Python objects, which are never loaded"),
        ({"images": IMAGES, "fine_labels": LABELS, "coarse_labels": LABELS // 2}, "data.label_column"),
        ({"images": IMAGES.reshape(18, -1), "labels": LABELS}, "holds no images"),
        ({"x_test": IMAGES, "y_test": LABELS}, "no training split"),
    ],
)
def test_an_npz_that_cannot_be_trained_on_is_explained(arrays, message, tmp_path, cli):
    np.savez(tmp_path / "data.npz", **arrays)
    assert message in train_on(cli, tmp_path / "data.npz", status=2).said


def test_an_array_past_the_limit_is_refused_from_its_header(tmp_path, cli):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 99, 99)})
    assert "limit of 256 GB" in train_on(cli, tmp_path / "data.npz", status=2).said


def test_a_large_array_streams_from_the_cache(tmp_path, cli, cache, monkeypatch):
    path = write_npz(tmp_path / "data", SPLITS)
    whole = train_on(cli, path)
    assert not cache.exists()
    monkeypatch.setattr(npz, "_IN_MEMORY", 0)
    assert_same_bits(whole.run, train_on(cli, path, "data.memory_mb=0", "runtime.workers=2").run, ["train"])
    assert len(list(cache.glob("arrays/*.v1"))) == 2


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_a_damaged_file_is_named(suffix, tmp_path, cli):
    (tmp_path / f"data{suffix}").write_bytes(b"PK\3\4PAR1 and then nothing")
    assert f"data{suffix}" in train_on(cli, tmp_path / f"data{suffix}", status=2).said


@pytest.mark.parametrize("given", [".", "data", "data/*.parquet"])
def test_parquet_has_its_classes_names_and_a_test_split_of_minus_one_is_unlabelled(given, tmp_path, cli):
    splits = {"train": SPLITS["train"], "test": (TEST_IMAGES, np.full(6, -1))}
    root = write_parquet(tmp_path / "hub", splits, names=["zebra", "yak", "ox"])
    found = train_on(cli, root / given, out=tmp_path / "run")
    assert (found.classes, found.images) == (["zebra", "yak", "ox"], {"train": 15, "test": 3})
    assert "6 images of the test split are left out" in found.said


def test_parquet_of_bare_bytes_and_text_labels(tmp_path, cli):
    contents = [None, *map(encoded, IMAGES[1:])]
    table = {"png": contents, "kind": [*np.array(CLASSES)[LABELS[:-1]], None], "split": ["train", "train", "test"] * 6}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "all.parquet")
    found = train_on(cli, tmp_path / "all.parquet")
    assert (found.classes, found.images) == (CLASSES, {"train": 12, "test": 5})
    assert "no label: row 17 of all.parquet" in found.said
    assert found.result["skipped"] == ["row 0 of all.parquet"]


def test_parquet_with_several_labels_is_refused(tmp_path, cli):
    table = pyarrow.table({"image": list(map(encoded, IMAGES)), "labels": [[0, 1]] * 18})
    pyarrow.parquet.write_table(table, tmp_path / "all.parquet")
    assert "one class" in train_on(cli, tmp_path / "all.parquet", status=2).said


def test_a_run_does_not_continue_on_other_classes(tmp_path, cli):
    root = write_parquet(tmp_path / "first", SPLITS)
    found = train_on(cli, root)
    other = write_parquet(tmp_path / "second", SPLITS, names=CLASSES[::-1])
    assert "The data has changed" in train_on(cli, other, out=found.run, status=2).said
    assert "The data has changed" in cli("evaluate", found.run, f"data.root={other}", status=2).err


def test_a_torchvision_set_is_downloaded_once_and_read(tmp_path, cli, monkeypatch):
    (served := tmp_path / "served").mkdir()
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    )
    for split, (images, labels) in SPLITS.items():
        savemat(file := served / f"{split}.mat", {"X": images.transpose(1, 2, 3, 0), "y": labels[:, None]})
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        monkeypatch.setitem(datasets.SVHN.split_list, split, [url, file.name, calculate_md5(file)])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        found = train_on(cli, tmp_path / "data", "data.name=torchvision:SVHN")
    finally:
        server.shutdown()
        server.server_close()
    assert found.counts == {"train": [6, 6, 6], "test": [2, 2, 2]}
    assert_same_bits(found.run, train_on(cli, write_folders(tmp_path / "folders", SPLITS)).run, ["train"])
    assert nas.evaluate(found.run)["top1"] == found.result["top1"]
    command = ["train", "folder", *BRIEF, "--out", tmp_path / "other"]
    assert "Did you mean 'SVHN'" in cli(*command, "data.name=torchvision:SVNH", status=2).err
    assert (
        "cannot open ImageNet" in cli(*command, "data.name=torchvision:ImageNet", f"data.root={served}", status=2).err
    )


@pytest.mark.parametrize("name", vision._SETS)
def test_every_torchvision_set_takes_the_arguments_that_it_is_given(name, tmp_path):
    build = getattr(datasets, name.partition("-")[0])
    for arguments in vision._SETS[name].values() if name != "FakeData" else ():
        with pytest.raises((RuntimeError, OSError, ImportError)):  # for want of its files, not for an argument
            build(root=str(tmp_path), **arguments)


@pytest.mark.parametrize("names", ["Xtrain ytrain Xtest ytest", "trainX trainy testX testy"])
def test_an_arrays_name_may_be_one_word(names, tmp_path, cli):
    arrays = dict(zip(names.split(), (IMAGES, LABELS, TEST_IMAGES, TEST_LABELS), strict=True))
    np.savez(tmp_path / "data.npz", **arrays)
    assert train_on(cli, tmp_path / "data.npz").counts == {"train": [6, 6, 6], "test": [2, 2, 2]}


def test_a_further_parquet_split_is_not_merged_into_its_namesake(tmp_path, cli):
    root = write_parquet(tmp_path / "set", SPLITS | {"train_small": SPLITS["test"], "test_ood": SPLITS["test"]})
    found = train_on(cli, root)
    assert found.counts == {"train": [6, 6, 6], "test": [2, 2, 2]}
    assert "Left out, as no split is named so" in found.said


def test_a_parquet_column_with_names_does_not_displace_one_called_label(tmp_path, cli):
    columns = {"image": list(map(encoded, IMAGES)), "camera": np.arange(len(LABELS)) % 2, "label": LABELS}
    metadata = {"huggingface": '{"info": {"features": {"camera": {"names": ["left", "right"]}}}}'}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path := tmp_path / "train.parquet")
    assert "each of 'camera', 'label' could be the label" in train_on(cli, path, status=2).said
    assert train_on(cli, path, "data.label_column=label").classes == ["0", "1", "2"]
