import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

from nas.errors import InputError
from nas.layers import (
    KINDS,
    CircularConv2d,
    ConvFactory,
    IntegratedConv2d,
    OptimalSeparableConv2d,
    convert_convolutions,
    fold_convolutions,
)

CLASSES = {
    "square": nn.Conv2d,
    "circular": CircularConv2d,
    "integrated": IntegratedConv2d,
    "optimal": OptimalSeparableConv2d,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_model():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding="same", padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.Sequential(nn.Conv2d(8, 8, 5, (2, 1), (4, 3), dilation=2, bias=False), nn.ReLU()),
        nn.Conv2d(8, 8, 3, padding="valid", groups=4),
        nn.Conv2d(8, 4, 1),
    )


def kinds_in(model):
    return [type(layer) for layer in (model[0], model[2][0], model[3], model[4])]


@pytest.mark.parametrize("kind", KINDS)
def test_factory_keeps_the_size_and_has_no_bias(kind):
    factory = ConvFactory(kind)
    layer = factory(6, 9, 5, stride=2, dilation=2)
    assert type(layer) is CLASSES[kind]
    assert layer(torch.randn(1, 6, 9, 8)).shape == (1, 9, 5, 4)
    assert not layer(torch.zeros(1, 6, 9, 8)).any()
    assert type(factory(6, 9, 1)) is nn.Conv2d


def test_settings_reach_the_layers():
    conv = nn.Conv2d(8, 8, 5)
    assert convert_convolutions(conv, "integrated", layout="radial").layout == "radial"
    layer = convert_convolutions(
        conv, "optimal", depth=3, internal_width="4*min", spatially_separable=True, internal_norm=True
    )
    assert [step.kernel_size for step in layer.plan] == [(1, 1), (5, 1), (1, 5)]
    assert [norm.num_features for norm in layer.norms] == [32, 32]


@pytest.mark.parametrize("kernel_size", [None, 3, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_conversion_keeps_shapes_and_leaves_the_source_alone(kind, kernel_size):
    model, x = small_model().eval(), torch.randn(2, 3, 11, 12)
    before = model(x)
    converted = convert_convolutions(model, kind, kernel_size=kernel_size)
    grouped = nn.Conv2d if kind == "optimal" else CLASSES[kind]
    assert kinds_in(converted) == [CLASSES[kind], CLASSES[kind], grouped, nn.Conv2d]
    assert converted[2][0].kernel_size == (kernel_size or 5,) * 2
    assert converted(x).shape == before.shape

    for tensor in converted.state_dict().values():
        tensor.zero_()
    assert kinds_in(model) == [nn.Conv2d] * 4
    assert torch.equal(model(x), before)


def test_weights_carry_over_there_and_back():
    model, x = small_model().eval(), torch.randn(2, 3, 11, 12)
    circular = convert_convolutions(model, "circular")
    assert_close(circular.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(convert_convolutions(circular, "square")(x), model(x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_root_convolution_keeps_its_bias_padding_mode_dtype_and_flags(kind):
    conv = nn.Conv2d(62, 31, 3, padding=1, padding_mode="replicate", dtype=torch.float64).eval()
    conv.weight.requires_grad_(False)
    converted = convert_convolutions(conv, kind, kernel_size=5)
    for layer in (converted, fold_convolutions(converted)):
        zeros = torch.zeros(1, 62, 6, 6, dtype=torch.float64)
        assert torch.equal(layer(zeros), conv(zeros))
        flat = layer(zeros + 1)
        assert_close(flat[..., 0, 0], flat[..., 3, 3])
        assert not any(module.training for module in layer.modules())
        assert all(p.requires_grad == name.endswith("bias") for name, p in layer.named_parameters())
    assert all(p.is_meta for p in convert_convolutions(conv.to("meta"), kind, kernel_size=5).parameters())


def test_shared_layers_and_tied_weights_stay_so():
    shared, tied = nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3)
    tied.weight = shared.weight
    converted = convert_convolutions(nn.Sequential(shared, nn.Sequential(shared), tied), "circular")
    assert converted[0] is converted[1][0]
    assert converted[0].weight is converted[2].weight
    folded = fold_convolutions(converted)
    assert folded[0] is folded[1][0]
    assert type(folded[0]) is nn.Conv2d


def test_where_picks_layers():
    converted = convert_convolutions(small_model(), "circular", where=lambda name, _: name == "2.0")
    assert kinds_in(converted) == [nn.Conv2d, CircularConv2d, nn.Conv2d, nn.Conv2d]


class DoubledConv(CircularConv2d):
    def forward(self, input):
        return 2 * super().forward(input)


def test_ineligible_layers_are_left():
    model = nn.ModuleList(
        [
            nn.Conv2d(4, 4, 2),
            nn.Conv2d(4, 4, (1, 7)),
            nn.ConvTranspose2d(4, 4, 3),
            weight_norm(nn.Conv2d(4, 4, 3)),
            DoubledConv(4, 4, 3),
            OptimalSeparableConv2d(4, 4, 3),
        ]
    )
    for copy in (convert_convolutions(model, "integrated"), fold_convolutions(model)):
        assert repr(copy) == repr(model)


@pytest.mark.parametrize("kind", ["circular", "integrated"])
def test_a_folded_model_gives_the_same_outputs(kind):
    model, x = convert_convolutions(small_model(), kind, layout="radial"), torch.randn(2, 3, 11, 12)
    weight_norm(model[3])
    state = torch.get_rng_state()
    folded = fold_convolutions(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert kinds_in(folded) == [nn.Conv2d] * 4
    assert all(module.training for module in [*model.modules(), *folded.modules()])
    assert all(parameter.requires_grad for parameter in folded.parameters())
    assert torch.equal(folded.eval()(x), model.eval()(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ConvFactory("circle"), "Did you mean 'circular'"),
        (lambda: ConvFactory(layout="odd"), "layout"),
        (lambda: ConvFactory("optimal")(8, 8, 3, groups=2), "its own groups"),
        (lambda: ConvFactory()(8, 8, 3, groups=3), "must divide"),
        (lambda: convert_convolutions(nn.ReLU(), "circular", kernel_size=4), "odd and square"),
        (lambda: convert_convolutions(nn.ReLU(), "circular", where="conv1"), "where must be a function"),
        (lambda: convert_convolutions(nn.Conv2d(1, 1, 5), "circular", kernel_size=3), "output size"),
        (lambda: fold_convolutions({}), "torch.nn.Module"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
