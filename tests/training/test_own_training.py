"""A user's loss and optimiser, in every stage."""

import json
import runpy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import user_training
from library_cases import FAMILIES, SMALL, flat
from support import (
    BY_SGD,
    ROOT,
    TINY,
    TINY_RESNET,
    assert_same_bits,
    distance,
    for_family,
    metrics,
    needs_interpreter,
    on,
    random_batch,
    resolved,
    searcher_for,
    stored,
    trainer_for,
)

import nas
from nas.choosing import Chooser
from nas.jobs import Job
from nas.runtime.graphs import Replayer
from nas.selfcheck import worker
from nas.training.losses import LOSSES
from nas.training.optimisers import OPTIMISERS

BRIEF = (*TINY, "data.limit=32", "data.image_size=8", "search.nodes=1", "search.space=[skip_connect, dil_conv_3x3]")
TRIALS = ("search.trials=2", "search.trial_epochs=1")


def both(*settings):
    return [f"{stage}.{setting}" for stage in ("search", "train") for setting in settings]


@pytest.fixture(autouse=True)
def registries_are_restored(monkeypatch):
    for registry in (LOSSES, OPTIMISERS):
        monkeypatch.setattr(registry, "functions", dict(registry.functions))


def test_pytorchs_own_give_the_built_in_run(tmp_path):
    common = [*BRIEF, *BY_SGD, "search.label_smoothing=0.2", "train.auxiliary_weight=0.4"]
    nas.run("quickstart", common, out=tmp_path / "built_in")
    nas.run("quickstart", [*common, *both("loss=plain", "optimizer=torch_sgd")], out=tmp_path / "own")
    for stage in ("search", "train"):
        ours, theirs = stored(tmp_path / "own", stage), stored(tmp_path / "built_in", stage)
        names = [name for name in theirs if name.startswith(("weights/", "alpha"))]
        assert distance(flat(map(ours.get, names)), flat(map(theirs.get, names))) < 1e-4


@pytest.mark.parametrize("search", [["search.order=2"], ["search.strategy=single_path", "search.shortlist=1"]])
def test_a_run_continues_exactly(search, tmp_path):
    own = both("loss.penalised.weight=0.1", "optimizer.unruly.noise=1e-3", "mixup=0.3", "cutout=2", "drop_path=0.3")
    settings = [*BRIEF, *search, *own]
    nas.run("quickstart", settings, out=tmp_path / "whole")
    for _ in range(3):
        with pytest.raises(nas.Paused):
            nas.run("quickstart", [*settings, "runtime.pause_after_epochs=1"], out=tmp_path / "paused")
    nas.run("quickstart", settings, out=tmp_path / "paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused")


class Wrapper(torch.optim.Optimizer):
    """As Lookahead is often written: it shares the groups, and its state dict lacks the other's state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


def test_a_wrapped_optimiser_is_saved_undone_and_scheduled(tmp_path):
    nas.register_optimizer("wrapped")(lambda *given: Wrapper(OPTIMISERS.functions["torch_sgd"](*given)))
    settings = [*BRIEF, "search.order=2"]
    nas.search("quickstart", [*settings, "search.optimizer=torch_sgd"], out=tmp_path / "bare")
    settings += ["search.optimizer=wrapped"]
    with pytest.raises(nas.Paused):
        nas.search("quickstart", [*settings, "runtime.pause_after_epochs=1"], out=tmp_path / "wrapped")
    nas.search("quickstart", settings, out=tmp_path / "wrapped")
    ours, theirs = (stored(tmp_path / name, "search") for name in ("wrapped", "bare"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs if name.startswith(("weights/", "alpha")))


def test_an_optimiser_may_freeze_weights():
    @nas.register_optimizer("probe")
    def probe(named_parameters, settings):
        for name, weight in named_parameters:
            weight.requires_grad_("classifier" in name)
        return torch.optim.SGD(named_parameters, settings.lr, weight_decay=0)

    config = resolved("quickstart", *SMALL, "search.optimizer=probe", "search.grad_clip=0.01")
    searcher = searcher_for(config, on("cpp"))
    before = searcher.weights.values.clone()
    searcher.step(random_batch(config), None, 1.0)
    moves = searcher.weights.views(searcher.weights.values - before)
    assert all(bool(move.any()) == ("classifier" in name) for name, move in moves.items())
    assert float(flat(moves.values()).norm()) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one_that_accumulates(tmp_path):
    settings = [*BRIEF, f"plugins=[{ROOT}/tests/user_training.py]", *both("loss=penalised"), "train.optimizer=muon"]
    settings += ["search.optimizer.unruly.noise=1e-3"]
    nas.run("quickstart", [*settings, "runtime.ranks=2"], out=tmp_path / "two")
    nas.run("quickstart", [*settings, *both("accumulation=2")], out=tmp_path / "one")
    assert_same_bits(tmp_path / "one", tmp_path / "two", ignoring=("running_mean", "running_var", "batches_tracked"))


def test_the_trials_take_them_and_progress_rises_in_each_stage(tmp_path):
    seen, built = [], []

    @nas.register_loss("watching")
    def watching(outputs, name: str):
        seen.append((name, float(outputs.progress)))
        assert outputs.images.shape == (len(outputs.labels), 1, 8, 8)
        return F.cross_entropy(outputs.logits, outputs.labels)

    nas.register_optimizer("counted")(lambda named, settings: built.append(1) or torch.optim.Adam(named, settings.lr))
    settings = ["search.loss.watching.name=search", "train.loss.watching.name=train", "train.optimizer=counted"]
    nas.run("quickstart", [*BRIEF, *TRIALS, *settings], out=tmp_path)
    assert [progress for name, progress in seen if name == "search"] == [0] * 6 + [0.5] * 6
    trials, retraining = [0, 1 / 3, 2 / 3] * 2, [0] * 4 + [0.5] * 4
    assert [progress for name, progress in seen if name == "train"] == pytest.approx(trials + retraining)
    assert len(built) == 3


@pytest.mark.parametrize(
    ("family", "backend", "blocks"),
    [
        *(("cells", "cpp", 3), ("cells", "torch", 3), ("nb201", "cpp", 3), ("mobile", "cpp", 2), ("small", "torch", 5)),
        ("stack", "torch", 2),
        pytest.param("cells", "triton", 3, marks=[needs_interpreter, pytest.mark.slow]),
    ],
)
def test_features_and_dropped_edges_carry_the_plain_modules_gradients(family, backend, blocks):
    counts, (changes, genotype) = set(), FAMILIES[family]
    nas.register_loss("counting")(lambda outputs: counts.add(len(outputs.features)) or user_training.penalised(outputs))
    more = ["search.drop_path=0.8", "search.space=[max_pool_3x3, skip_connect, dil_conv_3x3]"] * (family == "cells")
    more += ["search.nodes=2"] * (backend != "triton")
    config = resolved("quickstart", *for_family(family, [*SMALL, *changes, *more, *both("loss=counting")]))
    results, batch = [], random_batch(config, dtype=torch.float64)
    for compute in (on(backend), on("plain")):
        searcher = searcher_for(config, compute, torch.float64)
        searcher.enter_epoch(1)
        results.append([searcher.first_order_gradient(batch)[0], searcher.weight_gradient(batch)[0]])
        assert counts == {blocks} or results[1:]
        trainer = trainer_for(config, nas.load_genotype(genotype), compute)
        results[-1].append(trainer.gradient(random_batch(config))[0])
    errors = list(map(distance, *results))
    assert max(errors[:2]) < 1e-9 and errors[2] < 1e-4


def test_a_hand_designed_networks_features_are_its_blocks_outputs():
    config = resolved("quickstart", *TINY_RESNET, "train.loss.penalised.weight=2", "train.grad_clip=null")
    trainer, batch = trainer_for(config, None, on("plain")), random_batch(config)
    network, (images, labels, *_) = trainer.network, batch.pieces[0]
    x, penalty = network.stem(images), 0
    for place, block in enumerate(network.blocks, 1):
        penalty += place * (x := block(x)).square().mean()
    expected = F.cross_entropy(network.classifier(x.mean((2, 3))), labels) + penalty
    found = trainer.weights.views(trainer.gradient(batch)[0])
    assert distance(flat(found.values()), flat(torch.autograd.grad(expected, list(network.parameters())))) < 1e-4


@pytest.mark.parametrize("optimiser", ["sgd", "torch_sgd", "adamw", "muon"])
def test_the_second_order_is_the_derivative_through_the_optimisers_own_step(optimiser, monkeypatch):
    monkeypatch.setattr("nas.training.optimisers.base._NUDGE", 1e-8)
    settings = ["search.order=2", "search.probe=1e-7", "search.grad_clip=null", "search.loss=penalised"]
    config = resolved("quickstart", *SMALL, *settings, f"search.optimizer={optimiser}", "search.pool_norm=false")
    training, held_out = (random_batch(config, seed=seed, dtype=torch.float64) for seed in (0, 1))

    def warm():
        searcher = searcher_for(config, on("cpp"), torch.float64)
        for batch in (held_out, training):
            searcher.step(batch, None, 0.02)
        return searcher

    def loss_after_a_step(offset):
        (searcher := warm()).architecture.values.add_(offset)
        searcher.step(training, None, 0.02)
        return searcher.weight_gradient(held_out)[1][0] / held_out.size

    searcher = warm()
    before = {name: tensor.clone() for name, tensor in searcher.state().items()}
    gradient = searcher.architecture_gradient(training, held_out, 0.02)[0]
    torch.testing.assert_close(searcher.state(), before, atol=0, rtol=0)
    direction = torch.randn(len(gradient), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    slope = (loss_after_a_step(1e-7 * direction) - loss_after_a_step(-1e-7 * direction)) / 2e-7
    assert float(gradient @ direction) == pytest.approx(float(slope), rel=1e-4)


@pytest.mark.parametrize(
    "setting", ["cutout=4", "color_jitter=true", "trivial_augment=true", "cutmix=1", "drop_path=0.5"]
)
def test_each_key_of_the_retraining_changes_the_search(setting, tmp_path):
    for name, more in {"with": [f"search.{setting}"], "without": []}.items():
        nas.search("quickstart", [*BRIEF, "data.limit=16", *more], out=tmp_path / name)
    assert metrics(tmp_path / "with")[1]["val_loss"] != metrics(tmp_path / "without")[1]["val_loss"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["train.loss=penalized"], "Did you mean 'penalised'?"),
        (["search.optimizer=moun"], "Did you mean 'muon'?"),
        (["train.loss.penalised.wieght=1"], "Did you mean 'weight'?"),
        (["train.optimizer.unruly.noise=loud"], "train.optimizer.unruly.noise: Input should be a valid number"),
        (["train.optimizer.sgd.lr=1"], "It takes none."),
        (["train.loss=[plain, penalised]"], "should be a name, or a mapping"),
        (["train.loss=penalised", "train.label_smoothing=0.2"], "train.label_smoothing would be ignored"),
        (["search.strategy=random", "search.loss=plain"], "which has no supernet"),
    ],
)
def test_what_is_wrong_is_refused_before_the_search(settings, advice, cli, tmp_path):
    assert advice in cli("run", "quickstart", *BRIEF, *settings, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("key", "function", "advice"),
    [
        ("loss", lambda outputs: outputs.logits.sum(1), r"the shape \(8,\)"),
        ("loss", lambda outputs: outputs.logits.detach().sum(), "has no gradient"),
        ("optimizer", lambda named, settings: None, "not a torch.optim.Optimizer"),
        ("optimizer", lambda named, settings: torch.optim.LBFGS(named), "needs a closure"),
    ],
)
def test_a_function_that_gives_the_wrong_thing_is_named(key, function, advice, tmp_path):
    getattr(nas, f"register_{key}")("wrong")(function)
    with pytest.raises(nas.InputError, match=advice):
        nas.train("quickstart", [*TINY_RESNET, f"train.{key}=wrong"], out=tmp_path)


def test_a_later_name_replaces_an_earlier_one_with_its_options():
    config = nas.load_config("quickstart", ["train.loss.a.x=1", "train.loss.b.x=2", "train.loss.b.y=3"])
    assert config.train.loss == {"b": {"x": 2, "y": 3}}


def test_only_a_loss_that_says_so_is_replayed(monkeypatch):
    monkeypatch.setattr(Replayer, "works_on", staticmethod(lambda device: True))
    chooser, job = Chooser(torch.device("cpu")), Job("train", resolved("quickstart", *TINY_RESNET))
    for loss, is_replayed in {"cross_entropy": True, "penalised": False, "replayed": True}.items():
        config = job.config.updated({"train.loss": loss, "train.optimizer": "unruly", "runtime.cuda_graphs": True})
        assert chooser._wants_replay(replace(job, config=config)) == is_replayed
    del LOSSES.functions["replayed"], OPTIMISERS.functions["unruly"]  # as in a child that lacks the script
    checked, strangers = worker._with_stand_ins(replace(job, config=config), {})
    assert (checked.config.train.optimizer, strangers) == ("sgd", ["replayed"])


@pytest.mark.gpu
@pytest.mark.parametrize(("loss", "optimiser"), [("replayed", "unruly"), ("replayed", "muon"), ("penalised", "sgd")])
def test_on_a_card_a_run_with_graphs_is_the_eager_one(loss, optimiser, tmp_path):
    settings = [*BRIEF, "device=cuda", "runtime.precision=float32", "runtime.deterministic=true", "data.limit=96"]
    settings += [f"plugins=[{ROOT}/tests/user_training.py]", "runtime.backend=triton", "search.order=2"]
    settings += both(f"loss={loss}", f"optimizer={optimiser}", "drop_path=0.3")
    for name in ("true", "false"):
        nas.run("quickstart", [*settings, f"runtime.cuda_graphs={name}"], out=tmp_path / name)
    assert json.loads((tmp_path / "true" / "environment.json").read_text())["cuda_graphs"] == (loss == "replayed")
    losses = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("true", "false"))
    assert distance(*losses) < 1e-3


def test_the_example_is_searched_and_retrained_with(tmp_path):
    runpy.run_path(ROOT / "examples" / "feature_loss.py")
    for weight in (0, 5):
        nas.run(
            "quickstart",
            [*BRIEF, "data.image_size=16", *both(f"loss.self_attention.weight={weight}")],
            out=tmp_path / str(weight),
        )
    without, penalised = ([line["loss"] for line in metrics(tmp_path / name)] for name in "05")
    assert penalised[0] == without[0] and penalised[1] > without[1]  # the penalty starts at zero
    assert not torch.equal(stored(tmp_path / "0", "search")["alpha"], stored(tmp_path / "5", "search")["alpha"])
