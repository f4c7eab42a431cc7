"""Going on from a run in a new folder, and pausing one from a hook."""

import shlex
import shutil

import numpy as np
import pytest
import torch
from library_cases import FAMILIES, SMALL
from manual import blocks
from support import assert_same_bits, for_family, make_images, metrics, stored

import nas
from nas.data.inventory import Inventory
from nas.store.run_folder import RunFolder

STILL = ("search.lr=1e-12", "search.arch_lr=1e-12", "search.epochs=1")


def assert_same_start(ours, theirs, stage="search", but=()):
    ours, theirs = stored(ours, stage), stored(theirs, stage)
    names = [name for name in theirs if name.startswith(("weights/", "alpha", "beta")) and not name.endswith(but)]
    torch.testing.assert_close(*({name: tensors[name] for name in names} for tensors in (ours, theirs)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    nas.run("quickstart", [*SMALL, "seed=3"], out=(folder := tmp_path_factory.mktemp("source") / "a run"))
    return folder


@pytest.mark.parametrize("family", [*FAMILIES, "single_path"])
def test_a_search_starts_from_anothers_supernet_and_needs_it_no_longer(family, tmp_path):
    how = ["search.strategy=single_path", "search.shortlist=1"] * (family == "single_path")
    family = "cells" if how else family
    first = for_family(family, [*SMALL, *FAMILIES[family][0], *how, "seed=3", "search.epochs=1"])
    nas.search("quickstart", first, out=tmp_path / "first")
    source = shutil.copytree(tmp_path / "first", tmp_path / "source")
    settings = ["data.limit=16", "search.trials=0", "search.proxies=null", *how, *STILL, f"search.init_from={source}"]
    for _ in range(2):
        nas.search("quickstart", settings, out=tmp_path / "second")
        shutil.rmtree(source, ignore_errors=True)
    assert_same_start(tmp_path / "second", tmp_path / "first", but=("running_mean", "running_var", "tracked"))
    assert nas.load_config(tmp_path / "second").seed == 3  # so the held-out images stay held out


def test_first_weights_that_know_the_test_images_are_refused(cli, tmp_path):
    root, first = make_images(tmp_path / "images", {"cat": 10, "dog": 10}), tmp_path / "first"
    settings = [*SMALL, "data.name=folder", f"data.root={root}", "data.flip=false", "search.epochs=1", "train.epochs=1"]
    nas.run("quickstart", [*settings, "data.split_seed=3"], out=first)
    for stage in ("search", "train"):
        said = cli(stage, "quickstart", *settings, f"{stage}.init_from={first}", "--out", tmp_path / stage, status=2)
        assert "of this run's 4 test images" in said.err and "Set data.split_seed=3, as it has" in said.err

    settings += [f"train.init_from={first}", "data.validation_fraction=0.25"]
    said = cli("train", "quickstart", *settings, "train.test_every=null", "--out", tmp_path / "untested")
    assert "validation images, or on others of their groups" in said.err
    trained = [RunFolder(run).index_file for run in (first, tmp_path / "untested")]
    unseen = ~np.logical_or(*(Inventory.read(index).arrays["train.trained"] for index in trained))
    assert 0 < nas.evaluate(tmp_path / "untested", data=root)["images"] == unseen.sum() < 8


def test_other_classes_get_a_new_classifier(source, tmp_path):
    root = make_images(tmp_path / "images", {"a": 10, "b": 10})
    settings = [f"data.root={root}", "search.trials=0", "search.proxies=null", *STILL, f"search.init_from={source}"]
    nas.search("folder", settings, out=tmp_path / "run")
    assert_same_start(tmp_path / "run", source, but=("classifier.weight", "classifier.bias"))


@pytest.mark.parametrize(
    ("command", "setting", "advice"),
    [
        ("search", "search.channels=8", "which has search.channels=4"),
        ("search", "search.strategy=single_path", "other ops or shapes"),
        ("search", "search.strategy=random", "has no supernet"),
        ("search", "search.init_from=nowhere", "nowhere"),
        ("study", "study.searches=1", "are independent"),
    ],
)
def test_a_search_that_cannot_start_so_is_refused(source, command, setting, advice, cli, tmp_path):
    arguments = ["quickstart", "data.limit=40", f"search.init_from={source}", setting, "--out", tmp_path / "run"]
    assert advice in cli(command, *arguments, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("stage", ["search", "train"])
def test_a_refused_change_gives_a_command_that_works(source, stage, cli):
    changes = [*STILL, "search.methods=[beta_darts]"] if stage == "search" else ["train.lr=1e-12", "train.epochs=3"]
    said = cli("run", "quickstart", *SMALL, "seed=3", *changes, "--out", source, status=2).err
    words = shlex.split(said.partition("in a new folder: ")[2])
    assert words[:2] == ["nas", "run" if stage == "search" else "train"]
    cli(*words[1:])
    assert_same_start(words[-1], source, stage, but=("running_mean", "running_var", "tracked"))
    assert nas.load_config(words[-1]).settings_of(stage).epochs == (1 if stage == "search" else 3)


def test_the_library_builds_untrained_networks_only(source):
    for build, stage in ((nas.build_supernet, "search"), (nas.build_network, "train")):
        with pytest.raises(nas.InputError, match=r"would be ignored .* nas\.load_"):
            build("quickstart", [f"{stage}.init_from={source}"])


def test_no_command_is_given_for_another_network(source, cli):
    assert "init_from" not in cli("run", source, "search.channels=8", "--out", source, status=2).err


def test_a_hook_pauses_the_run_and_the_same_call_continues_it(source, tmp_path):
    class Stopping(nas.Hook):
        def on_epoch(self, metrics):
            raise nas.Stop("enough")

    for epochs in (1, 2, 3):
        with pytest.raises(nas.Paused, match="Paused by a hook"):
            nas.run("quickstart", [*SMALL, "seed=3"], out=tmp_path, hooks=Stopping())
        assert len(metrics(tmp_path)) == epochs
    nas.run("quickstart", [*SMALL, "seed=3"], out=tmp_path, hooks=Stopping())  # after the last epoch, nothing is left
    assert_same_bits(tmp_path, source)


@pytest.mark.slow
def test_the_manuals_optuna_study_prunes_a_run(tmp_path, monkeypatch):
    (script,) = (block for block in blocks("extending.md", "python") if "import optuna" in block)
    monkeypatch.chdir(tmp_path)
    brief = script.replace('"kernels_small", settings', '"kernels_small", settings | {"data.limit": 300}')
    exec(brief.replace("n_trials=20", "n_trials=8"), names := {})
    lengths = {(trial.state.name, len(metrics(f"runs/tuning/{trial.number}")) < 8) for trial in names["tuning"].trials}
    assert lengths == {("COMPLETE", False), ("PRUNED", True)}
