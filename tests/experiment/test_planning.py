import json
import re
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import (
    NAS,
    ROOT,
    TINY,
    TINY_RESNET,
    assert_same_bits,
    candidates,
    for_family,
    for_strategy,
    metrics,
    resolved,
    run_process,
    stored,
)

import nas
from nas.config import Key, keys_marked
from nas.experiment import pipeline
from nas.experiment.baseline import baseline_config
from nas.experiment.planning import deadline, fitting, pacing, rehearsing
from nas.experiment.planning.fitting import Fit, fit_search, fit_training
from nas.experiment.planning.paces import SearchPace, SupernetPace, Training, TrainPace
from nas.experiment.planning.sizing import fit_network
from nas.runtime.ranks import Ranks
from nas.runtime.schedule import planned_progress
from nas.searching.latency import table, timing
from nas.spaces.families import space_of
from nas.store.run_folder import RunFolder
from nas.trials.executors import OnRanks
from nas.workflows import planning

STEPS_ALONE = (*TINY, "train.settle_bn=false")  # for plans that are worked out from the count of steps
CHOOSABLE = keys_marked(Key.CHOOSABLE)
SIZES = {"train": 6400, "test": 1000}
PACE = TrainPace(setting_up=1, step=0.1, scoring=0.001, saving=0.5)
SEARCH = SearchPace(SupernetPace(2, 0.4, 0.2, 0.5, phases=1, has_alpha=True), PACE, 0.25, trains_trials=True, ranks=1)
AUTO = ("device=cpu", "data.name=fashion_mnist", "data.limit=40", "train.batch_size=8")
OPEN = "time_limit_chooses=[search.epochs,train.epochs,train.ramp_epochs]"


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(deadline, "_MOST_TIMED_SECONDS", 0)
    monkeypatch.setattr(planning, "_TIMED_SECONDS", 0)


@pytest.fixture
def minute_steps(monkeypatch):
    """Every step is really taken, and is said to take a minute. The tiny epochs have five, and the search's 2.5.

    In a paced training, the clock moves on by `seconds` of the step's number.
    """
    clock = SimpleNamespace(added=0, seconds=lambda step: 60, monotonic=lambda: time.monotonic() + clock.added)
    rehearse, pace = rehearsing.Rehearsal._step, pacing.Pacer.__call__

    def after_step(pacer, stage, step):
        clock.added += clock.seconds(step)
        pace(pacer, stage, step)

    monkeypatch.setattr(rehearsing.Rehearsal, "_step", lambda *given: (60 + 0 * rehearse(*given)[0], 0))
    monkeypatch.setattr(pacing.Pacer, "__call__", after_step)
    for module in (deadline, pacing):
        monkeypatch.setattr(module, "time", clock)
    return clock


def training_of(config, sizes=SIZES):
    return Training(config.train, sizes, [PACE])


def test_stages_add_up_as_worked_by_hand():
    settings = "search.warmup_epochs=1", "search.trial_epochs=5", "train.epochs=12", "train.test_every=5"
    config = resolved("quickstart", *settings)
    assert training_of(config).whole(1150) == pytest.approx(1 + 115 + 12 * 0.5 + 3 * 1 + 2.048)
    supernet, proxies = 50 * (0.2 + 3 * 0.4), 40 * 0.25
    trials = sum(count * (1 + epochs * 5.5 + 3.456) for count, epochs in [(6, 2), (2, 3)])
    assert SEARCH.counted(config, 6400) == pytest.approx(supernet + proxies + trials)
    assert SEARCH.whole(config, 6400) == pytest.approx(supernet + proxies + trials + 2 + 4 * 0.5)


@pytest.mark.parametrize("seconds", [60, 100, 300, 900, 7200])
def test_the_two_stages_fill_their_time(seconds):
    config = resolved("quickstart", "time_limit_minutes=1").updated({"train.ramp_epochs": 3})
    search = fit_search(config, 6400, SEARCH, training_of(config), seconds)
    left = seconds - SEARCH.whole(config.updated(search.chosen), 6400)
    training = fit_training(config, training_of(config), left)
    assert search.seconds <= seconds
    assert left - 1.7 < training.seconds <= left  # a step, and an epoch's end
    assert left > 0.55 * seconds
    assert 0 < training.chosen["train.ramp_epochs"] < training.chosen["train.epochs"]


def test_with_the_training_fixed_the_search_takes_the_rest():
    config = resolved("quickstart", "time_limit_minutes=1", "train.epochs=2", "search.trials=5")
    fit = fit_search(config, 6400, SEARCH, training_of(config), 600)
    assert 0.8 * 600 < fit.seconds <= 600
    assert not {"search.trials", "search.horizon_epochs"} & fit.chosen.keys()
    assert fit_training(config, training_of(config), 600).chosen == {}


def test_the_training_outlasts_a_ramp_that_the_user_set():
    config = resolved("quickstart", "time_limit_minutes=1", "train.ramp_epochs=10")
    fit = fit_training(config, training_of(config), 30)
    assert fit.chosen["train.epochs"] == 11
    assert "train.ramp_epochs" not in fit.chosen
    assert fit.seconds > 30


@pytest.mark.parametrize(
    ("changes", "seconds", "rate"),
    [
        ([], 50, None),
        ([], 1100, 0.022),  # 10,000 steps
        (["train.epochs=200"], 1, 0.022),
        (["train.min_lr=0.03"], 1100, 0.03),
        (["train.lr=0.08"], 1100, None),
        (["train.optimizer=sgd"], 1100, None),
    ],
)
def test_a_long_training_by_muon_gets_a_lower_rate(changes, seconds, rate):
    config = resolved("auto", "data.name=cifar10", *changes)
    assert fit_training(config, training_of(config), seconds).chosen.get("train.lr") == rate


def test_a_good_guess_is_challenged_only_if_there_is_time_to_overturn_it():
    config, pace = resolved("auto", "data.name=cifar10"), SearchPace(None, PACE, 0, trains_trials=True, ranks=1)
    fits = {seconds: fit_search(config, 6400, pace, training_of(config), seconds) for seconds in (300, 900, 30000)}
    assert [fit.chosen["search.trials"] for fit in fits.values()] == [0, pytest.approx(5, abs=2), config.search.trials]
    for seconds, fit in fits.items():
        assert pace.whole(config.updated(fit.chosen), 6400) <= 0.15 * seconds + 1
        assert ("search.horizon_epochs" in fit.chosen) == (seconds > 300)
    assert fit_search(config, 900, pace, training_of(config), 30000).chosen["search.trials"] == 0  # too few to judge by


def test_a_family_without_a_guess_keeps_its_trials():
    config = resolved("auto", "data.name=cifar10", "model.family=nb201")
    pace = SearchPace(None, PACE, 0, trains_trials=True, ranks=1)
    assert config.updated(fit_search(config, 6400, pace, training_of(config), 300).chosen).search.trials >= 2


def test_the_network_has_time_for_the_epochs_that_the_user_set():
    def step(config, genotype):
        return space_of(config).cost(genotype).macs * 2e-9

    config = resolved("auto", "data.name=cifar10", "train.epochs=200", "train.batch_size=100")
    sized = config.updated(fit_network(config, 5000, 200, step, Ranks()))
    assert 80 < 200 * 50 * step(sized, rehearsing.typical_genotype(sized)) <= 200


@pytest.mark.parametrize("recipe", ["auto", "folder"])
def test_the_network_is_the_largest_that_gets_enough_epochs(recipe):
    config = resolved(recipe, "data.name=cifar10", "time_limit_minutes=1", "train.batch_size=100")
    config = config.updated({"search.nodes": 1})  # quicker to count
    space, found = space_of(config), []
    every = [config.updated(size) for size in space.open_sizes(config.open_keys)]
    cell = rehearsing.typical_genotype(every[0])
    macs = [space_of(own).cost(next(space_of(own).guesses(), cell)).macs for own in every]
    for seconds in (1, 20, 1e7):
        timed = []

        def time_step(sized, genotype, timed=timed):
            timed.append(space_of(sized).cost(genotype).macs)
            return 0.002 + timed[-1] * 2e-9

        found.append(macs[every.index(config.updated(fit_network(config, 5000, seconds, time_step, Ranks())))])
        fitting = [own for own in macs if (0.002 + own * 2e-9) * 50 * space.enough_epochs(5000, own) <= seconds]
        nearly_free = [own for own in macs if 0.002 + own * 2e-9 <= 1.3 * (0.002 + macs[0] * 2e-9)]
        assert found[-1] == max([*fitting, *nearly_free])
        assert len(timed) <= 5
    assert found[0] < found[1] < found[2] == macs[-1]


def test_a_size_is_not_chosen_against_the_user_or_a_budget():
    def chosen(recipe, *changes):
        config = resolved(recipe, "data.name=cifar10", "time_limit_minutes=1", *changes)
        return config.updated(size := fit_network(config, 5000, 1, lambda *_: 0.1, Ranks())), size

    assert chosen("folder", "model.channels=40", "model.stem=small")[1].keys() == {"model.cells", "search.stem"}
    assert chosen("auto", "search.first_guess=8px,sep_conv_3x3-w8-d1")[1] == {}
    config, _ = chosen("auto", "search.max_macs=15e6")  # every size is as quick, so only the budget holds it back
    assert 7e6 < space_of(config).cost(rehearsing.typical_genotype(config)).macs <= 15e6


def test_a_latency_budget_times_the_ops_of_the_chosen_size_alone(minute_steps, monkeypatch, tmp_path):
    widths = []
    monkeypatch.setattr(table, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(timing, "milliseconds", lambda one_pass, seconds: one_pass)
    monkeypatch.setattr(
        timing,
        "in_torch",
        lambda module, shape, *_: len(module.cells) if hasattr(module, "cells") else widths.append(shape[0]) or 0.01,
    )
    settings = [*STEPS_ALONE, "model.channels=20", "model.cells=8", "search.max_latency_ms=4", "time_limit_minutes=15"]
    open_keys = "time_limit_chooses=[model.channels,model.cells,train.epochs,train.ramp_epochs]"
    result = nas.run("quickstart", [*settings, "search.space=[skip_connect]", open_keys], out=tmp_path / "run")
    assert (result["chosen"]["model.cells"], result["chosen"]["model.channels"], result["latency_ms"]) == (3, 16, 3)
    assert set(widths) == {16, 32, 64}
    assert RunFolder(tmp_path / "run").timings_file.exists()


def test_a_short_run_shifts_its_images_less(minute_steps, tmp_path):
    config, pace = resolved("auto", "data.name=cifar10"), SearchPace(None, PACE, 0, trains_trials=True, ranks=1)
    fits = (fit_search(config, 6400, pace, training_of(config), seconds) for seconds in (60, 600))
    assert [fit.chosen.get("data.padding") for fit in fits] == [2, None]
    settings = [*AUTO, "search.first_guess=8px,nor_conv_3x3-w8-d1", "time_limit_minutes=12"]
    assert nas.run("auto", settings, out=tmp_path / "run")["chosen"]["data.padding"] == 2
    nas.train(tmp_path / "run/config.yaml", "time_limit_minutes=null", out=tmp_path / "again")
    assert_same_bits(tmp_path / "run", tmp_path / "again", ["train"])


@pytest.mark.parametrize(
    ("seconds", "changes", "mixup"),
    [
        (900, [], 0.4),
        (500, [], None),
        (900, ["search.first_guess=8px,nor_conv_3x3-w8-d1"], None),
        (900, ["train.mixup=0"], None),
        (900, ["train.cutmix=1"], None),
        (900, ["model.family=nb201"], None),
    ],
)
def test_a_stack_that_would_learn_its_images_by_heart_gets_mixup(seconds, changes, mixup):
    config = resolved("auto", "data.name=cifar10", *changes)
    pace = SearchPace(None, PACE, 0, trains_trials=True, ranks=1)
    assert fit_search(config, 6400, pace, training_of(config), seconds).chosen.get("train.mixup") == mixup


@pytest.fixture
def large_pictures(tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (30, 100, 120, 3), np.uint8)):
        (folder := tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return tmp_path / "pictures"


def test_large_images_are_read_at_the_size_that_the_network_can_use(minute_steps, large_pictures, tmp_path, cli):
    guess = "search.first_guess=16px,nor_conv_3x3-w8-d1"
    settings = [
        "auto",
        "device=cpu",
        f"data.root={large_pictures}",
        guess,
        "train.batch_size=8",
        "time_limit_minutes=9",
    ]
    planned = json.loads(cli("plan", *settings, "--json").out)["chosen"]
    cli("run", *settings, "runtime.pause_after_epochs=1", "--out", run := tmp_path / "run")
    minute_steps.added = 0
    assert "stored settings" not in cli("run", *settings, "--out", run).err
    result = RunFolder(run).read("result.json")
    assert result["chosen"]["data.image_size"] == planned["data.image_size"] == [20, 24]  # half as fine again
    assert nas.evaluate(run)["top1"] == result["top1"]
    assert baseline_config(RunFolder(run).config(), result["macs"]).model.stem == "small"
    nas.train(run / "config.yaml", "time_limit_minutes=null", out=tmp_path / "again")
    assert_same_bits(run, tmp_path / "again", ["train"])
    minute_steps.added = 0
    assert "data.image_size" not in json.loads(cli("plan", *settings, "data.image_size=100", "--json").out)["chosen"]


def test_a_latency_budget_is_timed_on_the_shrunken_images(minute_steps, large_pictures, monkeypatch, tmp_path):
    shapes = set()
    monkeypatch.setattr(table, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(timing, "milliseconds", lambda one_pass, seconds: one_pass)
    monkeypatch.setattr(timing, "in_torch", lambda module, shape, *_: shapes.add(tuple(shape)) or 1.0)
    settings = ["device=cpu", f"data.root={large_pictures}", "search.first_guess=16px,nor_conv_3x3-w8-d1"]
    nas.run("auto", [*settings, "search.max_latency_ms=5", "time_limit_minutes=5"], out=tmp_path / "run")
    assert shapes == {(3, 20, 24)}


def test_a_revised_schedule_goes_on_from_where_it_stood():
    plan = [(0, 100), (50, 250), (150, 160)]
    assert [planned_progress(plan, step) for step in (0, 25, 50, 150, 155, 160)] == [0, 0.25, 0.5, 0.75, 0.875, 1]


@pytest.mark.parametrize("plan", ["[]", "[[1, 5]]", "[[0, 5], [5, 9]]", "[[0, 5], [3, 3]]", "[[0, 9], [4, 8], [2, 7]]"])
def test_an_impossible_plan_is_refused(plan):
    with pytest.raises(nas.InputError, match="step_plan"):
        nas.load_config("quickstart", f"train.step_plan={plan}")


SPEEDS = {
    "as timed": lambda step: 60,
    "twice as fast": lambda step: 30,
    "slower from halfway": lambda step: 60 if step < 30 else 150,
    "to and fro": lambda step: 90 if step // 10 % 2 else 40,
}
PACED = (
    *TINY_RESNET,
    *("data.image_size=6", "train.test_every=0"),
    "time_limit_minutes=70",
    "time_limit_chooses=[train.epochs,train.ramp_epochs,train.per_step_schedule]",
)


@pytest.mark.parametrize("speed", SPEEDS)
@pytest.mark.slow
def test_a_training_ends_on_time_and_its_config_repeats_it(speed, minute_steps, tmp_path):
    minute_steps.seconds = SPEEDS[speed]
    result = nas.train("quickstart", [*PACED, "train.schedule=cosine"], out=tmp_path / "run")
    lines, settings = metrics(tmp_path / "run"), nas.load_config(tmp_path / "run").train
    steps = sum(line["steps"] for line in lines)
    assert 0.9 < sum(map(SPEEDS[speed], range(1, steps + 1))) / (70 * 60) <= 1
    assert (steps, len(lines)) == (settings.step_plan[-1][1], settings.epochs)
    assert result["chosen"]["train.epochs"] == settings.epochs
    rates = [line["lr"] for line in lines[4:]]
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] < 0.15 * settings.lr  # at the start of the last epoch
    nas.train(tmp_path / "run/config.yaml", "time_limit_minutes=null", out=tmp_path / "again")
    assert_same_bits(tmp_path / "run", tmp_path / "again", ["train"])


def test_a_paced_training_continues_exactly_after_a_pause_and_after_a_kill(minute_steps, tmp_path, cli):
    minute_steps.seconds, run = SPEEDS["to and fro"], RunFolder(tmp_path / "run")
    command = ["train", "quickstart", *PACED, "--out", run.path]

    def stopped_after(epochs):
        minute_steps.added, spent = 0, run.read("clock.json").get("train", 0)
        said = cli(*command, f"runtime.pause_after_epochs={epochs}").err
        run.write("clock.json", {"train": spent + minute_steps.added})
        return said

    stopped_after(2)
    shutil.copy(run.checkpoint("train"), tmp_path / "earlier")
    assert "Warning" not in stopped_after(3)
    assert run.config().train.step_plan[-1][0] > 10
    shutil.copy(tmp_path / "earlier", run.checkpoint("train"))  # as if it had been killed before its next checkpoint
    stopped_after(100)
    assert 0.9 < run.read("clock.json")["train"] / (70 * 60) <= 1
    nas.train(run.config_file, "time_limit_minutes=null", out=tmp_path / "again")
    assert_same_bits(run.path, tmp_path / "again", ["train"])


def test_a_plan_for_other_epochs_gives_way_unless_the_user_wrote_it(tmp_path, cli):
    planned = ["train", "quickstart", *TINY_RESNET, "train.step_plan=[[0, 7]]"]
    cli(*planned, "--out", tmp_path / "run")
    cli("train", tmp_path / "run/config.yaml", "train.epochs=3", "--out", tmp_path / "longer")
    assert [[line["steps"] for line in metrics(tmp_path / name)] for name in ("run", "longer")] == [[5, 2], [5, 5, 5]]
    assert nas.load_config(tmp_path / "longer").train.step_plan is None
    assert "ends in epoch 2" in cli(*planned, "train.epochs=3", "--out", tmp_path / "no", status=2).err


def test_trials_get_equal_time_and_the_winner_goes_on(minute_steps, monkeypatch, tmp_path):
    guess, lengths = "search.first_guess=16px,nor_conv_3x3-w16-d1,nor_conv_3x3-w16-d1", {}
    monkeypatch.setattr(OnRanks, "step_seconds", lambda _, config, genotype: genotype.stages[0].width)
    train = OnRanks._train

    def noting(executor, trial):
        train(executor, trial)
        lengths[trial.genotype.stages[0].width] = sum(line["steps"] for line in metrics(trial.folder.path))

    monkeypatch.setattr(OnRanks, "_train", noting)
    search = [guess, "search.trials=3", "search.trial_epochs=3", "search.halving=1", "search.horizon_epochs=60"]
    minute_steps.seconds = lambda step: 300
    result = nas.run("auto", [*AUTO, *search, "time_limit_minutes=85"], out=tmp_path / "run")
    assert lengths == {width: round(12 * 16 / width) for width in lengths}
    assert {16, 24} <= lengths.keys()
    first, wider, _ = tried = candidates(tmp_path / "run")
    assert first["rungs"][0]["projected"] > first["score"]  # it has to be beaten by a standard error
    assert 100 - wider["rungs"][0]["projected"] == pytest.approx((100 - wider["score"]) * 0.937, rel=0.05)
    assert wider["rungs"][0]["projected"] > wider["score"]
    assert (
        max(tried, key=lambda line: line["rungs"][0]["projected"])["text"] == nas.load_genotype(tmp_path / "run").text
    )
    assert result["chosen"]["train.from_trial"]
    for name, changes in {"again": [], "afresh": ["train.from_trial=false"]}.items():
        nas.train(tmp_path / "run/config.yaml", ["time_limit_minutes=null", *changes], out=tmp_path / name)
    assert_same_bits(tmp_path / "run", tmp_path / "again", ["train"])
    biases = [stored(tmp_path / name, "train")["weights/classifier.bias"] for name in ("run", "afresh")]
    assert not biases[0].equal(biases[1])


def test_a_fit_is_judged_by_the_time_that_it_was_offered():
    config = resolved("quickstart", "time_limit_minutes=1", "search.trials=300", "train.epochs=2")
    long_past = deadline.Deadline(1, started=time.monotonic() - 50)
    long_past.check(Fit({}, 45.0), 45.0, config, ("search", "train"))
    for stages, keys in [(("search", "train"), "search.trials, train.epochs"), (("train",), "train.epochs")]:
        with pytest.raises(nas.InputError, match=f"leave {keys} to it"):
            long_past.check(Fit({}, 45.1), 45.0, config, stages)


def test_only_what_the_user_did_not_set_is_open(tmp_path):
    def closed(source, *overrides):
        return set(CHOOSABLE) - set(nas.load_config(source, overrides).time_limit_chooses)

    (mine := tmp_path / "mine.yaml").write_text("extends: cifar10_cpu\ntime_limit_minutes: 5\ntrain: {epochs: 10}\n")
    assert closed("cifar10_cpu", "time_limit_minutes=5") == set()
    assert closed(mine, "search.trials=3") == {"train.epochs", "search.trials"}
    assert closed(nas.load_config(mine), "search.epochs=3") == {"train.epochs", "search.epochs"}
    assert closed({"extends": "folder", "search.epochs": 3}, "time_limit_minutes=5") == {"search.epochs"}
    assert closed(nas.load_config("folder"), "time_limit_minutes=5") == set(CHOOSABLE)
    assert closed(mine, OPEN) == set(CHOOSABLE) - {"search.epochs", "train.epochs", "train.ramp_epochs"}
    with pytest.raises(nas.InputError, match="should be among"):
        nas.load_config(mine, "time_limit_chooses=train.momentum")


def test_a_limited_run_is_the_run_that_it_chose_and_continues_as_that(minute_steps, monkeypatch, tmp_path, cli):
    limited = ["run", "quickstart", *STEPS_ALONE, "time_limit_minutes=21", OPEN, "--out", tmp_path / "limited"]
    first = cli(*limited, "runtime.pause_after_epochs=2").err
    assert "To end within 21 minutes: search.epochs=1." in first
    assert re.search(r"To end within 21 minutes: train.epochs=4 \((19|20) steps\)", first)
    monkeypatch.delattr(rehearsing.Rehearsal, "_step")
    cli(*limited)
    settings = nas.load_config(tmp_path / "limited").train
    chosen = {"search.epochs": 1, "train.epochs": settings.epochs, "train.step_plan": settings.step_plan}
    nas.run(nas.load_config("quickstart", STEPS_ALONE), chosen, out=tmp_path / "by_hand")
    assert_same_bits(tmp_path / "limited", tmp_path / "by_hand")
    cli("run", "quickstart", *STEPS_ALONE, "--out", tmp_path / "limited")
    assert f"train.epochs was {settings.epochs} and is now 2" in cli(*limited, "train.epochs=2", status=2).err


@pytest.mark.parametrize("name", ["in_search", "in_training"])
def test_a_released_run_with_a_limit_continues(name, minute_steps, tmp_path):
    run = RunFolder(shutil.copytree(ROOT / "tests/stored_runs/version2" / name, tmp_path / name))
    limit = "time_limit_minutes: 30\ntime_limit_chooses: [train.epochs, train.ramp_epochs]"
    text, count = re.subn("time_limit_minutes: null\ntime_limit_chooses: null", limit, run.config_file.read_text())
    run.config_file.write_text(text)
    before = run.config().train
    if name == "in_training":
        run.write("plan.json", {"train": {"train.epochs": {"chosen": before.epochs, "instead_of": 12}}})
    nas.run(run.config_file, out=run.path)
    assert count == 1
    if name == "in_training":
        assert (run.config().train, len(run.metrics("train"))) == (before, before.epochs)
    else:
        assert 26 <= sum(line["steps"] for line in run.metrics("train")) <= 30


def test_a_pause_while_steps_are_timed_says_how_to_go_on(minute_steps, tmp_path, cli):
    limited = ["run", "quickstart", *STEPS_ALONE, "time_limit_minutes=21", OPEN, "--out", tmp_path / "run"]
    said = cli(*limited, "runtime.pause_after_epochs=1").err
    assert f"while steps were timed. To go on, run the same command with --out {tmp_path / 'run'}." in said
    assert "top1" in json.loads(cli(*limited).out)


def test_a_limit_that_cannot_be_met_is_refused_with_one_that_can(minute_steps, tmp_path, cli):
    command = ["run", "quickstart", *STEPS_ALONE, "--out", tmp_path / "run"]
    refusal = cli(*command, "time_limit_minutes=5", status=2).err
    assert re.search("leave search.epochs, .*train.epochs to it", refusal)
    least = float(re.search(r"can meet is ([\d.]+)\. ", refusal)[1])
    assert 15 < 0.85 * least < 1.15 * 15
    cli(*command, f"time_limit_minutes={least}")
    assert (
        "can meet is"
        in cli(
            "train",
            "resnet_cifar10",
            *for_family("resnet_cifar", STEPS_ALONE),
            "data.name=fashion_mnist",
            "time_limit_minutes=5",
            "--out",
            tmp_path / "other",
            status=2,
        ).err
    )
    assert "sizes one run" in cli("study", "quickstart", "time_limit_minutes=5", "--out", tmp_path / "no", status=2).err


def test_the_baseline_shares_the_time(minute_steps, tmp_path):
    settings = [*STEPS_ALONE, "time_limit_minutes=25", OPEN, "train.baseline=true"]
    heard, hook = {}, nas.Hook()
    hook.on_start = lambda _, settings: heard.update(settings)
    result = nas.train("quickstart", [*settings, "train.epochs=9", OPEN], genotype="darts_v2", out=tmp_path, hooks=hook)
    assert heard["train.epochs"] == result["chosen"]["train.epochs"] == 3
    assert [sum(line["steps"] for line in metrics(run)) for run in (tmp_path, tmp_path / "baseline")] == [11, 11]


@pytest.mark.parametrize(
    ("settings", "minutes"),
    [
        (["search.warmup_epochs=1", "search.epochs=4", "search.methods=progressive"], 4 * 2.5),
        (["search.strategy=single_path", "search.shortlist=4"], 2 * 2.5),
        (["search.strategy=guided", "search.trials=3", "search.trial_epochs=1", "search.shortlist=4"], 3 * 2.5),
    ],
)
def test_a_plan_counts_each_stages_steps_and_leaves_nothing(
    settings, minutes, minute_steps, tmp_path, monkeypatch, cli
):
    monkeypatch.chdir(tmp_path)
    plan = json.loads(cli("plan", "quickstart", *for_strategy(*STEPS_ALONE, *settings), "--json").out)
    assert plan["search_seconds"] == pytest.approx(60 * minutes, rel=0.1)
    assert plan["train_seconds"] == 60 * 10
    assert plan["total_seconds"] > plan["search_seconds"] + plan["train_seconds"]
    assert plan["peak_mb"] > 100
    assert not list(tmp_path.iterdir())


def test_a_plan_of_a_training_says_what_a_limit_would_choose(minute_steps, cli):
    text = cli("plan", "quickstart", *STEPS_ALONE, "time_limit_minutes=20", OPEN, "--genotype", "darts_v2").out
    assert "Search" not in text
    assert "Retraining: about 0:19:00" in text
    assert "would choose train.epochs=4" in text


@pytest.mark.slow
def test_two_ranks_agree_on_a_plan(tmp_path):
    settings = ["time_limit_minutes=10", "time_limit_chooses=search.epochs", "runtime.ranks=2"]
    done = run_process(*NAS, "run", "quickstart", *STEPS_ALONE, "search.epochs=1", *settings, "--out", tmp_path)
    epochs = int(re.search(r"minutes: search.epochs=(\d+)", done.stderr)[1])
    assert len(metrics(tmp_path)) == epochs + 2


@pytest.mark.slow
def test_two_ranks_size_a_stack_and_follow_one_pace(tmp_path):
    run_process(
        *NAS,
        "run",
        "auto",
        *AUTO,
        "search.max_macs=2e6",
        "time_limit_minutes=0.7",
        "runtime.ranks=2",
        "--out",
        tmp_path,
    )
    assert sum(line["steps"] for line in metrics(tmp_path)) == nas.load_config(tmp_path).train.step_plan[-1][1]


@pytest.mark.gpu
def test_a_paced_stack_with_trials_repeats_on_a_card(tmp_path):
    settings = ["data.name=fashion_mnist", "device=cuda", "runtime.deterministic=true", "time_limit_minutes=1.5"]
    search = ["search.space=dense", "search.trials=2", "search.trial_epochs=2", "search.horizon_epochs=50"]
    assert nas.run("auto", [*settings, *search, "search.max_macs=40e6"], out=tmp_path / "run")["top1"] > 86
    nas.train(tmp_path / "run/config.yaml", "time_limit_minutes=null", out=tmp_path / "again")
    assert_same_bits(tmp_path / "run", tmp_path / "again", ["train"])


@pytest.mark.slow
def test_a_study_of_auto_has_its_first_guess_and_random_search_beside_it(minute_steps, monkeypatch, tmp_path):
    monkeypatch.setattr(OnRanks, "step_seconds", lambda *_: 1)
    monkeypatch.setattr(fitting, "_TELLING_EPOCHS", 1)
    monkeypatch.setattr(fitting, "_TELLING_STEPS", 1)
    monkeypatch.setattr(fitting, "_TELLING_IMAGES", 1)
    minute_steps.seconds = lambda step: 3000
    guess = "8px,nor_conv_3x3-w8-d1"
    settings = [*AUTO, f"search.first_guess={guess}", "study.searches=1", "study.baseline=false"]
    monkeypatch.setattr(pipeline, "command_started", minute_steps.monotonic)
    study = nas.study("auto", [*settings, "time_limit_minutes=240"], out=tmp_path)
    assert [group["settings"]["search.strategy"] for group in study["groups"]] == ["local", "local", "random"]
    searched, guessed, random = (tmp_path / f"trials/combination{number}-0" for number in (1, 2, 3))
    assert [len(candidates(run)) > 1 for run in (searched, guessed, random)] == [True, False, True]
    assert candidates(searched)[0]["text"] == nas.load_genotype(guessed).text == guess


@pytest.mark.slow
def test_a_continued_study_leaves_each_runs_limit_its_choices_and_gives_them_to_the_resnet(
    minute_steps, monkeypatch, tmp_path
):
    monkeypatch.setattr(pipeline, "command_started", minute_steps.monotonic)
    settings = [*AUTO, "data.image_size=16", "search.first_guess=8px,nor_conv_3x3-w8-d1", "time_limit_minutes=20"]
    for searches in (1, 2):
        nas.study("auto", [*settings, "study.vary.search=[{trials: 0}]", f"study.searches={searches}"], out=tmp_path)
    runs = {path.name: RunFolder(path) for path in (tmp_path / "trials").iterdir()}
    assert set(runs) == {f"combination1-{role}{seed}" for role in ("", "resnet-") for seed in (0, 1)}
    for seed in (0, 1):
        assert runs[f"combination1-{seed}"].planned()["data.padding"] == {"instead_of": 2, "chosen": 1}
        assert runs[f"combination1-resnet-{seed}"].config().data.padding == 1
