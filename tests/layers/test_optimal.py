import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from nas.errors import InputError
from nas.layers import (
    INTERNAL_WIDTHS,
    OptimalSeparableConv2d,
    OptimalSeparableLinear,
    plan_convolution,
    real_valued_cost,
)

# Between them: no gather, shuffles, gathers that wrap round, and outputs that are dropped.
SHAPES = [(16, 16, 2), (36, 36, 2), (62, 124, 2), (97, 97, 3), (64, 64, 4), (31, 7, 3)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("c_in", "c_out", "size", "depth", "fan_ins", "groups", "macs", "optimum"),
    [
        (16, 16, 3, 2, [1, 16], [16, 1], 400, 384),
        (36, 36, 3, 2, [2, 18], [18, 2], 1296, 1296),
        (62, 124, 3, 2, [4, 16], [16, 4], 4288, 4142),
        (144, 144, 5, 2, [2, 72], [72, 2], 17568, 17280),
        (97, 97, 3, 3, [9, 1, 11], [11, 99, 9], 2871, 2781),
    ],
)
def test_worked_examples(c_in, c_out, size, depth, fan_ins, groups, macs, optimum):
    layer = OptimalSeparableConv2d(c_in, c_out, size, depth=depth)
    assert [step.fan_in for step in layer.plan] == fan_ins
    assert [conv.groups for conv in layer.convs] == groups
    assert sum(weight.numel() for weight in layer.state_dict().values()) == macs
    assert round(real_valued_cost(c_in, c_out, size, depth=depth)) == optimum


def test_the_optimum_clamps_fan_ins_that_fall_too_low():
    assert real_valued_cost(4, 4, 5) == pytest.approx(4 * 25 + 4 * 4)
    # 64 channels into 8 need a fan-in of 8, which leaves 8 for the second layer.
    assert real_valued_cost(64, 8, 3) == pytest.approx(8 * 8 * 9 + 8 * 8)


@settings(max_examples=60)
@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from([1, 3, 5]),
    st.integers(2, 4),
    st.sampled_from(INTERNAL_WIDTHS),
    st.booleans(),
)
def test_every_output_depends_on_every_input(c_in, c_out, size, depth, policy, separable):
    layer = OptimalSeparableConv2d(c_in, c_out, size, depth=depth, internal_width=policy, spatially_separable=separable)
    for conv in layer.convs:
        nn.init.ones_(conv.weight)
    # Image i is one lit pixel in channel i. With positive weights, no paths cancel.
    response = layer(F.pad(torch.eye(c_in)[:, :, None, None], [size // 2] * 4))
    assert response.shape == (c_in, c_out, size, size)
    assert (response > 0).all()


@settings(max_examples=200)
@given(st.integers(1, 600), st.integers(1, 600), st.sampled_from([1, 3, 5, 7]), st.integers(1, 4))
def test_cost_is_near_the_optimum(c_in, c_out, size, depth):
    cost = plan_convolution(c_in, c_out, size, depth=depth).cost
    assert 1 - 1e-9 <= cost / real_valued_cost(c_in, c_out, size, depth=depth) <= 1.5


def every_plan(widths, areas):
    """(cost, fan-ins, groups) of each valid choice of fan-ins."""
    for fan_ins in itertools.product(range(1, widths[0] + 1), repeat=len(areas)):
        classes, members, cost, groups = widths[0], 1, 0, []
        for n, width, area in zip(fan_ins, widths[1:], areas, strict=True):
            if n > classes:
                break
            classes = math.ceil(classes / n)
            groups.append(classes * members)
            per_group = math.ceil(width / groups[-1])
            cost += groups[-1] * per_group * n * area
            members *= per_group
        else:
            if classes == 1 and groups[-1] <= widths[-1]:
                yield cost, fan_ins, groups


@settings(max_examples=120)
@given(
    st.integers(1, 20),
    st.integers(4, 40),
    st.sampled_from([(1, 1), (9, 1), (1, 25), (1, 9, 1), (9, 9, 1)]),
    st.sampled_from(INTERNAL_WIDTHS),
    st.none() | st.integers(1, 6),
    st.none() | st.integers(1, 4),
)
def test_solver_agrees_with_brute_force(c_in, c_out, areas, policy, first_fan_in, last_groups):
    low, high = sorted((c_in, c_out))
    free = [None] * (len(areas) - 1)
    widths = [c_in, *[{"min": low, "max/4": high // 4, "4*min": 4 * low}[policy]] * len(free), c_out]
    allowed = [
        (cost, fan_ins)
        for cost, fan_ins, groups in every_plan(widths, areas)
        if first_fan_in in (None, fan_ins[0]) and last_groups in (None, groups[-1])
    ]
    sizes = [math.isqrt(area) for area in areas]

    def solve():
        return plan_convolution(
            c_in,
            c_out,
            sum(sizes) - len(free),
            depth=len(areas),
            internal_width=policy,
            kernel_sizes=sizes,
            fan_ins=[first_fan_in, *free],
            groups=[*free, last_groups],
        )

    if allowed:
        plan = solve()
        assert (plan.cost, tuple(step.fan_in for step in plan.layers)) == min(allowed)
    else:
        with pytest.raises(InputError, match="Change a preset"):
            solve()


@pytest.mark.parametrize("policy", INTERNAL_WIDTHS)
def test_the_narrowest_widths_have_plans(policy):
    for c_in, c_out in itertools.product(range(1, 5), repeat=2):
        layer = OptimalSeparableConv2d(c_in, c_out, 3, internal_width=policy)
        assert layer(torch.ones(1, c_in, 3, 3)).shape == (1, c_out, 3, 3)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("c_in", "c_out", "depth"), SHAPES)
def test_forward_follows_the_plan_and_keeps_the_memory_format(c_in, c_out, depth, memory_format):
    layer = OptimalSeparableConv2d(c_in, c_out, 3, depth=depth, bias=True).double()
    x = torch.randn(2, c_in, 5, 4, dtype=torch.float64).to(memory_format=memory_format).requires_grad_()
    expected = x
    for step, conv in zip(layer.plan, layer.convs, strict=True):
        expected = conv(expected if step.gather is None else expected[:, list(step.gather)])
    expected = expected if layer.selection is None else expected[:, list(layer.selection)]

    output = layer(x)
    assert_close(output, expected)
    assert output.is_contiguous(memory_format=memory_format)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (output, expected)))
    assert_close(layer(x[0]), output[0])


def test_widths_that_divide_need_a_shuffle_at_most():
    narrow = OptimalSeparableConv2d(16, 16, 3)
    assert [step.gather for step in narrow.plan] == [None, None]
    assert narrow.selection is None
    first, second = OptimalSeparableConv2d(36, 36, 3).plan
    assert first.gather is None
    assert second.gather == (*range(0, 36, 2), *range(1, 36, 2))
    assert second.shuffle is not None


@pytest.mark.parametrize(
    "form", [{}, {"depth": 1}, {"depth": 3}, {"spatially_separable": True}, {"kernel_sizes": [3, (3, 1)]}]
)
@pytest.mark.parametrize(("stride", "padding", "dilation"), [(2, None, 1), ((1, 2), (0, 3), 2)])
def test_the_stack_is_one_dense_convolution(form, stride, padding, dilation):
    layer = OptimalSeparableConv2d(10, 7, (5, 3), stride, padding, dilation, **form).double()
    probe = OptimalSeparableConv2d(10, 7, (5, 3), padding=0, **form).double()
    probe.load_state_dict(layer.state_dict())
    kernel = probe(torch.eye(150).double().view(150, 10, 5, 3)).view(150, 7).T.reshape(7, 10, 5, 3)
    x = torch.randn(2, 10, 11, 12, dtype=torch.float64)
    assert_close(layer(x), F.conv2d(x, kernel, None, stride, padding or (2, 1), dilation))


def test_the_middle_layers_have_the_kernel_and_the_stride():
    def shapes(**options):
        return [(c.kernel_size, c.stride) for c in OptimalSeparableConv2d(8, 8, 3, 2, **options).convs]

    point = (1, 1), (1, 1)
    assert shapes(depth=3) == [point, ((3, 3), (2, 2)), point]
    assert shapes(depth=4, spatially_separable=True) == [point, ((3, 1), (2, 1)), ((1, 3), (1, 2)), point]


def test_internal_norm_puts_batch_norm_and_relu_between_the_layers():
    layer, x = OptimalSeparableConv2d(16, 16, 3, internal_norm=True), torch.randn(4, 16, 5, 5)
    hidden = F.batch_norm(layer.convs[0](x), None, None, training=True).relu()
    assert_close(layer(x), layer.convs[1](hidden))


@pytest.mark.parametrize("depth", [2, 4])
def test_it_starts_at_the_scale_of_a_dense_convolution(depth):
    x = torch.randn(4, 128, 8, 8)
    dense = nn.Conv2d(128, 256, 3, padding=1, bias=False)
    assert 0.8 < OptimalSeparableConv2d(128, 256, 3, depth=depth)(x).std() / dense(x).std() < 1.25


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_built_on_the_meta_device_loads(assign):
    source, x = OptimalSeparableConv2d(62, 31, 3), torch.randn(1, 62, 3, 3)
    layer = OptimalSeparableConv2d(62, 31, 3, device="meta")
    assert layer(x.to("meta")).shape == (1, 31, 3, 3)
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_it_exports_with_a_dynamic_batch(memory_format):
    model = nn.Sequential(OptimalSeparableConv2d(62, 36, 3, 2), OptimalSeparableConv2d(36, 36, 3)).eval()
    x = torch.randn(5, 62, 6, 6).to(memory_format=memory_format)
    exported = torch.export.export(model, (x[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    for batch in (x[:1], x):
        assert_close(exported(batch), model(batch))


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 4), (0,)])
def test_linear_is_a_full_matrix_over_the_last_dimension(leading):
    layer = OptimalSeparableLinear(50, 23, dtype=torch.float64)
    bias = layer(torch.zeros(50).double())
    matrix = layer(torch.eye(50).double()) - bias
    x = torch.randn(*leading, 50, dtype=torch.float64)
    assert_close(layer(x), x @ matrix + bias)
    assert matrix.all() and bias.all()
    assert sum(parameter.numel() for parameter in layer.parameters()) < 50 * 23 / 2


def test_surplus_input_channels_are_refused():
    with pytest.raises(InputError, match="Expected 62 input channels"):
        OptimalSeparableConv2d(62, 62, 3)(torch.zeros(1, 64, 3, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"in_channels": 0}, "in_channels"),
        ({"depth": 0}, "depth"),
        ({"stride": True}, "stride"),
        ({"kernel_size": 4}, "give padding"),
        ({"internal_width": "max"}, "Did you mean 'max/4'"),
        ({"groups": 4}, "one entry per layer"),
        ({"groups": [5, None]}, "Change a preset"),
        ({"groups": [12, 12]}, "Change a preset"),
        ({"fan_ins": [13, None]}, "Change a preset"),
        ({"kernel_sizes": [3, 3]}, "span 5×5"),
        ({"kernel_sizes": [3, 1], "spatially_separable": True}, "not both"),
        ({"depth": 1, "spatially_separable": True}, "at least 2"),
        ({"padding_mode": "mirror"}, "padding_mode"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        OptimalSeparableConv2d(**{"in_channels": 12, "out_channels": 12, "kernel_size": 3, **arguments})
