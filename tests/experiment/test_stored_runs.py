"""Runs stored by a release keep opening and continuing. Never regenerate them."""

import json
import shutil

import pytest
from support import ROOT, candidates, distance, draw, metrics

import nas
from nas.training.brief import BriefStage
from nas.training.stage import TrainStage

STORED = ROOT / "tests" / "stored_runs"
VERSIONS = [path.name for path in sorted(STORED.iterdir())]


def expected(version):
    return json.loads((STORED / version / "expected.json").read_text())


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_network_gives_its_logits(version):
    logits = nas.load_model(STORED / version / "in_training")(draw("images", (2, 1, 28, 28)).float())
    assert distance(logits, expected(version)["logits"]) < 1e-4


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("name", "command"), [("in_search", "search"), ("in_training", "run")])
def test_a_run_stopped_in_mid_epoch_continues_as_it_would_have(version, name, command, tmp_path, cli, monkeypatch):
    if version in ("version1", "version2"):
        monkeypatch.setattr(BriefStage, "_settle_norms", TrainStage._settle_norms)  # its trials did settle them
        monkeypatch.setattr(TrainStage, "_settle_norms", lambda _: pytest.fail("its release kept running statistics"))
    run = shutil.copytree(STORED / version / name, tmp_path / name)
    before = metrics(run)
    assert "Continuing" in cli(command, run / "config.yaml", "--out", run).err
    assert metrics(run)[: len(before)] == before
    losses = [line["loss"] for line in metrics(run)]
    assert losses == pytest.approx(expected(version)["losses"][: 2 if command == "search" else 4], rel=1e-3)
    assert nas.derive(run, epoch=0) == nas.load_genotype(STORED / version / name / "epochs" / "000.json")


def stopped_in_its_trials(version, command, tmp_path):
    """A copy, and what the release itself made of the same command without a stop."""
    stored = ROOT / "tests" / "stored_trials" / version
    whole = json.loads((stored / "expected.json").read_text())[command]
    return shutil.copytree(stored / command, tmp_path / command), whole


@pytest.mark.parametrize("version", ["version2", "version3"])
def test_a_search_stopped_within_a_trial_continues_as_it_would_have(version, tmp_path, cli):
    run, whole = stopped_in_its_trials(version, "search", tmp_path)
    assert "candidate(s) tried" in nas.report(run)[0].read_text()
    cli("search", "quickstart", *whole["settings"], "--out", run)
    assert {line["text"]: [rung["score"] for rung in line["rungs"]] for line in candidates(run)} == whole["scores"]
    assert nas.load_genotype(run) == nas.load_genotype(whole["genotype"])


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_a_study_stopped_within_a_trial_continues_as_it_would_have(version, tmp_path, cli):
    study, whole = stopped_in_its_trials(version, "study", tmp_path)
    assert "under way" in nas.report(study)[0].read_text()
    cli("study", "quickstart", *whole["settings"], "--out", study)
    for name, losses in whole["losses"].items():
        assert [line["loss"] for line in metrics(study / "trials" / name)] == pytest.approx(losses, rel=1e-3), name
    assert nas.load_genotype(study) == nas.load_genotype(whole["genotype"])


def test_an_ablation_of_stacks_stopped_within_its_planned_steps_continues_as_it_would_have(tmp_path, cli):
    study, whole = stopped_in_its_trials("version3", "ablation", tmp_path)
    before = {name: metrics(study / "trials" / name) for name in whole["losses"]}
    cli("study", "auto", *whole["settings"], "--out", study)
    for name, losses in whole["losses"].items():
        after = metrics(study / "trials" / name)
        assert after[: len(before[name])] == before[name] != []
        assert [line["loss"] for line in after] == pytest.approx(losses, rel=1e-3), name
