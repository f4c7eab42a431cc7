"""What the PyTorch route needs on a card, tested without one."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    TINY,
    assert_same_bits,
    distance,
    environment,
    metrics,
    on,
    random_batch,
    resolved,
    searcher_for,
    stored,
    trainer_for,
)
from torch import nn
from torch.overrides import TorchFunctionMode

import nas
from nas.config import StageConfig, recipe_names
from nas.data.catalog import NAMED_SETS, with_facts
from nas.layers.blocks import AveragePool
from nas.ops.plan import plain_engine
from nas.runtime import cards, precision
from nas.runtime.hardware import choose_device
from nas.runtime.precision import LossScale, choose_precision
from nas.runtime.weights import FlatWeights
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.training.optimisers import Sgd

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]


class Alignment(TorchFunctionMode):
    """PyTorch copies a tensor that has gaps before cuDNN sees it, so only dense ones count."""

    calls = misaligned = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (F.batch_norm, F.conv2d):
            tensors = [x for x in (*arguments, *(keywords or {}).values()) if isinstance(x, torch.Tensor)]
            dense = [x for x in tensors if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)]
            self.calls += 1
            self.misaligned += any(x.data_ptr() % 16 for x in dense)
        return function(*arguments, **(keywords or {}))


def misaligned_calls(recipe):
    """At the recipe's own widths. The Hessian takes the plain modules, and every fallback the `torch` back end."""
    config = nas.load_config(
        recipe, ["data.image_size=16", "model.cells=3", "search.cells=3", "search.nodes=2", "search.max_macs=null"]
    )
    config = config.updated({"search.strategy": "gradient"})  # so that every recipe has a supernet
    config = with_facts(config, NAMED_SETS.get(config.data.name, NAMED_SETS["cifar10"]))
    is_searched, batch = space_of(config).has_decisions, random_batch(config, 2).pieces[0][:2]
    genotype = nas.load_genotype(config.model.genotype or "darts_v2") if config.model.family == "cells" else None
    genotype = genotype or (SearchSpace(space_of(config)).random_genotype(0) if is_searched else None)
    trainer, searcher = trainer_for(config, genotype, on("torch")), is_searched and searcher_for(config, on("torch"))
    with Alignment() as seen, torch.no_grad():
        trainer.loss(*batch)
        if searcher:
            searcher.loss(searcher.engine, *batch)
            searcher.loss(plain_engine, *batch)
    assert seen.calls > 10
    return seen.misaligned


@pytest.mark.parametrize("recipe", recipe_names())
def test_whatever_reaches_bn_or_a_convolution_is_aligned(recipe):
    assert misaligned_calls(recipe) == 0


def test_packing_without_gaps_would_misalign(monkeypatch):
    monkeypatch.setattr("nas.runtime.weights._ALIGNMENT", 1)
    assert misaligned_calls("o_darts_imagenet") > 20


@pytest.fixture
def card(monkeypatch):
    def pretend(capability, built=CUDA_13):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_arch_list": built,
            "get_device_capability": capability,
            "get_device_name": "Test Card",
            "is_bf16_supported": capability >= (8, 0),
            "set_device": None,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        cards._warn_once.cache_clear()

    return pretend


@pytest.mark.parametrize(
    ("capability", "built"),
    [((7, 5), CUDA_13), ((8, 9), CUDA_13), ((9, 0), CUDA_13), ((13, 0), ["sm_90", "compute_90"]), ((9, 4), ["gfx942"])],
)
def test_a_card_that_pytorch_has_code_for_is_taken(capability, built, card):
    card(capability, built)
    assert choose_device("auto") == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("capability", "built", "advice"), [((7, 0), CUDA_13, "cu126"), ((12, 0), ["sm_80", "sm_90"], "a later CUDA")]
)
def test_another_card_is_named_with_what_to_install(capability, built, advice, card, caplog):
    card(capability, built)
    assert choose_device("auto") == choose_device("auto") == torch.device("cpu")
    (warning,) = caplog.messages
    assert "no code for the Test Card" in warning
    assert advice in warning
    with pytest.raises(nas.InputError, match=advice):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 0), torch.float32), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_each_card_gets_the_best_precision_that_it_has(capability, expected, card):
    card(capability)
    assert choose_precision("auto", torch.device("cuda", 0)) == expected


def test_loss_scaling_follows_pytorchs_scaler(monkeypatch):
    monkeypatch.setattr(precision, "_STEPS_BEFORE_DOUBLING", 3)
    ours, theirs = nn.Linear(3, 1, bias=False), nn.Linear(3, 1, bias=False)
    theirs.load_state_dict(ours.state_dict())
    scale, scaler = LossScale(torch.device("cpu")), torch.amp.GradScaler("cpu", growth_interval=3)
    weights, settings = FlatWeights(ours, scale), StageConfig(grad_clip=None, weight_decay=0.1, momentum=0.9)
    optimiser, scales = torch.optim.SGD(theirs.parameters(), 0.1, 0.9, weight_decay=0.1), set()
    for step in range(16):
        x = torch.randn(3) * (torch.inf if step in (0, 5, 6, 9) else 1)
        Sgd(weights, settings).step(F.pad(x, (0, 1)), 0.1)
        optimiser.zero_grad()
        scaler.scale(theirs(x).sum()).backward()
        scaler.step(optimiser)
        scaler.update()
        assert float(scale.value) == scaler.get_scale()
        torch.testing.assert_close(ours.weight, theirs.weight)
        scales.add(scaler.get_scale())
    assert len(scales) > 2


@pytest.mark.parametrize("order", [1, 2])
def test_float16_gradients_are_unscaled_and_an_overflow_moves_nothing(order):
    config = resolved("quickstart", "search.nodes=1", "data.image_size=8", f"search.order={order}")
    lowered, exact = searcher_for(config, on("torch", torch.float16)), searcher_for(config, on("torch"))
    batch, scale = random_batch(config, 8), lowered.compute.loss_scale.value
    scale.fill_(256)
    assert 1e-5 < distance(lowered.joint_gradient(batch)[0], exact.joint_gradient(batch)[0]) < 0.3
    before = {name: tensor.clone() for name, tensor in lowered.state().items() if "loss_scale" not in name}
    scale.fill_(2.0**40)
    lowered.step(batch, batch, 0.1)
    assert [name for name, tensor in before.items() if not torch.equal(tensor, lowered.state()[name])] == []
    assert scale == 2.0**38


def test_float16_resumes_exactly(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(precision, "_STEPS_BEFORE_DOUBLING", 3)
    command = ["run", "quickstart", *TINY, "search.nodes=1", "data.image_size=8", "runtime.precision=float16", "--out"]
    cli(*command, tmp_path / "whole")
    for _ in range(4):
        cli(*command, tmp_path / "paused", "runtime.pause_after_epochs=1")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused")
    assert environment(tmp_path / "whole")["precision"] == "float16"
    assert stored(tmp_path / "whole", "train")["loss_scale/value"] != 2**16
    assert stored(tmp_path / "whole", "search")["adam/steps"] > 0


def test_a_run_may_go_into_float16_and_out_again(tmp_path, cli):
    command = ["search", "quickstart", *TINY, "search.nodes=1", "data.image_size=8", "search.epochs=3"]
    for name in ("float32", "float16", "float32"):
        cli(*command, f"runtime.precision={name}", "runtime.pause_after_epochs=1", "--out", tmp_path)
    assert [line["epoch"] for line in metrics(tmp_path)] == [0, 1, 2]


@pytest.mark.parametrize("shape", [(2, 1, 5, 6), (2, 3, 1, 1), (2, 3, 5, 6)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_guarded_average_pool_never_meets_the_channels_last_kernel(shape, stride):
    """That kernel is chosen for four axes only. One channel, or one pixel, passes for either layout."""
    x, pool = torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_(), AveragePool(stride)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: axes.append(saved.dim()) or saved, lambda x: x):
        axes = []
        guarded = pool.pool_channels_first(x)
    assert axes == [3]
    assert guarded.is_contiguous(memory_format=torch.channels_last)
    results = [(y, torch.autograd.grad(y.square().sum(), x)) for y in (guarded, pool(x))]
    torch.testing.assert_close(*results)
