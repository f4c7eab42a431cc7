"""CIFAR's batches and their download, against a server on loopback."""

import dataclasses
import functools
import hashlib
import http.server
import os
import pickle
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import TINY

import nas
from nas.data.cifar import RELEASES, cifar_sources


def write_release(root, name, protocol=4, key=str):
    release, classes = RELEASES[name], 10 if name == "cifar10" else 100
    folder = root / release.folder
    folder.mkdir(parents=True)
    names = {key(f"{release.label_prefix}label_names"): [key(f"class {n}") for n in range(classes)]}
    (folder / release.meta_file).write_bytes(pickle.dumps(names, protocol))
    pixels = np.random.RandomState(0).randint(0, 256, (classes, 3072), dtype=np.uint8)
    for file in (*release.train_files, release.test_file):
        batch = {
            key("data"): pixels,
            key(f"{release.label_prefix}labels"): list(np.arange(classes)),
            "coarse_labels": [0],
        }
        (folder / file).write_bytes(pickle.dumps(batch, protocol))
    return pixels


@pytest.mark.parametrize(
    ("name", "protocol", "key"), [("cifar10", 2, str.encode), ("cifar10", 5, str), ("cifar100", 4, str)]
)
def test_rebuilt_copies_are_read(name, protocol, key, tmp_path):
    pixels = write_release(tmp_path, name, protocol, key)
    for root in (tmp_path, tmp_path / RELEASES[name].folder):
        sources = cifar_sources(name, root)
        assert sources.classes[3] == "class 3"
        assert sources.splits["test"].labels.tolist() == list(range(len(pixels)))
        assert sources.splits["test"].images[3, 1, 2, 5] == pixels[3, 1024 + 2 * 32 + 5]
        assert len(sources.splits["train"].labels) == len(pixels) * len(RELEASES[name].train_files)


def test_the_official_files_python_2_pickles_are_read(tmp_path):
    write_release(tmp_path, "cifar10")
    raw = bytes(range(256)) * 12
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x00\x0c\x00\x00" + raw + b"tb"
    )
    (tmp_path / "cifar-10-batches-py" / "test_batch").write_bytes(
        b"\x80\x02}(U\x04data" + array + b"U\x06labels]K\x07au."
    )
    test = cifar_sources("cifar10", tmp_path).splits["test"]
    assert (test.images.numpy().tobytes(), test.labels.tolist()) == (raw, [7])


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_release(tmp_path, "cifar10")
    (tmp_path / "cifar-10-batches-py" / "data_batch_2").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(nas.InputError, match=r"data_batch_2.*only plain data"):
        cifar_sources("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [None, b"", pickle.dumps({"data": np.zeros((2, 5)), "labels": [0, 1]})])
def test_a_missing_or_damaged_batch_is_named(content, tmp_path, cli):
    write_release(tmp_path, "cifar10")
    path = tmp_path / "cifar-10-batches-py" / "test_batch"
    path.unlink() if content is None else path.write_bytes(content)
    assert str(path) in cli("train", "darts_cifar10", f"data.root={tmp_path}", "--out", tmp_path / "run", status=2).err


@pytest.fixture
def serve(tmp_path, monkeypatch):
    write_release(tmp_path / "served", "cifar10")
    archive = tmp_path / "served" / "cifar.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(tmp_path / "served" / "cifar-10-batches-py", "cifar-10-batches-py")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def point_at(file=archive.name, md5=hashlib.md5(archive.read_bytes()).hexdigest()):  # noqa: B008
            url = f"http://127.0.0.1:{server.server_port}/{file}"
            monkeypatch.setitem(RELEASES, "cifar10", dataclasses.replace(RELEASES["cifar10"], url=url, md5=md5))

        yield point_at
        server.shutdown()


def test_the_download_is_checked_unpacked_and_not_repeated(serve, tmp_path, cli):
    serve()
    cli("train", "darts_cifar10", *TINY, f"data.root={tmp_path / 'data'}", "--out", tmp_path / "run")
    serve(file="gone.tar.gz")
    assert len(cifar_sources("cifar10", tmp_path / "data").splits["train"].labels) == 50


@pytest.mark.parametrize(("fault", "message"), [({"md5": "0" * 32}, "checksum"), ({"file": "gone.tar.gz"}, "404")])
def test_a_failed_download_says_what_to_do_and_leaves_nothing(fault, message, serve, tmp_path, cli):
    serve(**fault)
    error = cli("search", "darts_cifar10", f"data.root={tmp_path / 'data'}", "--out", tmp_path / "run", status=2).err
    assert message in error
    assert "set data.root" in error
    assert not list(tmp_path.glob("data/*")) + list(tmp_path.glob("run"))


def test_without_a_network_the_command_says_what_to_do_and_does_not_retry(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/cifar.tar.gz"
        monkeypatch.setitem(RELEASES, "cifar10", dataclasses.replace(RELEASES["cifar10"], url=url))
        output = cli("search", "darts_cifar10", f"data.root={tmp_path / 'data'}", "--out", tmp_path / "run", status=2)
    error = " ".join(output.err.split())
    assert "refused" in error
    assert "set data.root" in error
    assert "Trying again" not in error
    assert not list(tmp_path.glob("data/*"))


def test_several_runs_unpack_into_one_folder(serve, tmp_path):
    serve()
    with ThreadPoolExecutor(4) as runs:
        results = list(runs.map(cifar_sources, ["cifar10"] * 4, [tmp_path / "data"] * 4))
    assert [len(sources.splits["train"].labels) for sources in results] == [50] * 4
    assert sorted(os.listdir(tmp_path / "data")) == ["cifar-10-batches-py", "cifar.tar.gz"]
