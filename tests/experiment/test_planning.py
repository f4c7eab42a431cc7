import json
import re
import time

import pytest
from support import NAS, TINY, assert_same_bits, for_family, metrics, resolved, run_process

import nas
from nas.config import Key, keys_marked
from nas.experiment.planning import deadline, rehearsing
from nas.experiment.planning.fitting import Fit, fit_search, fit_training, rounded_up
from nas.experiment.planning.paces import SearchPace, SupernetPace, TrainPace
from nas.workflows import planning

STEPS_ALONE = (*TINY, "train.settle_bn=false")  # for plans that are worked out from the count of steps
CHOOSABLE = keys_marked(Key.CHOOSABLE)
SIZES = {"train": 6400, "test": 1000}
PACE = TrainPace(setting_up=1, step=0.1, scoring=0.001, saving=0.5)
SEARCH = SearchPace(SupernetPace(2, 0.4, 0.2, 0.5, phases=1, has_alpha=True), PACE, 0.25, trains_trials=True, ranks=1)
OPEN = "time_limit_chooses=[search.epochs,train.epochs,train.ramp_epochs]"


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(deadline, "_MOST_TIMED_SECONDS", 0)
    monkeypatch.setattr(planning, "_TIMED_SECONDS", 0)


@pytest.fixture
def minute_steps(monkeypatch):
    """Every step is really taken, and is said to take a minute. The tiny epochs have five, and the search's 2.5."""
    real = rehearsing.Rehearsal._step
    monkeypatch.setattr(rehearsing.Rehearsal, "_step", lambda *given: (60 + 0 * real(*given)[0], 0))


def test_stages_add_up_as_worked_by_hand():
    config = resolved("quickstart", "search.warmup_epochs=1", "train.test_every=5")
    assert PACE.whole(config.train, SIZES, 12) == pytest.approx(1 + 12 * (10 + 0.5) + 3 * 1 + 2048 / 64 * 0.1)
    supernet, proxies = 50 * (0.2 + 3 * 0.4), 40 * 0.25
    trials = sum(count * (1 + epochs * 5.5 + 3.456) for count, epochs in [(6, 2), (2, 3)])
    assert SEARCH.counted(config, 6400) == pytest.approx(supernet + proxies + trials)
    assert SEARCH.whole(config, 6400) == pytest.approx(supernet + proxies + trials + 2 + 4 * 0.5)


@pytest.mark.parametrize("seconds", [60, 100, 300, 900, 7200])
def test_the_two_stages_fill_their_time(seconds):
    config = resolved("quickstart", "time_limit_minutes=1")
    search = fit_search(config, SIZES, SEARCH, [PACE], seconds)
    left = seconds - SEARCH.whole(config.updated(search.chosen), 6400)
    training = fit_training(config, SIZES, [PACE], left)
    assert search.seconds <= seconds
    assert left - 11.5 < training.seconds <= left
    assert left > 0.55 * seconds
    assert training.chosen["train.ramp_epochs"] < training.chosen["train.epochs"]


@pytest.mark.parametrize(("seconds", "epochs"), [(25, 2), (32, 2), (33, 3), (36, 3), (1000, 86)])
def test_a_long_epoch_is_rounded_up_only_if_it_nearly_fits(seconds, epochs):
    config = resolved("quickstart", "time_limit_minutes=1", "train.settle_bn=false")  # n epochs take 1 + 11.5 n seconds
    fit = rounded_up(fit_training(config, SIZES, [PACE], seconds), config, SIZES, [PACE], seconds)
    assert fit.chosen["train.epochs"] == epochs


def test_with_the_training_fixed_the_search_takes_the_rest():
    config = resolved("quickstart", "time_limit_minutes=1", "train.epochs=2", "search.trials=5")
    fit = fit_search(config, SIZES, SEARCH, [PACE], 600)
    assert 0.8 * 600 < fit.seconds <= 600
    assert "search.trials" not in fit.chosen
    assert fit_training(config, SIZES, [PACE], 600).chosen == {}


def test_the_training_outlasts_a_ramp_that_the_user_set():
    config = resolved("quickstart", "time_limit_minutes=1", "train.ramp_epochs=10")
    fit = fit_training(config, SIZES, [PACE], 30)
    assert fit.chosen == {"train.epochs": 11}
    assert fit.seconds > 30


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
        nas.load_config(mine, "time_limit_chooses=train.lr")


def test_a_limited_run_is_the_run_that_it_chose_and_continues_as_that(minute_steps, monkeypatch, tmp_path, cli):
    limited = ["run", "quickstart", *STEPS_ALONE, "time_limit_minutes=21", OPEN, "--out", tmp_path / "limited"]
    first = cli(*limited, "runtime.pause_after_epochs=2").err
    assert "To end within 21 minutes: search.epochs=1." in first
    assert "To end within 21 minutes: train.epochs=3 train.ramp_epochs=3." in first
    monkeypatch.delattr(rehearsing.Rehearsal, "_step")
    cli(*limited)
    nas.run("quickstart", [*STEPS_ALONE, "search.epochs=1", "train.epochs=3"], out=tmp_path / "by_hand")
    assert_same_bits(tmp_path / "limited", tmp_path / "by_hand")
    assert nas.load_config(tmp_path / "limited").train.epochs == 3
    cli("run", "quickstart", *STEPS_ALONE, "--out", tmp_path / "limited")
    assert "train.epochs was 3 and is now 2" in cli(*limited, "train.epochs=2", status=2).err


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
    assert heard["train.epochs"] == result["chosen"]["train.epochs"] == 2
    assert [len(metrics(run)) for run in (tmp_path, tmp_path / "baseline")] == [2, 2]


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
    plan = json.loads(cli("plan", "quickstart", *STEPS_ALONE, *settings, "--json").out)
    assert plan["search_seconds"] == pytest.approx(60 * minutes, rel=0.1)
    assert plan["train_seconds"] == 60 * 10
    assert plan["total_seconds"] > plan["search_seconds"] + plan["train_seconds"]
    assert plan["peak_mb"] > 100
    assert not list(tmp_path.iterdir())


def test_a_plan_of_a_training_says_what_a_limit_would_choose(minute_steps, cli):
    text = cli("plan", "quickstart", *STEPS_ALONE, "time_limit_minutes=20", OPEN, "--genotype", "darts_v2").out
    assert "Search" not in text
    assert "Retraining: about 0:15:00" in text
    assert "would choose train.epochs=3" in text


@pytest.mark.slow
def test_two_ranks_agree_on_a_plan(tmp_path):
    settings = ["time_limit_minutes=10", "time_limit_chooses=search.epochs", "runtime.ranks=2"]
    done = run_process(*NAS, "run", "quickstart", *STEPS_ALONE, "search.epochs=1", *settings, "--out", tmp_path)
    epochs = int(re.search(r"minutes: search.epochs=(\d+)", done.stderr)[1])
    assert len(metrics(tmp_path)) == epochs + 2
