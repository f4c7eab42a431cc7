"""`study.vary`: an ablation in one command."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import ttest_ind
from support import ROOT, TINY, assert_same_bits, make_images, metrics

import nas
from nas.experiment import pipeline
from nas.experiment.combinations import Combinations
from nas.store.run_folder import RunFolder

BRIEF = (*TINY, "search.epochs=1", "train.epochs=1", "study.searches=1")
TRAINING = (*BRIEF, "study.vary.model.genotype=[darts_v2]")


def rows(study):
    return {tuple(row["settings"].values()): row for row in study["table"]}


def test_the_circular_ablation_runs_on_real_images(tmp_path, cli):
    file = ROOT / "examples" / "circular_ablation.yaml"
    small = [*BRIEF, "data.name=fashion_mnist", "data.limit=20", "data.image_size=12", "train.auxiliary_weight=0"]
    printed = cli("study", file, *small, "--out", tmp_path / "study").out
    groups = json.loads((tmp_path / "study/study.json").read_text())["groups"]
    configs = [nas.load_config(tmp_path / "study" / group["trials"][0]["run"]).search for group in groups]
    expected = [(4, "darts"), (4, "circle"), (1, "darts"), (1, "circle")]
    assert [(search.channel_divisor, search.space) for search in configs] == expected
    assert all(word in printed for word in ("search.space", "search.channel_divisor", "MACs", "search (s)"))

    (sheet,) = nas.report(tmp_path / "study", out=tmp_path / "table.csv")
    lines = list(csv.DictReader(sheet.read_text().splitlines()))
    assert [(int(line["search.channel_divisor"]), line["search.space"]) for line in lines] == expected


def test_the_ablation_has_the_settings_of_the_papers_recipes():
    file = ROOT / "examples" / "circular_ablation.yaml"
    pc_darts, darts = nas.load_config(file).study.vary["search"]
    for method, recipe in ((pc_darts, "pc_darts_circle_cifar10"), (darts, "darts_circle_cifar10")):
        assert nas.load_config(file, {"search": method | {"space": "circle"}}).search == nas.load_config(recipe).search


def test_values_keys_and_seeds_are_added_to_the_runs_that_there_are(tmp_path):
    out, brief = tmp_path / "study", [*BRIEF, "data.limit=70"]
    nas.study("quickstart", [*brief, "study.vary.train.lr=[0.05]"], out=out)
    first = out / "trials/combination1-0/checkpoints/train.safetensors"
    written = first.stat().st_mtime_ns
    more = [*brief, "study.searches=2", "study.vary={train.lr: [0.2, 5e-2], search.order: [1]}"]
    study = nas.study("quickstart", more, out=out)
    assert first.stat().st_mtime_ns == written

    scores = [[metrics(out / f"trials/combination{n}-{seed}")[-1]["test_top1"] for seed in (0, 1)] for n in (2, 1)]
    for row, own in zip((rows(study)[0.2,], rows(study)[0.05,]), scores, strict=True):
        assert (row["seeds"], row["top1"], row["top1_std"]) == (
            [0, 1],
            np.mean(own),
            pytest.approx(np.std(own, ddof=1)),
        )
        assert row["search_seconds"] > 0
    assert rows(study)[0.05,]["p_value"] == pytest.approx(ttest_ind(*scores, equal_var=False).pvalue)
    nas.run("quickstart", [*brief, "train.lr=0.2", "seed=1"], out=tmp_path / "alone")
    assert_same_bits(tmp_path / "alone", out / "trials/combination2-1")

    assert nas.study(out / "config.yaml", out=out) == nas.study("quickstart", out=out) == study
    refused = {"train.batch_size=4": "was 8", "study.vary={}": "with study.vary"}
    refused |= {
        "time_limit_minutes=5": "has time_limit_minutes=None",
        "train.test_every=null": "has train.test_every=1",
    }
    for change, words in refused.items():
        with pytest.raises(nas.InputError, match=words):
            nas.study("quickstart", [*more, change], out=out)


def test_the_data_and_the_family_can_vary(tmp_path):
    vary = "study.vary={data.image_size: [8, 12], model: [{genotype: darts_v2}, {family: resnet_cifar, depth: 8}]}"
    study = nas.study("quickstart", [*BRIEF, "data.limit=20", vary], out=tmp_path)
    configs = [nas.load_config(tmp_path / group["trials"][0]["run"]) for group in study["groups"]]
    expected = [((side, side), family) for side in (8, 12) for family in ("cells", "resnet_cifar")]
    assert [(config.data.image_size, config.model.family) for config in configs] == expected
    assert not list(tmp_path.glob("trials/*/checkpoints/search.*"))


def test_a_given_genotype_is_trained_without_a_search_and_can_be_kept_from_the_test_split(tmp_path):
    held_out = ["train.test_every=null", "data.validation_fraction=0.25", "study.baseline=true"]
    study = nas.study(
        "quickstart", [*BRIEF, *held_out, "study.vary.train.lr=[0.1, 1e30]"], genotypes="nasnet", out=tmp_path
    )
    run = tmp_path / "trials/combination1-0"
    (line,) = metrics(run)
    assert (line["stage"], "test_top1" in line, nas.load_genotype(run)) == ("train", False, nas.load_genotype("nasnet"))
    sound, wild, resnet = study["table"]
    assert (sound["val_top1"], wild["diverged"]) == (line["val_top1"], 1)
    assert (resnet["settings"]["model.family"], resnet["score"]) == ("resnet_baseline", "val_top1")


@pytest.mark.slow
def test_runs_that_start_from_a_supernet_keep_their_seeds_and_their_genotype(tmp_path):
    small = [*BRIEF, "data.limit=20", "data.image_size=8", "search.channel_divisor=1", "search.target_channels=4"]
    small += ["search.space=[sep_conv_3x3, max_pool_3x3]", "search.nodes=1"]
    nas.run("quickstart", small, out=(source := tmp_path / "source"))
    small += [f"study.vary.train.lr=[{nas.load_config(source).train.lr}]"]
    nas.study("quickstart", [*small, "study.searches=2", f"search.init_from={source}"], out=tmp_path / "searches")
    assert [nas.load_config(tmp_path / f"searches/trials/combination1-{seed}").seed for seed in (0, 1)] == [0, 1]
    header = nas.report([source, tmp_path / "searches"], out=tmp_path / "table.md")[0].read_text().splitlines()[0]
    assert [word for word in header.split() if "." in word] == ["search.init_from"]

    cell = [("max_pool_3x3", 0), ("max_pool_3x3", 1)]
    pools = nas.load_genotype(f"Genotype(normal={cell}, normal_concat=[2], reduce={cell}, reduce_concat=[2])")
    assert pools != nas.load_genotype(source)
    pools.save(file := tmp_path / "pools.json")
    heir = [f"train.init_from={source}/checkpoints/search.safetensors", f"model.genotype={file}"]
    nas.study("quickstart", [*small, *heir], out=tmp_path / "heirs")
    assert nas.load_genotype(tmp_path / "heirs/trials/combination1-0") == pools


def test_each_run_has_a_clock_of_its_own(tmp_path, cli, monkeypatch):
    starts, clocked_in = [], pipeline.clocked_in
    monkeypatch.setattr(pipeline, "clocked_in", lambda *given: starts.append(given[2]) or clocked_in(*given))
    cli("study", "quickstart", *TRAINING, "study.searches=2", "--out", tmp_path)
    assert starts[0] < starts[1]


def test_a_varied_time_limit_chooses_what_is_left_open(tmp_path):
    config = nas.load_config("quickstart", ["search.epochs=1", "study.vary.time_limit_minutes=[null, 2]"])
    without, limited = (each.config for each in Combinations(config, RunFolder(tmp_path), None, []).asked)
    assert not without.time_limit_minutes
    assert limited.open_keys == nas.load_config("quickstart", ["search.epochs=1", "time_limit_minutes=2"]).open_keys


def test_a_key_that_one_combination_reads_is_not_refused(tmp_path):
    settings = [*BRIEF, "train.milestones=[0.5]", "runtime.pause_after_epochs=1"]
    with pytest.raises(nas.Paused):
        nas.study("quickstart", [*settings, "study.vary.train.schedule=[cosine, step]"], out=tmp_path)
    assert nas.load_config(tmp_path / "trials/combination2-0").train.schedule == "step"


def test_new_values_are_refused_once_the_images_have_changed(tmp_path):
    make_images(tmp_path / "data", {"a": 10, "b": 10})
    settings = [
        *TRAINING,
        "data.name=folder",
        f"data.root={tmp_path / 'data'}",
        "data.flip=false",
        "train.batch_size=4",
    ]
    nas.study("quickstart", settings, out=tmp_path / "study")
    make_images(tmp_path / "data", {"a": 10, "b": 10, "c": 10})
    with pytest.raises(nas.InputError, match="data has changed"):
        nas.study("quickstart", [*settings, "study.vary.train.lr=[0.2]"], out=tmp_path / "study")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["study.vary.train.lrr=[1]"], "Did you mean 'train.lr'"),
        (["study.vary.train.lr=[0.1, -1]"], "train.lr is -1"),
        (["study.vary.train.lr=[0.1, 1e-1]"], "twice"),
        (["study.vary.train.lr=[]"], "one value or more"),
        (["study.vary.train.lr=0.1"], "needs a list"),
        (["study.vary=[train.lr]"], "should map keys"),
        (["study.vary.seed=[0, 1]"], "study.searches"),
        (["study.vary.plugins=[[os]]"], "one for the whole study"),
        ([f"study.vary.{key}={[*range(1, 40)]}" for key in ("train.lr", "search.lr")], "over 1,000 combinations"),
        (["study.vary.search.space=[darts, nonsense]"], "For search.space=nonsense"),
        (["study.vary.search.probe=[0.01, 0.02]"], "would be ignored without search.order=2"),
        (["study.vary.train.lr=[0.1]", "study.seeds=5"], "study.searches counts"),
        (["study.vary.train.lr=[0.1]", "train.test_every=null"], "nothing would be scored"),
        (["study.vary.search.max_macs=[1e9, 10]"], "For search.max_macs=10,"),
    ],
)
def test_a_mistake_in_any_combination_is_refused_before_one_trains(settings, words, tmp_path, cli):
    assert words in cli("study", "quickstart", *BRIEF, *settings, "--out", tmp_path, status=2).err
    assert not RunFolder(tmp_path).stages_begun()


def test_the_command_line_replaces_one_keys_values():
    config = nas.load_config(ROOT / "examples" / "circular_ablation.yaml", ["study.vary.search.space=[full]"])
    assert (len(config.study.vary["search"]), config.study.vary["search.space"]) == (2, ("full",))
    assert nas.load_config({"study": {"vary": {"train": {"lr": [1, 2]}}}}).study.vary == {"train.lr": (1, 2)}
