"""The CPU kernels of a stack's layers against plain PyTorch."""

import copy
import json
import os
import sys
from importlib.util import find_spec
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import INSTRUCTION_SETS, use_instruction_set, using_threads, with_random_norms
from support import CPU, distance, resolved
from torch import nn

from nas.choosing import Chooser
from nas.engine import FusedEngine
from nas.engine.backends.cpp.layers import convolving
from nas.engine.backends.cpp.layers.activating import Activate
from nas.engine.backends.cpp.layers.convolving import Convolve
from nas.engine.backends.cpp.library import layers_obstacle
from nas.experiment.baseline import baseline_config
from nas.jobs import job
from nas.ops import OpContext
from nas.ops.plan import Mixing, plain_engine
from nas.selfcheck.verdicts import Check, Verdict
from nas.spaces.stack.genotype import OPS, Stage
from nas.spaces.stack.networks import MixedStage

needs_bfloat16 = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs AVX-512 BF16")
sides, widths = st.integers(1, 9), st.integers(1, 70)


@pytest.fixture(autouse=True, scope="module")
def compiled():
    if layers_obstacle(CPU.device, torch.float64):
        assert not os.environ.get("CI"), "the CPU kernels must build in CI"
        pytest.skip("no C++ compiler")


def with_gradients(output, wanted):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(output.dtype)
    return [output, *torch.autograd.grad(output, wanted, direction)]


def convolution_errors(dtype, images, inputs, outputs, kernel, height, width, crop, by_winograd=False):
    """Of the output and of both gradients, for numbers that bfloat16 holds exactly."""
    x, weight = (
        torch.randn(*shape).bfloat16() for shape in [(images, inputs, height, width), (outputs, inputs, kernel, kernel)]
    )
    kept = max(height - crop, 1), max(width - crop, 1)
    ours = [x.to(dtype).requires_grad_(), weight.to(torch.promote_types(dtype, torch.float32)).requires_grad_()]
    theirs = [x.double().requires_grad_(), weight.double().requires_grad_()]
    right = F.conv2d(*theirs, padding="same")[:, :, : kept[0], : kept[1]]
    with patch.object(convolving, "_suits_winograd", lambda *_: by_winograd):
        return list(map(distance, with_gradients(Convolve.apply(*ours, kept), ours), with_gradients(right, theirs)))


def stage_error(stage, x, mixing=None, training=True):
    """The greatest, over the output, every gradient, and BN's statistics. The plain modules take float64."""
    results = []
    for own, engine, images in [
        (stage, FusedEngine("cpp"), x),
        (copy.deepcopy(stage).double(), plain_engine, x.double()),
    ]:
        wanted = [images.detach().requires_grad_(), *own.train(training).parameters()]
        found = with_gradients(engine(own, wanted[0], mixing), wanted)
        results.append([*found[:2], torch.cat([each.flatten() for each in found[2:]]), *own.buffers()])
    return max(distance(ours, theirs) for ours, theirs in zip(*results, strict=True) if theirs.any())


@settings(max_examples=60)
@given(
    st.integers(1, 19), widths, widths, st.sampled_from([1, 3, 5]), sides, sides, st.integers(0, 1), st.integers(1, 3)
)
def test_a_convolution_of_any_shape_equals_pytorchs(images, inputs, outputs, kernel, height, width, crop, threads):
    with using_threads(threads):
        assert max(convolution_errors(torch.float64, images, inputs, outputs, kernel, height, width, crop)) < 1e-13


@settings(max_examples=60)
@given(st.integers(1, 19), widths, widths, st.sampled_from([3, 5]), sides, sides, st.integers(0, 1), st.integers(1, 3))
def test_so_does_winograds_form(images, inputs, outputs, kernel, height, width, crop, threads):
    with using_threads(threads):
        errors = convolution_errors(torch.float64, images, inputs, outputs, kernel, height, width, crop, True)
    assert max(errors) < 1e-13


def test_the_widest_layers_scratch_is_counted_in_full():
    assert convolving.call("winograd_words", torch.float64, (1, 3, 8, 8, 8192, 8, 8, 8192)) > 36 * 8192**2 > 2**31


@pytest.mark.parametrize("kernel", [3, 5])
def test_in_float32_winograds_form_keeps_five_digits(kernel):
    assert max(convolution_errors(torch.float32, 16, 128, 72, kernel, 15, 15, 1, by_winograd=True)) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "channels", "side", "kernel", "is_taken"),
    [
        (torch.float32, 128, 7, 3, True),
        (torch.float32, 64, 15, 5, True),
        (torch.float32, 4, 15, 3, False),
        (torch.float32, 128, 2, 3, False),
        (torch.float32, 128, 15, 1, False),
        (torch.bfloat16, 128, 7, 3, False),
    ],
)
def test_winograds_form_is_for_wide_layers_on_maps_that_fill_its_patches(dtype, channels, side, kernel, is_taken):
    x = torch.empty(1, channels, side, side, dtype=dtype)
    assert convolving._suits_winograd(x, x, kernel) == is_taken


@needs_bfloat16
@settings(max_examples=40)
@given(
    st.integers(1, 19), widths, widths, st.sampled_from([1, 3, 5]), sides, sides, st.integers(0, 1), st.integers(1, 3)
)
def test_in_bfloat16_a_convolution_rounds_once(images, inputs, outputs, kernel, height, width, crop, threads):
    with using_threads(threads):
        *rounded, of_weights = convolution_errors(
            torch.bfloat16, images, 2 * inputs, 2 * outputs, kernel, height, width, crop
        )
    assert max(rounded) <= 2**-8
    assert of_weights < 1e-5


def test_the_weights_gradient_adds_up_over_groups_of_images(monkeypatch):
    monkeypatch.setattr(convolving, "_REGROUPED_BYTES", 40_000)
    assert max(convolution_errors(torch.float64, 23, 5, 7, 3, 6, 5, 0)) < 1e-13


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("shape", "pools"), [((3, 5, 7, 4), True), ((9, 20, 3, 2), False)])
@pytest.mark.parametrize("training", [True, False])
def test_a_stage_equals_its_modules(op, shape, pools, training):
    stage = with_random_norms(MixedStage([op], Stage(op, 19, 3), shape[1], pools, OpContext())).double()
    assert stage_error(stage, torch.randn(shape).double(), training=training) < 1e-10


@pytest.mark.parametrize("running", [None, ((1, 4),)])
def test_a_supernets_stage_equals_its_modules(running):
    stage = MixedStage(list(OPS), Stage("", 6, 2), 4, True, OpContext(searching=True)).double()
    weights, x = torch.rand(1, len(OPS)).double().requires_grad_(), torch.randn(3, 4, 6, 5).double().requires_grad_()
    ours, theirs = (
        with_gradients(engine(stage, x, Mixing(weights, None, running)), [x, weights])
        for engine in (FusedEngine("cpp"), plain_engine)
    )
    torch.testing.assert_close(ours, theirs)


@needs_bfloat16
@pytest.mark.parametrize(("op", "width"), [("nor_conv_3x3", 40), ("sep_circle_conv_5x5", 8), ("nor_conv_3x3", 7)])
def test_in_bfloat16_a_stage_is_no_further_off_than_pytorch(op, width):
    stage, x = MixedStage([op], Stage(op, width, 3), 6, True, OpContext()), torch.randn(32, 6, 9, 9).requires_grad_()
    wanted, results = [x, *(weight for weight in stage.parameters() if weight.ndim > 1)], []
    for engine, is_lowered in [(plain_engine, False), (plain_engine, True), (FusedEngine("cpp"), True)]:
        with torch.autocast("cpu", enabled=is_lowered):
            output = engine(stage, x, None)
        results.append(with_gradients(output, wanted))
    for right, theirs, ours in zip(*results, strict=True):
        assert distance(ours, right) < 1.5 * distance(theirs, right)


def test_gelu_and_its_slope_are_exact_to_float32():
    x = torch.cat([torch.linspace(-12, 12, 4997), torch.tensor([-1e9, 0, 1e9])]).view(10, 20, 5, 5).requires_grad_()
    ours = Activate.apply(x, None, None, nn.BatchNorm2d(20, eps=1e-30, affine=False).eval(), False)
    right = F.gelu(x.double())
    torch.testing.assert_close(ours.double(), right, atol=1e-6, rtol=3e-7)
    slopes = [torch.autograd.grad(each.sum(), x)[0] for each in (ours, right)]
    torch.testing.assert_close(*slopes, atol=1e-6, rtol=0)


def test_of_equal_maxima_the_first_has_the_gradient():
    x, norm = torch.randint(2, (4, 3, 5, 6)).double().requires_grad_(), nn.BatchNorm2d(3, momentum=None).double()
    ours, theirs = Activate.apply(x, norm.weight, norm.bias, norm, True), F.gelu(norm(F.max_pool2d(x, 2)))
    torch.testing.assert_close(with_gradients(ours, [x]), with_gradients(theirs, [x]))


def test_variance_is_accurate_when_the_mean_is_large():
    x, norm = torch.randn(8, 4, 16, 16) + 1e4, nn.BatchNorm2d(4, momentum=1)
    Activate.apply(x, norm.weight, norm.bias, norm, False)
    # Each image's mean is a float32, good to 5e-4.
    assert distance(norm.running_var, x.double().var(dim=(0, 2, 3))) < 1e-4


@pytest.mark.parametrize("training", [True, False])
def test_nan_is_not_hidden(training):
    stage, x = (
        MixedStage(["nor_conv_3x3"], Stage("", 4, 1), 4, True, OpContext()).train(training),
        torch.randn(2, 4, 8, 8),
    )
    x[0, 0, 2, 3] = torch.nan
    assert torch.equal(FusedEngine("cpp")(copy.deepcopy(stage), x, None).isnan(), stage(x).isnan())


def test_an_input_of_another_width_is_refused():
    stage = MixedStage(["nor_conv_3x3"], Stage("", 4, 1), 4, True, OpContext())
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        FusedEngine("cpp")(stage, torch.randn(8, 64, 8, 8), None)


def test_a_named_back_end_gets_a_precision_that_it_has(monkeypatch):
    config = resolved("auto", "data.name=cifar10", "runtime.backend=cpp")
    monkeypatch.setattr(job, "has_fast_bfloat16", lambda: True)
    for has_it, precision in [(True, torch.bfloat16), (False, torch.float32)]:
        monkeypatch.setattr(job, "layers_have_bfloat16", lambda has_it=has_it: has_it)
        assert job.Job("train", config).precision(CPU.device) == precision
    baseline = baseline_config(config.updated({"runtime.precision": "bfloat16"}), 10**7)
    assert Chooser(CPU.device).compute(job.Job("train", baseline)).precision == torch.bfloat16


def test_a_dense_stage_leaves_pytorch_no_convolution_pool_or_norm():
    stage = MixedStage(["nor_circle_conv_3x3"], Stage("", 4, 3), 4, True, OpContext())
    with torch.profiler.profile() as profile:
        FusedEngine("cpp")(stage, torch.randn(2, 4, 8, 8), None).sum().backward()
    names = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert "aten::rsqrt" in names
    assert [name for name in names if any(word in name for word in ("conv", "pool", "batch_norm", "gelu"))] == []


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.slow
def test_each_instruction_set_is_close_to_float64(instructions, monkeypatch):
    use_instruction_set(instructions, monkeypatch)
    torch.manual_seed(0)
    for op, shape in [("nor_conv_3x3", (11, 24, 15, 15)), ("nor_circle_conv_5x5", (5, 3, 4, 9))]:
        stage = with_random_norms(MixedStage([op], Stage(op, 43, 3), shape[1], True, OpContext()))
        assert stage_error(stage, torch.randn(shape)) < 1e-4
    for kernel, by_winograd in product([3, 5], [False, True]):
        assert max(convolution_errors(torch.float32, 21, 24, 43, kernel, 9, 11, 1, by_winograd)) < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="Zig is installed on Linux only")
@pytest.mark.skipif(not find_spec("ziglang") and not os.environ.get("CI"), reason="needs `make install-zig`")
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_bfloat16)])
@pytest.mark.slow
def test_zig_builds_them_too(dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    assert layers_obstacle(CPU.device, dtype) is None
    assert max(convolution_errors(dtype, 5, 6, 40, 3, 7, 5, 1)) <= (2**-8 if dtype == torch.bfloat16 else 1e-5)
    assert dtype == torch.bfloat16 or max(convolution_errors(dtype, 5, 6, 40, 3, 7, 5, 1, by_winograd=True)) < 1e-5


def test_the_doctor_checks_them_and_asks_for_no_supernet_of_open_sizes(monkeypatch, cli):
    monkeypatch.setattr(Check, "fresh_verdict", lambda check: Verdict(check.backend, seconds=len(check.job.plans)))
    report = json.loads(cli("doctor", "auto", "device=cpu", "data.name=fashion_mnist", "--json").out)
    checked = {(check["stage"], check["backend"]) for check in report["checks"] if check["backend"] != "triton"}
    assert checked == set(product(["train", "score"], ["cpp", "torch"]))
