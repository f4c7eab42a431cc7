"""The training step, and the benchmark's baseline."""

import pytest
import torch
from support import CPU, distance, random_batch, resolved, searcher_for, trainer_for, without_gaps

import nas
from nas.benchmark.baseline import TextbookSearch, TextbookTraining
from nas.data.batches import Batch, Piece
from nas.spaces.darts.derived import AuxiliaryHead
from nas.spaces.families import space_of

GENOTYPE = nas.load_genotype("pc_darts_circle_cifar10")
SMALL = (
    "pc_darts_circle_cifar10",
    "model.cells=3",
    "model.channels=4",
    "data.image_size=12",
    "train.label_smoothing=0.1",
)


def flat(network):
    return torch.cat([weight.flatten() for weight in network.parameters()])


def test_steps_equal_those_of_stock_optimisers():
    config = resolved(*SMALL, "train.drop_path=0", "train.grad_clip=0.5", "train.weight_decay=0.01")
    trainer, textbook = (
        trainer_for(config, GENOTYPE, CPU),
        TextbookTraining(space_of(config), GENOTYPE, config.train, CPU.device),
    )
    textbook.network.load_state_dict(trainer.network.state_dict())
    start = flat(trainer.network)
    for step in range(3):
        batch = random_batch(config, 8, seed=step)
        trainer.step(batch, step, 0)
        textbook.update_weights(batch.pieces[0][:2])
    assert distance(flat(trainer.network) - start, flat(textbook.network) - start) < 1e-3


@pytest.mark.parametrize("order", [1, 2])
def test_the_baseline_searches_as_the_product_does(order):
    config = resolved("quickstart", "search.nodes=2", "search.channels=4", "data.image_size=8", f"search.order={order}")
    searcher, textbook = searcher_for(config, CPU, torch.float64), TextbookSearch(space_of(config), CPU.device)
    textbook.network.double().load_state_dict(searcher.network.state_dict())
    for theirs, ours in zip(textbook.architecture, searcher.architecture.parameters, strict=True):
        theirs.data = ours.detach().clone()
    for step in range(2):
        training, held_out = (random_batch(config, seed=2 * step + half, dtype=torch.float64) for half in range(2))
        searcher.step(training, held_out, config.search.lr)
        textbook.update_architecture(training.pieces[0][:2], held_out.pieces[0][:2])
        textbook.update_weights(training.pieces[0][:2])
    assert distance(searcher.architecture.alpha, textbook.architecture[0]) < 1e-6
    assert distance(flat(searcher.network), flat(textbook.network)) < 1e-9


def test_accumulation_weights_each_piece_by_its_images():
    config = resolved(*SMALL, "train.drop_path=0")
    trainer, (images, labels, *_) = trainer_for(config, GENOTYPE, CPU), random_batch(config, 7).pieces[0]
    pieces = [Piece(images[:3], labels[:3], 3 / 7, 0), Piece(images[3:], labels[3:], 4 / 7, 0)]
    gradient, scores = trainer.gradient(Batch(pieces, 7))
    loss = (3 * trainer.loss(*pieces[0][:2])[0] + 4 * trainer.loss(*pieces[1][:2])[0]) / 7
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, trainer.weights.parameters)])
    assert distance(without_gaps(trainer.weights, gradient), expected) < 1e-5
    assert scores[[0, 2]].tolist() == pytest.approx([7 * loss.item(), 7])


def test_drop_path_rises_is_per_image_and_spares_identities():
    config = resolved(*SMALL, "train.epochs=10", "train.drop_path=0.5")
    trainer, factors = trainer_for(config, GENOTYPE, CPU), []
    trainer.engine = lambda cell, older, newer, keep: factors.append(keep) or cell(older, newer, keep)
    trainer.step(random_batch(config, 128), 0, epoch=4)
    keep = torch.cat(factors)
    assert keep.unique().tolist() == pytest.approx([0, 1 / 0.8])
    assert (keep == 0).float().mean() == pytest.approx(0.2, abs=0.03)
    cell, x = trainer.network.cells[0], torch.randn(2, 12, 6, 6)
    assert torch.equal(cell(x, x, torch.zeros(8, 2))[:, :4], cell.pre0(x))  # node 0: a convolution and a skip


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (3, 3), (4, 4), (7, 12), (56, 56)])
def test_the_auxiliary_head_takes_any_size(size):
    assert AuxiliaryHead(4, 3)(torch.randn(2, 4, *size)).shape == (2, 3)


def test_integrated_kernels_choose_by_layer_and_step():
    config = resolved(
        "resnet_cifar10", "model.depth=8", "model.width=0.25", "model.kernel=integrated", "data.image_size=4"
    )
    trainer, choices = trainer_for(config, None, CPU), []
    layers = [layer for layer in trainer.network.modules() if isinstance(layer, nas.IntegratedConv2d)]
    for step in range(60):
        trainer.step(random_batch(config), step, 0)
        choices.append([not torch.equal(layer.effective_weight(), layer.weight) for layer in layers])
    choices = torch.tensor(choices).float()
    assert choices.mean() == pytest.approx(0.5, abs=0.08)
    assert len(choices.unique(dim=0)) > 30
    assert len(choices.unique(dim=1).T) == len(layers)


def test_the_compiled_pass_is_one_graph_that_follows_the_schedule(monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, **options: compile(f, backend=lambda graph, _: graphs.append(graph) or graph, **options),
    )
    config = resolved(*SMALL)
    eager, compiled = (
        trainer_for(config, GENOTYPE, CPU),
        trainer_for(config.updated({"train.compile": True}), GENOTYPE, CPU),
    )
    for epoch in (0, 500):
        scores = [trainer.step(random_batch(config, 8), 0, epoch) for trainer in (eager, compiled)]
        assert distance(*scores) < 1e-4
    assert len(graphs) == 1
