"""The C++ kernels against plain PyTorch."""

import copy
import ctypes
import os
import sys

import pytest
import torch
import user_ops  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import INSTRUCTION_SETS, use_instruction_set, using_threads, with_random_norms
from support import CPU, assert_ran, distance
from torch import nn

import nas
from nas.benchmark.sides import OperatorCounter
from nas.engine import FusedEngine
from nas.engine.backends.cpp.graph import Graph
from nas.engine.backends.cpp.library import kernels, obstacle
from nas.engine.backends.cpp.program import Program
from nas.layers.blocks import DepthwiseSeparable, ReluConvNorm
from nas.ops import OP_LISTS, OpContext, build_op, op_names, op_structure, registry
from nas.ops.plan import Branch, Factors, Mixing, Sink, State, plain_engine
from nas.ops.structure import depthwise_separable, pointwise
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.darts.skeleton import Dimensions
from nas.spaces.darts.supernet import CellSpace, Supernet

UNSTRUCTURED = ("across", "down", "forgets_stride", "conv_7x1_1x7")
COMPILED = [name for name in op_names() if name not in ("none", *UNSTRUCTURED) and not name.startswith("nor_")]


@pytest.fixture(autouse=True, scope="module")
def compiled():
    if obstacle(CPU.device, torch.float64):
        assert not os.environ.get("CI"), "the CPU kernels must build in CI"
        pytest.skip("no C++ compiler")


def through_kernels(name, op, x, mix=None, keep=None):
    own = {"custom": depthwise_separable, "pointwise": pointwise}
    chain = (own[name](op),) if name in own else op_structure(name, op, x.shape[1])
    size = tuple(-(-side // chain[0].stride) for side in x.shape[2:])
    sink = Sink(1, weight=-1 if mix is None else 0, keep=0)
    states = [State(x.shape[1], [Branch(op, chain, [sink], x.shape[1])]), State(chain[-1].out_channels)]
    return Program(states, 1, [1])([x], [x.shape[2:], size], Factors(mix, keep))


def cpp_engine():
    engine = FusedEngine("cpp")

    def run(*arguments):
        output = engine(*arguments)
        assert_ran(engine, "cpp")
        return output

    return run


def assert_equals_pytorch(name, op, x, **tolerances):
    """The result, the gradients and the running statistics; and then the result in evaluation mode."""
    twin = copy.deepcopy(op)
    ours, theirs = through_kernels(name, op, x.requires_grad_()), twin(x)
    direction = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs, **tolerances)
    torch.testing.assert_close(
        torch.autograd.grad(ours, [x, *op.parameters()], direction),
        torch.autograd.grad(theirs, [x, *twin.parameters()], direction),
        **tolerances,
    )
    with torch.no_grad():
        torch.testing.assert_close(through_kernels(name, op.eval(), x), twin.eval()(x), **tolerances)
    torch.testing.assert_close(op.state_dict(), twin.state_dict(), **tolerances)


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("stride", [1, 2])
def test_hand_written_gradients_pass_gradcheck(name, stride):
    torch.manual_seed(0)
    op = build_op(name, 5, stride, OpContext(searching="pool" in name, target_channels=72)).double()
    x, mix = torch.randn(3, 5, 5, 6).double().requires_grad_(), torch.rand(1).double().requires_grad_()
    keep = torch.tensor([[2.0, 0.0, 1.0]]).double()
    inputs = (x, mix, *op.parameters())
    assert torch.autograd.gradcheck(
        lambda x, mix, *_: through_kernels(name, op, x, mix, keep), inputs, eps=1e-7, fast_mode=True
    )


@settings(max_examples=150)
@given(
    name=st.sampled_from([*COMPILED, "custom"]),
    stride=st.integers(1, 2),
    shape=st.tuples(st.integers(2, 5), st.integers(2, 13), st.integers(1, 21), st.integers(1, 21)),
    threads=st.integers(1, 3),
    geometry=st.tuples(st.sampled_from([1, 3, 9, 17]), st.integers(1, 4)),
)
def test_kernels_equal_pytorch_at_any_shape(name, stride, shape, threads, geometry):
    torch.manual_seed(0)
    channels, (size, dilation) = shape[1], geometry
    if name == "custom":
        depthwise = nn.Conv2d(channels, channels, size, stride, size // 2 * dilation, dilation, channels, bias=False)
        op = ReluConvNorm(DepthwiseSeparable(depthwise, channels), nn.BatchNorm2d(channels)).double()
    else:
        op = build_op(name, channels, stride, OpContext(target_channels=150)).double()
    for weight in op.parameters():
        nn.init.normal_(weight)
    with using_threads(threads):
        assert_equals_pytorch(name, op, torch.randn(shape).double().round(decimals=1))  # with ties, for the max pool


@pytest.mark.parametrize("side", [4, 8, 16])
@pytest.mark.parametrize("name", [name for name in COMPILED if name.endswith(("conv_3x3", "conv_5x5"))])
def test_square_planes_that_fit_the_vectors_equal_pytorch(name, side):
    """Under AVX-512, rows of half a vector, one and two have kernels of their own."""
    torch.manual_seed(0)
    op = with_random_norms(build_op(name, 6, 1, OpContext(target_channels=150))).double()
    with using_threads(2):
        assert_equals_pytorch(name, op, torch.randn(5, 6, side, side).double())


@pytest.mark.parametrize(("side", "channels"), [(16, 4), (8, 34)])
def test_a_cell_on_square_planes_equals_pytorch(side, channels):
    """Its ops add to shared gradients, and take the images in either direction or several at once."""
    torch.manual_seed(0)
    network = Supernet(Dimensions(channels, 1, "small", 3), CellSpace(OP_LISTS["full"], nodes=2)).double()
    x, mixing = torch.randn(19, 3, 2 * side, 2 * side).double(), torch.rand(2, 5, 12).double().requires_grad_()
    wanted = [mixing, *network.parameters()]
    with using_threads(2):
        ours = network(x, list(map(Mixing, mixing)), cpp_engine()).square().sum()
        ours = torch.autograd.grad(ours, wanted)
    theirs = network(x, list(map(Mixing, mixing))).square().sum()
    torch.testing.assert_close(ours, torch.autograd.grad(theirs, wanted))


def test_operators_do_not_grow_with_a_cells_edges():
    def operators(nodes):
        network = Supernet(Dimensions(16, 1, "small", 3), CellSpace(OP_LISTS["full"], nodes, target_channels=36))
        mixing = list(map(Mixing, torch.rand(2, nodes * (nodes + 3) // 2, 12).double()))
        network, x, engine = network.double(), torch.randn(2, 3, 4, 4).double(), cpp_engine()
        network(x, mixing, engine)  # which plans the cell
        with OperatorCounter() as counter:
            torch.autograd.grad(network(x, mixing, engine).sum(), list(network.parameters()))
        return counter.count

    assert operators(4) == operators(2)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.slow
def test_each_instruction_set_equals_pytorch(instructions, monkeypatch):
    """In float32, whose vectors have the most lanes. The other tests use this processor's best set."""
    use_instruction_set(instructions, monkeypatch)
    torch.manual_seed(0)
    for size in [(3, 2), (7, 7), (8, 16), (19, 37), (8, 8), (16, 16), (32, 32)]:
        wide = ReluConvNorm(nn.Conv2d(101, 7, 1, bias=False), nn.BatchNorm2d(7))
        assert_equals_pytorch("pointwise", wide, torch.randn(3, 101, *size), rtol=1e-3, atol=1e-3)
        for name in (*OP_LISTS["full"][1:], "dil_conv_7x7"):
            for stride in (1, 2):
                op, x = build_op(name, 6, stride, OpContext()), torch.randn(3, 6, *size).round(decimals=1)
                assert_equals_pytorch(name, op, x, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["max_pool_3x3", "sep_conv_3x3"])
@pytest.mark.parametrize("training", [True, False])
def test_kernels_do_not_hide_nan(name, training):
    x = torch.randn(2, 4, 6, 6)
    x[0, 0, 3, 3] = torch.nan
    op = build_op(name, 4, 1, OpContext()).train(training)
    with torch.set_grad_enabled(training):
        assert torch.equal(through_kernels(name, op, x).isnan(), op(x).isnan())


def test_variance_is_accurate_when_the_mean_is_large():
    op, x = build_op("max_pool_3x3", 4, 1, OpContext(searching=True)), torch.randn(8, 4, 16, 16) + 1e4
    ours, exact = through_kernels("max_pool_3x3", op, x), op(x.double())
    assert distance(ours.std(dim=(0, 2, 3)), exact.std(dim=(0, 2, 3))) < 1e-5


@pytest.mark.parametrize("genotype", ["amoebanet", "nasnet", "o_darts", "pc_darts_circle_cifar10"])
@pytest.mark.parametrize(("images", "stem"), [(1, "small"), (5, "large")])
def test_evaluation_uses_the_running_statistics_and_updates_nothing(genotype, images, stem):
    network = with_random_norms(DerivedNetwork(Dimensions(14, 4, stem, 3), nas.load_genotype(genotype))).double().eval()
    x = torch.randn(images, 3, 37, 26).double().to(memory_format=torch.channels_last)
    before = copy.deepcopy(network.state_dict())
    with torch.no_grad(), using_threads(2):
        assert distance(network(x, cpp_engine()), network(x)) < 1e-10
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_a_supernet_in_evaluation_mode_uses_the_batchs_statistics():
    network = (
        Supernet(Dimensions(4, 3, "small", 3), CellSpace(OP_LISTS["darts"], nodes=2, channel_divisor=2)).double().eval()
    )
    x, mixing = torch.randn(3, 3, 9, 8).double(), list(map(Mixing, torch.rand(2, 5, 8).double()))
    with torch.no_grad():
        assert distance(network(x, mixing, cpp_engine()), network(x, mixing)) < 1e-10


@pytest.mark.parametrize("trained", ["", "norm.bias", "depthwise", "pointwise", "cells.1.ops.3"])
def test_any_part_can_be_trained_while_the_rest_is_frozen(trained):
    network = with_random_norms(
        DerivedNetwork(Dimensions(5, 3, "small", 3), nas.load_genotype("pc_darts_circle_cifar10"))
    ).double()
    network.cells[1].pre1.norm.eval()
    wanted = [
        weight for name, weight in network.named_parameters() if weight.requires_grad_(trained in name).requires_grad
    ]
    x = torch.randn(3, 3, 9, 8).double()
    ours, theirs = (network(x, engine).square().sum() for engine in (cpp_engine(), plain_engine))
    torch.testing.assert_close(torch.autograd.grad(ours, wanted), torch.autograd.grad(theirs, wanted))


def test_the_backward_pass_takes_its_memory_from_python(monkeypatch):
    """So that running out of it is an error, where C++ would end the process."""
    monkeypatch.setattr(Graph, "scratch_size", lambda self, images: 2**58)
    y = through_kernels("dil_conv_3x3", build_op("dil_conv_3x3", 4, 1, OpContext()), torch.randn(2, 4, 3, 3))
    with pytest.raises(MemoryError):
        y.sum().backward()


def test_a_users_op_may_work_in_place(monkeypatch):
    def in_place(channels, stride, context):
        return nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(channels, channels, 1, stride), context.norm(channels))

    monkeypatch.setitem(registry._OPS, "in_place", in_place)
    edges = [("in_place", 0), ("dil_conv_3x3", 1)]
    network = DerivedNetwork(Dimensions(4, 3, "small", 3), nas.Genotype(edges, [2], edges, [2])).double()
    x, wanted = torch.randn(3, 3, 8, 8).double(), list(network.parameters())
    ours, theirs = (network(x, engine).square().sum() for engine in (cpp_engine(), plain_engine))
    torch.testing.assert_close(torch.autograd.grad(ours, wanted), torch.autograd.grad(theirs, wanted))


def test_under_the_callers_autocast_pytorch_stands_in():
    network = DerivedNetwork(Dimensions(4, 3, "small", 3), nas.load_genotype("darts_v2")).eval()
    x, engine = torch.randn(2, 3, 8, 8), FusedEngine("cpp")
    with torch.no_grad(), torch.autocast("cpu"):
        assert distance(network(x, engine), network(x)) < 0.1
    assert_ran(engine, "torch")


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch may lack OpenMP elsewhere")
def test_the_kernels_run_on_pytorchs_threads():
    assert all((ctypes.c_void_p * 3).in_dll(kernels(torch.float64), "nas_team"))
