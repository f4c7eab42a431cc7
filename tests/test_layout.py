"""The package's imports point down its layers, and only the spaces know the families."""

import ast
import graphlib
import re
import sys

import pytest
from support import ROOT, run_process

from nas.spaces.families import families

LAYERS = [
    *("cli", "workflows", "experiment", "benchmark", "library", "choosing", "selfcheck", "jobs", "reporting"),
    *("searching", "trials", "training", "runtime", "store", "engine", "spaces", "costs", "models", "data", "ops"),
    *("layers", "genotype", "config", "common", "errors"),
]
FILES = [path for path in sorted((ROOT / "nas").rglob("*.py")) if path.parent.name != "nas"]


def layer_of(path):
    return path.relative_to(ROOT).parts[1]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_file_lies_loose():
    assert {path.name for path in (ROOT / "nas").glob("*.py")} == {"__init__.py", "__main__.py", "errors.py"}


def test_the_tests_mirror_the_packages_and_import_no_other_test():
    tests = list((ROOT / "tests").rglob("test_*.py"))
    assert {path.parent.name for path in tests} <= {*LAYERS, "tests"}
    assert {path.stem for path in tests if path.parent.name == "tests"} == {"test_docs", "test_install", "test_layout"}
    assert [(path.name, name) for path in tests for name in imported(path) if name.startswith("test_")] == []


def test_imports_point_down():
    pairs = [(path, name.split(".")[1]) for path in FILES for name in imported(path) if name.startswith("nas.")]
    assert len(pairs) > 500
    assert [pair for pair in pairs if LAYERS.index(pair[1]) < LAYERS.index(layer_of(pair[0]))] == []


def module_of(name):
    """The file that an imported name lies in."""
    path = ROOT.joinpath(*name.split("."))
    found = [file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()]
    return found[0] if found else module_of(name.rpartition(".")[0])


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for types alone, count too."""
    graph = {path: {module_of(name) for name in imported(path) if name.startswith("nas.")} - {path} for path in FILES}
    assert ROOT / "nas/trials/trial.py" in graph[ROOT / "nas/trials/halving.py"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_manual_lists_the_same_layers():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "architecture.md").read_text().partition("\n## ")[0], re.M)
    assert re.findall(r"`(\w+)", " ".join(rows)) == LAYERS


def test_nothing_outside_the_spaces_tests_a_familys_name():
    def names_a_family(node):
        texts = [
            part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)
        ]
        return "family" in ast.unparse(node) and not families().keys().isdisjoint(texts)

    assert names_a_family(ast.parse('config.model.family != "cells"'))
    tests = (ast.Compare, ast.Match, ast.Subscript)
    outside = [path for path in FILES if layer_of(path) != "spaces"]
    found = [
        (path, node) for path in outside for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, tests)
    ]
    assert [(path.name, node.lineno) for path, node in found if names_a_family(node)] == []


def test_only_what_serves_darts_alone_imports_a_familys_folder():
    folders = tuple(f"nas.spaces.{path.parent.name}." for path in (ROOT / "nas" / "spaces").glob("*/space.py"))
    users = {
        path.name
        for path in FILES
        if layer_of(path) != "spaces" and any(name.startswith(folders) for name in imported(path))
    }
    assert users == {"importing.py", "compiled.py"}  # the original checkpoints, and the benchmark's rival


@pytest.mark.parametrize("text", ["22212220", "|none~0|+|none~0|none~1|+|none~0|none~1|none~2|", "mine:size=3"])
def test_reading_and_drawing_any_familys_genotype_needs_no_torch(text, tmp_path):
    script = f"import nas, sys; nas.render({text!r}, {str(tmp_path)!r}, 'dot'); sys.exit('torch' in sys.modules)"
    run_process(sys.executable, "-c", script)
