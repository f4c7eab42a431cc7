"""Muon, against a loop over the convolutions and against the singular value decomposition."""

import copy
import math

import pytest
import torch
from library_cases import FAMILIES, SMALL
from support import TINY, assert_same_bits, for_family, on, random_batch, resolved, trainer_for
from torch import nn

import nas
from nas.config import TrainConfig
from nas.runtime.graphs import Replayer
from nas.runtime.precision import LossScale
from nas.runtime.weights import FlatWeights, with_gaps
from nas.training.optimisers import build_optimiser
from nas.training.optimisers.muon import orthogonalised

MUON = ["train.optimizer=muon", "train.lr=0.05", "train.momentum=0.6", "train.nesterov=true"]


def every_kind():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.Conv2d(8, 8, 3, groups=8),
        nas.CircularConv2d(8, 8, 5, groups=2),
        nas.OptimalSeparableConv2d(8, 16, 3),
        nn.Conv2d(16, 40, 1),
        nn.Conv2d(16, 40, 1),
        nn.BatchNorm2d(40),
        nn.Linear(40, 2),
    ).double()


def polar(matrix):
    """Three steps of the quintic, on each singular value."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def flat(network, weights):
    return torch.cat(with_gaps([weight.grad for weight in network.parameters()], weights.gaps))


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_the_singular_vectors_stay_and_the_values_near_one(shape):
    matrices = torch.randn(3, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(result := orthogonalised(matrices), torch.stack(list(map(polar, matrices))))
    assert (torch.linalg.svdvals(result) - 1).abs().max() < 0.35


@pytest.mark.parametrize("nesterov", [True, False])
def test_a_step_is_that_of_a_loop_over_groups_with_adamw_for_the_rest(nesterov):
    ours, theirs = every_kind(), every_kind()
    settings = TrainConfig(optimizer="muon", momentum=0.6, nesterov=nesterov, weight_decay=0.1, grad_clip=None)
    optimiser = build_optimiser(weights := FlatWeights(ours), settings)
    sums = {layer: 0 for layer in theirs.modules() if isinstance(layer, nn.Conv2d)}
    adamw = torch.optim.AdamW([w for w in theirs.parameters() if w.ndim < 4], 0.02, (0.6, 0.999), weight_decay=0.1)
    for _ in range(3):
        for weight in theirs.parameters():
            weight.grad = torch.randn_like(weight)
        optimiser.step(flat(theirs, weights), 0.1)
        adamw.step()
        for layer in sums:
            weight, gradient = layer.weight.data, layer.weight.grad
            sums[layer] = 0.6 * sums[layer] + gradient
            direction = gradient + 0.6 * sums[layer] if nesterov else sums[layer]
            step = torch.cat([polar(group.flatten(1)) for group in direction.chunk(layer.groups)]).view_as(weight)
            moved = weight - 0.1 * weight.norm() * step / step.norm()
            weight.copy_(moved * weight.norm() / moved.norm())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-7, rtol=0)


def test_weights_that_start_at_zero_grow_and_those_without_a_gradient_stay():
    network = nn.Sequential(nn.Conv2d(4, 4, 3, bias=False), nn.Conv2d(4, 4, 3, bias=False))
    nn.init.zeros_(network[0].weight)
    optimiser = build_optimiser(weights := FlatWeights(network), TrainConfig(optimizer="muon"))
    network[0].weight.grad, network[1].weight.grad = torch.randn(4, 4, 3, 3), torch.zeros(4, 4, 3, 3)
    unused = network[1].weight.clone()
    for _ in range(12):
        optimiser.step(flat(network, weights), 0.1)
    assert network[0].weight.norm().item() == pytest.approx(0.01 * 4**0.5)
    assert torch.equal(network[1].weight, unused)


def test_a_gradient_that_overflowed_moves_nothing():
    weights = FlatWeights(every_kind().float(), LossScale(torch.device("cpu")))
    optimiser = build_optimiser(weights, TrainConfig(optimizer="muon", nesterov=True))
    optimiser.step(torch.cat(with_gaps(list(map(torch.randn_like, weights.parameters)), weights.gaps)), 0.1)
    before = copy.deepcopy(weights.state() | optimiser.state())
    optimiser.step(torch.full_like(weights.values, math.inf), 0.1)
    torch.testing.assert_close(weights.state() | optimiser.state(), before, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_fits_a_batch_in_every_family(family):
    config = resolved("quickstart", *for_family(family, [*SMALL, *FAMILIES[family][0], *MUON]))
    trainer, batch = trainer_for(config, nas.load_genotype(FAMILIES[family][1]), on("cpp")), random_batch(config, 8)
    losses = [trainer.step(batch, step, 0, 0.1)[0, 0] for step in range(30)]
    assert losses[-1] < 0.7 * losses[0]


def test_a_run_continues_exactly(tmp_path):
    settings = [*TINY, *MUON, "model.genotype=o_darts"]
    nas.train("quickstart", settings, out=tmp_path / "whole")
    with pytest.raises(nas.Paused):
        nas.train("quickstart", [*settings, "runtime.pause_after_epochs=1"], out=tmp_path / "paused")
    nas.train("quickstart", settings, out=tmp_path / "paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["train"])


@pytest.mark.gpu
def test_a_replayed_step_is_the_eager_one_at_each_rate():
    networks, replayer = [every_kind().float().cuda() for _ in range(2)], Replayer(torch.device("cuda", 0))
    eager, replayed = (build_optimiser(FlatWeights(network), TrainConfig(optimizer="muon")) for network in networks)
    replayed.replay_with(replayer)
    for step in range(6):
        gradient = torch.randn_like(eager.weights.values)
        for optimiser in (eager, replayed):
            optimiser.step(gradient, 0.1 / (step + 1))
    assert len(replayer.replays) == 1
    assert torch.equal(eager.weights.values, replayed.weights.values)
