"""A user's network: its options start as its layers, and all its arithmetic is counted."""

import pytest
import torch
from support import distance, for_family
from torch import nn

import nas


def options_of(layer, **how):
    return nas.with_kernel_choices(layer, **how).options


def kernel_of(layer, size):
    """Read off its answers to single pixels."""
    pixels = torch.eye(layer.in_channels * size**2, dtype=torch.float64).view(-1, layer.in_channels, size, size)
    return (layer(pixels) - layer(pixels * 0)).flatten(1).T


@pytest.mark.parametrize("layout", ["even", "radial"])
@pytest.mark.parametrize("size", [3, 5, 7])
@pytest.mark.parametrize("kind", [nn.Conv2d, nas.CircularConv2d])
def test_the_square_and_circular_options_compute_what_the_layer_did(kind, size, layout):
    layer, x = kind(4, 6, size, 2, 1, groups=2), torch.randn(2, 4, 12, 12)
    assert max(distance(option(x), layer(x)) for option in options_of(layer, layout=layout)) < 1e-4


@pytest.mark.parametrize(("inputs", "outputs", "size"), [(16, 32, 3), (64, 64, 3), (3, 8, 5), (37, 41, 3), (8, 8, 9)])
def test_no_descent_finds_a_better_fit(inputs, outputs, size):
    torch.manual_seed(0)
    layer = nn.Conv2d(inputs, outputs, size, dtype=torch.float64)
    wanted = layer.weight.detach().flatten(1)
    for option in options_of(layer)[1:]:
        error = (kernel_of(option, size) - wanted).square().sum()
        slopes = torch.autograd.grad(error, list(option.parameters()), materialize_grads=True)
        assert max(slope.abs().max() for slope in slopes) < 2e-3
        assert error < 0.9 * wanted.square().sum()


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 32), (64, 64), (48, 20), (37, 41)])
def test_a_layer_that_is_separable_is_found_again(inputs, outputs):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(inputs, outputs, 3, 2, 1, dtype=torch.float64), torch.randn(2, inputs, 6, 6).double()
    layer.weight.data = kernel_of(nas.OptimalSeparableConv2d(inputs, outputs, 3, padding=0).double(), 3).detach()
    layer.weight.data = layer.weight.data.reshape(outputs, inputs, 3, 3)
    assert distance(options_of(layer)[2](x), layer(x)) < 1e-2


class OnRows(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, images):
        return self.call(self.layer, images[:, 0, :20]).flatten(1)[:, :10]


STEPS, WIDTH = 20, 28
ATTENTION = 4 * STEPS * WIDTH**2 + 2 * STEPS**2 * WIDTH
GATE = STEPS * 16 * (WIDTH + 16)
LAYERS = {
    "attention": (
        nn.MultiheadAttention(WIDTH, 4, batch_first=True),
        lambda f, x: f(x, x, x, None, False)[0],
        ATTENTION,
    ),
    "encoder": (nn.TransformerEncoderLayer(WIDTH, 4, 8, batch_first=True), None, ATTENTION + 2 * STEPS * WIDTH * 8),
    "fused": (
        nn.LayerNorm(WIDTH),
        lambda f, x: nn.functional.scaled_dot_product_attention(*[f(x)[:, None]] * 3),
        2 * STEPS**2 * WIDTH,
    ),
    "lstm": (nn.LSTM(WIDTH, 16, batch_first=True, bidirectional=True), lambda f, x: f(x)[0], 8 * GATE),
    "gru": (nn.GRU(WIDTH, 16, batch_first=True), lambda f, x: f(x)[0], 3 * GATE),
    "rnn": (nn.RNN(WIDTH, 16, batch_first=True), lambda f, x: f(x)[0], GATE),
    "bilinear": (nn.Bilinear(WIDTH, WIDTH, 3), lambda f, x: f(x, x), STEPS * 3 * (WIDTH**2 + WIDTH)),
    "vector": (nn.LayerNorm(WIDTH), lambda f, x: x @ f.weight, STEPS * WIDTH),
}


def on_rows(name):
    layer, call, _ = LAYERS[name]
    return OnRows(layer, call or (lambda f, x: f(x)))


@pytest.mark.parametrize("name", LAYERS)
def test_attention_and_recurrence_are_counted(name):
    nas.register_network("rows")(lambda *_: on_rows(name))
    assert nas.cost("quickstart", ["model.family=rows"])["macs"] == LAYERS[name][2]


def test_a_budget_holds_against_them(tmp_path):
    nas.register_network("rows")(
        lambda *_: nas.Choice("layer", {own: on_rows(own) for own in ("lstm", "fused", "rnn")})
    )
    result = nas.search("quickstart", [*for_family("rows"), f"search.max_macs={GATE}"], out=tmp_path)
    assert (nas.load_genotype(tmp_path).choices, result["macs"]) == ({"layer": "rnn"}, GATE)


def test_a_hook_goes_wherever_its_layer_is_replaced(tmp_path):
    def build(classes, channels):
        layers = nn.Conv2d(channels, 2, 3, 4), nn.Flatten(), nn.Linear(98, classes)
        layers[0].register_forward_hook(lambda layer, inputs, keywords, output: 0 * output, with_kwargs=True)
        return nn.Sequential(*layers)

    nas.register_network("masked")(lambda *task: nas.with_kernel_choices(build(*task)))
    nas.train("quickstart", for_family("masked"), genotype="masked:0=circular", out=tmp_path)
    converted = [nas.convert_convolutions(build(10, 1), kind) for kind in ("circular", "optimal")]
    for model in (*converted, nas.fold_convolutions(converted[0]), nas.load_model(tmp_path)):
        assert model(torch.randn(1, 1, 28, 28))[0].equal(model[2].bias)
