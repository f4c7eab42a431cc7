"""The supernet as an instrument: one genotype on its weights, its score, and a retraining that inherits them."""

import json
import runpy
import shutil
from itertools import islice
from random import Random

import pytest
import torch
from library_cases import CELL, FAMILIES, IMAGES, PLAIN, SMALL, built, flat
from support import ROOT, distance, stored

import nas
from nas.data.augmentation import Normalisation
from nas.data.batches import Sharing, evaluation_batches
from nas.experiment.reopening import stored_data
from nas.searching.oneshot.stage import search_streams
from nas.searching.pool import Pool
from nas.store.run_folder import RunFolder

WHOLE = ("search.channel_divisor=1", "search.target_channels=4")
SPACES = {
    "cells": ("search.space=full", "search.nodes=2", "search.methods=[darts_minus]"),
    "nb201": ("search.space=full",),
    "mobile": ("search.space=full", "model.stages=[{channels: 4, block: mb1_3x3}, {channels: 6, blocks: 2}]"),
    "stack": ("search.space=full",),
    "small": (),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_path_equals_the_network_that_inherits_its_weights(family):
    supernet = built("supernet", *WHOLE, *SPACES[family], family=family)
    for genotype in islice(Pool(supernet.search_space).draws(Random(0)), 4):
        network, results = supernet.subnetwork(genotype), []
        for forward in (lambda x, genotype=genotype: supernet(x, genotype=genotype), network):
            torch.manual_seed(0)
            logits = forward(images := IMAGES.clone().requires_grad_())
            results.append(flat([logits, *torch.autograd.grad(logits.square().sum(), images)]))
        assert distance(*results) < 1e-9
        assert not {weight.data_ptr() for weight in network.parameters()} & {
            weight.data_ptr() for weight in supernet.parameters()
        }


def test_a_path_trains_only_its_own_weights():
    settings, gradients = ["search.space=[skip_connect, sep_circle_conv_3x3, dil_conv_3x3]"], []
    for supernet in (built("supernet", *settings), built("supernet", *settings, *PLAIN)):
        supernet(IMAGES, genotype=CELL.text).square().sum().backward()
        gradients.append({name: w.grad for name, w in supernet.named_parameters() if w.grad is not None})
    torch.testing.assert_close(*gradients)
    assert not [name for name in gradients[0] if ".ops.2." in name or name == "alpha"]


@pytest.mark.parametrize(
    ("settings", "genotype", "reason"),
    [
        (["search.space=[skip_connect, sep_circle_conv_3x3]"], CELL, "one channel in 2"),
        ([*WHOLE, "search.stem=large"], None, r"stem\.first\.0\.weight is \(6, 1, 3, 3\) there, and \(2, 1, 3, 3\)"),
        (WHOLE, CELL, "has sep_circle_conv_3x3, which search.space lacks"),
        ([*WHOLE, "search.space=darts"], "darts_v2", "other nodes"),
        (WHOLE, "12", "of the family mobile"),
    ],
)
def test_what_cannot_inherit_is_refused(settings, genotype, reason):
    with pytest.raises(nas.InputError, match=reason):
        built("supernet", *settings).subnetwork(genotype)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched") / "run"
    settings = [*SMALL, *WHOLE, "search.space=[skip_connect, sep_circle_conv_3x3]", "data.limit=200", "search.lr=0.3"]
    nas.search("quickstart", [*settings, "search.epochs=4", "search.batch_size=16", "model.channels=6"], out=folder)
    return folder


def test_the_score_is_that_of_the_heir_with_fresh_statistics(searched, cli):
    printed = cli("score", searched, "search.proxies=[synflow]", "--genotype", CELL.text, "darts_v2", "--json")
    ours, stranger = json.loads(printed.out)
    assert (list(ours), stranger["supernet"]) == (["text", "synflow", "supernet"], None)
    assert "Genotype 2 gets no" in printed.err

    network, config = nas.load_supernet(searched).subnetwork(CELL), nas.load_config(searched)
    data = stored_data(RunFolder(searched), config, torch.device("cpu"))
    training, held_out = search_streams(config.search.model_copy(update={"batch_size": 64}), 0, data, Sharing())
    torch.optim.swa_utils.update_bn([batch.pieces[0].images for batch in training.batches(0, 1)], network)
    images, labels = zip(*evaluation_batches(data, held_out.split, 1000), strict=True)
    guesses = network(Normalisation(config.data, torch.device("cpu"))(torch.cat(images))).argmax(1)
    assert ours["supernet"] == pytest.approx(100 * float((guesses == torch.cat(labels)).double().mean()))
    assert ours["supernet"] > 20


@pytest.mark.parametrize("place", ["elsewhere", "in the same folder"])
def test_a_retraining_starts_from_the_shared_weights(searched, place, tmp_path):
    source = shutil.copytree(searched, tmp_path / "source")
    still = ["train.lr=1e-12", "train.epochs=1", "data.limit=200", "device=cpu"]
    if place == "elsewhere":
        genotype, out, named = CELL, tmp_path / "heir", source / "checkpoints" / "search.safetensors"
    else:
        genotype, out, named = None, source, source
    for _ in range(2):  # the same command continues it
        nas.train("quickstart", [*still, f"train.init_from={named}"], genotype=genotype, out=out)
    trained = stored(out, "train")
    for name, weight in nas.load_supernet(searched).subnetwork(genotype).named_parameters():
        torch.testing.assert_close(trained[f"weights/{name}"], weight)


def test_a_retraining_that_cannot_inherit_is_refused_before_it_begins(searched, finished_run, cli, tmp_path):
    for settings, reason in [
        ([f"train.init_from={searched}", "model.channels=8"], "model.channels=4"),
        ([f"train.init_from={finished_run}/checkpoints/search.safetensors"], "search.channel_divisor=1"),
    ]:
        assert reason in cli("train", "quickstart", *settings, "--out", tmp_path / "heir", status=2).err
    assert not (tmp_path / "heir").exists()


@pytest.mark.slow
def test_the_example_correlates_shared_weights_with_trials(tmp_path):
    correlation = runpy.run_path(ROOT / "examples" / "supernet_ranking.py")["correlation"]
    brief = ["device=cpu", "data.limit=200", "search.epochs=2", "search.trial_epochs=2", "search.nodes=1"]
    assert -1 <= correlation(tmp_path, [*brief, "search.batch_size=16", "model.channels=4"], networks=4).statistic <= 1
    (best,) = nas.score(tmp_path / "supernet")
    ledger = RunFolder(tmp_path / "supernet").read("checkpoints/trials.json")
    assert [best["supernet"]] == ledger["measurements"]["the supernet"][best["text"]]
