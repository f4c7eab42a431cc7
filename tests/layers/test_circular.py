import math
import pickle

import pytest
import torch
from support import reference
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.testing import assert_close

from nas.errors import InputError
from nas.layers import LAYOUTS, CircularConv2d, IntegratedConv2d, interpolation_matrix, sample_points

MATRICES = reference("circular_matrices")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def circle_points(size, layout):
    """The definition, by walking round each ring: (y, x) for the taps in row-major order."""
    radius = size // 2
    taps = [(y, x) for y in range(-radius, radius + 1) for x in range(-radius, radius + 1)]
    moved = {(0, 0): (0.0, 0.0)}
    for r in range(1, radius + 1):
        ring = sorted((math.atan2(y, x) % math.tau, y, x) for y, x in taps if max(abs(y), abs(x)) == r)
        for place, (own_angle, y, x) in enumerate(ring):
            angle = math.tau * place / len(ring) if layout == "even" else own_angle
            moved[y, x] = r * math.sin(angle), r * math.cos(angle)
    return [moved[tap] for tap in taps]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [3, 5])
def test_matrix_matches_the_reference(size, layout):
    expected = torch.tensor(MATRICES[layout][str(size)], dtype=torch.float64)
    assert_close(interpolation_matrix(size, layout), expected, atol=1e-8, rtol=0)
    assert torch.linalg.matrix_rank(expected) == size**2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [1, 3, 5, 7, 9])
@pytest.mark.parametrize(("stride", "dilation", "groups"), [(1, 1, 1), (2, 1, 2), (1, 2, 4), (2, 3, 1)])
def test_convolution_equals_sampling_the_input_on_circles(size, layout, stride, dilation, groups):
    padding = dilation * (size // 2)
    layer = CircularConv2d(4, 8, size, stride, padding, dilation, groups, layout=layout).double()
    x = torch.randn(2, 4, 13, 10, dtype=torch.float64)

    # A dilated kernel sees every d-th pixel, so it interpolates within that lattice.
    expected = torch.zeros(2, 8, 13, 10, dtype=torch.float64)
    for top in range(dilation):
        for left in range(dilation):
            lattice = x[:, :, top::dilation, left::dilation]
            height, width = lattice.shape[2:]
            ys, xs = torch.meshgrid(torch.arange(height).double(), torch.arange(width).double(), indexing="ij")
            for tap, (dy, dx) in enumerate(circle_points(size, layout)):
                grid = torch.stack([(xs + dx) / (width - 1), (ys + dy) / (height - 1)], -1) * 2 - 1
                sampled = F.grid_sample(lattice, grid.expand(2, -1, -1, -1), align_corners=True)
                weight = layer.weight.flatten(2)[:, :, tap, None, None]
                expected[:, :, top::dilation, left::dilation] += F.conv2d(sampled, weight, groups=groups)
    expected = expected[:, :, ::stride, ::stride] + layer.bias[:, None, None]

    assert_close(layer(x), expected, atol=1e-12, rtol=0)
    assert_close(sample_points(size, layout), torch.tensor(circle_points(size, layout), dtype=torch.float64))


def test_it_starts_and_is_stored_as_a_plain_convolution():
    plain = nn.Conv2d(3, 4, 5)
    torch.manual_seed(0)
    assert_close(CircularConv2d(3, 4, 5).state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_padding_modes_and_unbatched_input():
    layer = CircularConv2d(2, 3, 5, padding="same", padding_mode="reflect")
    x = torch.randn(2, 6, 7)
    assert_close(layer(x), F.conv2d(F.pad(x, [2] * 4, "reflect"), layer.effective_weight(), layer.bias))


def from_meta_by_assignment():
    layer = CircularConv2d(2, 2, 5, device="meta")
    layer.load_state_dict(nn.Conv2d(2, 2, 5).double().state_dict(), assign=True)
    return layer


def from_meta_by_allocation():
    with torch.device("meta"):
        layer = CircularConv2d(2, 2, 5, dtype=torch.float64)
    layer.to_empty(device="cpu").reset_parameters()
    return layer


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(CircularConv2d(2, 2, 5)).bfloat16().double()[0],
        lambda: pickle.loads(pickle.dumps(CircularConv2d(2, 2, 5))).double(),
        from_meta_by_assignment,
        from_meta_by_allocation,
    ],
)
def test_matrix_is_exact_however_the_layer_reached_float64(build):
    layer = build()
    expected = layer.weight.flatten(2) @ interpolation_matrix(5)
    assert_close(layer.effective_weight().flatten(2), expected, atol=1e-15, rtol=0)


def test_a_move_that_changes_nothing_keeps_the_matrix_in_place():
    layer = CircularConv2d(2, 2, 3)
    matrix = layer.interpolation
    layer.to("cpu", memory_format=torch.channels_last).load_state_dict(layer.state_dict())
    assert layer.interpolation is matrix


def test_autocast_does_not_round_the_kernel():
    layer = CircularConv2d(2, 2, 5)
    with torch.autocast("cpu", torch.bfloat16):
        weight, output = layer.effective_weight(), layer(torch.randn(1, 2, 6, 6))
    assert torch.equal(weight, layer.effective_weight())
    assert output.dtype == torch.bfloat16


def test_it_trains_after_first_uses_in_inference_and_fake_modes():
    with FakeTensorMode():
        CircularConv2d(2, 2, 11)(torch.randn(1, 2, 11, 11))
    layer, x = CircularConv2d(2, 2, 11), torch.randn(1, 2, 11, 11)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert_close(layer.weight.grad[0].flatten(1), x[0].flatten(1) @ interpolation_matrix(11).float().T)


@pytest.mark.parametrize("kind", [CircularConv2d, IntegratedConv2d])
def test_a_training_step_reads_no_values(kind):
    layer = kind(2, 4, 3).to("meta")
    layer(torch.empty(1, 2, 5, 5, device="meta")).sum().backward()
    assert layer.weight.grad.shape == (4, 2, 3, 3)


def test_it_compiles_to_one_graph_that_follows_the_choice():
    layer, x = IntegratedConv2d(2, 2, 3), torch.randn(1, 2, 5, 5)
    layer.choice = torch.tensor(0)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(compiled(x), F.conv2d(x, layer.weight, layer.bias))
    layer.choice.fill_(1)
    assert_close(compiled(x), F.conv2d(x, CircularConv2d.effective_weight(layer), layer.bias))


def test_integrated_kernel_is_square_or_circular_half_the_time_each():
    layer = IntegratedConv2d(1, 1, 3)
    circular = CircularConv2d.effective_weight(layer)
    draws = [layer.effective_weight() for _ in range(400)]
    circles = sum(torch.equal(draw, circular) for draw in draws)
    assert circles + sum(torch.equal(draw, layer.weight) for draw in draws) == 400
    assert 160 < circles < 240


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_set_choice_replaces_the_draw(dtype):
    layer, state = IntegratedConv2d(1, 1, 3), torch.get_rng_state()
    layer.choice = torch.ones((), dtype=dtype)
    assert torch.equal(layer.effective_weight(), CircularConv2d.effective_weight(layer))
    layer.choice.zero_()
    assert torch.equal(layer.effective_weight(), layer.weight)
    assert torch.equal(torch.get_rng_state(), state)
    assert set(layer.state_dict()) == {"weight", "bias"}


def test_integrated_kernel_is_the_mean_in_evaluation():
    layer = IntegratedConv2d(2, 2, 5, dtype=torch.float64).eval()
    layer.choice = torch.tensor(1)
    mean = (torch.eye(25) + interpolation_matrix(5)) / 2
    assert_close(layer.effective_weight().flatten(2), layer.weight.flatten(2) @ mean)


@pytest.mark.gpu
def test_a_captured_graph_draws_afresh_at_each_replay():
    layer = IntegratedConv2d(2, 2, 5, device="cuda").requires_grad_(False)
    layer.effective_weight()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weight = layer.effective_weight()
    seen = set()
    for _ in range(40):
        graph.replay()
        seen.add(torch.equal(weight, layer.weight))
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel_size": 4}, "odd and square"),
        ({"kernel_size": (3, 5)}, "odd and square"),
        ({"kernel_size": 3.0}, "kernel_size"),
        ({"layout": "evn"}, "Did you mean 'even'"),
        ({"groups": 3}, "divisible by groups"),
        ({"stride": 0}, "stride"),
        ({"padding_mode": "mirror"}, "padding_mode"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        CircularConv2d(4, 4, **{"kernel_size": 3, **arguments})
