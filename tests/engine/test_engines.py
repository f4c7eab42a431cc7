"""Each back end against the plain modules. The kernels' own tests are in the files named after them."""

import copy
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import user_ops  # noqa: F401
from support import (
    CPU,
    ROOT,
    TINY,
    assert_ran,
    distance,
    environment,
    for_family,
    on,
    random_batch,
    resolved,
    searcher_for,
    trainer_for,
)

import nas
from nas.benchmark.sides import OperatorCounter, rival
from nas.choosing import Chooser
from nas.engine import PLAIN, build_engine
from nas.engine.backends.cpp.library import kernels
from nas.jobs import Job
from nas.ops import OP_LISTS, OpContext, build_op, op_names
from nas.runtime.compute import Compute
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.darts.skeleton import Dimensions

BUILT_IN = [name for name in op_names() if name not in ("across", "down", "forgets_stride")]
WITH_USERS_OP = f"search.space=[{', '.join(OP_LISTS['full'])}, across]"


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("stride", [1, 2])
def test_every_op_keeps_the_width_and_gets_gradients(name, stride):
    op, x = build_op(name, 9, stride, OpContext()), torch.randn(2, 9, 7, 10, requires_grad=True)
    y = op(x)
    assert y.shape == (2, 9, *((7, 10) if stride == 1 else (4, 5)))
    (y * torch.randn_like(y)).sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in op.parameters())
    assert (x.grad.abs().sum() == 0) == (name == "none")


@pytest.mark.parametrize("recipe", ["darts_cifar10", "pc_darts_circle_cifar10", "darts_circle_cifar10"])
@pytest.mark.slow
def test_engines_agree_in_float32_at_the_recipes_widths(recipe):
    config, results = resolved(recipe, WITH_USERS_OP, "search.cells=4", "data.image_size=[13, 17]"), []
    for backend in (PLAIN, "cpp", "torch"):
        searcher, batch = searcher_for(config, on(backend)), random_batch(config)
        searcher.architecture.values.copy_(torch.randn(len(searcher.architecture.values)))
        logits = searcher.loss(searcher.engine, *batch.pieces[0][:2])[1]
        results.append((logits, *searcher.joint_gradient(batch)[0].split(len(searcher.weights.values))))
        assert_ran(searcher.engine, backend)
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
        ["search.pool_norm=false", "search.nodes=2"],
        ["search.space=optimal", "search.nodes=3", "search.recompute=true"],
        ["search.space=[skip_connect]", "search.nodes=2"],
        ["search.space=[none, down]", "search.nodes=2"],
    ],
)
def test_engines_agree_exactly(changes):
    gradients = []
    for backend in (PLAIN, "cpp", "torch"):
        extra = ["search.recompute=false"] * (backend == PLAIN)
        shape = ["search.channels=6", "data.image_size=[19, 13]"]
        config = resolved("quickstart", WITH_USERS_OP, *shape, *changes, *extra)
        searcher = searcher_for(config, on(backend), torch.float64)
        searcher.architecture.values.copy_(torch.randn(len(searcher.architecture.values)))
        batch = random_batch(config, dtype=torch.float64)
        gradients.append(torch.cat([searcher.joint_gradient(batch)[0], searcher.first_order_gradient(batch)[0]]))
        assert_ran(searcher.engine, backend)
    assert distance(gradients[1], gradients[0]) < 1e-10
    assert distance(gradients[2], gradients[0]) < 1e-10


@pytest.mark.parametrize("genotype", ["amoebanet", "nasnet", "o_darts", "pc_darts_circle_cifar10"])
@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_engines_agree_on_derived_networks_with_drop_path(genotype, backend):
    network = DerivedNetwork(Dimensions(11, 4, "small", 3), nas.load_genotype(genotype), auxiliary=True).double()
    x, results = torch.randn(5, 3, 13, 10).double(), []
    for name, twin in ((PLAIN, copy.deepcopy(network)), (backend, network)):
        engine = build_engine(name)
        torch.manual_seed(0)
        logits = torch.cat(twin.training_logits(x, engine, torch.tensor(0.4).double()))
        results.append((logits, torch.autograd.grad(logits.square().sum(), list(twin.parameters())), twin.state_dict()))
        assert_ran(engine, name)
    torch.testing.assert_close(*results)


def test_recomputing_saves_memory():
    def saved_bytes(recompute):
        config = resolved("quickstart", f"search.recompute={recompute}")
        searcher, sizes = searcher_for(config, CPU), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            searcher.loss(searcher.engine, *random_batch(config, 8).pieces[0][:2])
        assert_ran(searcher.engine, "cpp")
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 5


def distance_from_plain(expected_backend):
    config = resolved("quickstart", "search.nodes=1")
    chosen, plain = (
        searcher_for(config, how) for how in (Chooser(CPU.device).compute(Job("search", config)), on(PLAIN))
    )
    gradients = [searcher.weight_gradient(random_batch(config))[0] for searcher in (chosen, plain)]
    assert_ran(chosen.engine, expected_backend)
    return distance(*gradients)


@pytest.mark.skipif(sys.platform != "linux", reason="Zig is installed on Linux only")
@pytest.mark.skipif(not find_spec("ziglang") and not os.environ.get("CI"), reason="needs `make install-zig`")
@pytest.mark.slow
def test_without_a_system_compiler_the_installed_one_builds_the_kernels(monkeypatch, caplog, tmp_path):
    caplog.set_level("INFO", "nas")
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert distance_from_plain("cpp") < 1e-3
    assert "so Zig builds" in caplog.text
    assert [path.name for path in tmp_path.rglob("*")] == ["circular-nas", Path(kernels(torch.float32)._name).name]


def test_without_any_compiler_the_engine_says_so_and_works(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "nor-zig"))
    assert distance_from_plain("torch") < 1e-3
    assert "could not be built" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="Zig is installed on Linux only")
def test_without_zig_the_warning_gives_the_command_that_installs_it(monkeypatch, caplog, tmp_path):
    caplog.set_level("INFO", "nas")
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert distance_from_plain("torch") < 1e-3
    assert "Zig builds" not in caplog.text
    (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["zig"]
    command = shlex.split(re.search(r"could not be built .* Run `(.*?)`", caplog.text)[1])
    assert command == [sys.executable, "-m", "pip", "install", extra.partition(";")[0]]


@pytest.mark.parametrize(
    ("changes", "cpu_kernels", "backend", "reason"),
    [
        ([], "1", "cpp", "it is the fastest that runs here"),
        ([], "0", "torch", "NAS_CPU_KERNELS is 0"),
        (["runtime.backend=torch"], "1", "torch", "runtime.backend names it"),
        (["runtime.precision=bfloat16"], "1", "torch", "it has no half precision"),
        (["search.engine=plain", "train.engine=plain"], "1", PLAIN, "search.engine is plain"),
    ],
)
def test_a_run_says_which_back_end_it_took_and_why(changes, cpu_kernels, backend, reason, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("NAS_CPU_KERNELS", cpu_kernels)
    shorter = ["search.epochs=1", "search.nodes=1", "train.epochs=1", "data.limit=16"]
    said = " ".join(cli("run", "quickstart", *TINY, *shorter, *changes, "--out", tmp_path).err.split())
    assert f"To search: the {backend}" in said
    assert reason in said
    assert {environment(tmp_path)[key] for key in ("backend", "search_backend", "train_backend")} == {backend}


@pytest.mark.slow
def test_narrow_networks_train_channels_last_on_a_cpu_without_avx512(tmp_path):
    wide_resnet = [*for_family("wide_resnet"), "model.depth=10", "model.width=0.25", "runtime.backend=torch"]
    script = (
        f"import nas; nas.run('quickstart', {[*TINY, 'runtime.backend=torch']}, out='cells');"
        f"nas.train('quickstart', {wide_resnet}, out='resnet')"
    )
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "MALLOC_CHECK_": "3"}
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables).returncode == 0


@pytest.mark.parametrize(
    ("changes", "variables", "cause"),
    [
        (["runtime.backend=cpp"], {"NAS_CPU_KERNELS": "0"}, "NAS_CPU_KERNELS is 0"),
        (["runtime.backend=cpp", "runtime.precision=float16"], {}, "no half precision"),
        (["runtime.backend=triton"], {"TRITON_INTERPRET": "0"}, "Triton|needs a CUDA card"),
        (["runtime.backend=triton", "runtime.precision=bfloat16"], {"TRITON_INTERPRET": "1"}, "Triton"),
    ],
)
def test_a_named_back_end_that_cannot_run_is_refused_at_once(changes, variables, cause, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(nas.InputError, match=f"cannot run here: .*({cause})"):
        nas.run("quickstart", [*TINY, *changes], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_back_end_may_change_when_a_run_continues(tmp_path, cli):
    command = ["search", "quickstart", *TINY, "runtime.pause_after_epochs=1", "--out", tmp_path]
    for backend in ("torch", "cpp"):
        cli(*command, f"runtime.backend={backend}")
        assert environment(tmp_path)["backend"] == backend


@pytest.mark.parametrize(
    ("side", "least", "most"),
    [
        ("cpp", 1, 2_000),
        ("torch", 1, 10_000),
        ("baseline", 0.85 * 41_700, 1.15 * 41_700),  # the authors' code dispatches 41,700
    ],
)
@pytest.mark.slow
def test_operators_in_a_pc_darts_circle_step(side, least, most):
    job = Job("search", resolved("pc_darts_circle_cifar10", "search.batch_size=2", "data.image_size=8"))
    halves = rival(job, CPU, compiled=False) if side == "baseline" else job.workload(on(side)).halves
    for _ in range(2):
        with OperatorCounter() as counter:
            for half in halves:
                half()
    assert least <= counter.count <= most


@pytest.fixture(params=["torch", "triton"])
def meta(request):
    """This device has no values, so any read fails, as does a tensor left on the CPU."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return Compute(torch.device("meta"), request.param)


@pytest.mark.parametrize(
    "changes",
    [
        ["search.order=2", "search.methods=[beta_darts, darts_minus]", "search.max_macs=2e6"],
        ["search.edge_normalization=false", "search.channel_divisor=1"],
    ],
)
def test_a_search_step_reads_nothing_back(changes, meta):
    config = resolved("quickstart", "search.nodes=1", *changes)
    batch = random_batch(config, device="meta")
    searcher = searcher_for(config, meta)
    assert searcher.step(batch, batch, 0.1).is_meta
    assert_ran(searcher.engine, meta.backend)


@pytest.mark.parametrize(
    "config",
    [
        ("pc_darts_circle_cifar10", "model.cells=3", "train.label_smoothing=0.1"),
        ("resnet_cifar10", "model.depth=8", "model.kernel=integrated"),
    ],
)
def test_a_training_step_reads_nothing_back(config, meta):
    config = resolved(*config)
    trainer = trainer_for(config, nas.load_genotype("pc_darts_circle_cifar10"), meta)
    assert trainer.step(random_batch(config, device="meta"), 0, 1).is_meta
    if config.model.family == "cells":
        assert_ran(trainer.engine, meta.backend)


def test_bfloat16_autocast_keeps_alpha_in_float32():
    config = resolved("quickstart", "search.nodes=1", "search.order=2", "runtime.precision=bfloat16")
    batch, searcher = random_batch(config, 8), searcher_for(config, on("torch", torch.bfloat16))
    exact = searcher_for(config, on("torch"))
    lowered = searcher.first_order_gradient(batch)[0]
    assert lowered.dtype == torch.float32
    assert 1e-4 < distance(lowered, exact.first_order_gradient(batch)[0]) < 0.5
    assert torch.equal(searcher.probe_gradient(batch)[0], exact.probe_gradient(batch)[0])
    assert_ran(searcher.engine, "torch")
