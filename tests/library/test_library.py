"""`build_network`, `build_supernet` and `load_supernet`, in loops that are not ours."""

import copy
import io
import json
import pickle
import runpy
import sys

import pytest
import torch
import user_networks  # noqa: F401
import user_ops  # noqa: F401
from library_cases import (
    FAMILIES,
    IMAGES,
    LABELS,
    PLAIN,
    SMALL,
    built,
    flat,
    loss_of,
    ran_on,
    second_derivatives,
    trained,
)
from support import (
    CPU,
    ROOT,
    distance,
    for_family,
    needs_interpreter,
    resolved,
    run_process,
    searcher_for,
    stored,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import nas
from nas.choosing import chooser
from nas.ops import registry
from nas.reporting.machine import bench_text
from nas.selfcheck.verdicts import Check, Verdict
from nas.workflows.benchmarking import EXTENSIONS

WITHOUT_KERNELS = ("small",)


def twins(kind, *settings, **how):
    return built(kind, *settings, **how), built(kind, *settings, *PLAIN, **how)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["network", "supernet"])
def test_every_family_trains_scores_and_copies_as_the_plain_modules_do(kind, family):
    ours, plain = twins(kind, family=family)
    assert distance(trained(ours), trained(plain)) < 1e-9
    assert family in WITHOUT_KERNELS or (ran_on(ours), ran_on(plain)) == ({"cpp"}, set())
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    with torch.no_grad():
        assert distance(ours.eval()(IMAGES), plain.eval()(IMAGES)) < 1e-9
    before, expected = flat(ours.state_dict().values()), trained(plain.train())
    for twin in copies:
        assert distance(trained(twin), expected) < 1e-9
        assert family in WITHOUT_KERNELS or ran_on(twin) == {"cpp"}
    assert torch.equal(flat(ours.state_dict().values()), before)


def test_a_hand_designed_network_needs_no_genotype_and_no_data():
    network = nas.build_network("resnet_cifar10", ["model.depth=8", "data.root=/nowhere"])
    assert network(torch.zeros(2, 3, 32, 32)).shape == (2, 10)
    with pytest.raises(nas.InputError, match="nothing to search"):
        nas.build_supernet("resnet_cifar10")


def test_it_follows_moves_and_new_weights():
    ours, plain = twins("network")
    with torch.inference_mode():
        ours.eval()(IMAGES)
    assert distance(trained(ours.train()), trained(plain)) < 1e-9
    for model in (ours, plain):
        model.to(torch.float32, memory_format=torch.channels_last)
    assert distance(ours(IMAGES.float()), plain(IMAGES.float())) < 1e-4
    torch.save(built("network").state_dict(), file := io.BytesIO())
    ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert distance(trained(ours), trained(built("network", *PLAIN))) < 1e-9
    assert ran_on(ours) == {"cpp"}
    assert ours.bfloat16()(IMAGES.bfloat16()).isfinite().all()
    assert ours.to("meta")(IMAGES.to("meta", torch.bfloat16)).shape == (4, 10)


@pytest.mark.parametrize("kind", ["network", "supernet"])
def test_autocast(kind):
    model, images = built(kind).float(), IMAGES.float()
    with torch.autocast("cpu"):
        lowered = model(images)
    lowered.sum().backward()
    assert (lowered.dtype, ran_on(model)) == (torch.bfloat16, {"torch"})
    assert all(weight.grad.dtype == torch.float32 for weight in model.parameters())
    assert distance(lowered, model(images)) < 0.2
    assert ran_on(model) == {"torch", "cpp"}


CHANGES = {
    "a frozen BN": lambda cell: cell.pre1.norm.eval(),
    "a cumulative average": lambda cell: setattr(cell.pre1.norm, "momentum", None),
    "another norm": lambda cell: setattr(cell.pre1, "norm", nn.GroupNorm(1, 8).double()),
    "another op": lambda cell: cell.ops.__setitem__(0, nn.MaxPool2d(2)),
    "a bias": lambda cell: setattr(cell.pre1.conv, "bias", nn.Parameter(torch.ones(8).double())),
    "other padding": lambda cell: setattr(cell.ops[0][0].conv.depthwise, "padding_mode", "replicate"),
    "a parametrization": lambda cell: parametrizations.weight_norm(cell.pre1.conv),
    "pruning": lambda cell: prune.l1_unstructured(cell.pre1.conv, "weight", 0.5),
    "a hook": lambda cell: cell.pre1.register_forward_hook(lambda _, inputs, output: output.tanh()),
    "frozen weights": lambda cell: cell.pre1.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_cell_that_has_run_takes_effect(change):
    results = []
    for model in twins("network"):
        model(IMAGES)
        CHANGES[change](model.cells[1])
        results.append(trained(model))
    assert distance(*results) < 1e-9


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("network", ()),
        ("supernet", ("search.space=[dil_conv_3x3, across]",)),
        pytest.param("supernet", ("runtime.backend=triton",), marks=[needs_interpreter, pytest.mark.slow]),
    ],
)
def test_a_double_backward_falls_back_to_the_plain_modules(kind, settings):
    ours, plain = twins(kind, *settings)
    assert distance(second_derivatives(ours), second_derivatives(plain)) < 1e-8
    assert ran_on(ours) == {"triton" if "triton" in str(settings) else "cpp"}


def test_the_exact_unrolled_gradient_through_other_weights():
    def unrolled(supernet):
        weights = dict(supernet.network.named_parameters("network"))
        slopes = torch.autograd.grad(loss_of(supernet), list(weights.values()), create_graph=True)
        moved = {name: weights[name] - 0.1 * slope for name, slope in zip(weights, slopes, strict=True)}
        loss = torch.func.functional_call(supernet, moved, IMAGES.flip(0)).square().sum()
        return torch.autograd.grad(loss, supernet.alpha)[0]

    assert distance(*map(unrolled, twins("supernet"))) < 1e-8


def test_a_double_backward_replays_a_pass_with_the_weights_and_the_mode_that_it_had():
    def slope(network):
        images, halved = IMAGES.clone().requires_grad_(), {name: w / 2 for name, w in network.named_parameters()}
        loss = torch.func.functional_call(network, halved, images).square().sum()
        network.eval()
        (first,) = torch.autograd.grad(loss, images, create_graph=True)
        return flat(torch.autograd.grad(first.square().sum(), list(network.parameters())))

    assert distance(*map(slope, twins("network"))) < 1e-8


def test_a_double_backward_through_random_draws_is_refused(monkeypatch):
    noisy = lambda channels, stride, context: nn.Sequential(nn.MaxPool2d(1, stride), nn.Dropout())  # noqa: E731
    monkeypatch.setitem(registry._OPS, "noisy", noisy)
    with pytest.raises(nas.InputError, match=r"search\.engine=plain"):
        second_derivatives(built("supernet", "search.space=[noisy]"))


def counted(model):
    with FlopCounterMode(display=False) as counter:
        model(IMAGES)
    return counter.get_total_flops()


TRANSFORMS = {
    "torch.func": lambda model: torch.func.grad(lambda images: loss_of(model, images))(IMAGES),
    "batched gradients": lambda model: torch.autograd.functional.jacobian(model, IMAGES, vectorize=True),
    "counting": counted,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_see_the_plain_modules(name):
    assert distance(*map(TRANSFORMS[name], twins("supernet"))) < 1e-9


def test_a_back_end_that_is_not_proven_runs_only_once_it_has_passed(monkeypatch):
    checked = []

    def verdict(check):
        checked.append((check.backend, check.job.batch_size, check.job.config.runtime.precision))
        return Verdict(check.backend, None if check.backend == "torch" else "it is wrong", 1.0)

    monkeypatch.setattr(chooser, "is_proven", lambda device: False)
    monkeypatch.setattr(Check, "verdict", verdict)
    supernet = built("supernet")
    supernet(IMAGES)
    assert (checked, ran_on(supernet)) == ([], set())  # no check covers float64
    for _ in range(2):
        supernet.float()(IMAGES.float())
    assert (checked.count(("cpp", 4, "float32")), ran_on(supernet)) == (1, {"torch"})


@pytest.mark.parametrize("methods", ["[]", "[darts_minus, beta_darts]"])
def test_with_a_seed_it_is_the_supernet_of_the_command(methods):
    settings = [*SMALL, f"search.methods={methods}", "seed=3"]
    supernet = nas.build_supernet("quickstart", settings)
    searcher = searcher_for(resolved("quickstart", *settings), CPU)
    searcher.enter_epoch(1)
    supernet.progress.fill_(0.5)
    assert distance(supernet(IMAGES.float()), searcher.loss(searcher.engine, IMAGES.float(), LABELS)[1]) < 1e-5
    assert supernet.penalty() == (searcher._penalty() or 0)
    assert supernet.genotype() == searcher.genotype()
    assert {*supernet.weight_parameters(), *supernet.arch_parameters()} == {*supernet.parameters()}
    assert not torch.equal(*(nas.build_supernet("quickstart", SMALL).alpha for _ in range(2)))


def test_a_stored_supernet_has_its_runs_weights_and_alpha(finished_run, tmp_path):
    supernet, tensors = nas.load_supernet(finished_run), stored(finished_run, "search")
    assert supernet.genotype() == nas.load_genotype(finished_run)
    for name, tensor in supernet.named_parameters():
        assert torch.equal(tensor, tensors[name.replace("network.", "weights/")])
    for version in ("version1", "version2", "version3"):
        run = ROOT / "tests" / "stored_runs" / version / "in_training"
        assert nas.load_supernet(run).genotype() == nas.derive(run, alpha=True)
    (tmp_path / "config.yaml").write_bytes((finished_run / "config.yaml").read_bytes())
    with pytest.raises(nas.InputError, match="holds no supernet"):
        nas.load_supernet(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_example_loop_gives_the_plain_modules_alpha(family):
    script = ROOT / "examples" / "darts_loop.py"
    assert len(script.read_text().splitlines()) <= 40
    search, settings = runpy.run_path(script)["search"], ["search.nodes=2", "search.channels=4", "search.space=circle"]
    if family != "cells":
        settings = for_family(family, [*settings[:2], *FAMILIES[family][0]])
    first, ours, plain = search(settings, 0), search(settings, 3, 16), search([*settings, *PLAIN], 3, 16)
    assert ran_on(ours) == (set() if family in WITHOUT_KERNELS else {"cpp"})
    assert distance(ours.alpha, plain.alpha) < 1e-4 < 0.1 < distance(ours.alpha, first.alpha)


TWO_RANKS = """
import json, sys, torch, nas
torch.distributed.init_process_group("gloo")
settings, rank = json.loads(sys.argv[1]), torch.distributed.get_rank()
torch.manual_seed(0)
images, gradients = torch.randn(2, 2, 4, 1, 8, 8).double(), []
for engine in ("fused", "plain"):
    supernet = nas.build_supernet("quickstart", [*settings, "seed=0", f"search.engine={engine}"]).double()
    model = torch.nn.parallel.DistributedDataParallel(supernet) if engine == "fused" else supernet
    for batches in images:  # a second step fails if a parameter's gradient never came
        model.zero_grad()
        own = [batches[rank]] if engine == "fused" else batches
        (sum(model(batch).square().sum() for batch in own) / len(own)).backward()
    gradients.append([weight.grad for weight in supernet.parameters()])
torch.testing.assert_close(*gradients)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_distributed_data_parallel_averages_the_gradients(tmp_path):
    (tmp_path / "script.py").write_text(TWO_RANKS)
    launch = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    run_process(sys.executable, "-m", "torch.distributed.run", *launch, tmp_path / "script.py", json.dumps(SMALL))


@pytest.mark.slow
@pytest.mark.parametrize("case", EXTENSIONS)
def test_bench_times_an_extension_against_the_command(case):
    small = ["device=cpu", "search.cells=3", "search.channels=4", "search.nodes=1", "search.batch_size=2"]
    result = nas.bench([case], small, steps=1)
    (timed,) = result["extensions"]
    assert timed["ratio"] == timed["extended"]["seconds"] / timed["product"]["seconds"]
    assert f"{timed['ratio']:.2f}×" in bench_text(result)
