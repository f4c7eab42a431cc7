"""No command overwrites results, trusts a damaged file, spoils the data or gives away what is private."""

import json
import logging
import re
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from support import ROOT, TINY, for_family, make_images
from torch import nn

import nas

BRIEF = (*TINY, "search.epochs=1", "train.epochs=1")
TRIALS = ("search.trials=2", "search.trial_epochs=1")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    nas.run("quickstart", [*BRIEF, *TRIALS, "train.baseline=true"], out=run)
    return run


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.mark.parametrize("command", ["run", "search", "train", "study"])
@pytest.mark.parametrize(
    "deleted",
    ["checkpoints/*", "checkpoints/train.*", "checkpoints/search.*", "checkpoints/trials.json", "*/*/train.*"],
)
def test_results_whose_checkpoints_were_deleted_are_not_overwritten(command, deleted, run, cli):
    for path in list(run.glob(deleted)):
        path.unlink()
    before = contents(run)
    genotype = ["--genotype", run] * (command == "train")
    said = cli(command, "quickstart", *BRIEF, *TRIALS, "train.lr=0.5", *genotype, "--out", run, status=2).err
    assert "would be overwritten" in said
    assert contents(run) == before


def test_an_old_resnet_is_not_compared_with_a_new_training(run, cli):
    for name in ("checkpoints/train.safetensors", "metrics.jsonl", "result.json"):
        (run / name).unlink()
    assert "train.safetensors is gone" in cli("run", run, "train.epochs=2", "--out", run, status=2).err


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7, 0.9, 1])
def test_a_checkpoint_with_a_zeroed_block_is_refused(share, run, cli):
    path = run / "checkpoints/train.safetensors"
    content = bytearray(path.read_bytes())
    end = int(share * len(content))
    content[end - 4096 : end] = bytes(4096)
    path.write_bytes(content)
    for command in (["evaluate", run], ["export", run, "--format", "safetensors"]):
        assert "train.safetensors is damaged" in cli(*command, status=2).err


def test_a_checkpoint_whose_header_still_parses_is_refused_too(run, cli):
    path = run / "checkpoints/train.safetensors"
    path.write_bytes(path.read_bytes().replace(b'steps\\": 5', b'steps\\": 6'))
    assert "header does not match" in cli("run", run, "--out", run, status=2).err


def test_released_checkpoints_have_no_checksum_and_open():
    run = ROOT / "tests/stored_runs/version2/in_training"
    with safe_open(run / "checkpoints/train.safetensors", "pt") as file:
        assert "checksums" not in file.metadata()["nas"]
    assert isinstance(nas.load_model(run), nn.Module)


@pytest.mark.parametrize("command", ["run", "study"])
@pytest.mark.parametrize("out", ["cells", "cells/cat", "cells/cat/..", "link", "."])
def test_a_run_is_kept_out_of_the_data(command, out, tmp_path, cli):
    root = make_images(tmp_path / "cells", {"cat": 6, "dog": 6})
    (tmp_path / "link").symlink_to(root)
    before = contents(tmp_path)
    assert "mix with the data" in cli(command, "folder", f"data.root={root}", "--out", tmp_path / out, status=2).err
    assert contents(tmp_path) == before


@pytest.fixture(scope="module")
def on_own_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    counts = {f"{split}/{name}": 6 for split in ("train", "test") for name in ("c\x1b[2Jat", "dog")}
    root = make_images(folder / "images", counts)
    (root / "test/dog/0.png").rename(root / "test/c\x1b[2Jat/stray.png")
    (root / "test/c\x1b[2Jat/1.png").rename(root / "test/dog/stray.png")
    nas.train("folder", [*BRIEF, f"data.root={root}"], genotype="darts_v2", out=folder / "run")
    return folder / "run", root


def test_predictions_and_plots_are_kept_out_of_the_data(on_own_images, cli):
    run, root = on_own_images
    assert "part of the data" in cli("predict", run, root, "--out", root / "labels.csv", status=2).err
    assert "part of the data" in cli("robustness", run, "--out", root / "test/dog", status=2).err
    for name in ("submission.csv", "predictions.csv"):
        cli("predict", run, root, "--out", root / name)
    assert nas.evaluate(run, data=root) == nas.evaluate(run)


@pytest.mark.parametrize("name", ["a.csv", "a.md", "a.tex", "a.html", "p.csv", "m.safetensors", "k.svg"])
def test_an_output_replaces_only_its_like(name, on_own_images, tmp_path, cli):
    run, root = on_own_images
    command = {"a": ["report", run], "p": ["predict", run, root], "m": ["export", run], "k": ["kernels"]}[name[0]]
    for _ in range(2):
        cli(*command, "--out", tmp_path / name)
    (tmp_path / name).write_text("image,label")
    assert "did not write" in cli(*command, "--out", tmp_path / name, status=2).err
    assert (tmp_path / name).read_text() == "image,label"


def test_the_users_images_are_beside_the_report_and_not_in_it(on_own_images, tmp_path):
    run = on_own_images[0]
    pictures = [own["png"] for own in json.loads((run / "review.json").read_text())["mistakes"]]
    nas.report(run, out=tmp_path / "sent.html")
    assert pictures
    for page, beside in [(run / "report.html", "mistakes.html"), (tmp_path / "sent.html", "sent-mistakes.html")]:
        assert "image/png" not in page.read_text()
        assert beside in page.read_text()
        assert all(own in page.with_name(beside).read_text() for own in pictures)


def test_control_characters_never_reach_the_terminal(on_own_images, tmp_path, cli, caplog):
    run, root = on_own_images
    (bad := tmp_path / "\x1b]0;title\x07\r\n\x9b\u202e.png").write_bytes(b"no image")
    with caplog.at_level(logging.WARNING, "nas"):
        nas.predict(run, [tmp_path, root / "test/dog"])
    outputs = [
        cli("predict", run, tmp_path, root / "test"),
        cli("predict", run, bad, status=2),
        cli("evaluate", run),
        cli("evaluate", bad, status=2),
    ]
    for said in [*caplog.messages, *(own.out + own.err for own in outputs)]:
        assert said.replace("\n", "").isprintable()
        assert "\\x1b" in said
    assert outputs[1].err.count("\n") == 1


@pytest.mark.parametrize(
    "settings", [["data.crop=pad", "data.channels=1"], ["data.crop=resized", "data.background=90"]]
)
def test_following_the_exports_recipe_gives_our_pixels(settings, tmp_path):
    seen = []

    def network(classes, channels):
        layers = nn.Sequential(nn.Flatten(), nn.Linear(channels * 20 * 28, classes))
        layers.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        return layers

    nas.register_network("seeing")(network)
    root, run = make_images(tmp_path / "images", {"a": 5, "b": 5}), tmp_path / "run"
    nas.train(
        "folder", [*for_family("seeing", BRIEF), f"data.root={root}", "data.image_size=[20,28]", *settings], out=run
    )
    with safe_open(nas.export(run, "safetensors"), "pt") as file:
        steps = json.loads(file.metadata()["nas"])["preprocessing"]
    manual = {}
    exec(re.findall(r"```python\n(import math.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)[0], manual)
    noise = Image.fromarray(np.random.RandomState(0).randint(256, size=(130, 301, 4), dtype=np.uint8))
    (sideways := Image.Exif())[274] = 6
    noise.save(tmp_path / "clear.png")
    noise.resize((9, 13)).convert("L").save(tmp_path / "small.png")
    for name, exif in [("plain.jpg", b""), ("turned.jpg", sideways), ("turned.tif", sideways)]:
        noise.convert("RGB").save(tmp_path / name, exif=exif)
    paths = sorted(tmp_path.glob("*.*"))
    nas.predict(run, paths)
    assert steps["antialias"]
    assert np.abs(np.stack([manual["prepared"](path, steps) for path in paths]) - seen[-1].numpy()).max() < 1e-4


class Sorting(nn.Module):
    """ONNX has no eigenvalues."""

    def __init__(self, classes, exotic):
        super().__init__()
        self.linear, self.exotic = nn.Linear(28, classes), exotic

    def forward(self, images):
        rows = images[:, 0]
        return self.linear(torch.linalg.eigvalsh(rows @ rows.mT) / 100 if self.exotic else rows.mean(1))


def trained_sorting(exotic, out):
    nas.register_network("sorting")(lambda classes, channels: Sorting(classes, exotic))
    nas.train("quickstart", for_family("sorting", BRIEF), out=out)


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_an_export_holds_no_path_of_this_machine(format, tmp_path):
    trained_sorting(False, tmp_path)
    content = (path := nas.export(tmp_path, format)).read_bytes()
    if format == "pt2":
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        assert torch.export.load(path).module()(torch.zeros(3, 1, 28, 28)).shape == (3, 10)
    assert b"linear" in content
    assert [word for word in (str(ROOT), str(tmp_path), "site-packages", ".py") if word.encode() in content] == []


def test_an_op_that_onnx_lacks_is_named_with_the_mend(tmp_path, cli):
    trained_sorting(True, tmp_path)
    done = cli("export", tmp_path, status=2)
    assert "eigh" in done.err
    assert "export as pt2" in done.err
    assert not done.out
    assert np.isfinite(torch.export.load(nas.export(tmp_path, "pt2")).module()(torch.ones(2, 1, 28, 28)).sum().item())


@pytest.mark.parametrize("name", ["normal.png", "reduce.svg", "normal.pdf", "robustness.json", "robustness.png"])
def test_a_command_that_fills_a_folder_replaces_only_its_own_files(name, finished_run, tmp_path, cli):
    command = ["render", "darts_v2", "--format", name[-3:], "--out", tmp_path]
    if name.startswith("robustness"):
        command = ["robustness", finished_run, "data.limit=10", "--repeats", "1", "--out", tmp_path]
    cli(*command)
    cli(*command)
    (tmp_path / name).write_text("mine")
    assert "would replace it" in cli(*command, status=2).err
    assert (tmp_path / name).read_text() == "mine"
