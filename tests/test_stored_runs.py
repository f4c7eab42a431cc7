"""Runs stored by a release keep opening and continuing. Never regenerate them."""

import json
import shutil

import pytest
from support import ROOT, distance, draw, metrics

import nas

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
    monkeypatch.setattr("nas.training.stage.settle", lambda *_: pytest.fail("its release kept the running statistics"))
    run = shutil.copytree(STORED / version / name, tmp_path / name)
    before = metrics(run)
    assert "Continuing" in cli(command, run / "config.yaml", "--out", run).err
    assert metrics(run)[: len(before)] == before
    losses = [line["loss"] for line in metrics(run)]
    assert losses == pytest.approx(expected(version)["losses"][: 2 if command == "search" else 4], rel=1e-3)
    assert nas.derive(run, epoch=0) == nas.load_genotype(STORED / version / name / "epochs" / "000.json")
