"""The single-path supernet: its steps, its checkpoint and its scores."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import user_networks  # noqa: F401
from family_cases import SEARCHED, config_of, filled, settings
from planted_tasks import planted_splits
from support import CPU, assert_same_bits, distance, on, random_batch
from torch import nn

import nas
from nas.choosing import Chooser
from nas.common.hooks import Hooks
from nas.engine import PLAIN
from nas.errors import Paused
from nas.experiment.opening import open_session
from nas.experiment.resolving import resolve
from nas.jobs import Job
from nas.ops.plan import Mixing
from nas.runtime.graphs import Replayer
from nas.runtime.loop import run_stage
from nas.searching.oneshot.single_path import PathScorer, PathTrainer, SinglePathStage
from nas.searching.search_space import SearchSpace
from nas.selfcheck.rehearsal import rehearsal
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder

SINGLE = "search.strategy=single_path"


def trainer_of(config, backend="cpp"):
    return PathTrainer(SearchSpace(space_of(config)), config.seed, on(backend), torch.float64)


def one_hot(picks, decisions, dtype):
    weights = torch.zeros(decisions.shape, dtype=dtype)
    for pick in picks:
        weights[pick] = 1
    return list(map(Mixing, weights))


@contextmanager
def trained(folder, family, *changes):
    config = nas.load_config("quickstart", settings(family, SINGLE, *changes))
    with open_session(resolve("search", config, RunFolder(folder)), Hooks()) as session:
        session.data.hold_in_memory(["train"])
        run_stage(SinglePathStage(session, CPU), session)
        yield session


@pytest.mark.parametrize("backend", ["cpp", "torch", PLAIN])
@pytest.mark.parametrize("family", SEARCHED)
def test_steps_are_pytorchs_sgd_on_the_paths_weights_alone(family, backend):
    config = config_of(family, "search.weight_decay=0.1", "search.grad_clip=0.5")
    trainer, twin = trainer_of(config, backend), trainer_of(config, PLAIN).supernet.network
    optimiser = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=0.1)
    for step in range(3):
        batch = random_batch(config, seed=step, dtype=torch.float64)
        trainer.step(batch, step, 0.1)
        optimiser.zero_grad()
        torch.manual_seed(step)
        images, labels = batch.pieces[0][:2]
        mixing = one_hot(trainer.path(step), trainer.search_space.decisions, torch.float64)
        F.cross_entropy(twin(images, mixing), labels).backward()
        unused = [weight for weight in twin.parameters() if not weight.grad.any()]
        assert unused
        for weight in unused:
            weight.grad = None
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimiser.step()
    torch.testing.assert_close(dict(trainer.supernet.network.named_parameters()), dict(twin.named_parameters()))


@pytest.mark.parametrize("family", SEARCHED)
def test_a_path_runs_the_layers_of_its_genotypes_network_and_no_others(family):
    def run(network, forward):
        calls = []
        for layer in filled(network).modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(lambda layer, *_: calls.append(layer.weight.shape))
        torch.manual_seed(0)
        return forward(images), Counter(calls)

    config = config_of(family, "search.channel_divisor=2")  # which a path ignores
    trainer, images = trainer_of(config, PLAIN), torch.randn(3, 1, 13, 18).double()
    space, path = trainer.search_space.space, trainer.path(0)
    trainer.supernet.follow(path)
    network = space.network(space.genotype_of(path, trainer.search_space.decisions))
    ours, theirs = run(trainer.supernet.network, trainer.supernet), run(network, network)
    assert distance(ours[0], theirs[0]) < 1e-9
    assert ours[1] == theirs[1]


def test_paths_are_even_over_the_connected_cells():
    trainer = trainer_of(config_of("nb201", "search.space=[none, skip_connect]"))
    space, decisions = trainer.search_space.space, trainer.search_space.decisions
    counts = Counter(space.genotype_of(trainer.path(step), decisions) for step in range(2000))
    assert all(genotype.is_connected for genotype in counts)
    assert len(counts) == 47  # 32 have the direct edge, and 15 of the other 32 have a longer way
    assert sum((count - 2000 / 47) ** 2 / (2000 / 47) for count in counts.values()) < 81  # χ²(46), at p = 0.001


@pytest.mark.parametrize("family", ["cells", "small"])
def test_it_resumes_exactly(family, tmp_path):
    with pytest.raises(Paused), trained(tmp_path / "paused", family, "runtime.pause_after_epochs=1"):
        pass
    for name in ("paused", "whole"):
        with trained(tmp_path / name, family):
            assert not (tmp_path / name / "epochs").exists()
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["search"])
    with pytest.raises(nas.InputError, match="no α"):
        nas.derive(tmp_path / "whole")


@pytest.mark.parametrize("family", SEARCHED)
def test_scores_are_those_of_pytorchs_cumulative_average_whatever_came_before(family, tmp_path):
    sizes = "data.limit=260", "data.image_size=12", "search.batch_size=32", "search.epochs=1"
    with trained(tmp_path, family, *sizes) as session:
        scorer, twin = PathScorer(session, CPU), PathScorer(session, on(PLAIN)).supernet.network
        search_space = SearchSpace(session.space)
    genotypes = [search_space.random_genotype(seed) for seed in range(3)]
    assert len(scorer.calibration) == 2
    images, labels = (torch.cat(parts) for parts in zip(*scorer.held_out, strict=True))
    images, scores = scorer.normalise(images), []
    for genotype in genotypes:
        scores.append(scorer(genotype))
        mixing = one_hot(
            search_space.space.picks_of(genotype, search_space.decisions), search_space.decisions, torch.float32
        )
        for norm in twin.train().modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.reset_running_stats()
                norm.momentum = None
        with torch.no_grad():
            for batch in scorer.calibration:
                twin(batch, mixing)
            logits = twin.eval()(images, mixing)
            assert distance(scorer.supernet(images), logits) < 1e-4
        assert scores[-1] == pytest.approx(100 * float((logits.argmax(1) == labels).double().mean()))
    assert [scorer(genotype) for genotype in reversed(genotypes)] == scores[::-1]


@pytest.mark.slow
def test_the_path_that_reaches_a_planted_pattern_scores_highest(tmp_path):
    ops, data = ["skip_connect", "dil_conv_5x5", "nor_conv_1x1"], planted_splits("across", 512)
    search = {"space": ops, "nodes": 1, "cells": 3, "channels": 8, "epochs": 40, "batch_size": 32, "lr": 0.1}
    config = nas.load_config({"device": "cpu", "search": search, "data": {"flip": False, "padding": 0}}, [SINGLE])
    with open_session(resolve("search", config, RunFolder(tmp_path), data), Hooks()) as session:
        session.data.hold_in_memory(["train"])
        run_stage(SinglePathStage(session, CPU), session)
        scorer = PathScorer(session, CPU)
    skips, wide, narrow = (scorer(nas.Genotype(*[[(op, 0), (op, 1)], [2]] * 2)) for op in ops)
    assert wide > 80 > 65 > max(skips, narrow)


def test_a_changing_path_is_never_replayed_or_given_to_triton(monkeypatch):
    monkeypatch.setattr(Replayer, "works_on", staticmethod(lambda device: True))
    job = Job("search", config_of("cells", SINGLE, "runtime.cuda_graphs=true", "runtime.precision=float32"))
    on_cpu, on_card = (Chooser(torch.device(name)).compute(job) for name in ("cpu", "cuda"))
    assert (on_cpu.backend, on_cpu.replayer, on_card.backend, on_card.replayer) == ("cpp", None, "torch", None)
    assert not replace(job, stage="train").changes_path
    (step,) = job.workload(CPU).halves
    assert step().isfinite().all()
    with rehearsal(job, "triton", 90, torch.float32) as workload:
        assert workload.halves[0]().is_meta
