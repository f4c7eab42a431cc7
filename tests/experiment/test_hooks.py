"""Hooks for the user's own tools."""

import json
import os
import sys

import pytest
from manual import blocks
from support import NAS, TINY, metrics, run_process

import nas
from nas.common import hooks

PLUGIN = """
import json, nas

@nas.register_hook
class Noting(nas.Hook):
    def on_epoch(self, metrics):
        print(json.dumps(metrics), file=open("heard.jsonl", "a"), flush=True)
"""
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs(["0"])
losses = [point.value for point in client.get_metric_history(run.info.run_id, "train/loss")]
print(json.dumps([run.info.status, run.data.params["train.epochs"], run.data.metrics["top1"], losses]))
"""


class Listening(nas.Hook):
    def __init__(self):
        self.heard = []

    def on_start(self, run, settings):
        self.heard.append((run, settings["data.classes"]))

    def on_epoch(self, metrics):
        self.heard.append(metrics)

    def on_result(self, result):
        self.heard.append(result)


class Breaking(nas.Hook):
    def on_epoch(self, metrics):
        metrics.clear()
        raise ConnectionError("the server is down")


def test_a_hook_hears_each_epoch_once_across_a_pause_whatever_another_does(tmp_path, caplog):
    settings, hook = [*TINY, "search.trials=2", "search.trial_epochs=1", "train.baseline=true"], Listening()
    with pytest.raises(nas.Paused):
        nas.run("quickstart", [*settings, "runtime.pause_after_epochs=1"], out=tmp_path, hooks=hook)
    result = nas.run("quickstart", settings, out=tmp_path, hooks=[Breaking(), hook])
    first, *rest = metrics(tmp_path)
    assert len(rest) == 3
    assert hook.heard == [(tmp_path, 10), first, (tmp_path, 10), *rest, result]
    assert caplog.text.count("Breaking.on_epoch failed") == 1


def test_a_hook_that_cannot_be_made_leaves_the_others_listening(monkeypatch, caplog, tmp_path):
    class Unreachable(nas.Hook):
        def __init__(self):
            raise ConnectionError

    monkeypatch.setattr(hooks, "_registered", {"down": Unreachable})
    heard, other = [], nas.Hook()
    other.on_start = lambda run, _: heard.append(run)
    hooks.Hooks(other).start(tmp_path, {})
    assert heard == [tmp_path]
    assert "Unreachable.__init__ failed" in caplog.text


def test_hooks_that_cannot_be_called_are_refused_at_once(tmp_path):
    with pytest.raises(nas.InputError, match="instances of"):
        nas.run("quickstart", TINY, out=tmp_path / "run", hooks=[print])
    with pytest.raises(nas.InputError, match="Register them in a plugin"):
        nas.run("quickstart", [*TINY, "runtime.ranks=2"], out=tmp_path / "run", hooks=Listening())
    with pytest.raises(nas.InputError, match="without brackets"):
        nas.register_hook("mine")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_one_of_two_ranks_calls_a_plugins_hook(tmp_path):
    (tmp_path / "noting.py").write_text(PLUGIN)
    command = ["train", "quickstart", *TINY, "runtime.ranks=2", "--genotype", "darts_v2", "--plugin", "noting.py"]
    run_process(*NAS, *command, "--out", "run", cwd=tmp_path)
    assert list(map(json.loads, (tmp_path / "heard.jsonl").read_text().splitlines())) == metrics(tmp_path / "run")


@pytest.mark.slow
def test_the_manuals_hook_fills_a_local_mlflow_store(tmp_path):
    (plugin,) = (block for block in blocks("extending.md", "python") if "import mlflow" in block)
    (tmp_path / "tracking.py").write_text(plugin)
    variable, _, *command = blocks("extending.md", "sh")[-1].split()
    environment = os.environ | dict([variable.split("=")]) | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    said = run_process(*NAS, *command, *TINY, "--out", "run", cwd=tmp_path, env=environment)
    assert "failed" not in said.stderr
    read = run_process(sys.executable, "-c", READ_MLFLOW, cwd=tmp_path, env=environment)
    lines = metrics(tmp_path / "run")[2:]
    expected = ["FINISHED", "2", lines[-1]["test_top1"], [line["loss"] for line in lines]]
    assert json.loads(read.stdout.splitlines()[-1]) == expected
