"""Searches whose candidates are really trained."""

import json
import os
import runpy
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import user_networks  # noqa: F401
from support import (
    NAS,
    ROOT,
    TINY,
    assert_same_bits,
    candidates,
    for_family,
    for_strategy,
    metrics,
    run_process,
    stored,
)
from torch import nn

import nas
from nas.common.hooks import Hooks
from nas.common.tensor_files import read_tensors
from nas.data.batches import evaluation_batches
from nas.experiment.latency import accepted_genotype
from nas.experiment.opening import open_session
from nas.experiment.resolving import resolve
from nas.searching.oneshot.stage import search_halves
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder
from nas.training.trainer import Trainer
from nas.trials.halving import Rungs
from nas.trials.trial import Trial, brief_config

TRIALS = (
    *TINY,
    "search.epochs=1",
    "search.trials=4",
    "search.trial_epochs=3",
    "search.shortlist=6",
    "search.halving=3",
)
UNSHARED = for_strategy(*TRIALS, "search.strategy=random")  # without a supernet
FAMILIES = {
    "cells": ["quickstart"],
    "nb201": ["nb201_cifar10", "data.name=fashion_mnist", "data.mean=0.3", "data.std=0.3"],
    "mobile": [
        *("macro_cifar10", "data.name=fashion_mnist", "model.stem_channels=4", "model.head_channels=8"),
        "model.stages=[{channels: 4, blocks: 3, stride: 2}]",
    ],
    "small": ["quickstart"],
}


def timeless(run):
    return [(line["text"], [(rung["epochs"], rung["score"]) for rung in line["rungs"]]) for line in candidates(run)]


@pytest.mark.parametrize(
    ("trials", "longest", "rate", "plan"),
    [(27, 9, 3, [(27, 1), (9, 3), (3, 9)]), (4, 12, 3, [(4, 4), (2, 12)]), (8, 2, 3, [(8, 2)]), (9, 9, 1, [(9, 9)])],
)
def test_the_rungs(trials, longest, rate, plan):
    rungs = Rungs.of(nas.load_config({"search": {"trials": trials, "halving": rate, "trial_epochs": longest}}))
    assert [(rungs.survivors(trials, rung), epochs) for rung, epochs in enumerate(rungs.epochs)] == plan


@pytest.mark.parametrize("strategy", ["gradient", "single_path", "random", "evolution", "guided"])
@pytest.mark.parametrize(
    "family", ["cells", *(pytest.param(own, marks=pytest.mark.slow) for own in list(FAMILIES)[1:])]
)
def test_the_best_go_on_the_best_of_those_wins_and_a_pause_changes_nothing(family, strategy, tmp_path):
    recipe, *settings = *FAMILIES[family], *for_strategy(*for_family(family, TRIALS), f"search.strategy={strategy}")
    result, lines = nas.search(recipe, settings, out=tmp_path / "whole"), candidates(tmp_path / "whole")
    assert len({line["text"] for line in lines}) == 4
    ranked = sorted(lines, key=lambda line: -line["rungs"][0]["score"])
    assert [line["epochs"] for line in ranked] == [3, 3, 1, 1]
    winner = max((line for line in lines if line["epochs"] == 3), key=lambda line: line["score"])
    assert nas.load_genotype(tmp_path / "whole").text == winner["text"]
    assert (result["parameters"], result["macs"]) == (winner["parameters"], winner["macs"])
    assert result["search_seconds"] >= sum(rung["seconds"] for line in lines for rung in line["rungs"])
    assert not (tmp_path / "whole/checkpoints/trials").exists()

    for epochs in (3, 3):
        with pytest.raises(nas.Paused, match=r"--out .*paused\.$"):
            nas.search(recipe, [*settings, f"runtime.pause_after_epochs={epochs}"], out=tmp_path / "paused")
    with pytest.raises(nas.InputError, match=r"train\.lr was"):
        nas.search(recipe, [*settings, "train.lr=0.003"], out=tmp_path / "paused")
    with pytest.raises(nas.InputError, match="has not finished"):
        nas.train(recipe, settings, genotype=winner["text"], out=tmp_path / "paused")
    nas.search(recipe, settings, out=tmp_path / "paused")
    assert timeless(tmp_path / "paused") == timeless(tmp_path / "whole")
    assert "top1" in nas.train(recipe, [*settings, "train.lr=0.003"], out=tmp_path / "paused")


def test_the_first_candidate_is_that_of_alpha_and_all_fit_the_budget(tmp_path):
    nas.search("quickstart", [*TRIALS, "search.trial_epochs=1", "search.max_macs=170e3"], out=tmp_path)
    assert candidates(tmp_path)[0]["text"] == nas.derive(tmp_path, alpha=True).text
    assert all(line["macs"] <= 170e3 for line in candidates(tmp_path))
    assert "alpha" in json.loads((tmp_path / "genotype.json").read_text())


def test_a_trial_of_ten_steps_scores_what_it_has_learnt_and_a_pause_changes_nothing(tmp_path):
    settings = ["data.limit=600", "search.strategy=random", "search.trials=2", "search.trial_epochs=2"]
    settings += ["search.nodes=1", "device=cpu"]
    nas.search("quickstart", settings, out=tmp_path / "whole")
    assert min(line["score"] for line in candidates(tmp_path / "whole")) > 25
    with pytest.raises(nas.Paused):
        nas.search("quickstart", [*settings, "runtime.pause_after_epochs=3"], out=tmp_path / "paused")
    nas.search("quickstart", settings, out=tmp_path / "paused")
    assert timeless(tmp_path / "paused") == timeless(tmp_path / "whole")


def test_a_kill_before_the_supernets_last_metrics_is_healed(tmp_path):
    settings = [*TRIALS, "search.trials=2", "search.trial_epochs=1", "search.engine=plain", "runtime.backend=torch"]
    nas.search("quickstart", settings, out=tmp_path)
    whole, environment = timeless(tmp_path), json.loads((tmp_path / "environment.json").read_text())
    assert (environment["search_backend"], environment["trials_backend"]) == ("plain", "torch")
    for name in ("metrics.jsonl", "candidates.jsonl", "checkpoints/trials.json"):
        (tmp_path / name).unlink()
    nas.search("quickstart", settings, out=tmp_path)
    assert timeless(tmp_path) == whole


@pytest.mark.slow
def test_a_rank_may_have_no_path_to_score(tmp_path):
    settings = ["search.strategy=single_path", "search.shortlist=1", "runtime.ranks=2"]
    assert nas.search("quickstart", [*TINY, *settings], out=tmp_path)["macs"] > 0


def test_trials_train_and_score_on_disjoint_training_images(tmp_path):
    seen = {True: set(), False: set()}

    class Watching(nn.Module):
        def forward(self, x):
            seen[self.training].update(x[:, 0, 0, 0].round().tolist() if len(x) > 2 else [])
            return x.flatten(1)[:, :2] * 0

    @nas.register_network("watching")
    def watching(classes, channels):
        return nn.Sequential(Watching(), nas.Choice("a", {n: nn.Linear(2, classes) for n in "xy"}))

    def numbered(numbers):
        return [(torch.full((1, 4, 4), float(number), dtype=torch.uint8), number % 2) for number in numbers]

    settings = [*for_family("watching", UNSHARED), "data.padding=0", "data.mean=0"]
    settings += [f"data.std={1 / 255}", "train.batch_size=20"]
    nas.search("quickstart", settings, out=tmp_path, datasets=(numbered(range(10, 50)), numbered(range(100, 120))))
    trained, scored = ({number for number in seen[mode] if number >= 10} for mode in (True, False))
    assert (len(trained), len(scored), trained | scored) == (20, 20, set(range(10, 50)))


class Failing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        if len(x) == 8 and self.how == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x * float("nan") if len(x) == 8 and self.how == "nan" else x


def failing(*options):
    @nas.register_network("failing_" + "_".join(options))
    def network(classes, channels):
        return nn.Sequential(
            nn.Flatten(), nas.Choice("how", {own: Failing(own) for own in options}), nn.Linear(784, 10)
        )

    return [*for_family("failing_" + "_".join(options), UNSHARED)]


def test_a_trial_that_diverges_or_runs_out_of_memory_scores_last(tmp_path):
    nas.search("quickstart", failing("nan", "memory", "fine"), out=tmp_path)
    failures = {line["text"].partition("=")[2]: line["failure"] for line in candidates(tmp_path)}
    assert failures == {"nan": "diverged", "memory": "ran out of memory", "fine": None}
    assert nas.load_genotype(tmp_path).choices == {"how": "fine"}


def test_if_every_trial_fails_the_settings_may_change(tmp_path):
    with pytest.raises(nas.RunError, match="Every trial diverged or ran out of memory"):
        nas.search("quickstart", failing("nan", "memory"), out=tmp_path)
    nas.search("quickstart", [*failing("nan", "memory"), "train.batch_size=7"], out=tmp_path)
    assert [line["failure"] for line in candidates(tmp_path)] == [None, None]


def test_a_network_that_a_proxy_cannot_run_is_still_searched(tmp_path, caplog):
    class SinglePrecision(nn.Module):
        def forward(self, x):
            return x @ torch.eye(784, device=x.device)

    @nas.register_network("single_precision")
    def network(classes, channels):
        return nn.Sequential(nn.Flatten(), SinglePrecision(), nas.Choice("a", {n: nn.Linear(784, 10) for n in "xy"}))

    settings = [*for_family("single_precision", TRIALS), "search.proxies=[synflow, az_nas]", "search.trial_epochs=1"]
    nas.search("quickstart", settings, out=tmp_path)
    assert len(candidates(tmp_path)) == 2
    assert "synflow ranks last" in caplog.text


@pytest.mark.parametrize(("continued", "seconds"), [(False, 6 * 10 + 2 * 30), (True, 8 * 10 + 2 * 20)])
def test_a_time_limit_leaves_room_for_the_longer_trials(continued, seconds, tmp_path, monkeypatch):
    clock, train = [0.0], Trial.train

    def ten_seconds_an_epoch(trial, *others, **named):
        before = len(trial.folder.metrics())
        train(trial, *others, **named)
        clock[0] += 10 * (len(trial.folder.metrics()) - before)

    monkeypatch.setattr(Trial, "train", ten_seconds_an_epoch)
    monkeypatch.setattr("nas.trials.ledger.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    settings = [*UNSHARED, "search.trials=100", "search.trial_minutes=2"]
    result = nas.search("quickstart", [*settings, f"search.continue_trials={continued}"], out=tmp_path)
    assert result["search_seconds"] == seconds


def winners_weights(run):
    return read_tensors(run / "checkpoints/winner.safetensors", "weights/")[0]


def test_a_promoted_trial_goes_on_from_its_weights_and_the_retraining_can_too(tmp_path, monkeypatch):
    trained, step = [], Trainer.step

    def watched(trainer, batch, number, *others):
        if number == 0:
            trained.append({"first": trainer.weights.values.clone()})
        scores = step(trainer, batch, number, *others)
        trained[-1] |= {"last": trainer.weights.values.clone(), "steps": number + 1}
        return scores

    monkeypatch.setattr(Trainer, "step", watched)
    settings = [*UNSHARED, "search.trials=3"]
    nas.search("quickstart", settings, out=tmp_path / "halved")
    assert [trial["steps"] for trial in trained] == [3, 3, 3, 6, 6]
    lines = candidates(tmp_path / "halved")
    promoted = sorted(range(3), key=lambda number: -lines[number]["rungs"][0]["score"])[:2]
    for number, later in zip(promoted, trained[3:], strict=True):
        assert torch.equal(trained[number]["last"], later["first"])

    frozen = [*settings, "train.from_trial=true", "train.lr=1e-30", "train.epochs=1"]
    nas.train("quickstart", frozen, out=tmp_path / "halved")
    trial, final = winners_weights(tmp_path / "halved"), stored(tmp_path / "halved", "train")
    assert all(torch.allclose(final[f"weights/{name}"], trial[name]) for name in trial if name.endswith("weight"))
    with pytest.raises(nas.InputError, match=r"train\.from_trial=false"):
        nas.train("quickstart", frozen, genotype="darts_v2", out=tmp_path / "other")


@pytest.mark.parametrize("reason", ["too slow", "failed"])
def test_a_network_that_stands_in_for_the_winner_gets_a_trial_to_start_from(reason, tmp_path, monkeypatch):
    def failing(trial, *others, train=Trial.train, **options):
        if trial.start:
            return trial.folder.write("diverged.json", {"message": "NaN"})
        return train(trial, *others, **options)

    settings = [*UNSHARED, "search.trials=3", "train.from_trial=true", "train.epochs=1"]
    if reason == "failed":
        monkeypatch.setattr(Trial, "train", failing)
    nas.search("quickstart", settings, out=tmp_path)
    if reason == "too slow":
        monkeypatch.setattr("nas.experiment.latency.accepted", lambda _, best_first, *others: best_first[-1])
        space = space_of(RunFolder(tmp_path).config()).searching_with(max_latency_ms=1.0)
        monkeypatch.setattr("nas.experiment.latency.SearchSpace", lambda space: None)
        accepted_genotype(space, RunFolder(tmp_path))
    assert not RunFolder(tmp_path).winners_weights.exists()
    nas.train("quickstart", settings, out=tmp_path)
    assert len(metrics(tmp_path)) == 1 and winners_weights(tmp_path)


def test_a_searchs_trial_is_the_run_that_a_study_makes_of_it(tmp_path):
    """Given the same images. A study's trials are `nas train` with `train.trial_epochs`."""
    settings = [*UNSHARED, "search.trials=1", "search.halving=1", "train.balance_classes=true"]
    config, run = nas.load_config("quickstart", settings), RunFolder(tmp_path / "search")
    nas.search(config, out=run.path)
    with open_session(resolve("search", config, run), Hooks()) as session:
        halves = search_halves(session)
        train, held_out = (
            [pair for batch in evaluation_batches(halves, split, 64) for pair in zip(*batch, strict=True)]
            for split in halves.splits.values()
        )
    unseen = [(255 - image, label) for image, label in held_out]
    brief = brief_config(session.config, 3).updated({"data.limit": None})
    nas.train(brief, genotype=run.path, datasets=(train, unseen, held_out), out=tmp_path / "alone")
    alone = stored(tmp_path / "alone", "train")
    assert all(torch.equal(alone[f"weights/{name}"], tensor) for name, tensor in winners_weights(run.path).items())
    assert metrics(tmp_path / "alone")[-1]["val_balanced_top1"] == candidates(run.path)[0]["score"]


def test_a_strategy_is_told_every_score_before_it_is_asked_again(tmp_path):
    heard = []

    @nas.register_strategy("listening")
    class Listening(nas.Strategy):
        def tell(self, genotype, score):
            heard.append((genotype.text, score))
            super().tell(genotype, score)

        def propose(self):
            assert len(self.trials) == len(heard)
            return self.random()

    nas.search("quickstart", [*UNSHARED, "search.strategy=listening", "search.trials=3"], out=tmp_path)
    assert heard == [(line["text"], line["rungs"][0]["score"]) for line in candidates(tmp_path)]


@pytest.mark.slow
def test_ranks_share_the_trials_and_survive_a_kill(tmp_path):
    command = [*NAS, "run", "quickstart", *UNSHARED, "search.trials=5", "--out"]
    run_process(*command, tmp_path / "one")
    run_process(*command, tmp_path / "two", "runtime.ranks=2", "runtime.pause_after_epochs=4")
    assert 2 not in [len(line["rungs"]) for line in candidates(tmp_path / "two")]
    run_process(*command, tmp_path / "two", "runtime.ranks=2")
    with subprocess.Popen([*command, tmp_path / "killed"], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Trial of candidate 3"))
        process.kill()
    run_process(*command, tmp_path / "killed")
    both = [*command, tmp_path / "both", "runtime.ranks=2"]
    with subprocess.Popen(both, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if line.startswith("Trial of candidate 5"))
        os.killpg(process.pid, signal.SIGKILL)
        process.stderr.read()  # until the ranks have gone too
    run_process(*both)
    for name in ("two", "killed", "both"):
        assert timeless(tmp_path / name) == timeless(tmp_path / "one")
        torch.testing.assert_close(winners_weights(tmp_path / name), winners_weights(tmp_path / "one"), rtol=0, atol=0)
    assert_same_bits(tmp_path / "two", tmp_path / "both", ["train"])
    assert_same_bits(tmp_path / "one", tmp_path / "killed", ["train"])


@pytest.mark.slow
@pytest.mark.parametrize(("command", "every"), [("search", 2), ("study", 9)])
def test_killed_after_any_write_it_continues_to_the_same_bits(command, every, tmp_path, monkeypatch):
    """Every file is renamed into place, so a copy of the folder after a renaming is what a kill leaves."""
    settings = [*UNSHARED, "search.strategy=evolution", "search.trials=3", "search.nodes=1", "data.image_size=8"]
    settings += ["study.searches=1", "study.seeds=1"] * (command == "study")
    whole, copies, rename = tmp_path / "whole", [], Path.replace

    def copying(path, target):
        renamed = rename(path, target)
        if whole in path.parents:
            copies.append(shutil.copytree(whole, tmp_path / str(len(copies))))
        return renamed

    def weights(run):
        files = sorted(run.glob("**/checkpoints/*.safetensors"))
        return {str(file.relative_to(run)): read_tensors(file)[0] for file in files}

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        getattr(nas, command)("quickstart", settings, out=whole)
    assert len(copies) > 30
    for killed in copies[::every]:
        getattr(nas, command)("quickstart", settings, out=killed)
        assert timeless(killed) == timeless(whole)
        torch.testing.assert_close(weights(killed), weights(whole), rtol=0, atol=0)


def test_a_study_compares_strategies_with_random_search_of_the_same_time(tmp_path, cli):
    command = ["study", "quickstart", *TRIALS, "search.trials=2", "search.trial_epochs=1", "train.epochs=1"]
    command += ["study.searches=1", "study.strategies=[gradient, evolution]", "study.random_search=true"]
    study = json.loads(cli(*command, "--json", "--out", tmp_path).out)
    assert [group["name"] for group in study["groups"]] == ["gradient", "evolution", "random, same time", "no search"]
    assert {group["split"] for group in study["groups"]} == {"test"}
    rival = nas.load_config(tmp_path / "trials/random-search-0").search
    assert (rival.strategy, 60 * rival.trial_minutes) == ("random", pytest.approx(study["groups"][0]["search_seconds"]))
    for search, retraining in (("search2", "found2"), ("random-search", "found3")):
        assert nas.load_genotype(tmp_path / f"trials/{search}-0") == nas.load_genotype(
            tmp_path / f"trials/{retraining}-0"
        )
    assert "against seconds" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("recipe", ["quickstart", ROOT / "configs/quickstart.yaml"])
def test_a_run_keeps_the_recipe_that_it_began_with(recipe, tmp_path, cli):
    written = [setting for setting in TINY if not setting.startswith(("search.trials", "search.proxies", "study."))]
    as_it_was = [*written, "search.trials=0", "search.proxies=null", "search.pool_norm=true"]
    assert nas.load_config("quickstart").search.trials > 0
    nas.run("quickstart", as_it_was, out=tmp_path / "whole")
    with pytest.raises(nas.Paused):
        nas.run("quickstart", [*as_it_was, "runtime.pause_after_epochs=1"], out=tmp_path / "run")

    for change in ("search.lr=0.2", f"search.trials={nas.load_config('quickstart').search.trials}"):
        assert "other settings" in cli("run", recipe, *written, change, "--out", tmp_path / "run", status=2).err
    copy = shutil.copy(ROOT / "configs/quickstart.yaml", tmp_path)  # all that it holds is the user's
    assert "search.trials was 0" in cli("run", copy, *written, "--out", tmp_path / "run", status=2).err
    (tmp_path / "whole/config.yaml").write_text(
        (tmp_path / "whole/config.yaml").read_text().replace("seed: 0", "seed: 1")
    )
    assert "seed was 0" in cli("run", tmp_path / "whole", "--out", tmp_path / "run", status=2).err
    assert "of the recipe quickstart" in cli("run", "cifar10_cpu", *written, "--out", tmp_path / "run", status=2).err
    with pytest.raises(nas.Paused):
        nas.run(nas.load_config(recipe, written), ["runtime.pause_after_epochs=1"], out=tmp_path / "run")
    said = " ".join(cli("run", recipe, *written, "--out", tmp_path / "run").err.split())
    assert "stored settings stand" in said and "search.trials=0" in said
    assert_same_bits(tmp_path / "whole", tmp_path / "run")


def test_the_ranking_script_measures_each_way_and_correlates_within_seeds(tmp_path, monkeypatch, capsys):
    script = runpy.run_path(str(ROOT / "scripts" / "trial_ranking.py"))
    (row,) = script["measure"](nas.load_config("quickstart", [*TRIALS, "data.validation_fraction=0.25"]), 1, tmp_path)
    histories = [metrics(tmp_path / f"0-{kind}") for kind in range(4)]
    assert list(map(len, histories)) == [1, 2, 3, 2]
    assert list(row.values()) == [history[-1]["val_top1"] for history in histories]

    rows = [{"first rung": n % 2, "continued": n, "fresh": -n, "full": n} for n in range(20)]
    script["report"]([rows, [row | {"full": row["full"] - 100} for row in rows]])
    assert "continued - fresh: +2.00" in capsys.readouterr().out
