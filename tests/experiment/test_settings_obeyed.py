"""What a user asks of a search, a study or a report is done, or refused."""

import csv
import json
import shutil
from statistics import fmean

import pydantic
import pytest
import user_networks  # noqa: F401
from support import TINY, TINY_RESNET, candidates, for_family, for_strategy, make_images, metrics, resolved, stored

import nas
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Outcome
from nas.trials.trial import Trial

BRIEF = (*TINY, "search.epochs=1", "train.epochs=1")
REGISTER = {
    nas.Hook: lambda kind: nas.train("quickstart", BRIEF, genotype="darts_v2", hooks=kind(), out="/dev/null/never"),
    nas.Method: lambda kind: nas.register_method("mine")(kind),
    nas.Strategy: lambda kind: nas.register_strategy("mine")(kind),
}


@pytest.mark.parametrize(
    ("base", "members", "nearest"),
    [
        (nas.Method, ["penality"], "penalty"),
        (nas.Method, ["penalty", "score"], "scores"),
        (nas.Method, ["review", "mix_weights"], "mix"),
        (nas.Method, ["regularise"], "review"),
        (nas.Hook, ["on_start", "on_epoch_end"], "on_epoch"),
        (nas.Hook, ["on_epoch", "on_start", "on_finish"], "on_result"),
        (nas.Hook, ["onResult"], "on_result"),
        (nas.Strategy, ["proposal"], "propose"),
        (nas.Strategy, ["propose", "default_proxy"], "default_proxies"),
    ],
)
def test_a_misspelt_override_is_refused_with_the_nearest_name(base, members, nearest):
    kind = type("Mine", (base,), {"__module__": __name__} | {name: lambda *_: None for name in members})
    with pytest.raises(nas.InputError, match=rf"Mine\.{members[-1]} would never be used. Did you mean '{nearest}'"):
        REGISTER[base](kind)


def test_helpers_and_validators_are_no_misspellings():
    @nas.register_method("mine")
    class Mine(nas.Method):
        weight: float = 1

        @pydantic.model_validator(mode="after")
        def check_weight(self):
            return self

        def score(self, alpha):
            return alpha.sum()

        def describe(self):
            return "mine"

        def penalty(self, alpha, progress):
            return self.score(alpha)

    assert SearchSpace(space_of(resolved("quickstart", "search.methods=[mine]"))).method(Mine)


def searched_table(column, tmp_path, *settings):
    (tmp_path / "table.csv").write_text(f"arch,{column}\n00000000,0.7\n11111111,0.3\n22222222,1.9\n")
    settings = ["search.strategy=random", "search.trials=3", f"search.table={tmp_path / 'table.csv'}", *settings]
    return nas.load_genotype(nas.search("macro_cifar10", settings, out=tmp_path / "run")["run"]).text


@pytest.mark.parametrize("column", ["valid_loss", "Top-1 Error", "err1", "valErr", "logloss", "val_ce", "MSE"])
def test_a_column_of_losses_is_minimised(column, tmp_path):
    assert searched_table(column, tmp_path) == "11111111"


@pytest.mark.parametrize("column", ["acc", "cifar10_valid_12ep", "dice", "accuracy_at_size_32"])
def test_any_other_column_is_maximised(column, tmp_path):
    assert searched_table(column, tmp_path) == "22222222"


@pytest.mark.parametrize("column", ["accuracy_loss", "latency_ms", "rank"])
def test_a_doubtful_column_is_asked_about(column, tmp_path):
    with pytest.raises(nas.InputError, match=r"Set search\.table_better"):
        searched_table(column, tmp_path)
    assert searched_table(column, tmp_path, "search.table_better=lower") == "11111111"


def test_a_table_judges_by_a_column_that_the_user_chose_and_the_report_has_its_scores(tmp_path, cli):
    (tmp_path / "table.csv").write_text("arch,loss,test\n00000000,0.7,80\n11111111,0.3,90\n22222222,1.9,70\n")
    command = ["study", "macro_cifar10", f"search.table={tmp_path / 'table.csv'}", "search.table_column=loss"]
    command += ["search.strategy=random", "search.trials=3", "--out", tmp_path / "study"]
    assert "Set study.table_column" in cli(*command, status=2).err
    cli(*command, "study.table_column=test")
    assert table_of(tmp_path / "study", tmp_path)["study: random"]["table_score"] == "90.0"


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("search", ["search.proxies=nwot", "search.strategy=evolution"]),
        ("search", ["search.epochs=9", "search.strategy=guided"]),
        ("run", ["search.channel_divisor=2", "search.strategy=random"]),
        ("study", ["search.arch_lr=0.1", "study.strategies=[random, evolution]"]),
        ("search", ["search.latency_table=phone.json"]),
        ("search", ["search.table_better=lower"]),
        ("run", ["train.from_trial=true", "search.trials=0"]),
        ("study", ["runtime.ranks=2"]),
        ("study", ["train.baseline=true", "study.baseline=false"]),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(command, settings, tmp_path, cli):
    said = cli(command, "quickstart", *settings, "--out", tmp_path, status=2).err
    assert f"{settings[0].partition('=')[0]} would be ignored" in said


def test_a_rate_changes_only_the_rate(tmp_path, cli):
    root = make_images(tmp_path / "images", {"a": 10, "b": 10})
    cli(
        "train",
        "folder",
        *BRIEF,
        f"data.root={root}",
        "train.lr=0.02",
        "--genotype",
        "darts_v2",
        "--out",
        tmp_path / "run",
    )
    assert (metrics(tmp_path / "run")[0]["lr"], nas.load_config(tmp_path / "run").train.weight_decay) == (0.02, 0.05)
    assert "adamw/steps" in stored(tmp_path / "run", "train")


def test_a_continued_training_may_test_at_another_pace(tmp_path, cli):
    command = ["train", "quickstart", *TINY, "train.epochs=3", "--genotype", "darts_v2", "--out", tmp_path]
    cli(*command, "runtime.pause_after_epochs=1")
    cli(*command, "train.test_every=0")
    assert ["test_top1" in line for line in metrics(tmp_path)] == [True, False, True]


def test_a_finished_training_cannot_be_asked_for_the_test_that_it_skipped(tmp_path, cli):
    command = ["train", "quickstart", *BRIEF, "--genotype", "darts_v2", "--out", tmp_path]
    cli(*command, "train.test_every=null")
    assert "nas evaluate" in cli(*command, "train.test_every=1", status=2).err


def test_a_continued_run_keeps_what_is_unsaid_and_refuses_what_is_changed(tmp_path):
    free = ["train.test_every=null", "train.accumulation=2", "runtime.precision=float32", "study.seeds=1"]
    with pytest.raises(nas.Paused):
        nas.train("quickstart", [*TINY, *free, "model.genotype=darts_v2", "runtime.pause_after_epochs=1"], out=tmp_path)
    with pytest.raises(nas.InputError, match=r"another genotype than model\.genotype=darts_v1"):
        nas.train("quickstart", [*TINY, "model.genotype=darts_v1"], out=tmp_path)
    config = nas.load_config("quickstart", [*TINY, "model.genotype=darts_v2"])
    for key, edit in (("seed", {"seed": 7}), ("train.lr", {"train": config.train.model_copy(update={"lr": 0.5})})):
        with pytest.raises(nas.InputError, match=f"{key} was"):
            nas.train(config.model_copy(update=edit), out=tmp_path)
    nas.train(config, out=tmp_path)
    assert ["test_top1" in line for line in metrics(tmp_path)] == [False, False]
    kept = nas.load_config(tmp_path)
    assert (kept.train.accumulation, kept.runtime.precision, kept.study.seeds) == (2, "float32", 1)
    assert kept.runtime.pause_after_epochs is None


def test_a_time_limit_does_not_choose_what_was_edited():
    config = nas.load_config("quickstart", ["time_limit_minutes=5"])
    edited = config.model_copy(update={"train": config.train.model_copy(update={"epochs": 77})})
    assert {*config.open_keys} - {*edited.open_keys} == {"train.epochs"}


def test_a_studys_trial_may_be_longer_than_its_retraining(tmp_path):
    settings = for_strategy(
        *BRIEF, "search.strategy=random", "study.searches=1", "study.seeds=1", "study.trial_epochs=2"
    )
    nas.study("quickstart", settings, out=tmp_path)
    assert len(metrics(tmp_path / "trials/searched-0")) == 2


def test_a_short_search_uses_its_budget(tmp_path):
    share, settings = 0.2, [*TINY, "search.nodes=4", "model.channels=16"]
    costs = SearchSpace(space_of(resolved("quickstart", *settings))).costs
    least, most = costs.base.macs, costs.base.macs + 8 * costs.macs.max(axis=(1, 2)).sum()
    used = nas.search("quickstart", [*settings, f"search.max_macs={int(least + share * (most - least))}"], out=tmp_path)
    assert 0.75 * share < (used["macs"] - least) / (most - least) <= share


def test_a_cell_that_alpha_would_cut_is_derived_connected(tmp_path, caplog):
    @nas.register_method("cutting")
    class Cutting(nas.Method):
        def scores(self, scores, alpha):
            scores = scores * 0 + scores.new_tensor([1, 0.2, 0.1, 0.1, 0.1])
            scores[0, [1, 5], 3] = 0.9
            return scores

    settings = {"search.space": "nb201", "search.methods": ["cutting"]}
    nas.search(nas.load_config(settings, for_family("nb201", BRIEF)), out=tmp_path)
    assert nas.load_genotype(tmp_path).edges == ("none", "nor_conv_3x3", "none", "none", "none", "nor_conv_3x3")
    assert "No path leads through" in caplog.text


def test_derive_gives_the_winner_of_the_trials_unless_asked_for_alphas(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(Trial, "train", lambda *_, **__: None)
    monkeypatch.setattr(Trial, "outcome", lambda trial: Outcome(1, [10, 40, 20, 30][int(trial.folder.path.name[0])]))
    nas.search("quickstart", [*BRIEF, "search.trials=4", "search.trial_epochs=1"], out=tmp_path)
    lines = candidates(tmp_path)
    ranked = sorted(lines, key=lambda line: -line["score"])

    def derived(*words):
        return nas.load_genotype(cli("derive", tmp_path, *words).out).text

    assert derived() == nas.load_genotype(tmp_path).text == ranked[0]["text"] != lines[0]["text"]
    assert derived("--alpha") == derived("--epoch", 0) == lines[0]["text"]
    for most in {line["macs"] for line in lines}:
        assert derived(f"search.max_macs={most}") == next(line["text"] for line in ranked if line["macs"] <= most)
    least = min(line["macs"] for line in lines)
    assert nas.cost(tmp_path, genotype=derived(f"search.max_macs={least - 1}"))["macs"] < least


def table_of(run, tmp_path):
    (path,) = nas.report(run, out=tmp_path / "results.csv")
    return {row["run"]: row for row in csv.DictReader(path.read_text().splitlines())}


def test_a_report_has_the_format_of_its_suffix(finished_run, tmp_path, cli):
    run = shutil.copytree(finished_run, tmp_path / "[50%_a&b\\input{x}")
    top1, out = json.loads((run / "result.json").read_text())["top1"], tmp_path / "out"
    assert ".html, .csv, .md or .tex" in cli("report", run, "--out", out / "table.pdf", status=2).err
    for runs, name in [([run, finished_run], "table.tex"), ([run], "table.MD")]:
        assert cli("report", *runs, "--out", out / name).out == f"{out / name}\n"
        assert f" {top1:.2f} " in (out / name).read_text()
    assert {path.name for path in out.iterdir()} == {"table.tex", "table.MD"}
    lines = (out / "table.tex").read_text().splitlines()
    assert (lines[0][:15], lines[-1]) == (r"\begin{tabular}", r"\end{tabular}")
    assert lines[4].startswith(r"{[}50\%\_a\&b\textbackslash{}input\{x\} & 1 & ")


def test_a_report_has_a_row_for_each_group_of_a_study(tmp_path):
    settings = [*BRIEF, "study.seeds=1"]
    study = nas.study("quickstart", settings, genotypes=["darts_v2", "darts_v1"], out=tmp_path / "study")
    rows = table_of(tmp_path / "study", tmp_path)
    for group in study["groups"]:
        row = rows[f"study: {group['name']}"]
        assert (float(row["top1"]), int(row["macs"])) == (group["mean"], group["macs"])


def rescore(study, name, **scores):
    (folder := RunFolder(study / "trials" / name)).write_metrics("train", [folder.metrics("train")[0] | scores])


@pytest.mark.slow
def test_a_study_of_balanced_classes_goes_by_balanced_accuracy_and_can_be_extended(tmp_path):
    root, out = make_images(tmp_path / "images", {"common": 30, "rare": 8}), tmp_path / "study"
    settings = [*BRIEF, f"data.root={root}", "train.balance_classes=true", "study.seeds=1", "study.baseline=true"]

    def study(searches):
        return nas.study("folder", [*settings, f"study.searches={searches}"], out=out)

    first = study(1)["winner"]
    (other,) = {"searched-0", "random-0"} - {first}
    kept = (out / "trials/winner-0/result.json").read_text()
    rescore(out, first, val_top1=102, val_balanced_top1=50)
    rescore(out, other, val_top1=20, val_balanced_top1=101)
    found = study(2)
    searched, _, final = found["groups"]
    assert found["winner"] == other
    assert searched["mean"] == fmean(metrics(out / own["run"])[-1]["val_balanced_top1"] for own in searched["trials"])
    assert [own["seed"] for own in searched["trials"]] == [0, 1]
    (tested,), (resnet,) = final["trials"], found["baseline"]["trials"]
    assert nas.load_genotype(out / tested["run"]) == nas.load_genotype(out / "trials" / other) == nas.load_genotype(out)
    assert (out / "trials/winner-0/result.json").read_text() == kept
    assert (tested["run"], resnet["run"]) == ("trials/winner2-0", "trials/resnet2-0")
    result, last = json.loads((out / "result.json").read_text()), metrics(out / tested["run"])[-1]
    assert (result["top1"], result["balanced_top1"]) == (last["test_top1"], last["test_balanced_top1"])
    assert study(2)["groups"] == found["groups"]
    with pytest.raises(nas.InputError, match=r"study\.searches was 2"):
        study(1)

    # A release's study went by top-1, and goes on so.
    record = json.loads((out / "study.json").read_text())
    record["groups"] = [{key: own[key] for key in own.keys() - {"metric"}} for own in record["groups"]]
    (out / "study.json").write_text(json.dumps(record))
    assert study(2)["winner"] == first
    assert nas.load_genotype(out) == nas.load_genotype(out / "trials/winner-0")


@pytest.mark.parametrize(
    ("command", "recipe", "setting"),
    [
        ("search", "macro_cifar10", "search.channels=4"),
        ("search", "macro_cifar10", "model.cells=3"),
        ("search", "nb201_cifar10", "search.nodes=2"),
        ("run", "nb201_cifar10", "train.auxiliary_weight=0.4"),
        ("run", "quickstart", "model.depth=8"),
        ("train", "resnet_cifar10", "train.drop_path=0.2"),
        ("train", "resnet_cifar10", "model.stem=large"),
        ("study", "wrn_cifar10", "model.growth=4"),
        ("run", "quickstart model.family=small", "model.channels=8"),
        ("run", "quickstart model.family=small", "search.space=darts"),
    ],
)
def test_a_key_that_the_family_does_not_read_is_refused(command, recipe, setting, cli, tmp_path):
    said = cli(command, *recipe.split(), setting, "--out", tmp_path / "run", status=2).err
    assert f"{setting.partition('=')[0]} would be ignored by model.family=" in said
    assert not (tmp_path / "run").exists()


def test_a_run_that_has_begun_goes_on_with_such_a_key(cli, tmp_path):
    command = ["train", "quickstart", *TINY_RESNET, "--out", tmp_path]
    assert "ignored" not in cli(*command, "runtime.pause_after_epochs=1").err  # the recipe has model.channels=16
    assert "top1" in cli(*command, "model.channels=16").out
