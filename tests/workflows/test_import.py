import argparse
import json
import os

import numpy as np
import pytest
import torch
from support import TINY, distance, draw, draw_weight, make_images, reference, stored

import nas


def weights_of(name):
    def tensor(key, shape):
        if key.endswith("w_transform_matrix"):
            return torch.tensor(reference("circular_matrices")["radial"]["5"])
        if len(shape) > 1:
            return draw_weight(key, shape)
        values = 0.1 * draw(key, shape)
        return 1 + values.abs() if key.endswith("running_var") else 1 + values if key.endswith("weight") else values

    return {key: tensor(key, shape).float() for key, shape in reference(name)["tensors"].items()}


@pytest.fixture
def bring_in(cli, tmp_path):
    def run(content, genotype, *settings, status=0, **options):
        torch.save(content, tmp_path / "weights.pt", **options)
        genotype = json.dumps(reference(genotype)["genotype"]) if isinstance(genotype, str) else json.dumps(genotype)
        return cli(
            "import",
            tmp_path / "weights.pt",
            "--genotype",
            genotype,
            *settings,
            "--out",
            tmp_path / "run",
            status=status,
        )

    return run


def assert_gives_the_stored_logits(run, name):
    size = reference(name)["image_size"]
    assert distance(nas.load_model(run)(draw("images", (2, 3, size, size)).float()), reference(name)["logits"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "stem", "layout"),
    [
        ("checkpoint_cifar", "small", "even"),
        ("checkpoint_circle", "small", "radial"),
        ("checkpoint_imagenet", "large", "even"),
    ],
)
def test_original_checkpoints_give_their_logits(name, stem, layout, bring_in, tmp_path):
    bring_in(weights_of(name), name)
    assert_gives_the_stored_logits(tmp_path / "run", name)
    model = nas.load_config(tmp_path / "run").model
    assert (model.channels, model.stem, model.circular_layout) == (8, stem, layout)
    assert "already holds" in bring_in(weights_of(name), name, status=2).err


@pytest.mark.parametrize(("key", "zipped"), [("state_dict", True), ("model", False)])
def test_wrapped_cuda_checkpoints_with_numpy_scalars_load(key, zipped, bring_in, tmp_path, monkeypatch):
    weights = {f"module.{name}": tensor for name, tensor in weights_of("checkpoint_cifar").items()}
    weights["module.stem.1.num_batches_tracked"] = torch.tensor(5)
    content = {
        key: weights,
        "best_acc_top1": np.float64(97.1),
        "curve": np.arange(3),
        "args": argparse.Namespace(seed=1),
    }
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    bring_in(content, "checkpoint_cifar", _use_new_zipfile_serialization=zipped)
    assert b"cuda:3" in (tmp_path / "weights.pt").read_bytes()
    assert_gives_the_stored_logits(tmp_path / "run", "checkpoint_cifar")


def test_a_checkpoint_cannot_run_code(bring_in, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert (
        "asks to run"
        in bring_in({"state_dict": weights_of("checkpoint_cifar"), "x": Trap()}, "checkpoint_cifar", status=2).err
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        ("dil_circle_conv", "dil_conv"),
        ("sep_conv_5x5", "sep_conv_3x3"),
        ("sep_conv_5x5", "max_pool_3x3"),
        ("[2, 3, 4, 5]", "[3, 4, 5]"),
    ],
)
def test_a_genotype_that_does_not_fit_is_named_as_the_cause(change, bring_in, tmp_path):
    genotype = json.loads(json.dumps(reference("checkpoint_circle")["genotype"]).replace(*change))
    assert "The genotype does not fit" in bring_in(weights_of("checkpoint_circle"), genotype, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "does not hold"),
        ({"cells.0._ops.0._ops.3.op.1.weight": torch.zeros(1)}, "supernet"),
    ],
)
def test_other_files_are_refused(content, message, bring_in):
    assert message in bring_in(content, "checkpoint_cifar", status=2).err


def test_imported_weights_evaluate_and_fine_tune_on_other_data(bring_in, tmp_path, cli):
    bring_in(weights_of("checkpoint_imagenet"), "checkpoint_imagenet", "data.image_size=64")
    seven = make_images(tmp_path / "seven", {f"n0{number}": 1 for number in range(7)})
    assert list(nas.evaluate(tmp_path / "run", data=seven)["classes"]) == [f"n0{number}" for number in range(7)]

    root = make_images(tmp_path / "images", {"a": 6, "b": 6})
    tiny = [setting for setting in TINY if not setting.startswith("model.")]
    command = ["train", "folder", *tiny, f"data.root={root}", f"train.init_from={tmp_path / 'run'}", "train.lr=1e-9"]
    cli(*command, "runtime.pause_after_epochs=1", "--out", tmp_path / "tuned")
    source = stored((tmp_path / "run").rename(tmp_path / "gone"), "train")
    cli(*command, "--out", tmp_path / "tuned")
    tuned = stored(tmp_path / "tuned", "train")
    assert tuned["weights/classifier.weight"].shape == (2, 128)
    for name in source:
        if name.endswith("weight") and "classifier" not in name:
            assert distance(tuned[name], source[name]) < 1e-5


def test_ten_classes_of_ones_own_are_not_taken_for_cifar(bring_in, tmp_path):
    assert (
        "Set data.name=folder"
        in bring_in(weights_of("checkpoint_cifar"), "checkpoint_cifar", "data.name=cifar100", status=2).err
    )
    root = make_images(tmp_path / "images", dict.fromkeys("abcdefghij", 2))
    bring_in(weights_of("checkpoint_cifar"), "checkpoint_cifar", f"data.root={root}")
    assert list(nas.evaluate(tmp_path / "run")["classes"]) == list("abcdefghij")
