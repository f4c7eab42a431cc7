"""Users' ops that are made of built-in parts."""

import json
import runpy
from typing import ClassVar

import pytest
import torch
from library_cases import IMAGES, PLAIN, built, flat, ran_on, second_derivatives, trained
from support import ROOT, TINY, distance, needs_interpreter, on, random_batch, resolved, searcher_for
from torch import nn

import nas
from nas.benchmark import own_op
from nas.benchmark.own_op import SqueezeExcite
from nas.jobs import Job
from nas.ops import OpContext, registry
from nas.ops.segments import segments_of
from nas.selfcheck import worker
from nas.selfcheck.agreement import disagreement


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


# Each with the built-in parts that the kernels run.
OPS = {
    "after": (own_op.sep_conv_se, 1),
    "alone": (lambda c, s, x: x.op("dil_circle_conv_3x3", c, s), 1),
    "around": (
        lambda c, s, x: nn.Sequential(
            *(nn.Conv2d(c, 2 * c, 3, s, 1), nn.Sequential(x.op("dil_conv_3x3", 2 * c, 1), nn.SiLU(inplace=True))),
            *(nn.Conv2d(2 * c, c, 1), x.op("max_pool_3x3", c, 1), x.op("opt_dil_conv_3x3", c, 1)),
        ),
        3,
    ),
    "in_place": (lambda c, s, x: nn.Sequential(x.op("dil_conv_3x3", c, s), nn.ReLU6(inplace=True)), 1),
    "resized": (
        lambda c, s, x: nn.Sequential(
            *(x.op("skip_connect", c, s), nn.ZeroPad2d(1), x.op("dil_conv_3x3", c, 1), nn.ZeroPad2d(-1))
        ),
        0,
    ),
    "hidden": (lambda c, s, x: nn.Sequential(nn.MaxPool2d(1, s), Residual(x.op("dil_conv_3x3", c, 1))), 0),
}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", registry._OPS | {name: builder for name, (builder, _) in OPS.items()})


@pytest.mark.parametrize("name", OPS)
def test_which_parts_the_kernels_take(name):
    builder, count = OPS[name]
    assert sum(bool(segment.chain) for segment in segments_of(builder(4, 1, OpContext()), 4)) == count


def pair(kind, ops, backend):
    space = f"search.space=[skip_connect, {', '.join(ops)}]"
    for how in ([f"runtime.backend={backend}"], PLAIN):
        if kind == "supernet":
            yield built(kind, space, "search.nodes=2" if backend != "triton" else "search.nodes=1", *how)
        elif kind == "nb201":
            yield built("supernet", space, "search.channel_divisor=1", *how, family=kind)
        else:
            edges = [(op, place % 2) for place, op in enumerate([*ops, *ops])]
            genotype = nas.Genotype(edges, range(2, 2 + len(ops)), edges, range(2, 2 + len(ops)))
            torch.manual_seed(0)
            yield nas.build_network("quickstart", [*TINY, *how], genotype=genotype).double()


@pytest.mark.parametrize(
    ("kind", "ops", "backend"),
    [
        *((kind, list(OPS), "cpp") for kind in ("supernet", "network")),
        ("nb201", ["after"], "cpp"),
        ("nb201", ["alone"], "cpp"),
        ("supernet", ["after"], "torch"),
        *(
            pytest.param(kind, ops, "triton", marks=[needs_interpreter, pytest.mark.slow])
            for kind, ops in [("supernet", ["after"]), ("network", ["around"]), ("nb201", ["in_place"])]
        ),
    ],
)
def test_they_train_as_the_plain_modules_do_and_their_parts_are_not_called(kind, ops, backend, monkeypatch):
    (ours, plain), called, forward = pair(kind, ops, backend), set(), registry.BuiltInPart.forward
    monkeypatch.setattr(registry, "_check_shape", lambda *_, **__: None)  # which calls each op once
    monkeypatch.setattr(registry.BuiltInPart, "forward", lambda part, x: called.add(part.name) or forward(part, x))
    results = []
    for model in (ours, plain):
        torch.manual_seed(0)
        logits = (
            model.training_logits(IMAGES, model.engine, torch.tensor(0.3))[0] if kind == "network" else model(IMAGES)
        )
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        with torch.no_grad():
            results.append(flat([logits, *gradients, *model.buffers(), model.eval()(IMAGES)]))
        if model is ours and backend != "torch":
            assert called <= ({"dil_conv_3x3", "skip_connect"} if "hidden" in ops else set())
    assert distance(*results) < 1e-8
    assert ran_on(ours) == {backend}


def test_hooks_changes_and_second_derivatives_reach_the_parts():
    results = []
    for model in pair("network", ["after"], "cpp"):
        results.append(second_derivatives(model))
        model.cells[0].ops[0][0].register_forward_hook(lambda _, inputs, output: output.tanh())
        model.cells[1].ops[0].append(nn.Tanh())
        model.cells[2].ops[0][1].gate[1] = nn.Tanh()
        results[-1] = flat([results[-1], trained(model)])
    assert distance(*results) < 1e-8


def test_what_a_hook_keeps_of_an_op_can_serve_a_loss():
    results = []
    for model in pair("network", ["after"], "cpp"):
        kept = []
        model.cells[1].ops[0][1].register_forward_hook(lambda _, inputs, output, kept=kept: kept.append(output))
        (model(IMAGES).sum() + kept[0].square().sum()).backward()
        results.append(flat(weight.grad for weight in model.parameters()))
    assert distance(*results) < 1e-8


class Keeping(nn.Module):
    """It keeps its input, a view, its result and a running sum, and reads a weight that is not its own."""

    kept: ClassVar[list] = []
    total, outside = 0, 1

    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(1, 2, channels))

    def forward(self, x):
        gate = (x.mean(dim=(2, 3)) * self.gain * Keeping.outside).sigmoid()
        self.result = x * gate[:, :, None, None]
        Keeping.kept += [x, gate[:, 0], self.result]
        Keeping.total += 0 if x.is_meta else gate.square().sum()
        return self.result


class Adding(nn.Module):
    def __init__(self, earlier):
        super().__init__()
        self.earlier = [earlier]

    def forward(self, x):
        return torch.cat([x, self.earlier[0].result]).unflatten(0, (2, -1)).prod(0)


def keeping(channels, stride, context):
    parts = [context.op("dil_conv_3x3", channels, stride), Keeping(channels), context.op("dil_conv_3x3", channels, 1)]
    return nn.Sequential(*parts, Adding(parts[1]))


def pass_that_keeps(model):
    Keeping.total = 0
    with torch.no_grad():
        model(IMAGES)  # the first pass also probes the op's shapes
    Keeping.kept, Keeping.total = [], 0
    Keeping.outside = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    return model(IMAGES), Keeping.total + sum(tensor.sin().sum() for tensor in Keeping.kept)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *(("network", "cpp"), ("supernet", "cpp")),
        *(
            pytest.param(kind, "triton", marks=[needs_interpreter, pytest.mark.slow])
            for kind in ("network", "supernet")
        ),
    ],
)
def test_what_an_op_keeps_or_reads_from_elsewhere_carries_its_gradient(kind, backend):
    registry._OPS["keeping"], Keeping.total, results = keeping, 0, []
    ours, plain = pair(kind, ["keeping"], backend)
    for model in (ours, plain):
        logits, extra = pass_that_keeps(model)
        wanted = [Keeping.outside, *model.parameters()]
        alone = torch.autograd.grad(extra, wanted, retain_graph=True, materialize_grads=True)
        results.append(flat([*alone, *torch.autograd.grad(logits.square().sum() + extra, wanted)]))
    assert distance(*results) < 1e-9
    assert ran_on(ours) == {backend}


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (None, "no double backward"),
        (lambda self, x: x * Doubling.apply(self.earlier[0].result), "cannot follow"),
        (lambda self, x: x + self.earlier[0].result.mul_(2), "changes in place"),
    ],
)
def test_what_the_kernels_cannot_follow_is_refused(forward, reason, monkeypatch):
    registry._OPS["keeping"], Keeping.total = keeping, 0
    network = next(pair("network", ["keeping"], "cpp"))
    monkeypatch.setattr(Adding, "forward", forward or Adding.forward)
    with pytest.raises(nas.InputError, match=reason):
        torch.autograd.grad(pass_that_keeps(network)[1], Keeping.outside, create_graph=True)


def test_an_error_in_an_op_reaches_the_caller(monkeypatch):
    network = next(pair("network", ["after"], "cpp"))
    monkeypatch.setattr(SqueezeExcite, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        network(IMAGES)


@pytest.mark.parametrize("setting", ["search.recompute=true", "search.methods=[gdas]"])
def test_a_searchs_gradients_are_the_plain_modules(setting):
    config, results = (
        resolved(
            "quickstart", *TINY, "data.image_size=[9, 7]", "search.space=[none, max_pool_3x3, after, resized]", setting
        ),
        [],
    )
    for backend in ("cpp", "plain"):
        searcher, batch = searcher_for(config, on(backend), torch.float64), random_batch(config, dtype=torch.float64)
        results.append(flat([searcher.first_order_gradient(batch)[0], searcher.weight_gradient(batch)[0]]))
    assert distance(*results) < 1e-9


def test_the_self_check_runs_the_parts_of_an_op_that_draws_or_that_it_cannot_load(monkeypatch):
    registry._OPS["noisy"] = lambda c, s, x: nn.Sequential(x.op("dil_conv_3x3", c, s), SqueezeExcite(c), nn.Dropout())
    monkeypatch.setattr(registry.BuiltInPart, "forward", lambda part, x: part.op(x) * factor)
    job = Job("search", resolved("quickstart", *TINY, "search.nodes=1", "search.space=[noisy]"))
    factor, ops = 1, {"noisy": registry.parts_of("noisy", 4)}
    for _ in ("itself", "its stand-in"):
        network = job.workload(on("cpp")).network
        for factor in (1, -1):  # the plain modules alone see it
            problem = disagreement(network, torch.randn(9, 1, 8, 8), on("cpp"), False, lambda: None)
            assert (problem is None) == (factor == 1)
        del registry._OPS["noisy"]
        factor, (job, _) = 1, worker._with_stand_ins(job, ops)


@pytest.mark.parametrize(("name", "stride", "advice"), [("sep_conv3x3", 1, "sep_conv_3x3"), ("none", 3, "1 or 2")])
def test_a_part_that_does_not_exist_is_refused(name, stride, advice):
    with pytest.raises(nas.InputError, match=advice):
        OpContext().op(name, 4, stride)


@pytest.mark.slow
def test_the_example_is_searched_and_retrained(tmp_path):
    example = runpy.run_path(ROOT / "examples" / "squeeze_excite.py")
    assert repr(example["sep_conv_se"](8, 2, OpContext())) == repr(own_op.sep_conv_se(8, 2, OpContext()))
    brief = ["search.nodes=1", "search.epochs=1", "train.epochs=1", "search.space=[none, sep_conv_se_3x3]"]
    nas.run("quickstart", [*TINY, *brief], out=tmp_path / "run")
    assert json.loads((tmp_path / "run" / "environment.json").read_text())["backend"] == "cpp"
    assert any(isinstance(part, example["SqueezeExcite"]) for part in nas.load_model(tmp_path / "run").modules())


@pytest.mark.parametrize(("op", "edges"), [("mine", 1), ("mien", 0)])
def test_an_op_is_highlighted(op, edges, cli, tmp_path):
    cell = [("mine", 0), ("sep_circle_conv_3x3", 1)]
    nas.Genotype(cell, [2], cell, [2]).save(tmp_path / "genotype.json")
    said = cli("render", tmp_path / "genotype.json", "--format", "dot", "--highlight", op, "--out", tmp_path).err
    bold = [line for line in (tmp_path / "normal.dot").read_text().splitlines() if "penwidth=4" in line]
    assert ["mine" in line for line in bold] == [True] * edges
    assert ("to highlight" in said) == (not edges)
