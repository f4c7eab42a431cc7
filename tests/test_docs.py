"""The manual's examples and links."""

import json
import math
import re
import shlex
import sys

import onnx
import pytest
from manual import blocks
from support import NAS, ROOT, TINY, candidates, for_family, for_strategy, run_process
from typer.main import get_command

import nas
from nas.cli import app
from nas.config import recipe_names

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    """The words after `nas`, of each command in the page's shell examples."""
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", "")
    lines = re.findall(r"(?:^| )nas (.*)", script.replace("$kernel", "square").replace("$seed", "0"), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_has_real_flags_and_settings():
    examples = [words for page in PAGES for words in commands(page) if "--plugin" not in words]
    assert len(examples) > 50
    for name, *words in examples:
        given = get_command(app).commands[name].make_context(name, words).params
        if given.get("config") in recipe_names():
            nas.load_config(given["config"], given["settings"] or ())


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.slow
def test_the_tutorial_ends_with_the_files_that_it_names(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutorial = ROOT / "docs" / "tutorial.md"
    for words in commands(tutorial):
        cli(*words, *(TINY if "quickstart" in words else ()))
    files = re.findall(r"`((?:runs|cells)/[\w/]+\.\w+)`", tutorial.read_text())
    assert len(files) == 4 and all((tmp_path / file).exists() for file in [*files, "comparison.html"])


def test_the_example_op_and_method_search(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("extending.md", "python")[0])
    (tmp_path / "mine.yaml").write_text(blocks("extending.md", "yaml")[0])
    run_process(*NAS, "search", tmp_path / "mine.yaml", *TINY, "--out", tmp_path / "run")
    assert "dense_conv_3x3" in (tmp_path / "run" / "genotype.json").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", path.read_text(), re.M)
            ]
    keys = set(re.findall(r"(?<![\w./-])((?:data|search|model|train|study|runtime)\.[a-z_]+)", text))
    files = {key for key in keys if key.endswith((".py", ".csv", ".json", ".md", ".log", ".onnx", ".safetensors"))}
    assert keys - files <= nas.Config().flat().keys()


def test_every_paper_recipe_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in recipe_names() if not re.search(rf"\b{name}\b", manual)] == []


@pytest.mark.slow
def test_the_example_with_choices_runs_as_its_commands_say(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("own-network.md", "python")[2])
    for command in blocks("own-network.md", "sh")[0].splitlines():
        run_process(*NAS, *command.split()[1:], *for_family("mine"), cwd=tmp_path)
    assert nas.load_genotype(tmp_path / "runs/mine").choices.keys() == {"first", "second", "activation"}


@pytest.mark.slow
def test_the_resnet_example_keeps_its_budget_and_exports(tmp_path):
    script = blocks("own-network.md", "python")[1]
    assert len(script.splitlines()) <= 20
    brief = {"data.limit": 40, "search.epochs": 1, "train.epochs": 1}
    run_process(sys.executable, "-c", script.replace("settings, out", f"settings | {brief}, out"), cwd=tmp_path)
    weights = onnx.load(tmp_path / "resnet18.onnx").graph.initializer
    assert 1e6 < sum(math.prod(weight.dims) for weight in weights) < 4.1e6
    assert json.loads((tmp_path / "runs/resnet18_kernels/result.json").read_text())["parameters"] <= 4e6


def test_the_example_strategy_runs_as_its_command_says(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("extending.md", "python")[1])
    command = blocks("extending.md", "sh")[0].split()[1:]
    run_process(*NAS, *command[:2], *for_strategy(*TINY, *command[2:]), "--out", "run", cwd=tmp_path)
    assert len({line["text"] for line in candidates(tmp_path / "run")}) == 3


@pytest.mark.slow
def test_the_example_loss_and_optimiser_run_as_their_command_says(tmp_path):
    (plugin,) = (block for block in blocks("extending.md", "python") if "register_loss" in block)
    (command,) = (block.replace("\\\n", "").split()[1:] for block in blocks("extending.md", "sh") if "focal" in block)
    (tmp_path / "mine.py").write_text(plugin)
    run_process(*NAS, *command[:2], *TINY, *command[2:], "--out", "run", cwd=tmp_path)
    assert nas.load_config(tmp_path / "run").train.loss == {"focal": {"gamma": 1}}
    assert "top1" in run_process(*NAS, "evaluate", "run", cwd=tmp_path).stdout  # which needs no plugin
