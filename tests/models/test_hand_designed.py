from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nas.costs.counting import Cost, count_cost
from nas.errors import InputError
from nas.layers import KINDS, CircularConv2d, ConvFactory, initialise_convolutions
from nas.models.densenet import DenseNet
from nas.models.resnet import BasicBlock, CifarResNet, imagenet_resnet
from nas.models.wide_resnet import WideResNet

OPTIMAL = ConvFactory("optimal")
SMALL = [partial(CifarResNet, 8, 0.6), partial(WideResNet, 10, 1), partial(DenseNet, 10, 5)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cifar_cost(*arguments, **options):
    return count_cost(CifarResNet(*arguments, **options), (3, 32, 32))


def test_exact_counts_at_depth_20():
    assert cifar_cost(20) == Cost(269_722, 40_551_040)
    assert cifar_cost(20, 3.875, conv=OPTIMAL) == Cost(204_093, 40_388_080)


# Table 5 of the optimal separable paper: billions of MACs and millions of parameters.
@pytest.mark.parametrize(
    ("depth", "macs", "parameters", "optimal_macs", "optimal_parameters"),
    [
        (20, 0.04055, 0.270, 0.04054, 0.206),
        (32, 0.06886, 0.464, 0.06760, 0.352),
        (56, 0.12548, 0.853, 0.12180, 0.643),
        (110, 0.25289, 1.728, 0.24370, 1.298),
    ],
)
def test_published_resnet_costs(depth, macs, parameters, optimal_macs, optimal_parameters):
    plain, optimal = cifar_cost(depth), cifar_cost(depth, 3.875, conv=OPTIMAL)
    assert plain.macs / 1e9 == pytest.approx(macs, abs=1e-5)
    assert plain.parameters / 1e6 == pytest.approx(parameters, abs=1e-3)
    assert optimal.macs / 1e9 == pytest.approx(optimal_macs, rel=0.015)
    assert optimal.parameters / 1e6 == pytest.approx(optimal_parameters, rel=0.015)


@pytest.mark.parametrize(
    ("build", "parameters"),
    [
        (partial(imagenet_resnet, 18), 11_689_512),
        (partial(imagenet_resnet, 50, conv=ConvFactory("circular")), 25_557_032),
        (WideResNet, 36_479_194),  # published as 36.5M
        (DenseNet, 769_162),  # published as 0.8M
    ],
)
def test_parameter_counts(build, parameters):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build().parameters()) == parameters


@pytest.mark.parametrize(("kind", "kernel_size"), list(zip(KINDS, (3, 5, 7, 5), strict=True)))
@pytest.mark.parametrize("build", SMALL)
def test_every_weight_gets_a_gradient_at_an_odd_image_size(build, kind, kernel_size):
    model = build(in_channels=1, classes=4, conv=ConvFactory(kind), kernel_size=kernel_size)
    logits = model(torch.randn(4, 1, 11, 9))
    assert logits.shape == (4, 4)
    F.cross_entropy(logits, torch.arange(4)).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    assert model.eval()(torch.randn(1, 1, 1, 2)).shape == (1, 4)


@pytest.mark.parametrize("build", SMALL)
def test_kind_and_size_reach_every_spatial_convolution(build):
    model = build(conv=ConvFactory("circular"), kernel_size=5)
    convs = {(type(m), m.kernel_size) for m in model.modules() if isinstance(m, nn.Conv2d)}
    assert convs - {(nn.Conv2d, (1, 1))} == {(CircularConv2d, (5, 5))}


def test_imagenet_resnet_keeps_its_square_stem():
    with torch.device("meta"):
        model = imagenet_resnet(18, in_channels=1, classes=7, conv=ConvFactory("circular"), kernel_size=5)
        assert model.eval()(torch.empty(2, 1, 33, 40)).shape == (2, 7)
    assert (type(model.conv1), model.conv1.kernel_size) == (nn.Conv2d, (7, 7))
    assert [m.kernel_size for m in model.modules() if isinstance(m, CircularConv2d)] == [(5, 5)] * 16


def test_the_shortcut_subsamples_and_pads_with_zeros():
    block, x = BasicBlock(2, 5, 2, ConvFactory(), 3), torch.rand(2, 2, 5, 5)
    nn.init.zeros_(block.residual[-1].weight)
    expected = torch.zeros(2, 5, 3, 3)
    expected[:, 1:3] = x[:, :, ::2, ::2]
    assert torch.equal(block(x), expected)


@pytest.mark.parametrize(("mode", "gain"), [("fan_in", 2), ("fan_out", 1)])
@pytest.mark.parametrize("conv", [ConvFactory(), OPTIMAL, ConvFactory("optimal", depth=4)])
def test_optimal_stacks_start_with_the_gain_of_a_dense_layer(conv, mode, gain):
    model = nn.Sequential(conv(124, 248, 3, padding=0))
    initialise_convolutions(model, mode)
    assert model(torch.randn(16, 124, 4, 4)).var().item() == pytest.approx(gain, rel=0.2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(CifarResNet, 18), "such as 14 or 20"),
        (partial(CifarResNet, 2), "such as 8 or 14"),
        (partial(CifarResNet, 8, float("nan")), "width"),
        (partial(CifarResNet, 8, kernel_size=4), "odd"),
        (partial(WideResNet, 20), r"6n \+ 4"),
        (partial(DenseNet, growth=0), "growth"),
        (partial(imagenet_resnet, 20), "18, 34, 50"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
