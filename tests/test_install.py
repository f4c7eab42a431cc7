"""What is installed, and who gets Zig. `make install` is run with a stand-in for pip."""

import os
import re
import shlex
import shutil
import sys
import tomllib
from importlib.resources import files

import pytest
from support import ROOT, run_process


def test_the_version_heads_the_changelog(cli):
    assert re.findall(r"^## (.*\n)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == cli("--version").out


def test_type_checkers_may_read_the_package():
    """Under `make test-lowest`, the package is the wheel's."""
    assert (files("nas") / "py.typed").is_file()


def test_every_dependency_has_a_lowest_version():
    pins = run_process(sys.executable, ROOT / "scripts" / "lowest_versions.py").stdout.splitlines()
    assert [pin for pin in pins if not re.fullmatch(r"[\w-]+==[\d.]+", pin)] == []
    assert {"torch", "pydantic", "typer", "onnx", "pyarrow"} <= {pin.partition("=")[0] for pin in pins}


def test_only_its_own_extra_brings_zig():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["optional-dependencies"] | {"plain": project["dependencies"]}
    assert [name for name, requirements in groups.items() if "zig" in " ".join(requirements)] == ["zig"]


def write_program(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("compiler", "extras"), [("working", ["dev"]), ("missing", ["dev", "zig"]), ("failing", ["dev", "zig"])]
)
def test_make_adds_zig_only_where_no_compiler_works(compiler, extras, tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    write_program(tmp_path / ".venv/bin/pip", 'echo "$@" >> pip.log')
    write_program(tmp_path / ".venv/bin/python", f'exec {shlex.quote(sys.executable)} "$@"')
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ziglang'] = None\n")
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "NAS_CPU_KERNELS": "0", "MAKEFLAGS": ""}
    if compiler == "working":
        if not shutil.which(os.environ.get("CXX") or "c++") and not os.environ.get("CI"):
            pytest.skip("no C++ compiler")
    else:
        tools = tmp_path / "tools"
        tools.mkdir()
        for name in ("test", "touch"):
            (tools / name).symlink_to(shutil.which(name))
        if compiler == "failing":
            write_program(tools / "c++", "exit 1")
        variables |= {"PATH": str(tools), "CXX": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    run_process(shutil.which("make"), "install", cwd=tmp_path, env=variables)
    assert (tmp_path / "pip.log").read_text().splitlines() == [f"install --editable .[{extra}]" for extra in extras]
