"""Distillation, and keeping what a teacher knows out of the scores."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from library_cases import SMALL
from support import TINY_RESNET, assert_same_bits, candidates, for_strategy, make_images, metrics, on

import nas
from nas.config import TrainConfig
from nas.training.teacher import Teacher, unlikeness, with_distillation

RESNET = (*TINY_RESNET, "model.width=0.25", "train.epochs=1", "train.test_every=0")
TRIALS = for_strategy(*SMALL, "search.strategy=random", "search.trials=2", "search.trial_epochs=1")


@pytest.fixture(scope="module")
def coloured(tmp_path_factory):
    """Images, and a teacher of them."""
    root = make_images(tmp_path_factory.mktemp("coloured") / "images", dict.fromkeys("abc", 10))
    nas.train("folder", [*RESNET, f"data.root={root}"], out=root.parent / "teacher")
    return root, root.parent / "teacher"


def test_the_loss_is_hintons():
    logits, teachers = torch.randn(2, 5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    p, q = (teachers / 3).softmax(1), (logits / 3).softmax(1)
    settings = TrainConfig(teacher_weight=0.25, teacher_temperature=3)
    outputs = nas.Outputs(logits, None, torch.zeros(5, 1, 8, 8), [torch.randn(5, 2, 4, 4)], None)
    found = with_distillation(torch.tensor(2.0, dtype=torch.float64), outputs, [teachers], settings)
    torch.testing.assert_close(found, 0.75 * 2 + 0.25 * 9 * (p * (p / q).log()).sum() / 5)


def test_unlikeness_is_one_minus_the_alignment_of_the_centred_kernels():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (
        torch.randn(3, *shape, dtype=torch.float64, generator=generator) for shape in [(5, 2, 3), (7, 4, 6)]
    )
    rows = (maps.permute(0, 2, 3, 1).reshape(18, -1) for maps in (ours, F.avg_pool2d(theirs, 2)))
    centring = torch.eye(18, dtype=torch.float64) - 1 / 18
    k, m = (centring @ each @ each.T @ centring for each in rows)
    torch.testing.assert_close(
        unlikeness(ours, theirs), 1 - (k @ m).trace() / ((k @ k).trace() * (m @ m).trace()).sqrt()
    )
    assert unlikeness(ours, 3 - 1e9 * ours.flip(1)) < 1e-12
    with torch.autocast("cpu", torch.bfloat16):
        assert unlikeness(ours.float(), theirs.float()).item() == pytest.approx(
            unlikeness(ours, theirs).item(), abs=1e-5
        )
    dead = torch.zeros(3, 5, 2, 3, requires_grad=True)
    assert torch.autograd.grad(unlikeness(dead, theirs.float()), dead)[0].isfinite().all()


def test_the_last_map_with_channels_first_and_several_positions_is_the_one_that_learns():
    logits, settings = torch.zeros(4, 3), TrainConfig(teacher_weight=1, teacher_features=2)
    first, last, turned, theirs = map(torch.randn, [(4, 2, 8, 8), (4, 3, 4, 4), (4, 2, 2, 32), (4, 6, 2, 2)])
    features = [first, last, turned, torch.randn(4, 5, 6), torch.randn(4, 9, 1, 1)]
    outputs = nas.Outputs(logits, None, torch.zeros(4, 1, 8, 8), features, None)
    found = with_distillation(torch.tensor(9.0), outputs, [logits, theirs], settings)
    torch.testing.assert_close(found, 2 * unlikeness(last, theirs))


def test_a_teacher_gets_its_own_size_channels_and_normalisation_and_answers_in_our_classes(coloured):
    own = {"data.image_size": 8, "data.channels": 1, "data.mean": 0.2, "data.std": 0.5, "data.range": "bytes"}
    teacher = Teacher(nas.load_config("folder", own | {"train.teacher": coloured[1]}), ["c", "a"], on("cpp"))
    pixels, theirs = torch.rand(4, 1, 8, 8), nas.load_config(coloured[1]).data
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (theirs.mean, theirs.std))
    expected = nas.load_model(coloured[1])((F.interpolate(pixels, 16, mode="bilinear") - mean) / std)
    torch.testing.assert_close(teacher((pixels - 0.2) / 0.5), (expected[:, [2, 0]],))


def test_a_student_learns_from_the_teacher_alone_and_continues_exactly(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(F, "cross_entropy", lambda x, y, real=F.cross_entropy, **how: real(x, 0 * y, **how))
    teacher = shutil.copytree(finished_run, tmp_path / "teacher")
    settings = [*RESNET, "data.limit=200", "data.image_size=24", "train.epochs=3", "train.batch_size=16"]
    settings += [f"train.teacher={teacher}", "train.teacher_weight=1", "train.optimizer=muon", "train.mixup=0.1"]
    assert nas.train("quickstart", settings, out=tmp_path / "whole")["top1"] > 35
    with pytest.raises(nas.Paused):
        nas.train("quickstart", [*settings, "runtime.pause_after_epochs=1"], out=tmp_path / "paused")
    nas.train("quickstart", settings, out=tmp_path / "paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["train"])
    shutil.rmtree(teacher)
    assert nas.train("quickstart", settings, out=tmp_path / "whole")["top1"] == nas.evaluate(tmp_path / "whole")["top1"]


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("data.split_seed=1", "test images, or on others of their groups, which would flatter the score"),
        ("data.validation_fraction=0.3", "with data.validation_fraction=0.3."),
        ("train.teacher=nowhere", "train.teacher: "),
        ("train.teacher=null", "would be ignored without train.teacher"),
    ],
)
def test_what_would_flatter_or_cannot_teach_is_refused(coloured, setting, advice, cli, tmp_path):
    root = shutil.copytree(coloured[0], tmp_path / "copy")
    settings = [*RESNET, f"data.root={root}", f"train.teacher={coloured[1]}", "train.teacher_weight=0.5", setting]
    assert advice in cli("train", "folder", *settings, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


def test_a_teacher_needs_the_classes_and_a_known_sets_split(coloured, finished_run, tmp_path):
    for teacher, advice in {coloured[1]: "lacks 10 of this data's classes", finished_run: "validation images"}.items():
        with pytest.raises(nas.InputError, match=advice):
            settings = [*RESNET, "data.validation_fraction=0.2", f"train.teacher={teacher}"]
            nas.train("quickstart", settings, out=tmp_path / "run")


def test_what_a_teachers_own_source_has_seen_counts_too(coloured, tmp_path):
    root, first = coloured
    others = make_images(tmp_path / "others", {f"train/{name}": 4 for name in "abc"})
    nas.train("folder", [*RESNET, f"data.root={others}", f"train.teacher={first}"], out=tmp_path / "second")
    assert nas.evaluate(tmp_path / "second", data=root)["images"] == 6  # those that the first held out
    with pytest.raises(nas.InputError, match=f"{first} has trained on"):
        settings = [*RESNET, f"data.root={root}", "data.split_seed=1", f"train.teacher={tmp_path / 'second'}"]
        nas.train("folder", settings, out=tmp_path / "third")


def test_trials_are_scored_only_on_what_their_teacher_has_not_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("nas.training.exposure.FEWEST_HELD_OUT", 5)
    taught, call, scored = [], Teacher.__call__, []
    monkeypatch.setattr(Teacher, "__call__", lambda *given: taught.append(1) or call(*given))
    monkeypatch.setattr(
        "nas.trials.trial.Trial.scores",
        lambda trial, split: scored.append(metrics(trial.folder.path)[-1]["val_images"]) or {"top1": 1.0},
    )
    for name, fraction in {"all": 0, "half": 0.5}.items():
        nas.train("quickstart", [*RESNET, f"data.validation_fraction={fraction}"], out=tmp_path / name)
    nas.search("quickstart", [*TRIALS, f"train.teacher={tmp_path / 'all'}"], out=tmp_path / "first")
    assert (taught, set(scored)) == ([], {20})
    scored.clear()
    nas.search("quickstart", [*TRIALS, f"train.teacher={tmp_path / 'half'}"], out=tmp_path / "second")
    assert len(taught) == 2 * 3 and len(candidates(tmp_path / "second")) == 2
    assert len(set(scored)) == 1 and 5 <= scored[0] <= 15


@pytest.mark.gpu
def test_on_a_card_a_replayed_student_is_the_eager_one(finished_run, tmp_path):
    settings = [*RESNET, "device=cuda", "runtime.deterministic=true", "data.limit=96", f"train.teacher={finished_run}"]
    for name in ("true", "false"):
        nas.train("quickstart", [*settings, f"runtime.cuda_graphs={name}"], out=tmp_path / name)
    assert json.loads((tmp_path / "true" / "environment.json").read_text())["cuda_graphs"]
    assert metrics(tmp_path / "true")[0]["loss"] == pytest.approx(metrics(tmp_path / "false")[0]["loss"], rel=1e-3)
