"""Searches whose candidates are really trained."""

import json
import shutil
import subprocess

import pytest
import torch
import user_networks  # noqa: F401
from support import NAS, ROOT, TINY, assert_same_bits, candidates, run_process
from torch import nn

import nas
from nas.config import SearchConfig
from nas.config.editions import EDITION
from nas.config.loading import load_in_edition
from nas.searching.trials import workshop
from nas.searching.trials.halving import rung_epochs, survivors

TRIALS = (
    *TINY,
    "search.epochs=1",
    "search.trials=4",
    "search.trial_epochs=3",
    "search.shortlist=6",
    "search.halving=3",
)
FAMILIES = {
    "cells": ["quickstart"],
    "nb201": ["nb201_cifar10", "data.name=fashion_mnist", "data.mean=0.3", "data.std=0.3"],
    "mobile": [
        *("macro_cifar10", "data.name=fashion_mnist", "model.stem_channels=4", "model.head_channels=8"),
        "model.stages=[{channels: 4, blocks: 3, stride: 2}]",
    ],
    "small": ["quickstart", "model.family=small"],
}


def timeless(run):
    return [(line["text"], [(rung["epochs"], rung["score"]) for rung in line["rungs"]]) for line in candidates(run)]


@pytest.mark.parametrize(
    ("trials", "longest", "rate", "plan"),
    [(27, 9, 3, [(27, 1), (9, 3), (3, 9)]), (4, 12, 3, [(4, 4), (2, 12)]), (8, 2, 3, [(8, 2)]), (9, 9, 1, [(9, 9)])],
)
def test_the_rungs(trials, longest, rate, plan):
    settings = SearchConfig(trials=trials, halving=rate)
    epochs = rung_epochs(settings, longest)
    assert [(survivors(settings, trials, rung), own) for rung, own in enumerate(epochs)] == plan


@pytest.mark.parametrize("strategy", ["gradient", "single_path", "random", "evolution", "guided"])
@pytest.mark.parametrize(
    "family", ["cells", *(pytest.param(own, marks=pytest.mark.slow) for own in list(FAMILIES)[1:])]
)
def test_the_best_go_on_the_best_of_those_wins_and_a_pause_changes_nothing(family, strategy, tmp_path):
    recipe, *settings = *FAMILIES[family], *TRIALS, f"search.strategy={strategy}"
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

    settings = [*TRIALS, "model.family=watching", "search.strategy=random", "data.padding=0", "data.mean=0"]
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

    return [*TRIALS, "search.strategy=random", f"model.family=failing_{'_'.join(options)}"]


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

    settings = [*TRIALS, "model.family=single_precision", "search.proxies=[synflow, az_nas]", "search.trial_epochs=1"]
    nas.search("quickstart", settings, out=tmp_path)
    assert len(candidates(tmp_path)) == 2
    assert "synflow ranks last" in caplog.text


def test_a_time_limit_leaves_room_for_the_longer_trials(tmp_path, monkeypatch):
    clock, trial = [0.0], workshop.Workshop._trial

    def ten_seconds_an_epoch(self, number, genotype, epochs, compute):
        outcome = trial(self, number, genotype, epochs, compute)
        outcome.seconds = 10 * epochs
        clock[0] += outcome.seconds
        return outcome

    monkeypatch.setattr(workshop.Workshop, "_trial", ten_seconds_an_epoch)
    monkeypatch.setattr("nas.searching.trials.search.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    settings = [*TRIALS, "search.strategy=random", "search.trials=100", "search.trial_minutes=2"]
    assert nas.search("quickstart", settings, out=tmp_path)["search_seconds"] == 6 * 10 + 2 * 30


@pytest.mark.slow
def test_ranks_share_the_trials_and_survive_a_kill(tmp_path):
    command = [*NAS, "run", "quickstart", *TRIALS, "search.strategy=random", "search.trials=5", "--out"]
    run_process(*command, tmp_path / "one")
    run_process(*command, tmp_path / "two", "runtime.ranks=2", "runtime.pause_after_epochs=4")
    assert 2 not in [len(line["rungs"]) for line in candidates(tmp_path / "two")]
    run_process(*command, tmp_path / "two", "runtime.ranks=2")
    with subprocess.Popen([*command, tmp_path / "killed"], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Trial of candidate 3"))
        process.kill()
    run_process(*command, tmp_path / "killed")
    assert timeless(tmp_path / "one") == timeless(tmp_path / "two") == timeless(tmp_path / "killed")
    assert_same_bits(tmp_path / "one", tmp_path / "killed", ["train"])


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
    own = [setting for setting in TINY if not setting.startswith(("search.trials", "search.proxies", "study."))]
    released = load_in_edition("quickstart", own, 1)
    assert released.search.trials == 0 < nas.load_config("quickstart").search.trials
    nas.run(released, out=tmp_path / "whole")
    with pytest.raises(nas.Paused):
        nas.run(released, ["runtime.pause_after_epochs=1"], out=tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "today")
    environment = json.loads((tmp_path / "run/environment.json").read_text())
    assert environment.pop("recipe_edition") == EDITION
    (tmp_path / "run/environment.json").write_text(json.dumps(environment))  # as the first release wrote it

    assert "search.trials was 0" in cli("run", recipe, *own, "--out", tmp_path / "today", status=2).err
    for change in ("search.lr=0.2", f"search.trials={nas.load_config('quickstart').search.trials}"):
        assert "other settings" in cli("run", recipe, *own, change, "--out", tmp_path / "run", status=2).err
    with pytest.raises(nas.Paused):
        nas.run(nas.load_config(recipe, own), ["runtime.pause_after_epochs=1"], out=tmp_path / "run")
    copy = shutil.copy(ROOT / "configs/quickstart.yaml", tmp_path)
    for source, pause in ((copy, ["runtime.pause_after_epochs=1"]), (recipe, [])):
        assert "stored settings stand" in cli("run", source, *own, *pause, "--out", tmp_path / "run").err
    assert_same_bits(tmp_path / "whole", tmp_path / "run")
