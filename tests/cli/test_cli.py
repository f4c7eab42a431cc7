"""The commands, as a user runs them."""

import json
import sys

import pytest
import torch
from support import NAS, ROOT, TINY, metrics, run_process
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nas


def test_the_three_scripts_take_a_users_op_from_yaml_to_a_drawing(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "my_ops.py").write_text((ROOT / "tests" / "user_ops.py").read_text())
    (tmp_path / "project" / "mine.yaml").write_text(
        "extends: quickstart\nplugins: [my_ops]\nsearch:\n  space: [none, across]\n"
    )

    def script(name, *arguments):
        return run_process(sys.executable, ROOT / "scripts" / name, *arguments, cwd=tmp_path)

    searched = json.loads(script("search.py", "project/mine.yaml", *TINY).stdout)["run"]
    assert searched.startswith("runs/mine-")
    trained = script("train_eval.py", "project/mine.yaml", "--genotype", searched, *TINY, "--out", "trained")
    assert "train 2/2" in trained.stderr
    script("visualize.py", f"{searched}/genotype.json", "--out", "cells", "--format", "dot")
    assert "across" in (tmp_path / "cells" / "reduce.dot").read_text()

    # A run folder never chooses code to import.
    assert "--plugin" in run_process(*NAS, "evaluate", "trained", cwd=tmp_path, status=2).stderr
    again = run_process(*NAS, "evaluate", "trained", "--plugin", "project/my_ops.py", "--json", cwd=tmp_path)
    assert json.loads(again.stdout)["top1"] == json.loads(trained.stdout)["top1"]


def test_the_run_folder(finished_run):
    names = {
        "config.yaml",
        "genotype.json",
        "cells",
        "tensorboard",
        "checkpoints",
        "metrics.jsonl",
        "result.json",
        "report.html",
    }
    assert names <= {path.name for path in finished_run.iterdir()}
    assert all({"stage", "epoch", "loss", "steps", "train_seconds"} <= line.keys() for line in metrics(finished_run))
    result = json.loads((finished_run / "result.json").read_text())
    assert result["top1"] == metrics(finished_run)[-1]["test_top1"] > 40
    assert nas.cost(finished_run).items() <= result.items()
    assert result["parameters"] == sum(weight.numel() for weight in nas.load_model(finished_run).parameters())


def test_tensorboard_gets_curves_alpha_and_diagrams(finished_run):
    search, train, cells = (
        EventAccumulator(str(finished_run / "tensorboard" / name)).Reload() for name in ("search", "train", "cells")
    )
    assert [event.value for event in train.Scalars("train/loss")] == pytest.approx(
        [line["loss"] for line in metrics(finished_run)[3:]]
    )
    assert sum(tag.startswith("alpha") for tag in search.Tags()["scalars"]) == 2 * 5 * 12
    assert set(cells.Tags()["images"]) == {"cells/normal", "cells/reduce"}


def test_the_reported_accuracy_is_the_last_epochs_not_the_best(tmp_path, monkeypatch):
    scores = iter([90.0, 10.0])
    monkeypatch.setattr("nas.training.scoring.Scores.summary", lambda _: {"top1": next(scores)})
    assert nas.train("quickstart", TINY, genotype="darts_v2", out=tmp_path)["top1"] == 10


def test_a_fresh_process_loads_a_run_and_gets_the_logged_accuracy(tmp_path):
    settings = [*TINY, "data.limit=null", "train.epochs=1", "train.batch_size=64", "train.auxiliary_weight=0.4"]
    result = nas.train("quickstart", settings, genotype="pc_darts_circle_cifar10", out=tmp_path)
    program = f"""
import nas, numpy, torch
data = numpy.load({str(ROOT / "nas/data/fashion_mnist/images.npz")!r})
model = nas.load_model({str(tmp_path)!r})
assert not model.training and not any(isinstance(module, nas.CircularConv2d) for module in model.modules())
logits = model((torch.tensor(data["test_images"]) / 255 - 0.2857) / 0.3537)
print((logits.argmax(1).numpy() == data["test_labels"]).sum())
"""
    assert int(run_process(sys.executable, "-c", program).stdout) / 20 == pytest.approx(result["top1"])
    assert result["top1"] > 50


def test_a_search_is_not_a_trained_model_and_the_advice_works(tmp_path, cli):
    cli("search", "quickstart", *TINY, "--out", tmp_path)
    with pytest.raises(nas.InputError, match="Retrain"):
        nas.load_model(tmp_path)
    errors = {
        cli(*command, status=2).err
        for command in (["evaluate", tmp_path], ["export", tmp_path], ["predict", tmp_path, "x.png"])
    }
    cli(*errors.pop().partition("first: nas ")[2].split())
    assert not errors
    assert nas.load_model(tmp_path)(torch.zeros(3, 1, 28, 28)).shape == (3, 10)


@pytest.mark.parametrize("nodes", [1, 3, 5])
def test_any_number_of_nodes(nodes, tmp_path):
    nas.run("quickstart", [*TINY, f"search.nodes={nodes}", "search.space=darts", "search.epochs=1"], out=tmp_path)
    assert nas.load_genotype(tmp_path).normal_concat == tuple(range(2, nodes + 2))
    assert nas.load_model(tmp_path).classifier.in_features == nodes * 16


def test_concat_is_built_as_written(tmp_path):
    genotype = nas.load_genotype("darts_v2").to_dict() | {"normal_concat": [3, 4, 5]}
    nas.train("quickstart", TINY, genotype=genotype, out=tmp_path)
    cell, x = nas.load_model(tmp_path).cells[0], torch.randn(1, 12, 5, 5)
    partial = cell(x, x)
    cell.concat = (2, 3, 4, 5)
    assert torch.equal(partial, cell(x, x)[:, 4:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "quikstart"], "Did you mean 'quickstart'"),
        (["run", "quickstart", "train.epocs=1"], "Did you mean 'train.epochs'"),
        (["run", "quickstart", "train.epochs"], "key=value"),
        (["run", "quickstart", "train.epochs=ten"], "train.epochs is 'ten'"),
        (["run", "quickstart", "search.space=[none, sep_conv3x3]"], "Did you mean 'sep_conv_3x3'"),
        (["run", "quickstart", "search.space=circel"], "Did you mean 'circle'"),
        (["run", "quickstart", "search.space=[none]"], "other than 'none'"),
        (["run", "quickstart", "search.space=[skip_connect]", "search.max_skips=1"], "Raise search.max_skips"),
        (["run", "quickstart", f"plugins={ROOT}/tests/user_ops.py", "search.space=[forgets_stride]"], "use the stride"),
        (["run", "quickstart", "plugins=no_such_module"], "no_such_module"),
        (["run", "quickstart", "device=cuda:63"], "card"),
        (["run", "quickstart", "data.classes=3"], "the data has 10"),
        (["run", "quickstart", "data.mean=[1,2]"], "data.mean has 2 values"),
        (["run", "folder"], "data.root=PATH"),
        (["run", "resnet_cifar10"], "Use `nas train`"),
        (["train", "quickstart"], "--genotype"),
        (["train", "quickstart", "--genotype", "darts_v3"], "darts_v3"),
        (
            [
                "train",
                "quickstart",
                "--genotype",
                nas.load_genotype("darts_v2").to_json().replace("dil_conv", "dill_conv"),
            ],
            "Did you mean 'dil_conv_3x3'",
        ),
        (["train", "resnet_cifar10", "data.name=fashion_mnist", "model.depth=21"], "21"),
        (["train", "resnet_cifar10", "--genotype", "darts_v2"], "takes no genotype"),
        (["train", "quickstart", "train.init_from=nowhere"], "not a run folder"),
        (["evaluate", "nowhere"], "not a run folder"),
        (["report", "nowhere"], "not a run folder"),
        (["render", "darts_v2", "--format", "jpg"], "jpg"),
        (["bench", "dart"], "Did you mean 'darts'"),
        (["list", "opps"], "Did you mean 'ops'"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_bad_input_is_status_2_with_a_mend_and_leaves_nothing(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = cli(*arguments, status=2)
    assert message in output.err
    assert not output.out
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    "arguments", [["--help"], ["genotype", "darts_v2"], ["render", "darts_v2"], ["list", "recipes"]]
)
def test_light_commands_do_not_load_torch(arguments, tmp_path):
    done = run_process(sys.executable, "-X", "importtime", "-m", "nas", *arguments, cwd=tmp_path)
    assert done.stdout
    assert " typer\n" in done.stderr
    assert " torch\n" not in done.stderr


def test_genotype_cost_list_and_kernels(cli, tmp_path):
    python_form = cli("genotype", "darts_v2", "--python").out
    assert python_form.startswith("Genotype(normal=[('sep_conv_3x3', 0)")
    assert nas.Genotype.from_dict(json.loads(cli("genotype", python_form).out)) == nas.load_genotype("darts_v2")
    assert cli("cost", "darts_cifar10").out == "parameters: 3349342\nmacs: 528359040\n"
    assert json.loads(cli("cost", "quickstart", "--genotype", "darts_v1", "--latency", "--json").out)["latency_ms"] > 0
    assert all(
        name in cli("list").out for name in ("quickstart", "amoebanet", "circle", "opt_dil_conv_7x7", "dirichlet")
    )
    cli("kernels", "--out", tmp_path / "points.png")
    assert (tmp_path / "points.png").read_bytes().startswith(b"\x89PNG")


def test_every_export_of_the_package_exists():
    assert all(callable(getattr(nas, name)) for name in nas.__all__)


def test_a_runs_config_means_its_own_genotype_and_no_plugins(tmp_path, cli):
    (tmp_path / "trap.py").write_text("raise SystemExit(7)")
    run = tmp_path / "run"
    cli("train", "darts_cifar10", "data.name=fashion_mnist", *TINY, "--genotype", "nasnet", "--out", run)
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("plugins: []", f"plugins: [{tmp_path / 'trap.py'}]"))
    cli("train", run, "seed=1", "--out", tmp_path / "again")
    assert nas.load_genotype(tmp_path / "again") == nas.load_genotype("nasnet")
    assert nas.cost(run) == nas.cost(run, genotype="nasnet") != nas.cost(run, ["model.genotype=darts_v2"])
    other = nas.load_config(run, ["data.padding=2", "data.name=cifar100"]).data
    assert (other.classes, other.image_size, other.mean, other.padding) == (None, None, None, 2)


def test_settings_without_effect_are_refused(cli, tmp_path):
    assert "with model.kernel=square" in cli("cost", "resnet_cifar10", "model.internal_norm=true", status=2).err
    assert not cli("cost", "o_resnet_internal_norm_cifar10").err
    command = ["train", "quickstart", *TINY, "data.root=photos", "--genotype", "darts_v2", "--out", tmp_path]
    assert "add data.name=folder" in cli(*command, status=2).err


@pytest.mark.parametrize("command", [[], ["bench"], ["evaluate"], ["import"], ["list"]])
def test_help_shows_flags_as_flags(command, cli):
    assert "bool" not in cli(*command, "--help").out.lower()


def test_a_run_trains_and_reports_although_graphviz_fails(tmp_path, cli, monkeypatch):
    from nas.reporting import diagram

    monkeypatch.setattr(diagram, "_DRAW", "raise SystemExit('no layout')")
    monkeypatch.setattr(diagram, "_run_graphviz", diagram._run_graphviz.__wrapped__)
    output = cli("run", "quickstart", *TINY, "--out", tmp_path)
    assert "top1" in json.loads(output.out)
    assert "no layout" in output.err
    assert "no layout" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "cells" / "normal.dot").exists()
