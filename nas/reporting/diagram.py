"""Diagrams of genotypes, in the style of the DARTS papers."""

import html
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection
from functools import lru_cache
from importlib.util import find_spec
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import graphviz
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nas.common.files import write_atomically, writing_output
from nas.errors import DrawingFailed, InputError, suggest
from nas.genotype import AnyGenotype
from nas.genotype.graphs import Graph

log = logging.getLogger("nas")

FORMATS = ("svg", "png", "pdf", "dot")

_FILLS = {"input": "darkseagreen2", "inner": "lightblue", "output": "palegoldenrod"}
# Red and blue stay apart under the common kinds of colour blindness.
_GROUP_COLOURS = {"circular": "#d62728", "optimal separable": "#0b5fd0"}
_GROUP_FILLS = {"circular": "#fbe3e3", "optimal separable": "#dbe8fb", "skip": "white"}
_HIGHLIGHT, _HIGHLIGHT_FILL = "#b35c00", "#ffe9c7"
_FONT = "Helvetica,Arial,Liberation Sans,DejaVu Sans,sans-serif"

_DRAW = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


def cell_dot(genotype: AnyGenotype, kind: str, highlight: Collection[str] = ()) -> str:
    """One of the genotype's graphs, such as the "normal" cell, as DOT source."""
    graphs = genotype.graphs()
    if kind not in graphs:
        raise InputError(f"There is no '{kind}' cell. {suggest(kind, graphs)}")
    graph = graphs[kind]
    dot = graphviz.Digraph(
        kind,
        graph_attr={"rankdir": "TB" if graph.row_length else "LR", "pad": "0.15", "nodesep": "0.4"},
        node_attr={"shape": "rect", "style": "filled", "penwidth": "2", "width": "0.5", "height": "0.5"},
    )
    for part in ("node", "edge"):
        dot.attr(part, fontname=_FONT, fontsize="18")

    def coloured(op: str | None) -> dict[str, str]:
        if op in highlight:  # also thicker, to stand out in grey print
            return {"color": _HIGHLIGHT, "fontcolor": _HIGHLIGHT, "penwidth": "4"}
        colour = op and _GROUP_COLOURS.get(genotype.op_group(op))
        return {"color": colour, "fontcolor": colour, "penwidth": "2"} if colour else {}

    for node in graph.nodes:
        fill = _GROUP_FILLS.get(genotype.op_group(node.op), "gray92") if node.op else _FILLS[node.role]
        label = graphviz.nohtml(r"\n".join(_as_text(line) for line in (node.label, node.op) if line))
        dot.node(node.name, label, fillcolor=_HIGHLIGHT_FILL if node.op in highlight else fill, **coloured(node.op))
    turned = _fold(dot, graph) if graph.row_length else set()
    for source, target, op in graph.arrows:
        if {source, target} <= turned:
            dot.edge(target, source, dir="back")
        else:
            dot.edge(source, target, op and _as_text(op), **coloured(op))
    return dot.source


def _as_text(name: str) -> str:
    return graphviz.escape(name.replace("&", "&amp;"))  # Graphviz reads entities such as &lt; even in plain labels


def _fold(dot: graphviz.Digraph, graph: Graph) -> set[str]:
    """Lays the nodes out as a grid. A chain winds through it, so this returns the nodes of the rows that run back."""
    assert graph.row_length
    names, length = [node.name for node in graph.nodes], graph.row_length
    rows = [names[start : start + length] for start in range(0, len(names), length)]
    turned = {name for row in rows[1::2] for name in row} if graph.arrows else set()
    for number, row in enumerate(rows):
        spacers = [f"spacer {place}" for place in range(length - len(row) if number else 0)]
        rows[number] = row = (row + spacers)[:: -1 if row[0] in turned else 1]
        with dot.subgraph(graph_attr={"rank": "same"}) as level:
            for name in row:
                level.node(name, **({"style": "invis", "label": ""} if name in spacers else {}))
            for left, right in pairwise(row):
                level.edge(left, right, style="invis")
    for upper, lower in pairwise(rows):
        for above, below in zip(upper, lower, strict=True):
            dot.edge(above, below, style="invis", weight="100")
    dot.attr(concentrate="false", splines="ortho")
    return turned


def draw_cell(genotype: AnyGenotype, kind: str, format: str, highlight: Collection[str] = ()) -> bytes:
    """One graph as the content of a file in one of `FORMATS`."""
    if format not in FORMATS:
        raise InputError(f"Cannot draw in the format '{format}'. {suggest(format.lower(), FORMATS)}")
    source = cell_dot(genotype, kind, highlight).encode()
    return source if format == "dot" else _marked(_run_graphviz(source, format), format)


def _marked(picture: bytes, format: str) -> bytes:
    """So that it is known as one that may be replaced. The text formats are known by their list of fonts."""
    if format == "png":
        (notes := PngInfo()).add_text("Software", "nas render")
        Image.open(BytesIO(picture)).save(marked := BytesIO(), "png", pnginfo=notes)
        return marked.getvalue()
    return picture.replace(b"\nstartxref", b"\n% nas render\nstartxref") if format == "pdf" else picture


def render_cells(genotype: AnyGenotype, out: Path, format: str = "svg", highlight: Collection[str] = ()) -> list[Path]:
    """Write a file for each graph, such as `normal.svg`, into the folder `out`, and return their paths."""
    for op in sorted(set(highlight) - genotype.ops):
        log.warning(f"The genotype has no '{op}' to highlight. {suggest(op, genotype.ops)}")
    pictures = {out / f"{kind}.{format}": draw_cell(genotype, kind, format, highlight) for kind in genotype.graphs()}
    with writing_output():
        for path, picture in pictures.items():
            write_atomically(path, picture)
    return list(pictures)


def try_to_render_cells(genotype: AnyGenotype, out: Path) -> bool:
    """For a run, whose training is worth more than its pictures. Where Graphviz fails, it gets the DOT files."""
    try:
        render_cells(genotype, out)
    except DrawingFailed as error:
        log.warning(f"{error} The run goes on, with .dot files in {out}.")
        render_cells(genotype, out, "dot")
        return False
    return True


@lru_cache(maxsize=256)  # a report draws the same cell for many epochs
def _run_graphviz(source: bytes, format: str) -> bytes:
    """Draw with the Graphviz inside pygraphviz.

    It runs in a child process, since its Fontconfig is set up through the environment, and prints
    warnings about newer systems' settings straight to standard error.
    """
    with tempfile.TemporaryDirectory() as folder:
        fonts = Path(folder, "fonts.conf")
        fonts.write_text(_font_settings(), encoding="utf-8")
        child = subprocess.run(
            [sys.executable, "-P", "-c", _DRAW, format],
            input=source,
            capture_output=True,
            env={"FONTCONFIG_FILE": str(fonts), **os.environ},
        )
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DrawingFailed(f"Graphviz could not draw the cell ({reason}). The dot format works without it.")
    return child.stdout


def _font_settings() -> str:
    """The system's fonts and matplotlib's, so that labels are legible in a container that has none."""
    matplotlib = find_spec("matplotlib")  # importing it would take longer than drawing
    folders = matplotlib.submodule_search_locations if matplotlib else None
    return (
        '<fontconfig><include ignore_missing="yes">/etc/fonts/fonts.conf</include>'
        + "".join(f"<dir>{html.escape(folder)}/mpl-data/fonts/ttf</dir>" for folder in folders or ())
        + '<cachedir prefix="xdg">fontconfig</cachedir></fontconfig>'
    )
