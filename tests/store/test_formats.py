"""Each stored format has its own version: any one can move on, and all released files still open."""

import json
import shutil

import pytest
from support import ROOT, TINY, make_images, metrics

import nas
from nas.common import formats

READ_BACK = (
    "CONFIG",
    "GENOTYPE",
    "EPOCH",
    "METRICS",
    "RESULT",
    "DATA",
    "ENVIRONMENT",
    "STUDY",
    "REVIEW",
    "CHECKPOINT",
    "LISTING",
)
STUDY = ["search.epochs=1", "train.epochs=1", "study.searches=1", "study.seeds=1"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    root = make_images(folder / "images", {"a": 12, "b": 12})
    nas.study("folder", [*TINY, *STUDY, f"data.root={root}"], out=folder / "study")
    return folder / "study"


def bump(name, monkeypatch):
    met = []
    migrations = getattr(formats, name).migrations
    monkeypatch.setitem(vars(getattr(formats, name)), "migrations", [*migrations, lambda old: met.append(old) or old])
    return met


def versions(run):
    files = {"GENOTYPE": "genotype.json", "EPOCH": "epochs/001.json", "RESULT": "result.json", "DATA": "data.json"}
    found = {name: json.loads((run / file).read_text())["version"] for name, file in files.items()}
    return found | {"METRICS": metrics(run)[-1]["version"]}


@pytest.mark.parametrize("name", READ_BACK)
def test_after_any_one_format_moves_on_older_files_open_through_its_migration(name, study, tmp_path, monkeypatch):
    expected = nas.evaluate(study / "trials/winner-0")
    met = bump(name, monkeypatch)
    assert nas.evaluate(study / "trials/winner-0") == expected
    nas.report(study, out=tmp_path / "study.html")
    nas.report(study / "trials/winner-0", out=tmp_path / "run.html")
    run = shutil.copytree(ROOT / "tests/stored_runs/version1/in_search", tmp_path / "run")
    nas.search(run / "config.yaml", out=run)
    assert nas.derive(run, epoch=0) == nas.load_genotype(run / "epochs/000.json")
    assert met
    assert versions(run) == {each: getattr(formats, each).version for each in versions(run)}


def test_migrations_run_in_order_from_the_files_own_version():
    chain = formats.Format([lambda old: old | {"x": old["x"] + 1}, lambda old: old | {"x": old["x"] * 10}])
    assert [chain.upgraded({"version": version, "x": 1}, "")["x"] for version in (1, 2, 3)] == [20, 10, 1]


@pytest.mark.parametrize("file", ["result.json", "data.json", "metrics.jsonl", "epochs/000.json", "genotype.json"])
def test_a_file_from_a_later_release_asks_for_an_upgrade(file, study, tmp_path, cli):
    run = shutil.copytree(study / "trials/search-0", tmp_path / "run")
    (run / file).write_text((run / file).read_text().replace('"version": 1', '"version": 99'))
    assert "Upgrade nas" in cli("report", run, status=2).err
