import copy
import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch
import user_ops  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CPU, distance, on, random_batch, resolved
from torch import nn

import nas
from nas.benchmark.sides import OperatorCounter, build_side
from nas.engine import FusedEngine
from nas.engine.backends.cpp.library import kernels, obstacle
from nas.engine.backends.cpp.program import Program
from nas.engine.plan import Branch, Sink
from nas.layers.blocks import DepthwiseSeparable, ReluConvNorm
from nas.models.derived import DerivedNetwork
from nas.models.skeleton import Layout, plain_engine
from nas.runtime.gradients import Compute
from nas.searching.searcher import Searcher
from nas.space import SPACES, OpContext, build_op, op_names, op_structure
from nas.space.structure import depthwise_separable
from nas.training.trainer import Trainer

BUILT_IN = [name for name in op_names() if name not in ("across", "down", "forgets_stride")]
COMPILED = [name for name in BUILT_IN if name not in ("none", "conv_7x1_1x7")]
WITH_USERS_OP = f"search.space=[{', '.join(SPACES['full'])}, across]"


@pytest.fixture
def compiled():
    if obstacle(CPU.device, torch.float64):
        assert not os.environ.get("CI"), "the CPU kernels must build in CI"
        pytest.skip("no C++ compiler")


def through_kernels(name, op, x, mix=None, keep=None):
    chain = (depthwise_separable(op),) if name == "custom" else op_structure(name, op, x.shape[1])
    size = [-(-side // chain[0].stride) for side in x.shape[2:]]
    sink = Sink(0, weight=-1 if mix is None else 0, keep=0)
    return Program([Branch(op, chain, [sink], x.shape[1])])(x, [x.new_zeros(*x.shape[:2], *size)], mix, keep)[0]


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("stride", [1, 2])
def test_every_op_keeps_the_width_and_gets_gradients(name, stride):
    op, x = build_op(name, 9, stride, OpContext()), torch.randn(2, 9, 7, 10, requires_grad=True)
    y = op(x)
    assert y.shape == (2, 9, *((7, 10) if stride == 1 else (4, 5)))
    (y * torch.randn_like(y)).sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in op.parameters())
    assert (x.grad.abs().sum() == 0) == (name == "none")


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("stride", [1, 2])
def test_hand_written_gradients_pass_gradcheck(name, stride, compiled):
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
    if obstacle(CPU.device, torch.float64):
        pytest.skip("no C++ compiler")
    torch.manual_seed(0)
    channels, (size, dilation) = shape[1], geometry
    if name == "custom":
        depthwise = nn.Conv2d(channels, channels, size, stride, size // 2 * dilation, dilation, channels, bias=False)
        op = ReluConvNorm(DepthwiseSeparable(depthwise, channels), nn.BatchNorm2d(channels)).double()
    else:
        op = build_op(name, channels, stride, OpContext(target_channels=150)).double()
    for weight in op.parameters():
        nn.init.normal_(weight)
    twin = copy.deepcopy(op)
    x = torch.randn(shape).double().round(decimals=1).requires_grad_()  # with ties, for the max pool
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        ours, theirs = through_kernels(name, op, x), twin(x)
        direction = torch.randn_like(theirs)
        gradients = torch.autograd.grad(ours, [x, *op.parameters()], direction)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients, torch.autograd.grad(theirs, [x, *twin.parameters()], direction))
    torch.testing.assert_close(op.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["max_pool_3x3", "sep_conv_3x3"])
def test_kernels_do_not_hide_nan(name, compiled):
    x = torch.randn(2, 4, 6, 6)
    x[0, 0, 3, 3] = torch.nan
    op = build_op(name, 4, 1, OpContext())
    assert torch.equal(through_kernels(name, op, x).isnan(), op(x).isnan())


@pytest.mark.parametrize("recipe", ["darts_cifar10", "pc_darts_circle_cifar10", "darts_circle_cifar10"])
def test_engines_agree_in_float32_at_the_recipes_widths(recipe, monkeypatch):
    results = []
    for engine, backend in (("plain", "torch"), ("fused", "cpp"), ("fused", "torch")):
        config = resolved(
            recipe, WITH_USERS_OP, f"search.engine={engine}", "search.cells=4", "data.image_size=[13, 17]"
        )
        searcher, batch = Searcher(config, on(backend)), random_batch(config)
        searcher.architecture.values.copy_(torch.randn(len(searcher.architecture.values)))
        logits = searcher.loss(searcher.engine, *batch.pieces[0][:2])[1]
        results.append((logits, *searcher.joint_gradient(batch)[0].split(len(searcher.weights.values))))
    for fused in results[1:]:
        assert distance(fused[0], results[0][0]) < 1e-5
        # In float32 a few values land on the other side of a ReLU or a maximum. Float64 is checked below.
        assert distance(fused[1], results[0][1]) < 2e-2
        assert distance(fused[2], results[0][2]) < 2e-2


@pytest.mark.parametrize(
    "changes",
    [
        ["search.channel_divisor=1", "search.edge_normalization=true", "search.nodes=1"],
        ["search.channel_divisor=3", "search.edge_normalization=false", "search.nodes=5"],
        ["search.channel_divisor=6", "search.nodes=2", "search.methods=[darts_minus]", "search.stem=large"],
        ["search.space=optimal", "search.nodes=3", "search.recompute=true"],
        ["search.space=[skip_connect]", "search.nodes=2"],
        ["search.space=[none, down]", "search.nodes=2"],
    ],
)
def test_engines_agree_exactly(changes, monkeypatch):
    gradients = []
    for engine, backend in (("plain", "torch"), ("fused", "cpp"), ("fused", "torch")):
        extra = ["search.recompute=false"] * (engine == "plain")
        shape = ["search.channels=6", "data.image_size=[19, 13]"]
        config = resolved("quickstart", WITH_USERS_OP, *shape, *changes, *extra, f"search.engine={engine}")
        searcher = Searcher(config, on(backend), torch.float64)
        searcher.architecture.values.copy_(torch.randn(len(searcher.architecture.values)))
        batch = random_batch(config, dtype=torch.float64)
        gradients.append(torch.cat([searcher.joint_gradient(batch)[0], searcher.first_order_gradient(batch)[0]]))
    assert distance(gradients[1], gradients[0]) < 1e-10
    assert distance(gradients[2], gradients[0]) < 1e-10


@pytest.mark.parametrize("genotype", ["amoebanet", "nasnet", "o_darts", "pc_darts_circle_cifar10"])
def test_engines_agree_on_derived_networks_with_drop_path(genotype):
    network = DerivedNetwork(Layout(11, 4, "small", 3), nas.load_genotype(genotype), auxiliary=True).double()
    x, results = torch.randn(5, 3, 13, 10).double(), []
    for engine, twin in ((plain_engine, copy.deepcopy(network)), (FusedEngine("cpp"), network)):
        torch.manual_seed(0)
        logits = torch.cat(twin.training_logits(x, engine, torch.tensor(0.4).double()))
        results.append((logits, torch.autograd.grad(logits.square().sum(), list(twin.parameters())), twin.state_dict()))
    torch.testing.assert_close(*results)


def test_recomputing_saves_memory():
    def saved_bytes(recompute):
        config = resolved("quickstart", f"search.recompute={recompute}")
        searcher, sizes = Searcher(config, CPU), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            searcher.loss(searcher.engine, *random_batch(config, 8).pieces[0][:2])
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 5


def distance_from_plain():
    config = resolved("quickstart", "search.nodes=1")
    fused, plain = (
        Searcher(config.updated({"search.engine": engine}), CPU).weight_gradient(random_batch(config))[0]
        for engine in ("fused", "plain")
    )
    return distance(fused, plain)


@pytest.mark.skipif(sys.platform != "linux", reason="Zig is installed on Linux only")
def test_without_a_system_compiler_the_installed_one_builds_the_kernels(monkeypatch, caplog, tmp_path):
    caplog.set_level("INFO", "nas")
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert distance_from_plain() < 1e-3
    assert "so Zig builds" in caplog.text
    assert [path.name for path in tmp_path.rglob("*")] == ["circular-nas", Path(kernels(torch.float32)._name).name]


def test_without_any_compiler_the_engine_says_so_and_works(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "nor-zig"))
    assert distance_from_plain() < 1e-3
    assert "could not be built" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch may lack OpenMP elsewhere")
def test_the_kernels_run_on_pytorchs_threads(compiled):
    assert all((ctypes.c_void_p * 3).in_dll(kernels(torch.float64), "nas_team"))


@pytest.mark.parametrize(
    ("side", "cpu_kernels", "least", "most"),
    [
        ("product", "1", 1, 10_000),
        ("product", "0", 1, 10_000),  # the route that a GPU takes
        ("baseline", "1", 0.85 * 41_700, 1.15 * 41_700),  # the authors' code dispatches 41,700
    ],
)
def test_operators_in_a_pc_darts_circle_step(side, cpu_kernels, least, most, monkeypatch):
    monkeypatch.setenv("NAS_CPU_KERNELS", cpu_kernels)
    config = resolved("pc_darts_circle_cifar10", "search.batch_size=2", "data.image_size=8")
    halves = build_side(side, "search", config, CPU.device)
    for _ in range(2):
        with OperatorCounter() as counter:
            for half in halves:
                half()
    assert least <= counter.count <= most


META = Compute(torch.device("meta"))  # has no values, so any read fails, as does a tensor left on the CPU


@pytest.mark.parametrize(
    "changes",
    [
        ["search.order=2", "search.methods=[beta_darts, darts_minus]", "search.max_macs=2e6"],
        ["search.edge_normalization=false", "search.channel_divisor=1"],
    ],
)
def test_a_search_step_reads_nothing_back(changes):
    config = resolved("quickstart", "search.nodes=1", *changes)
    batch = random_batch(config, device="meta")
    assert Searcher(config, META).step(batch, batch, 0.1).is_meta


@pytest.mark.parametrize(
    "config",
    [
        ("pc_darts_circle_cifar10", "model.cells=3", "train.label_smoothing=0.1"),
        ("resnet_cifar10", "model.depth=8", "model.kernel=integrated"),
    ],
)
def test_a_training_step_reads_nothing_back(config):
    config = resolved(*config)
    trainer = Trainer(config, nas.load_genotype("pc_darts_circle_cifar10"), META)
    assert trainer.step(random_batch(config, device="meta"), 0, 1).is_meta


def test_bfloat16_autocast_keeps_alpha_in_float32():
    config = resolved("quickstart", "search.nodes=1", "search.order=2", "runtime.precision=bfloat16")
    batch, searcher = random_batch(config, 8), Searcher(config, Compute.of(config, CPU.device))
    exact = Searcher(config, on("torch"))
    lowered = searcher.first_order_gradient(batch)[0]
    assert lowered.dtype == torch.float32
    assert 1e-4 < distance(lowered, exact.first_order_gradient(batch)[0]) < 0.5
    assert torch.equal(searcher.probe_gradient(batch)[0], exact.probe_gradient(batch)[0])
