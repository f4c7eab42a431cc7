"""NAS-Bench-201's cells as other tools write them: read, or refused by name."""

import json

import pytest

import nas

CELL = "|nor_conv_3x3~0|+|none~0|skip_connect~1|+|avg_pool_3x3~0|nor_conv_1x1~1|nor_conv_3x3~2|"
NNI = {"0_1": "conv_3x3", "0_2": "none", "0_3": "avg_pool_3x3", "1_2": "skip_connect", "1_3": "conv_1x1"}
NNI["2_3"] = "conv_3x3"
AUTODL = f"Structure(4 nodes with {CELL})"
FORMS = {
    "AutoDL": AUTODL,
    "AutoDL's log": f"[001] {AUTODL.replace('none', 'skip_connect')}\n[002] best: {AUTODL}, 91%\n[003] Structure(4 no",
    "NNI's JSON": json.dumps(NNI, indent=2),
    "NNI's hub": repr({f"cell/{edge}": op for edge, op in NNI.items()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_autodls_and_nnis_cells_are_read(form, tmp_path, cli):
    (path := tmp_path / "cell.txt").write_text(FORMS[form])
    assert [json.loads(cli("genotype", given).out)["text"] for given in (FORMS[form], path)] == [CELL, CELL]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(4, 0, 3, 1, 4, 3)", "NASLib"),
        ("[4 0 3 1 4 3]", "NASLib"),
        (json.dumps(dict(list(NNI.items())[:5])), "NNI's dict"),
        (json.dumps(dict.fromkeys(NNI, 2)), "NNI's dict"),
        ("Structure(3 nodes with |none~0|+|none~0|none~1|)", "has 3 nodes"),
    ],
)
def test_what_is_not_read_is_refused_by_name(text, message, cli):
    assert message in cli("genotype", text, status=2).err


def test_the_same_forms_as_pythons_values():
    assert nas.load_genotype(NNI).text == CELL
    with pytest.raises(nas.InputError, match="NASLib"):
        nas.load_genotype((4, 0, 3, 1, 4, 3))
