"""What a retraining must get right unasked: BN's statistics, the classifier that it starts from, and its logs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import NAS, TINY, assert_same_bits, distance, make_images, metrics, run_process, stored
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import nas
from nas.errors import Paused
from nas.runtime.stopping import Stopper
from nas.training import stage
from nas.training.norms import settle

SHORT = [*TINY, "model.genotype=darts_v2", "data.image_size=8", "data.limit=24"]


def test_a_tiny_set_scores_as_it_trained(tmp_path):
    """An epoch is one step, so the running statistics never catch up."""
    places = np.random.RandomState(0)
    for split, count in {"train": 5, "test": 10}.items():
        for colour in ("blue", "green", "red"):
            (folder := tmp_path / "data" / split / colour).mkdir(parents=True)
            for number, (x, y) in enumerate(places.randint(2, 11, (count, 2)).tolist()):
                ImageDraw.Draw(image := Image.new("RGB", (24, 24), (230,) * 3)).rectangle(
                    [x, y, x + 11, y + 11], colour
                )
                image.save(folder / f"{number}.png")
    settings = [f"data.root={tmp_path / 'data'}", "model.cells=3", "model.channels=8", "train.batch_size=16"]
    settings += ["train.epochs=5", "train.test_every=0", "device=cpu", "data.flip=true"]
    settled = nas.train("folder", settings, genotype="darts_v2", out=tmp_path / "settled")
    lagging = nas.train("folder", [*settings, "train.settle_bn=false"], genotype="darts_v2", out=tmp_path / "lagging")
    assert settled["top1"] == nas.evaluate(tmp_path / "settled")["top1"] == 100
    assert lagging["top1"] < 80
    both = stored(tmp_path / "settled", "train"), stored(tmp_path / "lagging", "train")
    changed = {name for name, own in both[0].items() if not torch.equal(own, both[1][name])}
    assert {name.rpartition(".")[2] for name in changed} == {"running_mean", "running_var"}


def test_settling_takes_the_mean_over_images_and_spares_what_is_frozen():
    network = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Dropout(), nn.BatchNorm1d(3, momentum=0.3)).double()
    batches = [5 + 2 * torch.randn(size, 3, dtype=torch.float64) for size in (12, 4)]
    settle(network, batches, network)
    torch.testing.assert_close(network[2].running_mean, torch.cat(batches).mean(0), rtol=1e-4, atol=0)
    torch.testing.assert_close(
        network[2].running_var, (3 * batches[0].var(0) + batches[1].var(0)) / 4, rtol=1e-4, atol=0
    )
    assert (network[0].running_mean.any(), network[2].momentum, network[2].num_batches_tracked) == (False, 0.3, 0)


@pytest.mark.parametrize("decay", [0, 0.9])
def test_a_stop_while_settling_continues_to_the_same_bits(decay, tmp_path, monkeypatch):
    settings = [*SHORT, f"train.average_decay={decay}", "train.epochs=3"]
    nas.train("quickstart", settings, out=tmp_path / "whole")

    def stopping(network, batches, forward):
        settle(
            network, batches, lambda images: monkeypatch.setattr(Stopper, "_reason", lambda _: 15) or forward(images)
        )

    monkeypatch.setattr(stage, "settle", stopping)
    with pytest.raises(Paused, match="step 9 of 9"):
        nas.train("quickstart", settings, out=tmp_path / "stopped")
    monkeypatch.undo()
    nas.train("quickstart", settings, out=tmp_path / "stopped")
    assert_same_bits(tmp_path / "whole", tmp_path / "stopped", ["train"])


def test_an_average_gets_the_statistics_of_its_own_weights(tmp_path):
    """The stem's BN sees the same 24 images in every batch."""
    root = make_images(tmp_path / "images", {"train/a": 12, "train/b": 12, "test/a": 1, "test/b": 1}, (8, 8))
    settings = [f"data.root={root}", "train.batch_size=24", "data.padding=0", "data.flip=false", "train.epochs=6"]
    nas.train("folder", [*SHORT, *settings, "train.average_decay=0.9", "train.cutout=0"], out=tmp_path / "run")
    data, (convolution, norm) = nas.load_config(tmp_path / "run").data, nas.load_model(tmp_path / "run").stem.first
    pixels = np.stack([np.asarray(Image.open(path)) for path in root.glob("train/*/*")]) / 255
    outputs = convolution(torch.tensor((pixels - data.mean) / data.std).permute(0, 3, 1, 2).float())
    assert distance(norm.running_var, outputs.var(dim=(0, 2, 3))) < 1e-4


def fine_tuned(source, out, *changes, **options):
    still = [f"train.init_from={source}", "train.lr=1e-12", "train.epochs=1", "device=cpu"]
    return nas.train("quickstart", [*still, *changes], out=out, **options)


def test_fine_tuning_on_the_same_classes_keeps_the_classifier(finished_run, tmp_path):
    before = json.loads((finished_run / "result.json").read_text())["top1"]
    assert before > 25
    assert fine_tuned(finished_run, tmp_path, "data.limit=300")["top1"] == pytest.approx(before, abs=6)
    torch.testing.assert_close(*(nas.load_model(run).classifier.weight for run in (finished_run, tmp_path)))


def test_the_classifier_follows_its_classes_into_another_order_and_not_to_other_names(finished_run, tmp_path, caplog):
    caplog.set_level("INFO", "nas")
    source = shutil.copytree(finished_run, tmp_path / "source")
    facts, old = json.loads((source / "data.json").read_text()), nas.load_model(source).classifier
    names, order = facts["classes"], [3, 1, 2, 9, 4, 5, 6, 7, 8, 0]
    (source / "data.json").write_text(json.dumps(facts | {"classes": [names[place] for place in order]}))
    fine_tuned(source, tmp_path / "reordered", "data.limit=20")
    new = nas.load_model(tmp_path / "reordered").classifier
    torch.testing.assert_close((new.weight[order], new.bias[order]), (old.weight, old.bias))

    (source / "data.json").write_text(json.dumps(facts | {"classes": ["Hat", *names[1:]]}))
    fine_tuned(source, tmp_path / "others", "data.limit=20")
    assert distance(nas.load_model(tmp_path / "others").classifier.weight, old.weight) > 0.5
    assert caplog.text.count("The classifier starts afresh") == 1


@pytest.mark.parametrize("setting", ["model.cells=5", "model.channels=4", "model.genotype=darts_v1"])
def test_fine_tuning_refuses_another_network(setting, finished_run, cli, tmp_path):
    said = cli("train", "quickstart", f"train.init_from={finished_run}", setting, "--out", tmp_path, status=2).err
    assert setting.partition("=")[0] in said
    assert not (tmp_path / "config.yaml").exists()


@pytest.mark.parametrize("fault", ["a full disk", "a file in its place"])
def test_a_run_outlives_a_failed_write_of_tensorboards_file(fault, cli, tmp_path, monkeypatch):
    run, writes, opened = tmp_path / "run", [], Path.open

    def filling_up(path, mode="r", *others, **options):
        if "tfevents" in path.name and path.parent.name == "train" and (writes.append(path) or len(writes) > 1):
            return opened(Path("/dev/full"), mode)
        return opened(path, mode, *others, **options)

    if fault == "a full disk":
        if not Path("/dev/full").exists():
            pytest.skip("no /dev/full")
        monkeypatch.setattr(Path, "open", filling_up)
    else:
        (run / "tensorboard").mkdir(parents=True)
        (run / "tensorboard" / "train").touch()
    said = cli("train", "quickstart", *SHORT, "train.epochs=3", "--out", run).err
    assert said.count(f"Cannot write to {run / 'tensorboard' / 'train'}") == said.count("Free some space") == 1
    assert len(metrics(run)) == 3
    if fault == "a full disk":
        curve = EventAccumulator(str(run / "tensorboard" / "train")).Reload().Scalars("train/loss")
        assert [point.value for point in curve] == [pytest.approx(metrics(run)[0]["loss"])]


def test_tensorboard_forgets_what_came_after_the_checkpoint_that_a_run_continues_from(cli, tmp_path):
    command = ["train", "quickstart", *SHORT, "train.epochs=3", "--out", tmp_path / "run"]
    cli(*command, "runtime.pause_after_epochs=1")
    early = shutil.copytree(tmp_path / "run" / "checkpoints", tmp_path / "early")
    cli(*command, "runtime.pause_after_epochs=1")
    shutil.copytree(early, tmp_path / "run" / "checkpoints", dirs_exist_ok=True)
    cli(*command)
    curve = EventAccumulator(str(tmp_path / "run" / "tensorboard" / "train")).Reload().Scalars("train/loss")
    assert [point.step for point in curve] == [0, 1, 2]


@pytest.mark.slow
def test_synchronised_bn_on_two_cpus_equals_one_with_the_whole_batch(tmp_path):
    settings = [*SHORT, "train.lr=1e-3", "train.settle_bn=false", "train.drop_path=0"]
    run_process(
        *NAS, "train", "quickstart", *settings, "runtime.ranks=2", "train.sync_bn=true", "--out", tmp_path / "two"
    )
    nas.train("quickstart", settings, out=tmp_path / "one")
    two, one = (stored(tmp_path / name, "train") for name in ("two", "one"))
    for kind in ("momentum/", "running_mean", "running_var"):
        pair = (torch.cat([own[name].flatten() for name in one if kind in name]) for own in (two, one))
        assert distance(*pair) < 0.01
