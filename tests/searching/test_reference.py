"""Against numbers from the code of DARTS, PC-DARTS and the circular-kernel paper."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_ran,
    batch_of,
    distance,
    draw,
    draw_weight,
    needs_interpreter,
    on,
    reference,
    resolved,
    searcher_for,
    without_gaps,
)
from torch import nn

import nas
from nas.engine import build_engine
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.darts.skeleton import Dimensions

SUPERNETS = ["supernet_darts", "supernet_pc_darts", "supernet_pc_darts_circle", "supernet_pc_darts_large_stem"]
STEPS = [(name, key) for name in SUPERNETS for key in reference(name) if key.endswith("_steps")]
TOLERANCE = 1e-7


@pytest.fixture(params=["plain", "cpp", "torch"])
def engine(request):
    return request.param


@torch.no_grad()
def fill(block, label):
    convs = [module for module in block.modules() if isinstance(module, nn.Conv2d)]
    for number, conv in enumerate(convs):
        conv.weight.copy_(draw_weight(f"{label}.{number}", conv.weight.shape))


@torch.no_grad()
def fill_linear(layer, label):
    layer.weight.copy_(draw_weight(label, layer.weight.shape))
    layer.bias.zero_()


def fill_skeleton(network):
    fill(network.stem, "stem")
    fill_linear(network.classifier, "classifier")
    for index, cell in enumerate(network.cells):
        fill(cell.pre0, f"cell{index}.pre0")
        fill(cell.pre1, f"cell{index}.pre1")


def images(label, setup):
    return draw(label, (4, 3, setup["image_size"], setup["image_size"])), torch.arange(4) % setup["classes"]


@torch.no_grad()
def build_searcher(setup, engine, order=1):
    keys = ("channels", "cells", "nodes", "stem", "channel_divisor", "edge_normalization")
    search = {key: setup[key] for key in keys} | {"space": setup["ops"], "order": order}
    config = {"search": search | {"arch_lr": 6e-4}, "model": {"circular_layout": setup["circular_layout"]}}
    config = resolved(config, "data.name=cifar10", f"data.classes={setup['classes']}")
    searcher = searcher_for(config, on(engine), torch.float64)
    fill_skeleton(searcher.network)
    for index, cell in enumerate(searcher.network.cells):
        for number, edge in enumerate(cell.edges):
            for name, op in zip(setup["ops"], edge.ops, strict=True):
                fill(op, f"cell{index}.edge{number}.{name}")
    for name, tensor in zip(("alpha", "beta"), searcher.architecture.parameters, strict=False):
        tensor.copy_(torch.stack([draw(f"{name}.{kind}", tensor.shape[1:]) for kind in ("normal", "reduce")]))
    return searcher


def flat(gradients):
    names = [f"{name}.{kind}" for name in ("alpha", "beta") for kind in ("normal", "reduce")]
    return torch.cat(
        [torch.tensor(gradients[name], dtype=torch.float64).flatten() for name in names if name in gradients]
    )


@pytest.mark.parametrize("name", SUPERNETS)
def test_supernet_pass(name, engine):
    expected = reference(name)
    searcher, batch = build_searcher(expected["setup"], engine), images("train0", expected["setup"])
    loss, logits = searcher.loss(searcher.engine, *batch)
    count = len(searcher.weights.values)
    gradient = searcher.joint_gradient(batch_of(*batch))[0]
    assert_ran(searcher.engine, engine)
    assert len(without_gaps(searcher.weights, gradient)) == expected["parameters"]
    assert distance(logits, expected["logits"]) < TOLERANCE
    assert distance(loss, expected["loss"]) < TOLERANCE
    assert distance(gradient[:count].norm(), expected["weight_gradient_norm"]) < TOLERANCE
    assert distance(gradient[count:], flat(expected["gradients"])) < TOLERANCE
    assert searcher.genotype().to_dict() == expected["genotype"]


def assert_steps_match(name, key, engine, monkeypatch, steps=None):
    setup = reference(name)["setup"]
    searcher = build_searcher(setup, engine, order=2 if "second" in key else 1)
    seen, update = [], searcher.architecture.step
    monkeypatch.setattr(searcher.architecture, "step", lambda gradient: (seen.append(gradient), update(gradient)))
    for step, expected in enumerate(reference(name)[key][:steps]):
        scores = searcher.step(batch_of(*images(f"train{step}", setup)), batch_of(*images(f"val{step}", setup)), 0.025)
        assert distance(seen[step], flat(expected["architecture_gradients"])) < TOLERANCE
        assert distance(scores[0, 0] / 4, expected["train_loss"]) < TOLERANCE
    assert_ran(searcher.engine, engine)
    return searcher


@pytest.mark.parametrize(("name", "key"), STEPS)
def test_whole_search_steps(name, key, engine, monkeypatch):
    assert_steps_match(name, key, engine, monkeypatch)


@needs_interpreter
@pytest.mark.slow
def test_a_whole_search_step_on_the_triton_kernels(monkeypatch):
    name, key = "supernet_pc_darts_circle", "first_order_steps"
    searcher, twin = (assert_steps_match(name, key, engine, monkeypatch, steps=1) for engine in ("triton", "plain"))
    assert distance(searcher.weights.momentum, twin.weights.momentum) < TOLERANCE


@pytest.mark.parametrize("name", ["network_cifar", "network_imagenet"])
def test_derived_network(name, engine):
    expected = reference(name)
    setup = expected["setup"]
    layout = Dimensions(setup["channels"], setup["cells"], setup["stem"], setup["classes"], 3, setup["circular_layout"])
    network = DerivedNetwork(layout, nas.load_genotype(setup["genotype"]), auxiliary=True).double()
    fill_skeleton(network)
    fill(network.auxiliary, "auxiliary")
    fill_linear(network.auxiliary.classifier, "auxiliary.classifier")
    for index, cell in enumerate(network.cells):
        for number, op in enumerate(cell.ops):
            fill(op, f"cell{index}.op{number}")
    x, labels = images("train0", setup)
    logits, auxiliary = network.training_logits(x, built := build_engine(engine))
    assert_ran(built, engine)
    loss = F.cross_entropy(logits, labels) + 0.4 * F.cross_entropy(auxiliary, labels)
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(network.parameters()))])
    assert len(gradient) == expected["parameters_with_auxiliary"]
    assert distance(logits, expected["logits"]) < TOLERANCE
    assert distance(network(x), expected["logits"]) < TOLERANCE
    assert distance(auxiliary, expected["auxiliary_logits"]) < TOLERANCE
    assert distance(loss, expected["loss"]) < TOLERANCE
    assert distance(gradient.norm(), expected["weight_gradient_norm"]) < TOLERANCE


@pytest.mark.parametrize("name", reference("published"))
def test_published_counts(name):
    published = reference("published")[name]
    assert nas.load_genotype(name).to_dict() == published["genotype"]
    for row in published["costs"]:
        data = {"name": "cifar10", "image_size": row["image_size"], "classes": row["classes"]}
        model = {key: row[key] for key in ("stem", "channels", "cells")}
        assert nas.cost({"data": data, "model": model}, genotype=name) == {
            key: row[key] for key in ("parameters", "macs")
        }
