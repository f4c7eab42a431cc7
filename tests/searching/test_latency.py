import json
import re
import runpy
import shutil

import pytest
import torch
from support import ROOT, assert_same_bits, candidates, distance, for_family, for_strategy, resolved
from torch import nn

import nas
from nas.experiment import latency
from nas.searching import accepting
from nas.searching.latency import table, timing
from nas.searching.latency.prediction import whole
from nas.searching.search_space import SearchSpace
from nas.spaces.families import space_of

EMBEDDED = ["data.name=fashion_mnist", "data.image_size=12", "data.mean=0.3", "data.std=0.3"]
FAMILIES = {
    "cells": ["quickstart", "search.space=[skip_connect,sep_conv_3x3,dil_conv_3x3]"],
    "nb201": ["nb201_cifar10"],
    "mobile": ["macro_cifar10", "model.stages=[{channels: 4, blocks: 2}, {channels: 6, blocks: 2, stride: 2}]"],
    "timed_net": ["quickstart"],
}


@nas.register_network("timed_net")
def timed_net(classes, channels):
    def choice(name):
        deep = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)))
        return nas.Choice(name, {"deep": deep, "flat": nn.Conv2d(4, 4, 1), "skip": nn.Identity()})

    layers = nn.Conv2d(channels, 4, 1), choice("a"), nn.MaxPool2d(2), choice("a"), choice("b"), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, classes))


def made_up_ms(module, shape):
    """Each convolution takes 0.1 ms, and more for a larger input."""
    sizes = []
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    with torch.no_grad():
        module.eval()(torch.zeros(1, *shape))
    return sum(0.1 + size / 10_000 for size in sizes)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Alone, a module takes half as long again, and 0.02 ms to start. `slow` may add to some."""

    class Machine:
        timed, slow = [], staticmethod(lambda module: 0)

    def in_torch(module, shape, *_):
        is_whole = any(isinstance(layer, nn.Linear) for layer in module.modules())
        Machine.timed.append(module)
        return made_up_ms(module, shape) * (1 if is_whole else 1.5) + 0.02 + Machine.slow(module)

    monkeypatch.setattr(timing, "in_torch", in_torch)
    monkeypatch.setattr(timing, "milliseconds", lambda one_pass, seconds: one_pass)
    monkeypatch.setattr(table, "cache_folder", lambda: tmp_path / "cache")
    return Machine


def settings_of(family, *more):
    recipe, *own = FAMILIES[family]
    return recipe, [*for_family(family), *EMBEDDED, *own, *more]


def budget_for(family, share=0.3):
    span = nas.latency(*settings_of(family))
    return round(span["fastest_ms"] + share * (span["slowest_ms"] - span["fastest_ms"]), 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_where_times_add_up_the_prediction_is_exact(family, machine):
    recipe, settings = settings_of(family, "search.max_latency_ms=1000")
    search_space = SearchSpace(space := space_of(resolved(recipe, *settings)))
    genotypes = [search_space.random_genotype(seed) for seed in range(6)]
    true = [made_up_ms(space.network(own), space.task.input_shape) + 0.02 for own in genotypes]
    assert len(set(true)) > 2
    assert list(map(search_space.predicted_ms, genotypes)) == pytest.approx(true, abs=0.01)


def test_nothing_is_predicted_to_beat_the_fastest_network(machine):
    fastest = nas.latency(*settings_of("cells"))["fastest_ms"]
    machine.slow = lambda module: 50 * (sum(isinstance(layer, nn.Conv2d) for layer in module.modules()) > 20)
    span = nas.latency(*settings_of("cells"))
    assert span["slowest_ms"] > 20
    assert span["fastest_ms"] == pytest.approx(fastest, abs=0.01)


def test_a_given_network_that_is_too_slow_is_said_to_be(machine, tmp_path, caplog):
    nas.train(*settings_of("cells", "search.max_latency_ms=0.01"), genotype="darts_v2", out=tmp_path / "run")
    assert "and search.max_latency_ms is 0.01." in caplog.text


def test_the_correlation_script(machine, monkeypatch, capsys):
    recipe, settings = settings_of("cells")
    monkeypatch.setattr("sys.argv", ["script", recipe, *settings, "--networks", "4"])
    runpy.run_path(str(ROOT / "scripts" / "latency_correlation.py"), run_name="__main__")
    said = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert said["Spearman of the prediction"] == "1.000"
    assert float(said["mean error"].rstrip("%")) < 0.5


@pytest.mark.parametrize(
    ("family", "strategy"),
    [("cells", "gradient"), ("nb201", "evolution"), ("mobile", "single_path"), ("timed_net", "guided")],
)
def test_a_search_keeps_to_it_in_every_family_and_strategy(family, strategy, machine, tmp_path):
    budget, run = budget_for(family), tmp_path / "run"
    timed = len(machine.timed)
    trials = [f"search.strategy={strategy}", "search.trials=2", "search.trial_epochs=1", "search.shortlist=4"]
    recipe, settings = settings_of(family, f"search.max_latency_ms={budget}", *trials)
    result = nas.search(recipe, for_strategy(*settings), out=run)
    assert len(machine.timed) <= timed + 1  # the ops' timings were cached
    space = space_of(nas.load_config(run))

    def true(genotype):
        return made_up_ms(space.network(nas.load_genotype(genotype)), space.task.input_shape) + 0.02

    assert max(true(own["text"]) for own in candidates(run)) <= budget + 0.01
    assert result["latency_ms"] == pytest.approx(true(run))
    assert result["latency_ms"] <= budget


@pytest.mark.parametrize("trials", [0, 3])
@pytest.mark.slow
def test_a_network_that_is_slower_than_predicted_gives_way(trials, machine, tmp_path, caplog):
    recipe, settings = settings_of("cells", f"search.max_latency_ms={(budget := budget_for('cells', 0.6))}")
    settings += [f"search.trials={trials}", "search.trial_epochs=1"]
    first = nas.search(recipe, settings, out=tmp_path / "first")
    machine.slow = lambda module: budget - first["latency_ms"] + 0.15
    with caplog.at_level("INFO", "nas"):
        second = nas.search(recipe, settings, out=tmp_path / "second")
    assert "a faster one is sought" in caplog.text
    assert second["predicted_latency_ms"] < first["predicted_latency_ms"]
    assert second["latency_ms"] <= budget
    assert nas.search(recipe, settings, out=tmp_path / "second") == second


@pytest.mark.parametrize("trials", [0, 3])
def test_a_budget_that_no_network_meets_is_an_error_that_keeps_the_search(trials, machine, tmp_path, cli, monkeypatch):
    recipe, settings = settings_of("cells", f"search.trials={trials}", "search.trial_epochs=1")
    command, budget = ["run", recipe, *settings, "--out", (run := tmp_path / "run")], budget_for("cells", 0.6)
    machine.slow = lambda module: 100
    monkeypatch.setattr(accepting, "whole", lambda *given: whole(*given)._replace(name=f"anew {given[1].text}"))
    monkeypatch.setattr(latency, "whole", accepting.whole)  # so that the fastest network is timed again too
    least = re.search(r"can meet is ([\d.]+)\. ", cli(*command, f"search.max_latency_ms={budget}", status=2).err)[1]
    assert not (run / "checkpoints/train.safetensors").exists()
    done = cli(*command, f"search.max_latency_ms={least}")
    assert "search 1/" not in done.err
    assert "Trial of" not in done.err
    assert budget < json.loads(done.out)["latency_ms"] <= float(least)


@pytest.mark.parametrize(("factor", "warns"), [(0.6, True), (0.9, False), (1.2, False), (1.5, True)])
def test_timings_that_have_drifted_are_pointed_out(factor, warns, machine, tmp_path, caplog):
    recipe, settings = settings_of("cells", f"search.max_latency_ms={budget_for('cells', 0.6)}", "search.trials=0")
    machine.slow = lambda module: (factor - 1) * made_up_ms(module, (1, 12, 12))
    nas.search(recipe, settings, out=tmp_path / "run")
    assert ("timings may be unsteady" in caplog.text) == warns


def test_a_run_that_is_moved_continues_by_its_own_timings(machine, tmp_path):
    recipe, settings = settings_of("cells", f"search.max_latency_ms={budget_for('cells')}")
    nas.run(recipe, settings, out=tmp_path / "whole")
    with pytest.raises(nas.Paused):
        nas.run(recipe, [*settings, "runtime.pause_after_epochs=1"], out=tmp_path / "paused")
    shutil.rmtree(tmp_path / "cache")
    machine.timed.clear()
    nas.run(recipe, settings, out=(tmp_path / "paused").rename(tmp_path / "moved"))
    assert len(machine.timed) <= 1
    assert_same_bits(tmp_path / "whole", tmp_path / "moved")
    assert nas.load_config(tmp_path / "moved" / "config.yaml").search.latency_table is None
    assert nas.derive(tmp_path / "moved") == nas.load_genotype(tmp_path / "whole")
    assert "latency" in (tmp_path / "moved" / "report.html").read_text()


@pytest.mark.parametrize("epochs", [1, 3], ids=["in the search", "in the retraining"])
def test_a_moved_run_never_mixes_two_processors_timings(epochs, machine, monkeypatch, tmp_path, caplog):
    recipe, settings = settings_of("cells", f"search.max_latency_ms={budget_for('cells')}", "search.trials=0")
    with pytest.raises(nas.Paused):
        nas.run(recipe, [*settings, f"runtime.pause_after_epochs={epochs}"], out=tmp_path / "run")
    monkeypatch.setattr(timing, "processor", lambda: "another processor")
    if epochs == 3:
        monkeypatch.delattr(table, "choose_device")  # with nothing left to time, that device need not be here
    machine.timed.clear()
    assert ("latency_ms" in nas.run(recipe, settings, out=tmp_path / "run")) == (epochs == 3)
    assert ("not timed whole here" in caplog.text) == (epochs == 1)
    assert not machine.timed


def test_each_processor_has_its_own_cache(machine, monkeypatch, tmp_path):
    here = nas.latency(*settings_of("nb201"))
    assert here["machine"].startswith(timing.processor())
    monkeypatch.setattr(timing, "processor", lambda: "another processor")
    assert nas.latency(*settings_of("nb201"))["table"] != here["table"]


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_adds_timings_on_the_threads_that_it_began_with(is_released, machine, tmp_path):
    recipe, settings = settings_of("cells", f"search.max_latency_ms={budget_for('cells')}", "search.trials=0")
    with pytest.raises(nas.Paused):
        nas.search(recipe, [*settings, "runtime.pause_after_epochs=1"], out=tmp_path / "run")
    threads, seen = torch.get_num_threads(), []
    machine.slow = lambda module: seen.append(torch.get_num_threads()) or 0
    if is_released:  # which named neither its processor nor its threads apart
        stored = json.loads((path := tmp_path / "run/latency.json").read_text())
        del stored["threads"]
        path.write_text(json.dumps(stored | {"machine": stored["machine"].removeprefix(f"{timing.processor()}, ")}))
    with table._on_threads(threads + (not is_released)):
        assert "latency_ms" in nas.search(recipe, settings, out=tmp_path / "run")
    assert set(seen) == {threads}


def test_timings_come_over_from_another_device(machine, tmp_path, cli):
    recipe, settings = settings_of("nb201", "search.strategy=random")
    settings = for_strategy(*settings)
    span = json.loads(cli("latency", recipe, *settings, "--out", tmp_path / "phone.json", "--json").out)
    settings += [f"search.latency_table={tmp_path / 'phone.json'}"]
    budget = [f"search.max_latency_ms={(span['fastest_ms'] + span['slowest_ms']) / 2}"]
    machine.timed.clear()
    done = cli("search", recipe, *settings, *budget, "--out", tmp_path / "run")
    result = json.loads(done.out)
    assert not machine.timed
    assert "not timed whole here" in done.err
    assert "latency_ms" not in result
    assert span["fastest_ms"] < result["predicted_latency_ms"] <= (span["fastest_ms"] + span["slowest_ms"]) / 2

    def refusal(*more):
        return cli("search", recipe, *settings, *budget, *more, "--out", tmp_path / "no", status=2).err

    assert "has no timing of" in refusal("model.channels=6")
    assert "was timed in torch" in refusal("search.latency_runtime=onnxruntime")
    assert "µs of latency. Raise search.max_latency_ms" in refusal("search.max_latency_ms=0.01")
    for text in ("[1]", '{"runtime": "torch", "machine": "", "milliseconds": {"a": -1}}', "{"):
        (tmp_path / "phone.json").write_text(text)
        assert "no table of timings" in refusal()
    assert not (tmp_path / "no").exists()


def test_a_time_is_the_lowest_median_of_its_rounds(monkeypatch):
    now, lengths = [0.0], iter([9] * 5 + [3, 3, 50, 3, 1] + [4] * 15)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    assert timing.milliseconds(lambda: now.__setitem__(0, now[0] + next(lengths)), seconds=0) == 3000


def test_both_runtimes_run_the_module_that_is_timed(capfd):
    module = nn.Sequential(nas.CircularConv2d(2, 3, 5), nn.Flatten())
    torch.manual_seed(0)
    expected = module(torch.randn(1, 2, 6, 6))
    torch.manual_seed(0)
    assert distance(timing.in_torch(module, (2, 6, 6), torch.device("cpu"), channels_last=True)(), expected) < 1e-5
    for is_estimate in (False, True):
        torch.manual_seed(0)
        assert distance(timing.in_onnxruntime(module, (2, 6, 6), is_estimate)()[0], expected) < 1e-5
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3))
    timing.in_onnxruntime(pooled, (2, 6, 6), is_estimate=True)()
    assert "Expected shape" not in capfd.readouterr().err


def test_a_choice_that_cannot_be_timed_alone_is_refused(machine):
    def nested(classes, channels):
        inner = nas.Choice("inner", {"a": nn.Linear(144, classes), "b": nn.Linear(144, classes)})
        return nn.Sequential(nn.Flatten(), nas.Choice("outer", {"a": inner, "b": nn.Linear(144, classes)}))

    nas.register_network("nested_timed")(nested)
    with pytest.raises(nas.InputError, match="times each option alone"):
        nas.latency("quickstart", [*EMBEDDED, "model.family=nested_timed"])
