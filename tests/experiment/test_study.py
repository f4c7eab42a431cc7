import json
from collections import Counter

import numpy as np
import pytest
from support import BY_SGD, NAS, TINY, TINY_RESNET, assert_same_bits, candidates, metrics, resolved, run_process

import nas
from nas.common.significance import welch_p_value
from nas.experiment import study_runs
from nas.experiment.study_record import verdict
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of

STUDY = ("study", "quickstart", *TINY, "search.epochs=1", "study.searches=2", "study.seeds=2", "study.trial_epochs=1")


@pytest.mark.slow
def test_a_study_chooses_on_held_out_images_and_resumes(tmp_path, cli):
    whole, command = tmp_path / "whole", (*STUDY, *BY_SGD)
    study = json.loads(cli(*command, "--json", "--out", whole).out)
    searched, random, winner = study["groups"]
    trials = searched["trials"] + random["trials"]
    best = max(trials, key=lambda trial: trial["top1"])
    for trial in trials:
        (line,) = metrics(whole / trial["run"])
        assert trial["top1"] == line["val_top1"]
        assert "test_top1" not in line
        assert line["lr"] == pytest.approx(0.1 / line["steps"])  # its ramp is pressed into its steps, as a search's is
    assert json.loads((whole / "trials/search-0/data.json").read_text())["images"]["train"] == 30
    assert nas.load_genotype(whole / "trials/searched-1") == nas.load_genotype(whole / "trials/search-1")
    assert (
        nas.load_genotype(whole)
        == nas.load_genotype(whole / best["run"])
        == nas.load_genotype(whole / "trials/winner-1")
    )
    scores = [metrics(whole / trial["run"])[-1]["test_top1"] for trial in winner["trials"]]
    assert (winner["mean"], winner["std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    assert [line["score"] for line in candidates(whole)] == [trial["top1"] for trial in trials]
    assert "searched against random" in (whole / "report.html").read_text()

    outputs = [cli(*command, "runtime.pause_after_epochs=7", "--out", tmp_path / "paused") for _ in range(2)]
    assert "The study has paused" in outputs[0].err
    assert "| winner " in outputs[1].out
    assert_same_bits(whole / "trials/winner-0", tmp_path / "paused/trials/winner-0", ["train"])
    assert "study.searches was 2" in cli(*command, "study.searches=1", "--out", whole, status=2).err
    assert "holds a study" in cli("run", *command[1:], "--out", whole, status=2).err
    assert "is a study" in cli("evaluate", whole, status=2).err
    assert "study, finished" in nas.report([whole, tmp_path / "paused"], out=tmp_path)[1].read_text()


@pytest.mark.slow
def test_given_genotypes_are_compared_with_trials_side_by_side(tmp_path, cli):
    command = [
        *STUDY,
        "study.parallel=2",
        "--json",
        "--out",
        tmp_path / "study",
        "--genotype",
        "darts_v2",
        "--genotype",
    ]
    study = json.loads(cli(*command, "nasnet").out)
    assert [(group["name"], len(group["trials"])) for group in study["groups"]] == [("darts_v2", 2), ("nasnet", 2)]
    assert study["verdicts"][0].startswith("darts_v2 against nasnet")
    nas.train("quickstart", [*TINY, "seed=1"], genotype="nasnet", out=tmp_path / "alone")
    assert_same_bits(tmp_path / "alone", tmp_path / "study/trials/genotype2-1", ["train"])
    assert "other genotypes" in cli(*command, "darts_v1", status=2).err
    assert json.loads((tmp_path / "study" / "study.json").read_text())["groups"] == study["groups"]


def test_names_pick_from_the_first_genotypes_file(tmp_path, cli):
    file = tmp_path / "genotypes.py"
    cells = {"OLD": "darts_v1", "NEW": "darts_v2", "UNUSED": "nasnet"}
    file.write_text("".join(f"{name} = {nas.load_genotype(cell).to_python()}\n" for name, cell in cells.items()))
    command = [*STUDY, "study.seeds=1", "train.epochs=1", "--json", "--out", tmp_path / "study"]
    assert "--genotype" in cli(*command, "--name", "NEW", status=2).err
    assert "--name" in cli(*command, "--genotype", file, status=2).err
    chosen = ["--genotype", file, "--name", "NEW", "--name", "OLD", "--genotype", "amoebanet"]
    groups = json.loads(cli(*command, *chosen).out)["groups"]
    assert {group["name"]: nas.load_genotype(tmp_path / "study" / group["trials"][0]["run"]) for group in groups} == {
        name: nas.load_genotype(cells.get(name, name)) for name in ("NEW", "OLD", "amoebanet")
    }


def test_a_hand_designed_network_is_repeated_over_seeds(tmp_path):
    settings = ["data.name=fashion_mnist", *TINY_RESNET, "model.width=0.25", "train.epochs=1"]
    for seeds in (1, 2):
        (group,) = nas.study("resnet_cifar10", [*settings, f"study.seeds={seeds}"], out=tmp_path)["groups"]
        assert [trial["seed"] for trial in group["trials"]] == list(range(seeds))


def test_random_cells_are_even_over_the_space():
    cells = list(map(SearchSpace(space_of(resolved("darts_cifar10"))).random_genotype, range(300)))
    ops = Counter(op for cell in cells for op, _ in cell.normal + cell.reduce)
    sources = Counter(source for cell in cells for _, source in cell.normal[6:] + cell.reduce[6:])
    assert list(ops.values()) == pytest.approx([4800 / 7] * 7, rel=0.12)
    assert list(sources.values()) == pytest.approx([1200 / 5] * 5, rel=0.15)


def test_welchs_test_against_closed_forms():
    # One sample without spread leaves the other's n - 1 degrees of freedom.
    assert welch_p_value([1, 3], [0, 0]) == pytest.approx(1 - 2 / np.pi * np.arctan(2), rel=1e-4)
    t = 4 / np.sqrt(1 / 3)
    assert welch_p_value([3, 4, 5], [0, 0, 0]) == pytest.approx(1 - t / np.sqrt(2 + t**2), rel=1e-4)
    # Equal spreads of three give four, whose 5% point is 2.776.
    gap = 2.776445 * np.sqrt(2 / 3)
    assert welch_p_value([-1, 0, 1], [gap - 1, gap, gap + 1]) == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize(
    ("scores", "words"), [([95, 96, 97], "which exceeds"), ([89, 92, 93], "does not exceed"), ([99], "too few")]
)
def test_the_verdict_is_plain(scores, words):
    first, second = (
        {"name": "x", "mean": np.mean(s), "trials": [{"top1": v} for v in s]} for s in (scores, [90, 91, 92])
    )
    assert words in verdict(first, second)


def diverging(tmp_path):
    """A plugin and a genotype whose training gives NaN."""
    (tmp_path / "nan.py").write_text(
        "import nas, torch\n"
        "class Broken(torch.nn.AvgPool2d):\n"
        "    def forward(self, x): return super().forward(x) * float('nan')\n"
        "nas.register_op('broken')(lambda channels, stride, context: Broken(3, stride, 1))\n"
    )
    cell = [("broken", 0), ("skip_connect", 1)]
    nas.Genotype(cell, [2], cell, [2]).save(tmp_path / "broken.json")
    return ["--plugin", tmp_path / "nan.py", "--genotype", tmp_path / "broken.json"]


@pytest.mark.parametrize("parallel", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_trial_that_diverges_does_not_block_its_study(parallel, tmp_path):
    command = [*NAS, *STUDY, "study.seeds=1", f"study.parallel={parallel}", *diverging(tmp_path)]
    done = run_process(*command, "--genotype", "darts_v2", "--out", tmp_path / "study")
    study = json.loads((tmp_path / "study/study.json").read_text())
    assert (study["finished"], study["diverged"]) == (True, ["genotype1-0"])
    assert [len(group["trials"]) for group in study["groups"]] == [0, 1]
    assert "These trials diverged" in done.stdout


def test_a_diverged_cell_cannot_win_and_a_study_of_nothing_else_says_so(tmp_path, cli, monkeypatch):
    assert "Every trial diverged" in cli(*STUDY, "search.lr=1e30", "--out", tmp_path / "lost", status=1).err
    execute = study_runs.run_experiment

    def diverge_if_searched(command, config, out, *others):
        lr = 1e30 if out.name.startswith("searched") else config.train.lr
        return execute(command, config.updated({"train.lr": lr}), out, *others)

    monkeypatch.setattr(study_runs, "run_experiment", diverge_if_searched)
    study = json.loads(cli(*STUDY, "--json", "--out", tmp_path / "study").out)
    assert study["winner"].startswith("random")
    assert "every trial of searched diverged" in study["verdicts"][0]


def test_a_run_that_diverges_counts_at_chance(tmp_path, monkeypatch):
    execute = study_runs.run_experiment

    def diverge_some(command, config, out, *others):
        wild = {"search1-0": {"search.lr": 1e30}, "found1-1": {"train.lr": 1e30}}.get(out.name, {})
        return execute(command, config.updated(wild), out, *others)

    monkeypatch.setattr(study_runs, "run_experiment", diverge_some)
    settings = [*TINY, "search.epochs=1", "train.epochs=1", "study.strategies=gradient", "study.searches=3"]
    study = nas.study("quickstart", settings, out=tmp_path)
    searched, random = study["groups"]
    scores = [10, 10, metrics(tmp_path / "trials/found1-2")[-1]["test_top1"]]
    assert searched["diverged"] == study["diverged"] == ["search1-0", "found1-1"]
    assert (searched["mean"], searched["std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    assert f"{np.mean(scores) - random['mean']:+.2f} points" in study["verdicts"][0]
