import io
from collections import Counter
from xml.etree import ElementTree

import pygraphviz
import pytest
from PIL import Image

from nas.errors import InputError
from nas.genotype import Genotype
from nas.reporting.diagram import cell_dot, draw_cell, render_cells
from nas.spaces.genotypes import load_genotype

MIXED = Genotype(
    [("sep_circle_conv_5x5", 0), ("opt_sep_conv_3x3", 0), ("sep_conv_3x3", 2), ("dil_circle_conv_5x5", 1)],
    [3],
    [("max_pool_3x3", 0), ("skip_connect", 1)] * 3,
    [2, 4],
)


@pytest.mark.parametrize("kind", ["normal", "reduce"])
@pytest.mark.parametrize("source", [MIXED, "nasnet", "amoebanet", "darts_v2"])
def test_a_cell_is_drawn_as_written(source, kind):
    genotype = load_genotype(source)
    cell, concat = getattr(genotype, kind), getattr(genotype, f"{kind}_concat")
    graph = pygraphviz.AGraph(string=cell_dot(genotype, kind))
    written = [(str(start), str(2 + i // 2), op) for i, (op, start) in enumerate(cell)]
    written += [(str(node), "output", "") for node in concat]
    assert Counter((*edge, edge.attr["label"]) for edge in graph.edges()) == Counter(written)
    labels = {node.attr["label"] for node in graph.nodes()}
    assert labels == {"c_{k-2}", "c_{k-1}", "c_{k}", *map(str, range(len(cell) // 2))}


def test_circular_ops_are_red_and_optimal_separable_ones_blue():
    graph = pygraphviz.AGraph(string=cell_dot(MIXED, "normal"))
    assert {edge.attr["label"]: edge.attr["color"] for edge in graph.edges() if edge.attr["color"]} == {
        "sep_circle_conv_5x5": "#d62728",
        "dil_circle_conv_5x5": "#d62728",
        "opt_sep_conv_3x3": "#0b5fd0",
    }


@pytest.mark.parametrize(
    ("op", "family"),
    [
        ("dil_circle_conv_5x5", "circular"),
        ("opt_dil_conv_3x3", "optimal separable"),
        ("sep_conv_7x7", "separable"),
        ("dil_conv_3x3", "dilated"),
        ("avg_pool_3x3", "pooling"),
        ("skip_connect", "skip"),
        ("none", "none"),
        ("conv_7x1_1x7", "other"),
    ],
)
def test_op_families(op, family):
    assert MIXED.op_group(op) == family


@pytest.mark.parametrize(
    ("format", "start"), [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")]
)
def test_every_format_is_written_quietly_without_dot(format, start, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PATH", "")
    paths = render_cells(MIXED, tmp_path / "cells", format)
    assert paths == [tmp_path / "cells" / f"{kind}.{format}" for kind in ("normal", "reduce")]
    assert all(path.read_bytes().startswith(start) for path in paths)
    assert capfd.readouterr() == ("", "")


def test_the_picture_runs_left_to_right_and_shows_red():
    picture = Image.open(io.BytesIO(draw_cell(MIXED, "normal", "png"))).convert("RGB")
    assert picture.width > 2 * picture.height
    assert (0xD6, 0x27, 0x28) in {colour for _, colour in picture.getcolors(2**24)}


def test_op_names_stay_text():
    names = ['say "hi"', "ends\\", "<b>bold</b>", r"\N \n \l", "&lt; & é", r"a\"]; b [c"]
    genotype = Genotype([(name, 0) for name in names], [4], MIXED.reduce, [2])
    svg = ElementTree.fromstring(draw_cell(genotype, "normal", "svg"))
    assert {text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")} >= set(names)


def test_bad_requests_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="'gif'"):
        render_cells(MIXED, tmp_path / "cells", "gif")
    assert not (tmp_path / "cells").exists()
    with pytest.raises(InputError, match="Did you mean 'reduce'"):
        cell_dot(MIXED, "reduction")
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        render_cells(MIXED, tmp_path / "file", "dot")
