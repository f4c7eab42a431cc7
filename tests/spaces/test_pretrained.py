"""`model.family=timm:NAME`. A function stands in for the hub, and counts what is asked of it."""

import json
import os
import shutil
import sys

import onnxruntime
import pytest
import timm
import torch
from support import CPU, assert_same_bits, distance, make_images, stored
from torch import nn

import nas
from nas.common.generators import seeded
from nas.engine.hooked import HookWatch
from nas.experiment.planning.sizing import fit_network
from nas.experiment.settings import prepare_config, with_data_facts
from nas.ops.plan import plain_engine
from nas.runtime.ranks import Ranks
from nas.searching.latency.prediction import whole
from nas.spaces.base import Task
from nas.spaces.families import space_of
from nas.spaces.module.building import survey
from nas.spaces.pretrained import models
from nas.store.run_folder import RunFolder
from nas.training.building import build_model
from nas.training.probing import ridge
from nas.training.teacher import unlikeness

NAME = "test_resnet.r160_in1k"  # timm's own tiny model, of 160 pixels
FAMILY = f"model.family=timm:{NAME}"
BRIEF = (FAMILY, "device=cpu", "data.limit=20", "train.epochs=2", "train.batch_size=10")


def published():
    with seeded(5):
        return timm.create_model(NAME).state_dict()


def stand_in_for_the_hub(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "timm.models._builder.load_state_dict_from_hf", lambda name, **_: asked.append(name) or published()
    )
    return asked


@pytest.fixture(autouse=True)
def downloads(request, monkeypatch):
    return None if "real" in request.node.name else stand_in_for_the_hub(monkeypatch)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """At a rate that leaves the weights where they began."""
    folder = tmp_path_factory.mktemp("tuned")
    root = make_images(folder / "images", {"cat": 10, "dog": 10})
    with pytest.MonkeyPatch.context() as monkeypatch:
        assert stand_in_for_the_hub(monkeypatch) == []
        nas.run("folder", [*BRIEF, f"data.root={root}", "train.lr=1e-9"], out=folder / "run")
    return folder / "run", root


def test_it_starts_from_the_published_weights_with_their_own_input(tuned):
    config, own, weights = RunFolder(tuned[0]).config(), timm.get_pretrained_cfg(NAME), stored(tuned[0], "train")
    assert (config.data.image_size, config.data.mean, config.data.std) == ((160, 160), own.mean, own.std)
    assert (config.train.optimizer, config.train.schedule, config.train.lr) == ("muon", "linear", 1e-9)
    assert (config.train.ramp_epochs, config.data.padding, config.data.margin) == (0.2, 10, "reflected")
    for name in ("conv1.0.weight", "layer4.0.conv1.weight"):
        assert distance(weights[f"weights/{name}"], published()[name]) < 1e-5
    assert weights["weights/fc.weight"].shape[0] == 2


@pytest.mark.parametrize(("count", "trained"), [("null", "layer2 layer3 layer4"), (4, "layer4"), (99, "")])
def test_the_first_stages_stay_as_they_were_published(count, trained, tmp_path):
    settings = ["model.resolution=32", f"train.frozen_stages={count}", "train.average_decay=0.5"]
    result = nas.train("quickstart", [*BRIEF, *settings], out=tmp_path)
    network, before = nas.load_model(tmp_path), models.downloaded(NAME, 10, (1, 32, 32)).state_dict()
    moved = {name.partition(".")[0] for name, now in network.named_parameters() if not torch.equal(now, before[name])}
    assert moved == {*trained.split(), "fc"}
    assert "momentum/fc.weight" in stored(tmp_path, "train")
    assert result["parameters"] == sum(each.numel() for each in network.parameters() if each.requires_grad)


def settings_for(name, *settings, recipe="folder"):
    facts = ["data.image_size=224", "data.classes=2", "data.channels=3", "data.mean=[0]", "data.std=[1]"]
    return with_data_facts(prepare_config(recipe, [f"model.family=timm:{name}", *facts, *settings]))


def test_less_is_frozen_for_other_bands_large_stages_or_none():
    names = NAME, "crossvit_9_240.in1k", "poolformer_s12.sail_in1k"
    assert [settings_for(name).train.frozen_stages for name in names] == [2, 1, 0]
    assert settings_for(NAME, "data.channels=5").train.frozen_stages == 0
    assert settings_for(NAME, "data.channels=5", "train.frozen_stages=1").train.frozen_stages == 1
    config = settings_for(names[-1], "train.frozen_stages=1")
    with torch.device("meta"), pytest.raises(nas.InputError, match="what the stages"):
        space_of(config).frozen(space_of(config).network(None), config.train)


@pytest.mark.parametrize("name", ["test_vit.r160_in1k", "mobilevit_xxs.cvnets_in1k", "levit_128s.fb_dist_in1k"])
def test_a_model_of_linear_layers_is_fine_tuned_gently(name):
    settings = settings_for(name).train
    assert (settings.optimizer, settings.lr, settings.momentum) == ("adamw", 1e-4, 0.9)


def test_neither_muons_rate_nor_a_recipes_padding_stays_where_it_does_not_fit():
    config = settings_for(NAME, "train.optimizer=adamw", recipe="quickstart")
    assert (config.train.lr, config.train.momentum, config.data.padding) == (1e-3, 0.9, 14)
    assert (config.train.weight_decay, settings_for(NAME, "train.optimizer=sgd").train.weight_decay) == (0.05, 1e-4)


def test_a_plan_takes_the_fine_tuning_of_the_run_that_it_starts_from(tuned, monkeypatch):
    monkeypatch.setattr("nas.workflows.planning._estimates", lambda session, *_: session.config.flat())
    planned = nas.plan("folder", [f"data.root={tuned[1]}", f"train.init_from={tuned[0]}", "train.frozen_stages=1"])
    assert (planned["train.epochs"], planned["train.lr"], planned["data.margin"]) == (10, 0.02, "reflected")


def test_the_first_classifier_is_a_ridge_regression_on_the_features(tuned):
    features, targets = torch.randn(2, 7, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    weight, bias = (part.requires_grad_() for part in ridge(features, targets))
    penalty = features.var(0, correction=0).mean() * len(features)
    loss = (features @ weight.T + bias - targets).square().sum() + penalty * weight.square().sum()
    assert max(gradient.abs().max() for gradient in torch.autograd.grad(loss, (weight, bias))) < 1e-9
    assert RunFolder(tuned[0]).metrics()[-1]["test_loss"] < 0.3  # although no step has moved a weight


@pytest.mark.parametrize("student", ["16px,nor_conv_3x3-w8-d1,sep_conv_3x3-w8-d2", "darts_v2"])
def test_a_student_imitates_its_last_stage_but_one_and_continues_exactly(student, tuned, monkeypatch, tmp_path):
    found = []

    def watched(ours, theirs):
        found.append((theirs.shape[1:], (loss := unlikeness(ours, theirs)).item()))
        return loss

    monkeypatch.setattr("nas.training.teacher.unlikeness", watched)
    settings = [
        *BRIEF[1:],
        f"data.root={tuned[1]}",
        f"train.teacher={tuned[0]}",
        "train.epochs=6",
        "train.batch_size=20",
    ]
    recipe, sizes = ("auto", ["time_limit_minutes=null"]) if "px" in student else ("folder", ["model.cells=3"])
    nas.train(recipe, [*settings, *sizes], genotype=student, out=tmp_path / "whole")
    (_, first), *_, (shape, last) = found[-6:]
    nas.train(recipe, [*settings, *sizes, "train.teacher_features=1e-9"], genotype=student, out=tmp_path / "little")
    assert shape == (192, 10, 10) and last < min(first, found[-1][1])
    with pytest.raises(nas.Paused):
        nas.train(
            recipe, [*settings, *sizes, "runtime.pause_after_epochs=5"], genotype=student, out=tmp_path / "paused"
        )
    nas.train(recipe, [*settings, *sizes], genotype=student, out=tmp_path / "paused")
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["train"])


def test_a_swins_features_have_their_channels_first():
    config = settings_for("swin_tiny_patch4_window7_224.ms_in1k", "data.image_size=64", "train.teacher=any")
    model = build_model(space_of(config), None, config.train, 0, CPU)
    images = torch.zeros(2, config.data.channels, 64, 64)
    features = model.outputs(lambda x, _: model.network(x), plain_engine, images, None).features
    assert (features[0].shape, features[-1].shape) == ((2, 96, 16, 16), (2, 768, 2, 2))


def test_a_stored_run_is_used_without_the_hub(tuned, downloads, tmp_path):
    run, root = tuned
    result, theirs = json.loads((run / "result.json").read_text()), timm.create_model(NAME, num_classes=2).eval()
    assert nas.evaluate(run)["top1"] == result["top1"]
    assert len(nas.predict(run, root / "cat")) == 10
    theirs.load_state_dict(nas.load_model(run).state_dict())
    assert nas.cost(run)["parameters"] == result["parameters"] == sum(map(torch.numel, theirs.parameters()))
    nas.build_network(run)
    nas.train("folder", [*BRIEF[1:], f"data.root={root}", f"train.init_from={run}"], out=tmp_path / "further")
    assert RunFolder(tmp_path / "further").config().train.lr == 0.02  # and not the recipe's
    assert downloads == []


@pytest.mark.slow
def test_an_ablation_fine_tunes_as_a_run_does(tuned, tmp_path):
    settings = [*BRIEF, "train.epochs=1", "data.image_size=32", "study.searches=1", "study.baseline=false"]
    nas.study("quickstart", [*settings, "study.vary.train=[{}, {lr: 0.005}]"], out=(out := tmp_path / "study"))
    study = nas.study("quickstart", ["study.searches=2"], out=out)
    nas.run("quickstart", [*settings, "seed=1"], out=tmp_path / "alone")
    rates = [nas.load_config(tmp_path / "alone").train.lr, 0.005]
    assert [row["settings"] for row in study["table"]] == [{"train.lr": rate} for rate in rates]
    assert_same_bits(tmp_path / "alone", out / "trials/combination1-1", ["train"])

    further = [*settings[1:], f"train.init_from={tuned[0]}", "study.vary.train.lr=[0.005]"]
    nas.study("quickstart", further, out=tmp_path / "further")
    trained = nas.load_config(tmp_path / "further/trials/combination1-0").train
    assert (trained.optimizer, trained.lr, trained.epochs) == ("muon", 0.005, 1)


def test_it_continues_exactly_and_without_the_hub(downloads, tmp_path, cli):
    settings = [*BRIEF, "model.resolution=40"]
    nas.run("quickstart", settings, out=tmp_path / "whole")
    with pytest.raises(nas.Paused):
        nas.run("quickstart", [*settings, "runtime.pause_after_epochs=1"], out=tmp_path / "paused")
    assert set(downloads) == {f"timm/{NAME}"}
    downloads.clear()
    assert "data.margin" not in cli("run", "quickstart", *settings, "--out", tmp_path / "paused").err
    assert_same_bits(tmp_path / "whole", tmp_path / "paused", ["train"])
    data = RunFolder(tmp_path / "paused").config().data
    assert (data.image_size, data.mean, downloads) == ((28, 28), pytest.approx([0.5]), [])


@pytest.mark.slow
def test_an_export_resizes_as_the_network_does(tmp_path):
    run = nas.train("quickstart", [*BRIEF, "model.resolution=40"], out=tmp_path)["run"]
    theirs, images = timm.create_model(NAME, num_classes=10, in_chans=1).eval(), torch.randn(3, 1, 28, 28)
    theirs.load_state_dict(nas.load_model(run).state_dict())
    expected = theirs(torch.nn.functional.interpolate(images, 40, mode="bilinear"))
    (logits,) = onnxruntime.InferenceSession(nas.export(run)).run(None, {"images": images.numpy()})
    assert distance(logits, expected) < 1e-5
    assert distance(torch.export.load(nas.export(run, "pt2")).module()(images), expected) < 1e-5


@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18.a1_in1k", "local-dir:.", "hf_hub:a", "../x", ""])
def test_a_runs_config_cannot_name_another_source(name, tuned, cli, monkeypatch, tmp_path):
    folder = RunFolder(shutil.copytree(tuned[0], tmp_path / "run"))
    folder.write_config(folder.config().updated({"model.family": f"timm:{name}"}), has_genotype=False)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("timm was given the name"))
    for command in (["evaluate"], ["export"], ["cost"], ["predict"], ["train"]):
        more = {"predict": [tuned[1]], "train": ["--out", tmp_path / "new"]}.get(command[0], [])
        assert "timm's own list" in cli(*command, folder.path, *more, status=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "model.family=timm:resnet18.a1_in1"], "Did you mean 'resnet18.a1_in1k'?"),
        (["search", FAMILY], "nothing to search"),
        (["train", FAMILY, "--genotype", "darts_v2"], "takes no genotype"),
        (["train", FAMILY, "model.depth=50"], "model.depth would be ignored"),
        (["run", FAMILY, "search.max_macs=1e6"], "search.max_macs would be ignored"),
        (["run", "model.resolution=64"], "model.resolution would be ignored"),
        (["run", "train.frozen_stages=1"], "train.frozen_stages would be ignored"),
        (["train", FAMILY, "train.min_lr=0.03"], "Lower min_lr"),
        (["train", "model.family=timm:test_vit.r160_in1k", "data.image_size=4", "data.limit=20"], "cannot take images"),
    ],
)
def test_what_is_refused(words, message, cli, downloads, tmp_path):
    assert message in cli(words[0], "quickstart", *words[1:], "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists() and not downloads


def test_without_the_hub_or_timm_the_message_has_the_mend(cli, monkeypatch, tmp_path):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", unreachable)
    assert "HF_HUB_OFFLINE" in cli("train", "quickstart", *BRIEF, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()
    monkeypatch.setitem(sys.modules, "timm", None)
    models.description.cache_clear()
    assert "pip install timm" in cli("cost", "quickstart", FAMILY, status=2).err


def test_costs_are_the_published_ones_and_a_written_size_is_obeyed(downloads):
    def cost(*settings):
        return nas.cost("resnet_imagenet", ["model.family=timm:resnet18.a1_in1k", *settings])

    assert (
        cost() == nas.cost("resnet_imagenet", ["model.depth=18"]) == {"parameters": 11_689_512, "macs": 1_814_073_344}
    )
    assert cost("data.image_size=64") == cost("model.resolution=64") != cost()
    assert downloads == []


def test_a_timing_at_one_resolution_does_not_stand_for_another():
    configs = (prepare_config("cifar10_cpu", [FAMILY, f"model.resolution={side}"]) for side in (64, 96))
    assert len({whole(space_of(with_data_facts(config)), None).name for config in configs}) == 2


def space_for(*settings):
    return space_of(with_data_facts(prepare_config("quickstart", settings)))


def test_resizing_does_not_keep_a_graph_from_being_replayed():
    network = space_for(FAMILY, "model.resolution=40").network(None)
    assert not HookWatch(network.modules()).finds_any()
    network.register_forward_pre_hook(print)
    assert HookWatch(network.modules()).finds_any()


@pytest.mark.parametrize("is_wrong", [True, False])
def test_a_padded_average_avoids_the_layout_in_which_a_card_gets_its_gradient_wrong(is_wrong, monkeypatch):
    def own(padding):
        layers = [nn.Conv2d(1, 2, 1), nn.AvgPool2d(3, 3, padding), nn.AdaptiveMaxPool2d(1), nn.Flatten()]
        return survey("own", lambda *_: nn.Sequential(*layers), Task((1, 8, 8), 2)).takes_channels_last

    spaces = [space_for(FAMILY), space_for("model.family=timm:poolformer_s12.sail_in1k")]
    monkeypatch.setattr("nas.layers.blocks._CHANNELS_LAST_POOL_IS_WRONG", is_wrong)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [space.channels_last for space in spaces] == [own(0), own(1)] == [True, not is_wrong]


def test_a_named_network_for_ones_own_loop_is_pretrained():
    network = nas.build_network("cifar10_cpu", [FAMILY])
    assert torch.equal(network.conv1[0].weight, published()["conv1.0.weight"])


@pytest.mark.parametrize(("seconds", "side"), [(1, 64), (1000, 96), (2000, 128), (1e6, 160)])
def test_a_time_limit_takes_the_sharpest_images_that_get_enough_steps(seconds, side):
    config = with_data_facts(prepare_config("cifar10_cpu", [FAMILY, "time_limit_minutes=5"]))
    assert config.data.image_size == (32, 32)

    def step_of(sized, _):
        return (sized.model.resolution / 64) ** 2 * 2

    assert fit_network(config, 50_000, seconds, step_of, Ranks()) == {"model.resolution": side}
    written = prepare_config("cifar10_cpu", [FAMILY, "time_limit_minutes=5", "data.image_size=48"])
    assert fit_network(with_data_facts(written), 50_000, seconds, step_of, Ranks()) == {}


@pytest.mark.slow
def test_a_run_within_a_time_limit_stores_its_resolution(tmp_path):
    result = nas.run("auto", [*BRIEF, "data.name=fashion_mnist", "time_limit_minutes=60"], out=tmp_path)
    assert result["chosen"]["model.resolution"] == RunFolder(tmp_path).config().model.resolution == 160
    assert nas.evaluate(tmp_path)["top1"] == result["top1"]


@pytest.mark.slow
def test_the_real_resnet_learns_from_few_images(tmp_path):
    settings = ["model.family=timm:resnet18.a1_in1k", "data.limit=200", "model.resolution=64", "train.epochs=5"]
    try:
        result = nas.train("quickstart", settings, out=tmp_path)
    except nas.InputError as error:
        assert "Cannot get the weights" in str(error) and not os.environ.get("CI")
        pytest.skip("the hub cannot be reached")
    assert result["top1"] > 60
