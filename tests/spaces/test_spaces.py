"""The contract that every family keeps, and whole runs of each."""

import itertools
import json
import shutil
import signal
import subprocess
import time
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest
import torch
import user_networks  # noqa: F401
from family_cases import FAMILIES, SEARCHED, config_of, filled, settings
from support import (
    BY_SGD,
    CPU,
    NAS,
    ROOT,
    assert_same_bits,
    distance,
    environment,
    metrics,
    on,
    random_batch,
    run_process,
    searcher_for,
    stored,
    trainer_for,
)
from torch import nn

import nas
from nas.engine import PLAIN
from nas.jobs import Job
from nas.ops.plan import Mixing
from nas.searching.search_space import SearchSpace
from nas.selfcheck.agreement import disagreement
from nas.spaces.families import check_genotype, families, space_of
from nas.store.run_folder import RunFolder

NEW = SEARCHED[1:]
PLUGIN = ("--plugin", ROOT / "tests" / "user_networks.py")


def test_every_built_in_family_is_held_to_the_contract():
    built_in = {name for name, space in families().items() if not space.__module__.startswith("nas.spaces.module")}
    assert built_in - {"timm:NAME"} == FAMILIES.keys() - {"small", "fixed"}  # test_pretrained.py has that one


@pytest.mark.parametrize("family", FAMILIES)
def test_the_contract(family, tmp_path):
    space = space_of(config_of(family))
    images = torch.randn(3, *space.task.input_shape).double()
    if not space.has_decisions:
        network = space.network(None).double()
        assert network(images).shape == (3, 10)
        assert space.cost(None).parameters == sum(weight.numel() for weight in network.parameters())
        return
    search_space = SearchSpace(space)
    decisions, genotypes = search_space.decisions, [search_space.random_genotype(seed) for seed in range(6)]
    supernet, table = filled(space.supernet(decisions)), space.cost_table(decisions)
    assert len(set(genotypes)) > 2
    for genotype in genotypes:
        check_genotype(space, genotype)
        genotype.save(tmp_path / "genotype.json")
        assert nas.load_genotype(genotype.text) == nas.load_genotype(tmp_path) == genotype
        assert (genotype.family, genotype.text.splitlines()) == (family, [genotype.text])
        assert tuple(genotype.graphs()) == tuple(genotype.ops_by_kind()) == decisions.kinds
        assert len(genotype.decision_names()) == decisions.shape[1]

        picks, one_hot = space.picks_of(genotype, decisions), torch.zeros(decisions.shape).double()
        for pick in picks:
            one_hot[pick] = 1
        network = filled(space.network(genotype))
        assert space.genotype_of(picks, decisions) == genotype
        assert table.total(picks) == space.cost(genotype)
        assert space.cost(genotype).parameters == sum(weight.numel() for weight in network.parameters())
        torch.manual_seed(0)
        mixed = supernet(images, list(map(Mixing, one_hot)))
        torch.manual_seed(0)
        assert distance(mixed, network(images)) < 1e-9


@pytest.mark.parametrize("family", NEW)
def test_the_genotype_within_two_budgets_is_the_best_of_all(family):
    ops = ["search.space=[none, nor_conv_1x1, dil_conv_5x5]"] * (family == "nb201")
    search_space = SearchSpace(space_of(config_of(family, *ops)))
    space, decisions, random = search_space.space, search_space.decisions, np.random.RandomState(0)
    table = space.cost_table(decisions)
    every = list(itertools.product(*(range(len(options)) for options in decisions.options)))
    picks = [[(0, row, column) for row, column in enumerate(columns)] for columns in every]
    costs = list(map(table.total, picks))
    for _ in range(4):
        scores, (first, second) = random.rand(*decisions.shape), random.choice(costs, 2)
        most = {"search.max_macs": first.macs, "search.max_parameters": second.parameters}
        allowed = [
            own
            for own, cost in zip(picks, costs, strict=True)
            if cost.macs <= first.macs and cost.parameters <= second.parameters
        ]
        found = SearchSpace(space_of(config_of(family, *ops).updated(most))).derive(scores)
        assert space.picks_of(found, decisions) == max(allowed, key=lambda own: sum(scores[pick] for pick in own))


VARIANTS = {
    "nb201": ("nb201",),
    "nb201, partial channels": ("nb201", "search.channel_divisor=2", "search.edge_normalization=true"),
    "nb201, an extra skip": ("nb201", "search.methods=[darts_minus]", "search.recompute=true"),
    "mobile": ("mobile",),
    "mobile, an extra skip": ("mobile", "search.methods=[darts_minus]", "search.recompute=true"),
}


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_back_ends_give_the_plain_modules_gradients(variant, backend):
    config = config_of(*VARIANTS[variant])
    batch, results = random_batch(config, dtype=torch.float64), []
    for how in (backend, PLAIN):
        searcher = searcher_for(config, on(how), torch.float64)
        searcher.architecture.values.copy_(torch.randn(len(searcher.architecture.values)))
        results.append([searcher.weight_gradient(batch)[0], searcher.first_order_gradient(batch)[0]])
    assert max(map(distance, *results)) < 1e-9


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("family", ["nb201", "mobile"])
def test_back_ends_train_and_score_derived_networks_as_the_plain_modules_do(family, backend):
    config = config_of(family)
    for seed in range(5):
        genotype = SearchSpace(space_of(config)).random_genotype(seed)
        network = Job("train", config, genotype).workload(on(backend)).network
        assert disagreement(network, torch.randn(9, 1, 13, 18), on(backend), False, lambda: None) is None


@pytest.mark.parametrize("family", NEW)
@pytest.mark.parametrize("nesterov", [False, True])
def test_the_second_order_gradient_is_that_of_a_real_step(family, nesterov):
    config = config_of(
        family, "search.order=2", "search.probe=1e-7", f"search.nesterov={nesterov}", "search.grad_clip=null"
    )
    searcher = searcher_for(config, CPU, torch.float64)
    training, held_out = (random_batch(config, seed=seed, dtype=torch.float64) for seed in (0, 1))
    searcher.step(training, None, 0.05)
    values, momentum, alpha = searcher.weights.values, searcher.weights.momentum, searcher.architecture.values
    before, direction = [values.clone(), momentum.clone(), alpha.clone()], torch.randn_like(alpha)
    gradient = searcher.architecture_gradient(training, held_out, 0.05)[0]

    def loss_after_a_step(distance):
        for live, kept in zip((values, momentum, alpha), before, strict=True):
            live.copy_(kept)
        alpha.add_(distance * direction)
        searcher.step(training, None, 0.05)
        return searcher.weight_gradient(held_out)[1][0] / held_out.size

    slope = (loss_after_a_step(1e-8) - loss_after_a_step(-1e-8)) / 2e-8
    assert float(gradient @ direction) == pytest.approx(float(slope), rel=1e-4)


def test_nesterov_is_pytorchs():
    sgd = *BY_SGD, "train.schedule=constant"
    config = config_of("fixed", *sgd, "train.nesterov=true", "train.grad_clip=null", "train.ramp_epochs=0")
    trainer, batch = trainer_for(config, None, on("torch")), random_batch(config)
    twin = space_of(config).network(None)
    twin.load_state_dict(trainer.network.state_dict())
    optimiser = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    for step in range(3):
        trainer.step(batch, step, 0)
        optimiser.zero_grad()
        nn.functional.cross_entropy(
            twin(batch.pieces[0].images), batch.pieces[0].labels, label_smoothing=0.1
        ).backward()
        optimiser.step()
    torch.testing.assert_close(trainer.network.state_dict(), twin.state_dict())


@pytest.mark.parametrize("method", ["beta_darts", "dirichlet", "hessian: {every: 1}"])
@pytest.mark.parametrize("family", NEW)
@pytest.mark.slow
def test_each_method_searches_each_family(family, method, tmp_path):
    nas.search("quickstart", settings(family, f"search.methods={{{method}}}", "search.epochs=1"), out=tmp_path)
    assert stored(tmp_path, "search")["alpha"].isfinite().all()
    assert ("eigenvalue" in metrics(tmp_path)[0]) == method.startswith("hessian")
    assert nas.derive(tmp_path) == nas.load_genotype(tmp_path)


@pytest.fixture(scope="module", params=NEW)
def whole(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param) / "run"
    nas.run("quickstart", settings(request.param), out=folder)
    return request.param, folder


def test_a_run_draws_reports_derives_and_scores(whole, cli):
    family, run = whole
    genotype, result = nas.load_genotype(run), json.loads((run / "result.json").read_text())
    (picture,) = (run / "cells").iterdir()
    labels = [text.text for text in ElementTree.parse(picture).iter("{http://www.w3.org/2000/svg}text")]
    assert genotype.ops - {"none"} <= set(labels)
    page = (run / "report.html").read_text()
    assert page.count('viewBox="0 0 250 130"') == len(genotype.decision_names())
    printed = cli("genotype", run).out
    assert (json.loads(printed)["family"], json.loads(printed)["text"]) == (family, genotype.text)
    assert nas.load_genotype(printed) == genotype
    assert nas.evaluate(run)["top1"] == result["top1"]
    assert nas.cost(run) == {key: result[key] for key in ("parameters", "macs")}
    assert environment(run)["search_backend"] == ("torch" if family == "small" else "cpp")
    check_genotype(space_of(nas.load_config(run)), nas.derive(run, perturb=True, tuning_epochs=0))


def test_a_run_exports(whole, tmp_path):
    images, network = torch.randn(3, 1, 28, 28), nas.load_model(whole[1])
    session = onnxruntime.InferenceSession(nas.export(whole[1], out=tmp_path / "model.onnx"))
    assert distance(session.run(None, {"images": images.numpy()})[0], network(images)) < 1e-4
    assert nas.load_genotype(session.get_modelmeta().custom_metadata_map["nas"]) == nas.load_genotype(whole[1])


def test_pauses_change_no_bit(whole, tmp_path, cli):
    for _ in range(4):
        cli("run", "quickstart", *settings(whole[0], "runtime.pause_after_epochs=1"), "--out", tmp_path)
    assert_same_bits(whole[1], tmp_path)


def test_fine_tuning_keeps_all_but_the_head(whole, tmp_path):
    images = [(torch.rand(1, 28, 28), number % 3) for number in range(15)]
    changes = [f"train.init_from={whole[1]}", "train.lr=1e-9", "train.epochs=1"]
    nas.train("quickstart", changes, datasets=(images,), out=tmp_path)
    (*old, _, _), (*new, _, bias) = (nas.load_model(run).parameters() for run in (whole[1], tmp_path))
    torch.testing.assert_close(old, new)
    assert len(bias) == 3


@pytest.mark.slow
def test_a_study(whole, tmp_path):
    changes = ["search.epochs=1", "train.epochs=1", "study.searches=1", "study.seeds=1"]
    study = nas.study("quickstart", settings(whole[0], *changes), out=tmp_path)
    assert [group["name"] for group in study["groups"]] == ["searched", "random", "winner"]
    assert nas.load_genotype(tmp_path).family == whole[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", NEW)
def test_two_ranks_that_are_stopped_continue_to_the_same_bits(family, tmp_path):
    changes = ["runtime.ranks=2", "search.epochs=6", "train.epochs=12"]
    command = [*NAS, *PLUGIN, "run", "quickstart", *settings(family, *changes), "--out"]
    run_process(*command, tmp_path / "whole")
    for stage in ("search", "train"):
        with subprocess.Popen([*command, tmp_path / "stopped"], stderr=subprocess.DEVNULL) as process:
            while not (tmp_path / f"stopped/checkpoints/{stage}.safetensors").exists():
                assert process.poll() is None
                time.sleep(0.005)
            process.send_signal(signal.SIGTERM if stage == "search" else signal.SIGINT)
        assert not (tmp_path / "stopped/result.json").exists()
    run_process(*command, tmp_path / "stopped")
    assert environment(tmp_path / "stopped")["ranks"] == 2
    assert_same_bits(tmp_path / "whole", tmp_path / "stopped", ignoring=("running_mean", "running_var"))


def test_a_search_cannot_continue_in_another_shape(whole, tmp_path, cli):
    run = shutil.copytree(whole[1], tmp_path / "run")
    (run / "checkpoints/train.safetensors").unlink()  # with the next two, as it stood after the search
    (run / "result.json").unlink()
    RunFolder(run).write_metrics("train", [])
    said = cli("search", "quickstart", *settings(whole[0], "model.family=cells"), "--out", run, status=2).err
    assert "model.family was" in said or "Unknown op" in said
    assert "model.stem_channels was" in cli("search", run, "model.stem_channels=9", "--out", run, status=2).err
