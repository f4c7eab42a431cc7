"""Genotypes as other people's repositories have them, read through the command."""

import json
import re
import subprocess
import sys
from collections import namedtuple

import pytest
import yaml
from support import NAS, TINY, run_process

import nas
from nas.spaces.genotypes import load_genotype

V1, V2 = load_genotype("darts_v1"), load_genotype("darts_v2")
OLD, PRINTED, DATA = V1.to_python(), V2.to_python(), V2.to_dict()
POSITIONAL = re.sub(r"\w+=", "", PRINTED)
FOUR = "normal normal_concat reduce reduce_concat"


@pytest.fixture
def read(cli, tmp_path):
    """Gives the cells that `nas genotype` prints for a file, and what else it says."""

    def run(text, *options, file="g.txt", status=0):
        (tmp_path / file).write_text(text)
        output = cli("genotype", tmp_path / file, *options, status=status)
        assert not status or file in output.err
        printed = json.loads(output.out or "{}")
        return {key: printed.get(key) for key in DATA}, output.err

    return run


def with_field(field, printed=PRINTED):
    return f"{printed[:-1]}, {field})"


HARMLESS = ["layout='cell'", "connects=None", "connects=[]", "name='mine'", "acc=97.2", "steps=4", "multiplier=4"]
HARMLESS += ["version=3", "alphas_normal=[[0.1, 0.9]]", "se=False", "dataset='cifar10'", "activation='ReLU'"]


@pytest.mark.parametrize("field", HARMLESS)
@pytest.mark.parametrize("around", ["{}", "BEST = {}", "12:00 genotype = {} (saved)", '{{"genotype": "{}"}}'])
def test_a_further_field_is_named_as_ignored(read, field, around):
    cells, said = read(around.format(with_field(field)))
    assert cells == DATA
    assert re.search(f"Warning: .*g.txt: ignored '{field.partition('=')[0]}'", said)


CHANGING = ["layout='linear'", "steps=5", "multiplier=3", "normal_bottleneck=0.5", "use_se=True", "connectN=2"]
CHANGING += ["normal2=[('sep_conv_3x3', 0)]", "last=[('sep_conv_3x3', 0)]", "activation='swish'", "stem_name='big'"]


@pytest.mark.parametrize("field", CHANGING)
def test_a_field_that_changes_the_network_is_refused(read, field):
    assert re.search(f"'{field.partition('=')[0]}' is .*Remove it", read(with_field(field), status=2)[1])


DECLARATIONS = [
    f"Genotype = namedtuple('Genotype', '{FOUR} layout')",
    f"Genotype = collections.namedtuple('Genotype', {[*FOUR.split(), 'layout']})",
    "class Genotype(NamedTuple):\n" + "".join(f"    {field}: Any\n" for field in [*FOUR.split(), "layout"]),
]


@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_a_positional_field_has_the_name_that_its_class_declares(read, declaration):
    cells, said = read(f"{declaration}\nA = " + with_field("'cell'", POSITIONAL))
    assert cells == DATA and "ignored 'layout'" in said
    assert "'layout' is 'linear'" in read(f"{declaration}\nA = " + with_field("'linear'", POSITIONAL), status=2)[1]


def test_positional_fields_have_the_declared_order(read):
    fields = ["name", "reduce", "reduce_concat", "normal", "normal_concat"]
    values = [(DATA | {"name": "mine"})[field] for field in fields]
    assert read(f"Arch = namedtuple('Arch', {fields})\nA = Arch{tuple(values)}")[0] == DATA
    assert load_genotype(namedtuple("Arch", fields)(*values)) == V2


def test_an_undeclared_positional_field_is_judged_by_its_value(read):
    for text in (with_field("'cell'", POSITIONAL), json.dumps([*DATA.values(), 97.2])):
        cells, said = read(text)
        assert cells == DATA and "ignored 'field 5'" in said
    assert "'field 5' is 'linear'" in read(with_field("'linear'", POSITIONAL), status=2)[1]


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump, repr])
def test_a_further_key_is_named_and_never_refused(read, dump):
    cells, said = read(dump(DATA | {"layout": "cell"}))
    assert cells == DATA and "ignored 'layout'" in said and "network" not in said
    cells, said = read(dump({"genotype": DATA | {"layout": "linear"}}))
    assert cells == DATA and "'layout' may describe a network other" in said


def test_our_own_keys_are_silent(read):
    stored = V2.to_json(
        epoch=1, ops=["none"], alpha={"normal": [[0.1]]}, beta={}, source="x", rule="y", chosen_from="z"
    )
    exported = {"version": 1, "nas": "0.1.0", "classes": ["a"], "preprocessing": {}, "model": {}, "genotype": DATA}
    for text in (stored, json.dumps(json.loads(stored) | {"genotype_version": 1}), json.dumps(exported)):
        assert read(text) == (DATA, "")


SEVERAL = {
    "printed": (json.dumps({"0": OLD, "1": PRINTED}), "0", "1"),
    "a list": (json.dumps([OLD, PRINTED]), "0", "1"),
    "dicts": (json.dumps({"old": V1.to_dict(), "new": DATA, "seed": 1}), "old", "new"),
    "records": (json.dumps([{"genotype": OLD}, {"genotype": DATA, "parent": OLD}]), "0", "1"),
    "under shared keys": (json.dumps({"runs": {"a": {"arch": OLD}, "b": {"arch": PRINTED}}}), "a", "b"),
    "under the usual key": (json.dumps({"genotype": {"a": OLD, "b": PRINTED}}), "a", "b"),
    "in groups": (json.dumps({"c10": [OLD], "svhn": [None, PRINTED]}), "c10/0", "svhn/1"),
    "namedtuples": (json.dumps([list(V1.to_dict().values()), list(DATA.values())]), "0", "1"),
    "a last comma": (json.dumps({"0": OLD, "1": PRINTED})[:-1] + ",}", "0", "1"),
    "longer than a config": (json.dumps({"0": OLD, "1": PRINTED, "notes": "x" * 2**20}), "0", "1"),
    "YAML": (yaml.safe_dump({"a": V1.to_dict(), "b": DATA}), "a", "b"),
    "a Python dict": (f"ALL = {{0: {OLD}, 1: {PRINTED}}}", "0", "1"),
    "a Python list": (f"[{OLD},\n {PRINTED}]", "0", "1"),
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_are_listed_and_one_is_chosen_by_name(read, form):
    text, first, second = SEVERAL[form]
    assert f"Choose one with --name: {first}, {second}." in read(text, status=2)[1]
    assert read(text, "--name", first)[0] == V1.to_dict()
    assert read(text, "--name", second)[0] == DATA
    assert f"Choose from: {first}, {second}." in read(text, "--name", "7", status=2)[1]


def test_python_chooses_from_a_mapping():
    assert load_genotype({"0": OLD, "1": PRINTED}, "1") == load_genotype({0: OLD, 1: DATA}, 1) == V2


def test_an_only_entry_needs_no_name(read):
    assert read(json.dumps({"0": PRINTED}))[0] == read(json.dumps({"0": PRINTED}), "--name", "0")[0] == DATA


def test_a_broken_entry_is_listed_and_spoils_no_other(read):
    text = json.dumps({"0": PRINTED, "1": OLD[:80]})
    assert "--name: 0, 1." in read(text, status=2)[1]
    assert re.search("'1'.*cut off", read(text, "--name", "1", status=2)[1])
    assert read(text, "--name", "0")[0] == DATA


def test_a_name_that_two_entries_have_is_refused(read):
    assert "'0' appears twice" in read(f'{{"0": "{OLD}", "0": "{PRINTED}"}}', "--name", "0", status=2)[1]
    assert "Two genotypes are called '0'" in read(repr({0: OLD, "0": PRINTED}), "--name", "0", status=2)[1]


def test_a_long_list_of_names_is_cut_short(read):
    assert "99 and 400 more, to 499." in read(json.dumps([PRINTED] * 500), status=2)[1]


KATIB = {
    "skip_connection": "skip_connect",
    "max_pooling_3x3": "max_pool_3x3",
    "avg_pooling_3x3": "avg_pool_3x3",
    "separable_convolution_3x3": "sep_conv_3x3",
    "separable_convolution_5x5": "sep_conv_5x5",
    "separable_convolution_7x7": "sep_conv_7x7",
    "dilated_convolution_3x3": "dil_conv_3x3",
    "dilated_convolution_5x5": "dil_conv_5x5",
}


def cells_of(ops):
    edges = [[op, i % 2] for i, op in enumerate(ops)]
    concat = list(range(2, 2 + len(edges) // 2))
    return {"normal": edges, "normal_concat": concat, "reduce": edges[::-1], "reduce_concat": concat}


def as_katib_logs(cells):
    def nested(edges):
        return [[tuple(a), tuple(b)] for a, b in zip(edges[::2], edges[1::2], strict=True)]

    printed = f"Genotype(normal={nested(cells['normal'])}, normal_concat=range(2, 6), "
    printed += f"reduce={nested(cells['reduce'])}, reduce_concat=range(2, 6))"
    return f"Final best Prec@1 = 61.0%\n\nBest-Genotype={printed.replace(' ', '')}\n"


KATIB_FORMS = {
    "its log": as_katib_logs,
    "printed": lambda cells: nas.Genotype(**cells).to_python(),
    "our JSON": lambda cells: nas.Genotype(**cells).to_json(),
    "YAML": yaml.safe_dump,
    "an entry": lambda cells: json.dumps({"best": cells}),
}


@pytest.mark.parametrize("form", KATIB_FORMS)
def test_katibs_op_names_are_translated(read, form):
    cells, said = read(KATIB_FORMS[form](cells_of(KATIB)))
    assert cells == cells_of(KATIB.values())
    assert "skip_connection as skip_connect" in said


def test_katibs_genotype_is_built(cli):
    theirs, ours = as_katib_logs(cells_of(KATIB)), json.dumps(cells_of(KATIB.values()))
    costs = [cli("cost", "darts_cifar10", "--genotype", text, "--json").out for text in (theirs, ours)]
    assert costs[0] == costs[1]


def test_translating_does_not_load_torch():
    code = f"import sys, nas; assert 'skip_connect' in nas.load_genotype({cells_of(KATIB)}).ops; "
    assert subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"]).returncode == 0


PLUGIN = """
import nas
from torch import nn

@nas.register_op("skip_connection")
def mine(channels, stride, context):
    return nn.Conv2d(channels, channels, 1, stride)
"""


@pytest.mark.slow
def test_a_plugins_op_keeps_a_name_of_katibs(cli, tmp_path):
    plugin, run = tmp_path / "mine.py", tmp_path / "run"
    plugin.write_text(PLUGIN)
    several = json.dumps({"a": cells_of(["skip_connection", "max_pooling_3x3"]), "b": DATA})
    # With --name, the genotype is read before the config's plugins are loaded.
    run_process(
        *NAS, "train", "quickstart", *TINY, f"plugins={plugin}", "--genotype", several, "--name", "a", "--out", run
    )
    assert json.loads(cli("genotype", run).out)["normal"] == [["skip_connection", 0], ["max_pool_3x3", 1]]
    assert "Unknown op 'skip_connection'" in cli("evaluate", run, status=2).err
    run_process(*NAS, "evaluate", run, "--plugin", plugin)


def test_a_searchs_file_keeps_its_names_outside_its_folder(read):
    cells = cells_of(["skip_connection", "skip_connect"])
    assert read(nas.Genotype(**cells).to_json(epoch=0, ops=["skip_connection", "skip_connect"])) == (cells, "")


def triples(edges):
    return [(op, 2 + i // 2, source) for i, (op, source) in enumerate(edges)]


def fair_darts(normal):
    return (
        f"Genotype(normal={normal}, normal_concat=range(2, 6), reduce={triples(V2.reduce)}, reduce_concat=range(2, 6))"
    )


TRIPLES = triples(V2.normal)


@pytest.mark.parametrize("order", [range(8), [6, 7, 4, 5, 2, 3, 0, 1], [0, 2, 4, 6, 1, 3, 5, 7]])
def test_fairdarts_triples_are_read_in_any_order(read, order):
    normal = [TRIPLES[i] for i in order]
    assert read(fair_darts(normal))[0] == DATA
    assert read(json.dumps(DATA | {"normal": [list(map(str, edge)) for edge in normal]}))[0] == DATA


@pytest.mark.parametrize(
    ("normal", "reason"),
    [
        (TRIPLES[:-1], "node 5 1 input"),
        ([*TRIPLES[:3], ("sep_conv_3x3", 4, 2), *TRIPLES[4:]], "node 3 1 input"),
        ([*TRIPLES, ("sep_conv_3x3", 4, 2), ("sep_conv_3x3", 4, 3)], "node 4 4 input"),
        (TRIPLES[:2] + TRIPLES[4:], "node 3 0 input"),
        (TRIPLES[:6], "'normal_concat' has 5"),
        ([("sep_conv_3x3", 2, 2), *TRIPLES[1:]], "from an earlier node"),
        ([(op, source, node) for op, node, source in TRIPLES], "neither"),
        ([(op, node - 2, source) for op, node, source in TRIPLES], "neither"),
    ],
)
def test_triples_that_make_no_cell_of_ours_are_refused_with_the_reason(read, normal, reason):
    assert reason in read(fair_darts(normal), status=2)[1]
