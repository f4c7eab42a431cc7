"""PyTorch's hooks, on modules that a back end fuses or a graph replays."""

from unittest.mock import Mock

import pytest
import torch
from support import (
    CPU,
    NAS,
    TINY,
    distance,
    metrics,
    on,
    random_batch,
    resolved,
    run_process,
    searcher_for,
    trainer_for,
)
from torch.nn.utils import prune

import nas
from nas.runtime.compute import Compute
from nas.runtime.graphs import Replayer

CONFIG = resolved("quickstart", *TINY, "search.nodes=1", "data.image_size=8", "search.space=[none, sep_conv_3x3]")
GENOTYPE = nas.load_genotype("darts_v2")
KINDS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
PLUGIN = """
import atexit, collections, torch
calls = collections.Counter()
def count(module, inputs, output):
    calls[type(module).__name__] += torch.is_grad_enabled() and inputs[0].is_cpu
torch.nn.modules.module.register_module_forward_hook(count)
atexit.register(lambda: print("calls:", calls["SearchCell"], calls["DerivedCell"]))
"""


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["cells.1", "cells.1.pre1.norm"])
def test_a_hook_that_is_added_later_runs_until_it_is_removed(place, kind, backend):
    trainer, batch, heard, fused = trainer_for(CONFIG, GENOTYPE, on(backend)), random_batch(CONFIG), [], []
    trainer.gradient(batch)
    for (cell, name), run in trainer.engine.runners.items():
        trainer.engine.runners[cell, name] = lambda *given, run=run, cell=cell: fused.append(cell) or run(*given)
    cells = list(trainer.network.cells)
    with getattr(trainer.network.get_submodule(place), f"register_{kind}")(lambda *_: heard.append(kind)):
        hooked = trainer.gradient(batch)[0]
    assert (heard, fused) == ([kind], [cells[0], cells[2]])
    assert distance(hooked, trainer.gradient(batch)[0]) < 0.02
    assert (heard, fused[2:]) == ([kind], cells)


def test_hooks_that_change_values_give_what_the_plain_modules_give():
    gradients = []
    for compute in (on("plain"), CPU):
        searcher = searcher_for(CONFIG, compute, torch.float64)
        prune.l1_unstructured(searcher.network.cells[0].pre1.conv, "weight", 0.5)  # by a hook before each pass
        searcher.network.cells[2].edges[0].ops[0].register_forward_hook(lambda _, inputs, output: output + 1)
        gradients.append(searcher.joint_gradient(random_batch(CONFIG, dtype=torch.float64))[0])
    assert distance(*gradients) < 1e-9


@pytest.mark.parametrize("build", [searcher_for, lambda config, how: trainer_for(config, GENOTYPE, how)])
def test_a_graph_is_not_replayed_past_a_hook(build, monkeypatch):
    for name in ("graph_pool_handle", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(Replayer, "_warm_up", lambda self, function, inputs: function(*inputs))
    monkeypatch.setattr(Replayer, "_capture", lambda self, function, inputs: Mock(return_value=function(*inputs)))
    stage, heard = build(CONFIG, Compute(CPU.device, "cpp", replayer=Replayer(CPU.device))), []
    gradient, batch = getattr(stage, "gradient", None) or stage.weight_gradient, random_batch(CONFIG)
    for _ in range(4):
        gradient(batch)
    assert len(stage.compute.replayer.replays) == 1
    stage.network.classifier.register_forward_hook(lambda *_: heard.append(1))
    gradient(batch)
    assert heard == [1]


@pytest.mark.slow
def test_a_plugins_hook_hears_every_cell_of_a_run(tmp_path):
    (tmp_path / "counting.py").write_text(PLUGIN)
    settings = [*TINY, "data.limit=32", "search.epochs=1", "train.epochs=1", "search.nodes=1", "data.image_size=8"]
    done = run_process(
        *NAS, "run", "quickstart", *settings, "--plugin", tmp_path / "counting.py", "--out", tmp_path / "run"
    )
    searched, trained = map(int, done.stdout.partition("calls:")[2].split())
    assert "the cpp back end" in done.stderr
    steps = {line["stage"]: line["steps"] for line in metrics(tmp_path / "run")}
    assert (searched, trained) == (3 * 2 * steps["search"], 3 * steps["train"])  # cells, times passes
