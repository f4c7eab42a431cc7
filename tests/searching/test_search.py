"""The search's mathematics."""

import json

import pytest
import torch
import torch.nn.functional as F
import user_ops  # noqa: F401
from planted_tasks import planted_splits
from support import (
    CPU,
    TINY,
    assert_ran,
    cell_from,
    cell_scores,
    distance,
    on,
    random_batch,
    resolved,
    searcher_for,
    stored,
)
from torch.func import functional_call

import nas
from nas.config import StageConfig
from nas.ops import OP_LISTS
from nas.runtime.schedule import learning_rate
from nas.spaces.advice import twin_warnings


def small_searcher(*changes, backend="cpp"):
    config = resolved("quickstart", "search.nodes=2", "search.channels=4", "data.image_size=10", *changes)
    batches = [random_batch(config, seed=seed, dtype=torch.float64) for seed in (1, 2)]
    return searcher_for(config, on(backend), torch.float64), *batches


@pytest.mark.parametrize("backend", ["plain", "cpp"])
def test_second_order_equals_the_exact_unrolled_gradient(backend):
    searcher, training, held_out = small_searcher("search.order=2", "search.probe=1e-7", backend=backend)
    searcher.step(training, None, 0.05)  # for some momentum
    network, rate, momentum = searcher.network, 0.05, searcher.weights.state()

    def loss(weights, batch):
        images, labels = batch.pieces[0][:2]
        return F.cross_entropy(functional_call(network, weights, (images, searcher.mixing())), labels)

    weights = dict(network.named_parameters())
    slopes = torch.autograd.grad(loss(weights, training), list(weights.values()), create_graph=True)
    unrolled = {
        name: weight - rate * (0.9 * momentum[f"momentum/{name}"] + slope + 3e-4 * weight)
        for (name, weight), slope in zip(weights.items(), slopes, strict=True)
    }
    exact = torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss(unrolled, held_out), searcher.architecture.parameters)]
    )
    assert distance(searcher.architecture_gradient(training, held_out, rate)[0], exact) < 1e-5
    assert distance(searcher.first_order_gradient(held_out)[0], exact) > 1e-2
    assert_ran(searcher.engine, backend)


@pytest.mark.parametrize("order", [1, 2])
def test_each_half_step_moves_only_its_own_parameters(order):
    searcher, training, held_out = small_searcher(f"search.order={order}")
    weights, architecture = searcher.weights.values.clone(), searcher.architecture.values.clone()
    searcher.step(training, None, 0.1)
    assert torch.equal(searcher.architecture.values, architecture)
    assert not torch.equal(searcher.weights.values, weights)

    weights = searcher.weights.values.clone()
    searcher.architecture.step(searcher.architecture_gradient(training, held_out, 0.1)[0])
    assert torch.equal(searcher.weights.values, weights)
    assert not torch.equal(searcher.architecture.values, architecture)


def test_a_constant_added_to_a_row_of_alpha_changes_no_genotype():
    generator, ops = torch.Generator().manual_seed(0), OP_LISTS["full"]
    alpha, beta = torch.randn(2, 14, len(ops), generator=generator), torch.randn(2, 14, generator=generator)
    genotype = cell_from(cell_scores(alpha, beta, 4), ops, 4)
    for edge in range(14):
        shifted = alpha.clone()
        shifted[:, edge] += 7
        assert cell_from(cell_scores(shifted, beta, 4), ops, 4) == genotype


def test_the_ramp_multiplies_the_scheduled_rate():
    ramped, plain = (StageConfig(lr=0.5, epochs=50, ramp_epochs=ramp) for ramp in (5, 0))
    factors = [learning_rate(ramped, epoch) / learning_rate(plain, epoch) for epoch in range(7)]
    assert factors == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1, 1])


@pytest.mark.parametrize(
    ("settings", "scheduler", "options"),
    [
        ({"schedule": "cosine", "min_lr": 0.001}, "CosineAnnealingLR", {"T_max": 200, "eta_min": 0.001}),
        ({"schedule": "linear"}, "LinearLR", {"start_factor": 1, "end_factor": 0, "total_iters": 200}),
        ({"schedule": "step"}, "MultiStepLR", {"milestones": [100, 150]}),
        ({"schedule": "constant"}, "ConstantLR", {"factor": 1}),
    ],
)
def test_schedules_equal_pytorchs(settings, scheduler, options):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = getattr(torch.optim.lr_scheduler, scheduler)(optimiser, **options)
    for epoch in range(200):
        assert learning_rate(StageConfig(lr=0.1, epochs=200, **settings), epoch) == pytest.approx(
            scheduler.get_last_lr()[0]
        )
        optimiser.step()
        scheduler.step()


def test_the_saved_genotype_comes_from_the_last_alpha(finished_run):
    saved, state = json.loads((finished_run / "genotype.json").read_text()), stored(finished_run, "search")
    assert saved["alpha"]["normal"] == state["alpha"][0].tolist()
    assert saved["beta"]["reduce"] == state["beta"][1].tolist()
    assert nas.load_genotype(saved) == cell_from(cell_scores(state["alpha"], state["beta"], 2), saved["ops"], 2)
    assert [path.name for path in sorted((finished_run / "epochs").iterdir())] == ["000.json", "001.json", "002.json"]


def test_warm_up_freezes_alpha(tmp_path):
    nas.search("quickstart", [*TINY, "search.epochs=3", "search.warmup_epochs=2"], out=tmp_path)
    alphas = [json.loads(path.read_text())["alpha"] for path in sorted((tmp_path / "epochs").iterdir())]
    assert alphas[0] == alphas[1] != alphas[2]
    assert stored(tmp_path, "search")["adam/steps"] == 3  # one epoch: 20 images in batches of 8


def test_optimal_ops_take_the_retrained_fan_in():
    config = resolved("pc_darts_circle_cifar10", "search.space=[opt_sep_conv_3x3]", "search.cells=3", "search.nodes=1")
    fan_ins = [cell.edges[0].ops[0][0].conv.plan[0].fan_in for cell in searcher_for(config, CPU).network.cells]
    assert (
        fan_ins == [nas.OptimalSeparableConv2d(width, width, 3).plan[0].fan_in for width in (36, 72, 144)] == [2, 3, 4]
    )
    assert list(twin_warnings(OP_LISTS["full"], config.search)) == []
    (warning,) = twin_warnings(OP_LISTS["full"], config.updated({"search.target_channels": 8}).search)
    assert "opt_sep_conv_5x5 and sep_conv_5x5" in warning


@pytest.mark.parametrize("winner", ["across", "down"])
@pytest.mark.slow
def test_the_search_finds_the_one_op_that_solves_a_planted_task(winner, tmp_path):
    search = {"space": ["none", "skip_connect", "across", "down"], "nodes": 1, "cells": 3, "channels": 8}
    search |= {"epochs": 7, "warmup_epochs": 2, "batch_size": 32, "lr": 0.1, "arch_lr": 0.02}
    config, data, wins = (
        {"device": "cpu", "search": search, "data": {"flip": False, "padding": 0}},
        planted_splits(winner, 512),
        0,
    )
    for seed in range(5):
        run = nas.search(config, {"seed": seed}, datasets=data, out=tmp_path / str(seed))["run"]
        wins += {op for op, _ in nas.load_genotype(run).normal} == {winner}
    assert wins >= 4
