import dataclasses
import json
import pickle
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

from nas.common import limits
from nas.common.files import shipped
from nas.errors import InputError
from nas.genotype import Genotype
from nas.spaces.genotypes import load_genotype, shipped_genotypes

CELL = [["sep_conv_3x3", 0], ["skip_connect", 1], ["max_pool_3x3", 2], ["sep_conv_3x3", 0]]
FIELDS = {"normal": CELL, "normal_concat": [2, 3], "reduce": CELL[:2], "reduce_concat": [2]}
SMALL = Genotype(**FIELDS)


def test_it_is_a_frozen_value_whatever_it_was_built_from():
    same = Genotype([(op, np.int64(i)) for op, i in CELL], range(2, 4), tuple(CELL[:2]), (2,))
    assert {same, SMALL, pickle.loads(pickle.dumps(SMALL))} == {SMALL}
    assert same.to_json() == SMALL.to_json()
    assert same.reduce == (("sep_conv_3x3", 0), ("skip_connect", 1))
    assert same.ops == {"sep_conv_3x3", "skip_connect", "max_pool_3x3"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        same.normal = ()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normal": []}, "'normal' must be a list"),
        ({"normal": "sep_conv_3x3"}, "'normal' must be a list"),
        ({"normal": CELL[:3]}, "odd number of edges"),
        ({"normal": CELL[:2] * (limits.NODES + 1)}, "limit of 32 nodes"),
        ({"reduce": [["a", 0], [1, "b"]]}, r"reduce\[1\] must be an \(op, input\) pair"),
        ({"reduce": [["a", 0], ["b", 2]]}, "input 2, but it feeds node 2"),
        ({"reduce": [["a", 0], ["b", -1]]}, "input -1"),
        ({"reduce": [["a", 0], ["b", True]]}, "input True"),
        ({"reduce": [["a", 0], ["b", 0.5]]}, "input 0.5"),
        ({"reduce": [["a", 0], ["b", 16**5000]]}, "a huge number"),
        ({"reduce": [["a", 0], ["none", 1]]}, "only a search"),
        ({"reduce": [["a", 0], ["", 1]]}, "printable"),
        ({"reduce": [["a", 0], ["b\x1b[2J", 1]]}, "printable"),
        ({"reduce": [["a", 0], ["b" * 65, 1]]}, "printable"),
        ({"normal_concat": []}, "must be a list of nodes"),
        ({"normal_concat": "23"}, "must be a list of nodes"),
        ({"normal_concat": [2, 2]}, "node 2 twice"),
        ({"normal_concat": [1, 2]}, r"has 1, .* Choose from \[2, 3\]"),
        ({"normal_concat": range(2, 10**30)}, "has 4"),
    ],
)
def test_a_broken_structure_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        Genotype(**FIELDS | change)


def test_saving_keeps_version_and_provenance_with_a_node_a_line(tmp_path):
    path = tmp_path / "run" / "genotype.json"
    SMALL.save(path, epoch=3, alpha=[[0.5, float("inf")]])
    text = path.read_text()
    assert json.loads(text) == {"version": 1, **FIELDS, "epoch": 3, "alpha": [[0.5, float("inf")]]}
    assert '    ["sep_conv_3x3", 0], ["skip_connect", 1],' in text.splitlines()
    assert load_genotype(path) == load_genotype(path.parent) == SMALL


def test_provenance_cannot_replace_a_cell():
    with pytest.raises(InputError, match="'normal' is one of"):
        SMALL.to_json(normal=[])


@pytest.mark.parametrize(("version", "message"), [(2, "version 2.*Upgrade"), ("new", "no format version")])
def test_an_unknown_version_is_refused_before_anything_else(version, message):
    with pytest.raises(InputError, match=message):
        Genotype.from_dict({"version": version, "cells": []})


def test_the_python_form_is_what_the_original_scripts_evaluate():
    original = namedtuple("Genotype", "normal normal_concat reduce reduce_concat")
    evaluated = eval(SMALL.to_python(), {"Genotype": original})
    assert evaluated.normal == [tuple(edge) for edge in CELL]
    assert Genotype(*evaluated) == SMALL


@pytest.mark.parametrize("name", shipped_genotypes())
def test_a_shipped_genotype_names_its_source_and_survives_every_form(name):
    genotype = load_genotype(name)
    assert json.loads((shipped("genotypes") / f"{name}.json").read_text())["source"]
    for form in (genotype, genotype.to_dict(), genotype.to_json(), genotype.to_python(), repr(genotype)):
        assert load_genotype(form) == genotype


def test_o_darts_is_darts_v2_with_optimal_separable_convolutions():
    darts = load_genotype("darts_v2").to_python()
    assert load_genotype("o_darts") == load_genotype(
        darts.replace("'sep_conv", "'opt_sep_conv").replace("'dil_conv", "'opt_dil_conv")
    )


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    SMALL.save("~/mine.json")
    assert load_genotype("~/mine.json") == load_genotype(tmp_path / "mine.json") == SMALL


def test_a_folder_hides_a_shipped_name_only_when_it_has_a_genotype(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nasnet").mkdir()
    assert load_genotype("nasnet").reduce_concat == (4, 5, 6)
    SMALL.save("nasnet/genotype.json")
    assert load_genotype("nasnet") == SMALL


def test_a_source_that_is_not_there_is_named(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'darts_v2'"):
        load_genotype("DARTS_V2")
    with pytest.raises(InputError, match=r"no file.*run \(1\)/g.json"):
        load_genotype(str(tmp_path / "run (1)/g.json"))
    with pytest.raises(InputError, match=r"has no genotype\.json"):
        load_genotype(tmp_path)


def test_an_empty_source_is_not_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SMALL.save("genotype.json")
    with pytest.raises(InputError, match="no file"):
        load_genotype("")


def test_reading_and_drawing_do_not_load_torch():
    code = "import sys, nas.genotype, nas.reporting.diagram; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_printed_form_has_the_family_and_text_and_its_cells_are_what_counts(cli):
    printed, genotype = cli("genotype", "darts_v2").out, load_genotype("darts_v2")
    assert (json.loads(printed)["family"], json.loads(printed)["text"]) == ("cells", genotype.to_python())
    assert not cli("genotype", printed).err
    assert load_genotype(printed.replace('"sep_conv_3x3"', '"mine"', 1)).normal[0][0] == "mine"
    assert "commas" in cli("genotype", printed.replace("5],\n", "5]\n", 1), status=2).err
    assert Genotype(**dataclasses.asdict(genotype)) == genotype
