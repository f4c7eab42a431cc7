"""GDAS, progressive phases, SmoothDARTS and Λ-DARTS, each against a plain restatement."""

import json
import math
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import user_networks  # noqa: F401
from family_cases import SEARCHED, config_of, settings
from planted_tasks import planted_splits
from support import (
    CPU,
    assert_same_bits,
    distance,
    metrics,
    needs_interpreter,
    on,
    random_batch,
    stored,
    without_gaps,
)
from torch import nn

import nas
from nas.choosing import Chooser
from nas.common.seeds import derive_seed
from nas.engine import PLAIN
from nas.errors import Paused
from nas.jobs import Job
from nas.ops.plan import Mixing
from nas.runtime.stopping import Stopper
from nas.searching.methods import base as method
from nas.searching.oneshot.phases import last_progression, next_searcher, pruned_further
from nas.searching.oneshot.searcher import Progression, Searcher
from nas.searching.oneshot.stored_scores import stored_scores
from nas.searching.search_space import SearchSpace
from nas.selfcheck.agreement import disagreement
from nas.selfcheck.rehearsal import rehearsal
from nas.selfcheck.worker import _with_stand_ins
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder

FEW_OPS = "search.space=[none, skip_connect, max_pool_3x3, dil_conv_3x3]"
P_DARTS = "progressive: {restart: true, phases: [{skip_dropout: 0.2}, {ops: 2, added_cells: 1, skip_dropout: 0.5}]}"
DRNAS = "dirichlet, progressive: {phases: [{channel_divisor: 4}, {ops: 2, channel_divisor: 2}]}"


def using(methods):
    return f"search.methods={{{methods}}}"


def build(family, methods, *changes, backend="cpp", last_phase=False):
    config = config_of(family, using(methods), *changes)
    search_space = SearchSpace(space_of(config))
    searcher = Searcher(
        search_space, 0, on(backend), torch.float64, last_progression(search_space) if last_phase else None
    )
    searcher.architecture.values.copy_(torch.randn(len(searcher.architecture.values)))
    searcher.progress.fill_(0.5)
    return searcher, random_batch(config, dtype=torch.float64)


def plain_loss(searcher, batch, ops):
    """Every op runs, in the plain modules."""
    images, labels = batch.pieces[0][:2]
    return F.cross_entropy(searcher.network(images, list(map(Mixing, ops))), labels)


def weight_gradient(searcher, loss):
    parts = torch.autograd.grad(loss, searcher.weights.parameters, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


# GDAS


@pytest.mark.parametrize(
    ("family", "options", "compares_all"),
    [
        *[("cells", "", False), ("cells", "all_ops: true", True), ("nb201", "", False)],
        *[("mobile", "", True), ("small", "", True)],
    ],
)
def test_gdas_has_the_straight_through_gradient(family, options, compares_all):
    searcher, batch = build(family, f"gdas: {{{options}}}")
    alpha = searcher.architecture.alpha
    present = torch.from_numpy(searcher.decisions.where(lambda option: True))
    torch.manual_seed(batch.pieces[0].seed)
    noise = -torch.empty_like(alpha).exponential_().log()
    soft = ((alpha.masked_fill(~present, -math.inf).log_softmax(-1) + noise) / 5.05).softmax(-1)
    hard = F.one_hot(soft.argmax(-1), alpha.shape[-1])
    gates = hard - soft.detach() + soft
    if family == "small":  # its dropout follows the noise in the generator's stream
        searcher.network.network.dropout.p = 0
    loss = plain_loss(searcher, batch, gates if compares_all else gates * hard)
    for_alpha = torch.autograd.grad(loss, alpha, retain_graph=True)[0]
    assert distance(searcher.architecture_gradient(batch, batch, 0.1)[0], for_alpha) < 1e-9
    ours = without_gaps(searcher.weights, searcher.training_gradient(batch)[0])
    assert distance(ours, weight_gradient(searcher, loss)) < 1e-9


def test_gdas_draws_ops_by_their_softmax():
    searcher, _ = build("small", "gdas")
    draws = torch.stack([searcher.mixing()[0].ops.detach() for _ in range(2000)])
    assert set(draws.unique().tolist()) == {0, 1}
    assert distance(draws.mean(0), searcher.architecture.logits()[0].softmax(-1)) < 0.05


def test_gdas_runs_and_moves_one_op_of_each_edge():
    searcher, batch = build("nb201", "gdas", "search.space=[nor_conv_1x1, nor_conv_3x3, nor_conv_5x5]")
    edges, called = searcher.network.body[0].edges, []
    for op in (op for edge in edges for op in edge.ops):
        op.register_forward_hook(lambda op, *_: called.append(op))
    before = {op: op.conv.weight.clone() for edge in edges for op in edge.ops}
    searcher.step(batch, None, 0.1)
    assert [sum(op in called for op in edge.ops) for edge in edges] == [1] * 6
    assert {op for op, weight in before.items() if not torch.equal(op.conv.weight, weight)} == set(called)
    called.clear()
    searcher.architecture_gradient(batch, batch, 0.1)
    assert len(called) == 6


def test_gdas_steps_through_a_cell_that_no_path_crosses():
    searcher, batch = build("nb201", "gdas")
    searcher.architecture.alpha.detach()[..., searcher.decisions.ops.index("none")] = 50
    assert searcher.step(batch, batch, 0.1).isfinite().all()


def test_gdas_is_not_replayed(monkeypatch):
    monkeypatch.setattr("nas.runtime.graphs.Replayer.works_on", staticmethod(lambda device: True))
    job = Job("search", config_of("cells", using("gdas"), "runtime.cuda_graphs=true"))
    assert Chooser(CPU.device).compute(job).replayer is None


# SmoothDARTS


@pytest.mark.parametrize(("family", "steps"), [("cells", 0), ("small", 0), ("nb201", 3), ("mobile", 2)])
def test_smooth_darts_trains_the_weights_under_its_perturbation(family, steps):
    searcher, batch = build(family, f"smooth_darts: {{adversarial: true, steps: {steps}}}" if steps else "smooth_darts")
    present = torch.from_numpy(searcher.decisions.where(lambda option: True))
    clean, radius = searcher.architecture.logits().softmax(-1).detach(), 0.03 + 0.27 / 2

    def loss(ops):
        torch.manual_seed(batch.pieces[0].seed)
        return plain_loss(searcher, batch, ops)

    def project(ops):
        ops = ops.clamp(0, 1) * present
        return ops / ops.sum(-1, keepdim=True)

    searcher.step_number = 5
    torch.manual_seed(derive_seed(0, "smoothing", 5))
    ops = project(clean + torch.empty_like(clean).uniform_(-radius, radius))
    for _ in range(steps):
        slope = torch.autograd.grad(loss(ops.requires_grad_()), ops)[0]
        ops = project((ops.detach() + 2 * radius / steps * slope.sign()).clamp(clean - radius, clean + radius))
    assert not steps or loss(ops) > loss(clean)
    ours = without_gaps(searcher.weights, searcher.training_gradient(batch)[0])
    assert distance(ours, weight_gradient(searcher, loss(ops))) < 1e-9
    assert distance(ours, weight_gradient(searcher, loss(clean))) > 1e-2
    unperturbed = torch.autograd.grad(loss(searcher.architecture.logits().softmax(-1)), searcher.architecture.alpha)
    assert distance(searcher.architecture_gradient(batch, batch, 0.1)[0], unperturbed[0]) < 1e-9


def test_an_attack_that_lowers_the_loss_is_dropped_and_no_row_is_left_empty():
    searcher, _ = build("small", "smooth_darts: {adversarial: true, first_radius: 1, last_radius: 1, steps: 1}")
    weights, present = torch.tensor([[0.7, 0.3, 0.0]]), torch.tensor([[True, True, False]])

    def offsets(loss):
        return searcher.smoothing.offsets(weights, present, torch.zeros(()), loss, lambda own: -torch.ones_like(own))

    assert (weights + offsets(torch.norm)).tolist() == [[1, 0, 0]]
    assert not offsets(lambda own: -own.norm()).any()


# Λ-DARTS


@pytest.mark.parametrize(("family", "cells", "normal"), [("cells", 5, 3), ("nb201", 3, 3)])
def test_lambda_darts_has_the_exact_second_derivative(family, cells, normal):
    changes = f"search.cells={cells}", "search.space=[none, skip_connect, dil_conv_3x3]"
    searcher, batch = build(family, "lambda_darts: {probe: 1e-7, weight: 4}", *changes)
    mixing, copies = list(map(Mixing, searcher.architecture.alpha.detach().softmax(-1))), []

    def with_a_copy(cell, *given):
        if family == "cells" and cell.slot.reduction:
            return cell(*given)
        copies.append(given[-1].ops.clone().requires_grad_())
        return cell(*given[:-1], Mixing(copies[-1]))

    images, labels = batch.pieces[0][:2]
    loss = F.cross_entropy(searcher.network(images, mixing, with_a_copy), labels)
    slopes = [slope.flatten() for slope in torch.autograd.grad(loss, copies, create_graph=True)]
    alignment = torch.stack([F.cosine_similarity(*pair, dim=0) for pair in combinations(slopes, 2)]).mean()
    assert len(copies) == normal
    ours = without_gaps(searcher.weights, searcher.training_gradient(batch)[0])
    assert distance(ours, weight_gradient(searcher, loss - 4 * 0.5 * alignment)) < 1e-5
    assert distance(ours, without_gaps(searcher.weights, searcher.weight_gradient(batch)[0])) > 0.1


# Progressive phases


@pytest.mark.parametrize("backend", ["cpp", "torch", PLAIN])
@pytest.mark.parametrize("family", SEARCHED)
def test_a_pruned_supernet_is_the_whole_one_with_a_softmax_over_the_rest(family, backend):
    partial = ["search.channel_divisor=2"] * (family == "cells")
    searcher, batch = build(family, "progressive", *partial, backend=backend, last_phase=True)
    alpha, pruned = searcher.architecture.alpha, torch.from_numpy(searcher.progression.pruned)
    halves = [math.ceil(len(options) / 2) for options in searcher.decisions.options]
    assert all(kind == halves for kind in (~pruned).sum(-1).tolist())
    torch.manual_seed(batch.pieces[0].seed)
    loss = plain_loss(searcher, batch, alpha.masked_fill(pruned, -math.inf).softmax(-1))
    for_alpha = torch.autograd.grad(loss, alpha, retain_graph=True)[0]
    assert distance(searcher.architecture_gradient(batch, batch, 0.1)[0], for_alpha) < 1e-9
    ours = without_gaps(searcher.weights, searcher.training_gradient(batch)[0])
    assert distance(ours, weight_gradient(searcher, loss)) < 1e-9


@needs_interpreter
@pytest.mark.slow
def test_triton_runs_a_pruned_supernet_with_dropout():
    changes = FEW_OPS, "search.nodes=1", "search.channel_divisor=2", "data.image_size=6"
    config = config_of("cells", using("progressive: {phases: [{}, {skip_dropout: 0.5}]}"), *changes)
    network = Job("search", config).workload(on("triton")).network
    network.cells[0].edges[0].ops[1].rate.fill_(0.5)
    assert disagreement(network, torch.randn(3, 1, 6, 6), on("triton"), False, lambda: None, pruning=True) is None


def test_pruning_keeps_the_best_and_a_genotype_within_the_limits():
    def survivors(ops, *changes):
        methods = using(f"progressive: {{phases: [{{}}, {{ops: {ops}}}]}}")
        search_space = SearchSpace(space_of(config_of("cells", methods, FEW_OPS, "search.nodes=1", *changes)))
        scores = np.broadcast_to([0.4, 0.3, 0.1, 0.2], search_space.decisions.shape)
        pruned = pruned_further(search_space, Progression.first(search_space), scores).pruned
        return [
            [op for op, gone in zip(search_space.decisions.ops, row, strict=True) if not gone] for row in pruned[:, 0]
        ]

    assert survivors(3) == [["none", "skip_connect", "dil_conv_3x3"]] * 2
    assert survivors(1) == [["skip_connect"]] * 2
    assert survivors(1, "search.max_skips=0") == [["dil_conv_3x3"], ["skip_connect"]]


def test_a_pruned_op_returns_only_if_a_limit_leaves_no_other_way():
    changes = using("progressive"), "search.space=[none, skip_connect, nor_conv_1x1]", "search.max_skips=5"
    search_space, scores = SearchSpace(space_of(config_of("nb201", *changes))), np.array([[[0, 1, 0]] * 6], float)
    scores[0, :, 1] = 0.5, 1, 1, 1, 1, 1
    assert search_space.derive(scores).edges[0] != "skip_connect"
    scores[0, 5, 2] = 0.01
    assert search_space.derive(scores).edges == (*["skip_connect"] * 5, "nor_conv_1x1")


def test_widening_copies_channels_with_their_momentum_and_keeps_alpha():
    old, batch = build("cells", DRNAS, FEW_OPS, "search.channels=8")
    old.step(batch, batch, 0.1)
    new = next_searcher(old)
    before, after = old.state(), new.state()
    for name in ("alpha", "adam/mean", "adam/steps", "weights/classifier.weight", "momentum/cells.1.pre0.conv.weight"):
        assert torch.equal(before[name], after[name])
    op = "cells.2.edges.0.ops.2.conv"
    narrow, wide = (state[f"weights/{op}.depthwise.weight"] for state in (before, after))
    copied = [next(i for i, own in enumerate(narrow) if torch.equal(own, kernel)) for kernel in wide]
    assert (len(copied), copied[:8]) == (16, list(range(8)))
    assert len(set(copied[8:])) > 2
    for kind in ("weights", "momentum"):
        name = f"{kind}/{op}.pointwise.weight"
        assert torch.equal(after[name], before[name][copied][:, copied])
    assert torch.equal(torch.from_numpy(~new.progression.pruned), before["alpha"] > before["alpha"].amin(-1, True))


def test_a_restart_deepens_and_drops_out_skips_on_p_darts_schedule():
    changes = FEW_OPS, "search.epochs=50", "search.warmup_epochs=10"
    old, _ = build("cells", f"darts_minus, {P_DARTS}", *changes)
    new = next_searcher(old)
    assert (len(old.network.cells), len(new.network.cells)) == (3, 4)
    assert new.architecture.alpha.abs().max() < 0.01
    assert not torch.equal(old.network.stem.first[0].weight, new.network.stem.first[0].weight)
    ops = new.network.cells[0].edges[0].ops
    assert isinstance(ops[-1], nn.Identity)  # darts_minus's
    for epoch, rate in {25: 0.5 * 24 / 25, 34: 0.5 * 15 / 25, 35: 0.5, 40: 0.5 / math.e}.items():
        new.enter_epoch(epoch)
        output = ops[1](torch.ones(100, 4, 10, 10).double())
        assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
        assert float((output == 0).double().mean()) == pytest.approx(rate, abs=0.01)


def test_a_run_in_phases_leaves_what_derive_and_the_report_need(tmp_path):
    changes = FEW_OPS, "search.epochs=4", "search.warmup_epochs=1", "search.max_skips=1", "search.arch_lr=0.1"
    nas.search("quickstart", settings("cells", using(P_DARTS), *changes), out=tmp_path)
    lines = [(line["phase"], line["lr"], "val_loss" in line) for line in metrics(tmp_path)]
    assert lines == [(0, 0.1, False), (0, 0.05, True), (1, 0.1, False), (1, 0.05, True)]
    assert stored(tmp_path, "search")["adam/steps"] == 3
    folder = RunFolder(tmp_path)
    search_space = SearchSpace(space_of(folder.config()))
    first, last = stored_scores(folder, search_space, 1), stored_scores(folder, search_space)
    assert (first > 0).all()
    assert ((last > 0).sum(-1) == 2).all()
    assert ((last > 0) == (first >= np.sort(first)[..., 2:3])).all(-1).mean() > 0.7  # the cap may spare another
    for epoch in range(4):
        assert nas.derive(tmp_path, epoch=epoch) == nas.load_genotype(folder.epoch_file(epoch))
    for genotype in (nas.load_genotype(tmp_path), nas.derive(tmp_path, perturb=True, tuning_epochs=0)):
        assert all(last[pick] > 0 for pick in search_space.space.picks_of(genotype, search_space.decisions))
    assert min(json.loads(folder.epoch_file(3).read_text())["alpha"]["normal"][0]) == -100
    assert (tmp_path / "report.html").exists()


# All of them

RUNS = {
    "gdas": ("cells", "gdas, darts_minus", "search.edge_normalization=true", "search.max_macs=1e5", FEW_OPS),
    "gdas_in_phases": ("mobile", "gdas, progressive", "search.order=2"),
    "p_darts": ("cells", P_DARTS, "search.warmup_epochs=1", "search.epochs=4", "search.recompute=true", FEW_OPS),
    "drnas": ("nb201", DRNAS, "search.space=nb201", "search.max_parameters=6000"),
    "smooth": ("small", "smooth_darts: {adversarial: true, steps: 1}, progressive"),
    "lambda": ("cells", "lambda_darts, smooth_darts, darts_minus", "search.cells=4", "search.nodes=1", FEW_OPS),
}


def run_settings(name):
    family, methods, *changes = RUNS[name]
    return settings(family, using(methods), "data.limit=20", "data.image_size=8", "search.accumulation=2", *changes)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_pause_after_every_step_changes_no_bit(name, tmp_path, monkeypatch):
    nas.search("quickstart", run_settings(name), out=tmp_path / "whole")
    checks = []

    def pause_at_the_second_check(stopper):
        checks.append(stopper)
        if checks.count(stopper) == 2:
            raise Paused("Paused")

    monkeypatch.setattr(Stopper, "check", pause_at_the_second_check)
    for _ in range(sum(line["steps"] for line in metrics(tmp_path / "whole")) - 1):
        with pytest.raises(Paused):
            nas.search("quickstart", run_settings(name), out=tmp_path / "paused")
    nas.search("quickstart", run_settings(name), out=tmp_path / "paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["search"])
    assert nas.derive(tmp_path / "paused") == nas.load_genotype(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gdas", "p_darts", "lambda"])
def test_two_ranks_equal_one_that_accumulates(name, tmp_path):
    nas.search("quickstart", run_settings(name), out=tmp_path / "one")
    nas.search("quickstart", [*run_settings(name), "search.accumulation=1", "runtime.ranks=2"], out=tmp_path / "two")
    assert_same_bits(tmp_path / "one", tmp_path / "two", ["search"])


PLANTED = {
    "gdas": ("gdas", "search.epochs=30", "search.warmup_epochs=10"),
    "p_darts": (P_DARTS, "search.epochs=12"),
    "drnas": ("dirichlet, progressive: {phases: [{channel_divisor: 2}, {ops: 2}]}", "search.epochs=12"),
    "random_smoothing": ("smooth_darts",),
    "adversarial_smoothing": ("smooth_darts: {adversarial: true, steps: 2}",),
    "lambda": ("lambda_darts", "search.cells=4"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
def test_each_finds_the_one_op_that_reaches_a_planted_pattern(name, tmp_path):
    search = {"space": ["skip_connect", "dil_conv_5x5", "nor_conv_1x1", "avg_pool_3x3"], "nodes": 1, "cells": 3}
    search |= {"channels": 8, "epochs": 8, "warmup_epochs": 2, "batch_size": 32, "lr": 0.1, "arch_lr": 0.02}
    config = {"device": "cpu", "search": search, "data": {"flip": False, "padding": 0}}
    (methods, *changes), data = PLANTED[name], planted_splits("across", 512)
    for seed in range(3):
        folder = RunFolder(tmp_path / str(seed))
        nas.search(config, [using(methods), *changes, f"seed={seed}"], datasets=data, out=folder.path)
        scores = stored_scores(folder, SearchSpace(space_of(folder.config())))
        assert search["space"][scores.mean(axis=(0, 1)).argmax()] == "dil_conv_5x5"
        assert "dil_conv_5x5" in folder.genotype().ops


@pytest.mark.parametrize("name", ["gdas", "p_darts", "lambda"])
def test_a_step_reads_no_value_so_that_it_can_be_rehearsed(name):
    family, methods, *changes = RUNS[name]
    job = Job("search", config_of(family, using(methods), *changes, "search.recompute=false", "search.nodes=1"))
    with rehearsal(job, "torch", 90, torch.float32) as workload:
        assert [half() for half in workload.halves][-1].is_meta


@pytest.mark.parametrize(
    ("family", "methods", "message"),
    [
        ("cells", "gdas, dirichlet", "dirichlet draws the ops' weights too"),
        ("cells", "gdas, hessian", "second derivative"),
        ("cells", "gdas: {last_temperature: 0}", "search.methods.gdas.last_temperature"),
        ("cells", "smooth_darts, gdas", "gdas replaces the softmax"),
        ("cells", "smooth_darts: {last_radius: 2}", "search.methods.smooth_darts.last_radius"),
        ("cells", "lambda_darts", "this supernet has 1. Raise search.cells"),
        ("mobile", "lambda_darts", "this supernet has 0. Remove it"),
        ("nb201", "lambda_darts, gdas", "no mixture"),
        ("cells", "progressive: {phases: [{}]}", "at least 2"),
        ("cells", "progressive: {phases: [{}, {}, {}]}", "need 3. Raise search.epochs"),
        ("cells", "progressive: {phases: [{ops: 2}, {}]}", "the first phase"),
        ("cells", "progressive: {phases: [{}, {opps: 2}]}", "progressive.phases.1.opps"),
        ("cells", "progressive: {phases: [{}, {added_cells: 2}]}", "set `restart`"),
        ("cells", "progressive: {phases: [{}, {channel_divisor: 3}]}", "must divide"),
        ("cells", "progressive, hessian: {stop: true, every: 1, lookback: 1}", "different supernets"),
        ("mobile", "progressive: {phases: [{}, {skip_dropout: 0.1}]}", "`skip_dropout` is for supernets of cells"),
        ("small", "progressive: {restart: true, phases: [{}, {added_cells: 1}]}", "`added_cells` is for"),
    ],
)
def test_senseless_options_are_refused(family, methods, message, cli, tmp_path):
    command = "search", "quickstart", *settings(family, using(methods)), "--out", tmp_path / "run"
    assert message in cli(*command, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["gdas", "progressive", "smooth_darts", "lambda_darts"])
def test_a_plugin_needs_a_name_of_its_own(name, monkeypatch):
    class Theirs(nas.Method):
        sharpness: float = 1

        def mix(self, weights, alpha, progress):
            return (self.sharpness * alpha).softmax(-1)

    with monkeypatch.context() as patch:
        patch.setattr(method, "_METHODS", dict(method._METHODS))
        for built_in in (name, "dirichlet"):
            with pytest.raises(nas.InputError, match="built-in"):
                nas.register_method(built_in)(Theirs)
        nas.register_method(f"my_{name}")(Theirs)
        searcher, batch = build("cells", f"my_{name}: {{sharpness: 3}}", FEW_OPS)
        loss = plain_loss(searcher, batch, (3 * searcher.architecture.alpha).softmax(-1))
        ours = without_gaps(searcher.weights, searcher.training_gradient(batch)[0])
        assert distance(ours, weight_gradient(searcher, loss)) < 1e-9
        job = Job("search", config_of("cells", using(f"my_{name}: {{sharpness: 3}}")))
        assert not job.changes_path
    assert _with_stand_ins(job, {})[1] == [f"my_{name}"]  # a checking process lacks it
