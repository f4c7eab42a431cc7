"""Each option of the retraining, against PyTorch's and torchvision's own or a plain count."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from support import BY_SGD, MODERN, TINY, TINY_RESNET, assert_same_bits, make_images, metrics, stored
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchvision.transforms.v2 import InterpolationMode, functional

import nas
from nas.config import TrainConfig
from nas.data.batches import Piece
from nas.data.sources import ArraySource
from nas.data.splits import Split
from nas.data.trivial_augment import MOVES, TONES, trivial_augment
from nas.jobs import Job
from nas.runtime.precision import LossScale
from nas.runtime.weights import FlatWeights, with_gaps
from nas.training.average import MovingAverage
from nas.training.mixing import mixed
from nas.training.optimisers import Optimiser, build_optimiser

RESNET = [*TINY_RESNET, "model.width=0.5"]


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2)).double()


@pytest.mark.parametrize("decay_all", [True, False])
@pytest.mark.parametrize("kind", ["sgd", "nesterov", "adamw"])
def test_an_update_is_pytorchs(kind, decay_all):
    ours, theirs = small_network(), small_network()
    choice = {"optimizer": "adamw"} if kind == "adamw" else {"nesterov": kind == "nesterov"}
    settings = TrainConfig(weight_decay=0.1, momentum=0.8, grad_clip=None, decay_norms_and_biases=decay_all, **choice)
    optimiser = build_optimiser(weights := FlatWeights(ours), settings)
    matrices = [theirs[0].weight, theirs[3].weight]
    others = [theirs[0].bias, theirs[1].weight, theirs[1].bias, theirs[3].bias]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.1 * decay_all}]
    if kind == "adamw":
        reference = torch.optim.AdamW(groups, 0.05, betas=(0.8, 0.999))
    else:
        reference = torch.optim.SGD(groups, 0.05, momentum=0.8, nesterov=kind == "nesterov")
    for _ in range(5):
        for weight in theirs.parameters():
            weight.grad = torch.randn_like(weight)
        optimiser.step(torch.cat(with_gaps([weight.grad for weight in theirs.parameters()], weights.gaps)), 0.05)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-7, rtol=0)


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_a_gradient_that_overflowed_moves_nothing(kind):
    weights = FlatWeights(small_network().float(), LossScale(torch.device("cpu")))
    optimiser = build_optimiser(weights, TrainConfig(optimizer=kind, weight_decay=0.1, decay_norms_and_biases=False))
    before = copy.deepcopy(weights.state() | optimiser.state())
    optimiser.step(torch.full_like(weights.values, math.inf), 0.1)
    torch.testing.assert_close(weights.state() | optimiser.state(), before, atol=0, rtol=0)


def test_the_average_is_pytorchs_and_leaves_the_trained_weights_alone():
    network = small_network()
    network.append(nn.Linear(3, 2).double())
    network[4].weight = network[3].weight
    average = MovingAverage(weights := FlatWeights(network), 0.3)
    decays = [0.1, 2 / 11, 3 / 12, 0.3, 0.3]
    reference = AveragedModel(network, avg_fn=lambda mean, new, n: new + decays[n - 1] * (mean - new), use_buffers=True)
    reference.update_parameters(network)
    for step in range(5):
        weights.values.add_(torch.randn_like(weights.values))
        network[:2](torch.randn(4, 5).double())
        average.update(step)
        reference.update_parameters(network)
    expected = {name: own for name, own in reference.module.state_dict().items() if own.is_floating_point()}
    torch.testing.assert_close(average.state(), {f"average/{name}": own for name, own in expected.items()})
    trained = copy.deepcopy(network.state_dict())
    with average.in_place():
        torch.testing.assert_close({name: network.state_dict()[name] for name in expected}, expected)
    torch.testing.assert_close(network.state_dict(), trained, atol=0, rtol=0)


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.4, 0), (0, 1), (0.4, 1)])
def test_a_mixed_label_gives_each_class_its_share_of_the_pixels(mixup, cutmix):
    labels = torch.arange(3000) % 3
    images = torch.eye(3).double()[labels][:, :, None, None].expand(-1, -1, 10, 14)
    piece = mixed(Piece(images, labels, 1, 7), 3, mixup, cutmix)
    torch.testing.assert_close(piece.labels, piece.images.mean(dim=(2, 3)))
    taken = 1 - piece.images[torch.arange(3000), labels]
    is_cut = ((taken == 0) | (taken == 1)).flatten(1).all(dim=1)
    assert is_cut.double().mean() == pytest.approx(cutmix / (1 + bool(mixup)), abs=0.03)
    boxes = taken[is_cut]
    assert torch.equal(boxes, boxes.amax(dim=1, keepdim=True) * boxes.amax(dim=2, keepdim=True))
    if mixup:
        assert stats.kstest(taken[~is_cut, 0, 0], stats.beta(mixup, mixup).cdf).pvalue > 0.01
    if cutmix:  # a side s covers s - s²/4 once it is clipped, and s² is uniform
        assert boxes.mean() == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.02)


def moved(images, angle=0.0, translate=(0, 0), shear=(0.0, 0.0)):
    return functional.affine(images, angle, list(translate), 1.0, list(shear), InterpolationMode.BILINEAR)


TORCHVISIONS = {
    "shear_x": lambda x, s: moved(x, shear=(math.degrees(math.atan(0.99 * s)), 0)),
    "shear_y": lambda x, s: moved(x, shear=(0, math.degrees(math.atan(0.99 * s)))),
    "translate_x": lambda x, s: moved(x, translate=(int(32 * s), 0)),
    "translate_y": lambda x, s: moved(x, translate=(0, int(32 * s))),
    "rotate": lambda x, s: functional.rotate(x, 135 * s, InterpolationMode.BILINEAR),
    "brightness": lambda x, s: functional.adjust_brightness(x, 1 + 0.99 * s),
    "saturation": lambda x, s: functional.adjust_saturation(x, 1 + 0.99 * s),
    "contrast": lambda x, s: functional.adjust_contrast(x, 1 + 0.99 * s),
    "sharpness": lambda x, s: functional.adjust_sharpness(x, 1 + 0.99 * s),
    "posterize": lambda x, s: functional.posterize(x, 8 - round(6 * abs(s))),
    "solarize": lambda x, s: functional.solarize(x, 1 - abs(s)),
    "autocontrast": lambda x, s: functional.autocontrast(x),
    "equalize": lambda x, s: functional.equalize(x),
}


def test_each_trivial_change_is_torchvisions():
    names = ["identity", *MOVES, *TONES]
    chosen = [(kind, strength) for strength in (-0.625, 0.3125) for kind in range(14)]
    images = 0.1 + 0.7 * torch.rand(28, 3, 36, 40, generator=torch.Generator().manual_seed(0))
    draws = np.array([((kind + 0.5) / 14, (strength + 1) / 2) for kind, strength in chosen])
    changed = trivial_augment(images, draws, lambda move, own: move(own))
    for image, ours, (kind, strength) in zip(images, changed, chosen, strict=True):
        expected = TORCHVISIONS[names[kind]](image, strength) if kind else image
        assert (ours - expected).abs().max() < 1e-3, names[kind]


@pytest.mark.parametrize("channels", [1, 5])
def test_trivial_changes_take_any_channels(channels):
    images = torch.rand(14, channels, 9, 7, generator=torch.Generator().manual_seed(0))
    draws = np.array([((kind + 0.5) / 14, 0.8) for kind in range(14)])
    changed = trivial_augment(images, draws, lambda move, own: move(own))
    assert 0 <= changed.min() <= changed.max() <= 1
    assert sum(map(torch.equal, changed, images)) <= 3  # identity, saturation, and equalising so few pixels


def test_a_balanced_pass_has_all_classes_alike_and_in_time_every_image():
    labels = np.random.RandomState(0).permutation(np.repeat([0, 1, 3], [90, 8, 2]))
    split = Split.whole(ArraySource(torch.zeros(100, 1, 2, 2), labels))
    orders = [split.balanced_order(seed) for seed in range(30)]
    for order in orders:
        assert sorted(np.bincount(labels[order])) == [0, 33, 33, 34]
        assert all(np.ptp(np.bincount(order, minlength=100)[labels == label]) <= 1 for label in (0, 1, 3))
    assert set(np.concatenate(orders)) == set(range(100))
    assert len(set(labels[orders[0][:10]])) > 1


def test_a_per_step_rate_follows_the_cosine_through_its_ramp(tmp_path, monkeypatch):
    rates, step = [], Optimiser.step
    monkeypatch.setattr(Optimiser, "step", lambda *given: rates.append(given[2]) or step(*given))
    nas.train("quickstart", [*RESNET, *BY_SGD, "train.per_step_schedule=true", "train.ramp_epochs=1"], out=tmp_path)
    assert rates == pytest.approx([0.05 * (1 + math.cos(math.pi * t / 10)) * min((t + 1) / 5, 1) for t in range(10)])
    assert [line["lr"] for line in metrics(tmp_path)] == [rates[0], rates[5]]


def test_with_every_option_a_run_continues_exactly_and_its_average_is_what_is_used(tmp_path):
    root = make_images(tmp_path / "images", {"a": 24, "b": 9, "c": 5})
    settings = [*TINY, *MODERN, f"data.root={root}", "model.genotype=darts_v2", "train.epochs=3"]
    result = nas.train("folder", settings, out=tmp_path / "whole")
    with pytest.raises(nas.Paused):
        nas.train("folder", [*settings, "runtime.pause_after_epochs=1"], out=tmp_path / "paused")
    nas.train("folder", settings, out=tmp_path / "paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["train"])
    assert nas.evaluate(result["run"])["loss"] == pytest.approx(metrics(result["run"])[-1]["test_loss"], rel=1e-5)
    tensors, loaded = stored(result["run"], "train"), nas.load_model(result["run"]).classifier.weight
    assert torch.equal(loaded, tensors["average/classifier.weight"])
    assert not torch.equal(loaded, tensors["weights/classifier.weight"])


def test_a_fine_tuned_average_starts_from_the_other_runs_weights(finished_run, tmp_path):
    frozen = ["train.lr=1e-12", "train.average_decay=0.99", "train.epochs=1", "data.limit=8"]
    nas.train("quickstart", ["device=cpu", *frozen, f"train.init_from={finished_run}"], out=tmp_path)
    torch.testing.assert_close(*(next(nas.load_model(run).parameters()) for run in (tmp_path, finished_run)))


def test_nesterov_is_refused_with_adamw(cli, tmp_path):
    message = cli("train", "quickstart", "train.optimizer=adamw", "train.nesterov=true", "--out", tmp_path, status=2)
    assert "nesterov is a form of SGD" in message.err


@pytest.mark.parametrize(
    ("family", "setting", "is_fast", "precision"),
    [
        ("stack", "runtime.precision=auto", True, torch.bfloat16),
        ("stack", "runtime.precision=auto", False, torch.float32),
        ("stack", "runtime.precision=float32", True, torch.float32),
        ("cells", "runtime.precision=auto", True, torch.float32),
        ("resnet_cifar", "runtime.precision=auto", True, torch.float32),  # the papers' recipes keep their bits
    ],
)
def test_a_cpu_takes_bfloat16_only_where_it_gains(family, setting, is_fast, precision, monkeypatch):
    monkeypatch.setattr("nas.jobs.job.has_fast_bfloat16", lambda: is_fast)
    job = Job("train", nas.load_config("quickstart", [f"model.family={family}", setting]))
    assert job.precision(torch.device("cpu")) == precision
