"""evaluate, predict, export and robustness."""

import json
import sys

import numpy as np
import pytest
import safetensors
import torch
import torchvision.transforms.functional as vision
from PIL import Image
from support import ROOT, TINY, TINY_RESNET, make_images, metrics, run_process

import nas
from nas.data.distortion import rotate, shear

MIXED = nas.Genotype(
    normal=[("sep_circle_conv_5x5", 0), ("opt_sep_conv_3x3", 1)],
    normal_concat=[2],
    reduce=[("dil_circle_conv_5x5", 0), ("opt_dil_conv_3x3", 1), ("skip_connect", 1), ("avg_pool_3x3", 2)],
    reduce_concat=[2, 3],
)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A run with circular and optimal separable ops that has learnt three colours."""
    folder = tmp_path_factory.mktemp("colours")
    root = make_images(
        folder / "images", {f"{split}/{name}": 8 for split in ("train", "test") for name in ("a", "b", "c")}, (15, 18)
    )
    nas.train(
        "folder",
        [*TINY, f"data.root={root}", "model.channels=23", "train.epochs=12"],
        genotype=MIXED,
        out=folder / "run",
    )
    return folder


def test_evaluate_gives_the_logged_accuracy_by_class(finished_run, cli):
    result, last = json.loads(cli("evaluate", finished_run, "--json").out), metrics(finished_run)[-1]
    assert (result["top1"], result["top5"]) == (last["test_top1"], last["test_top5"])
    assert np.mean([scores["top1"] for scores in result["classes"].values()]) == pytest.approx(result["top1"])
    assert "| Ankle boot " in cli("evaluate", finished_run).out


def test_evaluate_on_another_folder_matches_classes_by_name(colours, tmp_path):
    make_images(tmp_path, {"c": 3})
    (tmp_path / "a").symlink_to(colours / "images" / "test" / "b")  # wrongly labelled
    result = nas.evaluate(colours / "run", data=tmp_path)
    assert {name: (scores["images"], scores["top1"]) for name, scores in result["classes"].items()} == {
        "a": (8, 0),
        "c": (3, 100),
    }
    assert nas.evaluate(colours / "run", data=colours / "images") == nas.evaluate(colours / "run")


def test_predict_names_classes_with_the_models_probabilities(colours, cli):
    file, data = colours / "images/test/b/0.png", nas.load_config(colours / "run").data
    first, *rest = json.loads(cli("predict", colours / "run", file, colours / "images/test/c", "--json").out)
    assert [first["classes"][0]["class"], *{image["classes"][0]["class"] for image in rest}, len(rest)] == ["b", "c", 8]
    logits = nas.load_model(colours / "run")(
        vision.normalize(vision.to_tensor(Image.open(file)), data.mean, data.std)[None]
    )
    assert [guess["probability"] for guess in first["classes"]] == pytest.approx(
        sorted(logits.softmax(1)[0].tolist())[::-1], abs=1e-5
    )
    assert "| b " in cli("predict", colours / "run", file, "--top", 1).out
    assert "not an image" in cli("predict", colours / "run", ROOT / "README.md", status=2).err


def test_exports_run_without_this_package_at_any_batch_size(colours, cli, tmp_path):
    pytest.importorskip("onnxruntime")
    images = torch.randn(7, 3, 15, 18)
    np.savez(
        tmp_path / "io.npz", images=images.numpy(), logits=nas.load_model(colours / "run")(images).detach().numpy()
    )
    for format in ("onnx", "pt2"):
        assert (
            cli("export", colours / "run", "--out", tmp_path / f"model.{format}").out == f"{tmp_path}/model.{format}\n"
        )
    program = """
import sys
sys.modules["nas"] = None
import json, numpy, onnxruntime, torch
io, extra = numpy.load("io.npz"), {"nas": ""}
session, module = onnxruntime.InferenceSession("model.onnx"), torch.export.load("model.pt2", extra_files=extra).module()
for size in (1, 7):
    images = io["images"][:size]
    for logits in (session.run(["logits"], {"images": images})[0], module(torch.tensor(images)).detach().numpy()):
        numpy.testing.assert_allclose(logits, io["logits"][:size], rtol=1e-4, atol=1e-4)
assert session.get_modelmeta().custom_metadata_map["nas"] == extra["nas"]
print(extra["nas"])
"""
    description = json.loads(run_process(sys.executable, "-c", program, cwd=tmp_path).stdout)
    assert description["classes"] == ["a", "b", "c"]
    assert description["preprocessing"]["mean"] == list(nas.load_config(colours / "run").data.mean)


def test_safetensors_hold_the_folded_weights_without_the_auxiliary_head(colours, tmp_path):
    path = nas.export(colours / "run", "safetensors", out=tmp_path)
    torch.testing.assert_close(safetensors.torch.load_file(path), dict(nas.load_model(colours / "run").state_dict()))
    with safetensors.safe_open(path, "pt") as file:
        assert nas.load_genotype(file.metadata()["nas"]) == MIXED
        assert "auxiliary" not in " ".join(file.keys())


@pytest.mark.parametrize("angle", [-70.0, 25.0])
def test_distortions_equal_torchvisions(angle):
    image, degrees, bilinear = torch.rand(1, 3, 12, 17), torch.tensor([angle]), vision.InterpolationMode.BILINEAR
    torch.testing.assert_close(rotate(image, degrees), vision.rotate(image, angle, bilinear), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        shear(image, degrees), vision.affine(image, 0, [0, 0], 1, [angle, 0], bilinear), atol=1e-4, rtol=0
    )
    assert torch.equal(shear(image, torch.tensor([90.0])), shear(image, torch.tensor([89.0])))


def test_robustness_compares_runs_and_groups_seeds(finished_run, cli, tmp_path):
    for seed in (0, 1):
        settings = ["data.name=fashion_mnist", *TINY_RESNET, "data.limit=20", "model.width=0.25", f"seed={seed}"]
        nas.train("resnet_cifar10", settings, out=tmp_path / f"$net^^{seed}$")
    output = cli("robustness", finished_run, *sorted(tmp_path.glob("$*")), "--out", tmp_path / "out")
    result = json.loads((tmp_path / "out" / "robustness.json").read_text())
    assert result["angles"] == list(range(0, 100, 10))
    assert [len(group["runs"]) for group in result["groups"]] == [1, 2]
    rotation = result["runs"][0]["errors"]["rotation"]
    assert rotation[0] == [100 - metrics(finished_run)[-1]["test_top1"]] * 3
    assert min(rotation[9]) > max(rotation[1])
    assert len({tuple(repeat) for repeat in zip(*rotation, strict=True)}) == 3
    assert result["groups"][0]["errors"]["rotation"]["std"][9] == pytest.approx(np.std(rotation[9], ddof=1))
    assert "| 90°" in output.out
    assert Image.open(tmp_path / "out" / "robustness.png").width > 500
    assert nas.robustness(tmp_path / "$net^^1$")["runs"] == result["runs"][2:]
