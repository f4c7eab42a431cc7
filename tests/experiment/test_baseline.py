"""The ResNet of the same cost."""

import json

import pytest
from support import TINY, assert_same_bits, metrics, resolved

import nas
from nas.experiment.baseline import baseline_config
from nas.reporting.baseline import _verdict
from nas.spaces.families import space_of

RUN = [*TINY, "model.genotype=darts_v2", "model.channels=8"]


@pytest.mark.parametrize(
    ("recipe", "macs", "depth"),
    [("quickstart", 2e6, 8), ("quickstart", 6e6, 14), ("darts_cifar10", 528e6, 20), ("mobile_imagenet", 600e6, 20)],
)
def test_its_macs_are_near_those_asked_for(recipe, macs, depth):
    config = baseline_config(resolved(recipe), int(macs))
    assert config.model.depth == depth
    assert space_of(config).cost(None).macs == pytest.approx(macs, rel=0.04)


def test_at_the_papers_cost_it_is_the_papers_resnet_20():
    paper = nas.cost("resnet_cifar10")
    config = baseline_config(resolved("darts_cifar10"), paper["macs"])
    assert (config.model.depth, config.model.width) == (20, 1)
    assert space_of(config).cost(None).parameters == 269_722


def test_a_finished_run_gains_one_that_pauses_and_is_an_ordinary_run(cli, tmp_path):
    run, asking = tmp_path / "run", [*RUN, "train.baseline=true"]
    before = nas.train("quickstart", RUN, out=run)
    with pytest.raises(nas.Paused, match=f"--out {run}\\.$"):
        nas.train("quickstart", [*asking, "runtime.pause_after_epochs=1"], out=run)
    said = cli("train", "quickstart", *asking, "--out", run)
    result = json.loads((run / "result.json").read_text())
    assert (result["top1"], len(metrics(run))) == (before["top1"], 2)
    assert result["baseline"]["top1"] == nas.evaluate(run / "baseline")["top1"]
    config = nas.load_config(run / "baseline")
    widths = [config.model.width + step / 64 for step in range(-4, 5)]
    near = [space_of(config.updated({"model.width": width})).cost(None).macs for width in widths]
    assert result["baseline"]["macs"] == min(near, key=lambda macs: abs(macs - result["macs"]))
    verdict = _verdict(result["top1"], result["baseline"]["top1"], "top-1", 40)
    assert verdict in " ".join(said.err.split())
    assert verdict in (run / "report.html").read_text()
    nas.train(run / "baseline", out=tmp_path / "again")
    assert_same_bits(run / "baseline", tmp_path / "again", ["train"])


def test_one_that_diverges_does_not_cost_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("nas.models.resnet.BasicBlock.forward", lambda self, x: self.residual(x) * float("nan"))
    result = nas.train("quickstart", [*RUN, "train.baseline=true"], out=tmp_path)
    assert "top1" in result and "baseline" not in result
    assert "The ResNet diverged" in (tmp_path / "report.html").read_text()


def test_the_verdict_names_the_winner_and_the_doubt():
    assert _verdict(90, 80, "top-1", 1000) == "This run beat the ResNet by 10.00 points of top-1."
    assert _verdict(49, 51, "top-1", 200).startswith(
        "The ResNet beat this run by 2.00 points of top-1. That is within the ±9.80"
    )


def test_a_study_trains_one_with_each_seed(cli, tmp_path):
    settings = [own for own in TINY if not own.startswith("study.baseline")]
    said = cli("study", "quickstart", *settings, "study.seeds=2", "--genotype", "darts_v2", "--out", tmp_path)
    study = json.loads((tmp_path / "study.json").read_text())
    assert [group["name"] for group in study["groups"]] == ["darts_v2"]
    assert [trial["seed"] for trial in study["baseline"]["trials"]] == [0, 1]
    assert study["baseline"]["macs"] == pytest.approx(study["groups"][0]["macs"], rel=0.1)
    assert "darts_v2 against ResNet-8" in said.out
    assert "<td>ResNet-8</td>" in (tmp_path / "report.html").read_text()
