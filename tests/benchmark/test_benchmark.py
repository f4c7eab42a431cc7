"""`nas bench`, its compiled rival, and `make gpu-check`."""

import json
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch
from support import CPU, ROOT, distance, random_batch, resolved

import nas
from nas.benchmark.baseline import TextbookSearch
from nas.benchmark.comparing import launches_on_card
from nas.benchmark.compiled import CompiledSearch
from nas.jobs import Job
from nas.reporting.machine import bench_text
from nas.spaces.families import space_of

SMALL = ["search.cells=3", "search.nodes=1", "search.batch_size=2", "data.image_size=8", "device=cpu"]


@pytest.mark.slow
def test_bench_reports_every_side(cli, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # generating the code takes many minutes
    result = json.loads(cli("bench", "pc_darts_circle", *SMALL, "--steps", 2, "--json").out)
    (case,) = result["cases"]
    for side in (case["product"], case["baseline"], case["compiled"]):
        assert 0 < side["fastest"] <= side["seconds"] <= side["slowest"]
        assert 35 < side["recipe_hours"] * 3600 / (12_500 * side["seconds"]) < 50  # 15 of 50 epochs are warm-up
        assert side["peak_mb"] > 0
    assert case["backend"] == "cpp"
    assert case["product"]["operators"] < case["baseline"]["operators"]
    assert case["speedup"] == case["baseline"]["seconds"] / case["product"]["seconds"]
    assert case["compiled_speedup"] == case["compiled"]["seconds"] / case["product"]["seconds"]
    assert f"{case['compiled_speedup']:.1f}×" in bench_text(result)
    if find_spec("triton"):
        assert case["on_card"]["bytes"] > case["on_card"]["launches"] > 100
        assert f"{case['on_card']['launches']:,}" in bench_text(result)


def test_a_step_that_needs_values_is_timed_without_its_count_of_launches():
    config = resolved("darts_first_order_cifar10", *SMALL, "search.methods=[dirichlet]")
    assert launches_on_card(Job("search", config)) is None


@pytest.mark.slow
def test_bench_times_retraining_and_scoring_without_the_compiler():
    small = ["model.cells=3", "model.channels=4", "train.batch_size=2", "data.image_size=8", "device=cpu"]
    result = nas.bench(["retrain_cifar", "score_cifar"], small, steps=1, compiled=False)
    assert [(case["backend"], case["compiled_speedup"]) for case in result["cases"]] == [("cpp", None)] * 2
    assert "score_cifar" in bench_text(result)


@pytest.mark.slow
def test_the_compiled_rival_takes_the_textbooks_step_in_whole_channels_last_blocks(monkeypatch):
    monkeypatch.setattr("torch._dynamo.config.disable", False)  # it reads TORCH_COMPILE_DISABLE once, at its import
    layouts, compile = [], torch.compile

    def backend(graph, inputs):
        if any(isinstance(x, torch.nn.Parameter) for x in inputs):
            layouts.append(all(x.stride(1) == 1 for x in inputs if x.dim() == 4 and len(x) == 7))
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend=backend, fullgraph=True, **options))
    changes = ["search.nodes=2", "search.space=[skip_connect, dil_conv_3x3]", "data.image_size=16"]
    config, searches = resolved("pc_darts_circle_cifar10", *SMALL, *changes), []
    images, labels = random_batch(config, 7).pieces[0][:2]
    batch = images.to(memory_format=torch.channels_last), labels
    for kind, how in ((TextbookSearch, CPU.device), (CompiledSearch, CPU)):
        torch.manual_seed(0)
        searches.append(search := kind(space_of(config), how))
        search.update_architecture(batch, batch)
        search.update_weights(batch)
    assert len(layouts) > 10
    assert all(layouts)
    weights = [torch.cat([weight.flatten() for weight in search.weights.tensors]) for search in searches]
    assert distance(*weights) < 1e-3
    assert distance(*(search.architecture[0] for search in searches)) < 1e-2


@pytest.fixture
def gpu_check():
    spec = spec_from_file_location("gpu_check", ROOT / "scripts" / "gpu_check.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def test_the_gpu_check_has_sound_settings_and_ten_minutes(gpu_check, tmp_path):
    for root in (None, "cifar"):
        parts = gpu_check.parts(root, tmp_path)
        assert sum(part.seconds + gpu_check.GRACE_SECONDS for part in parts) < 600
        config = resolved(gpu_check.RECIPE, *(word for word in parts[1].command if "=" in word))
        assert (config.data.channels, tuple(config.data.image_size)) == (3, (32, 32))


def test_the_gpu_check_writes_one_file_whatever_its_parts_do(gpu_check, tmp_path, monkeypatch, capsys):
    def parts(cifar10, scratch):
        programs = {
            "passes": (60, f"open(r'{scratch}/result.json', 'w').write('7'); print('fine')"),
            "fails": (60, f"raise SystemExit('no {ROOT}/nas, {Path.home()}/data')"),
            "hangs": (1, "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(600)"),
        }
        return [gpu_check.Part(name, limit, (sys.executable, "-c", code)) for name, (limit, code) in programs.items()]

    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(tmp_path / "check.json")])
    monkeypatch.setattr(gpu_check, "parts", parts)
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Test Card")
    assert gpu_check.main() == 1
    assert "Failed or unfinished: fails, hangs" in capsys.readouterr().out
    report = json.loads((tmp_path / "check.json").read_text())
    found = [(part["status"], part["output"] + part["messages"]) for part in report["parts"].values()]
    assert found[:2] == [(0, "fine\n"), (1, "no <CHECKOUT>/nas, <HOME>/data\n")]
    assert found[2][0] is None
    assert report["search_files"] == {"result.json": "7"}
