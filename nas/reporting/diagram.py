"""Cell diagrams in the style of the DARTS papers."""

import html
import logging
import os
import subprocess
import sys
import tempfile
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import graphviz

from nas.common.files import write_atomically, writing_output
from nas.errors import DrawingFailed, InputError, suggest
from nas.genotype import Genotype
from nas.genotype.cells import KINDS

log = logging.getLogger("nas")

FORMATS = ("svg", "png", "pdf", "dot")

_FAMILY_PREFIXES = {
    "circular": ("sep_circle_conv_", "dil_circle_conv_"),
    "optimal separable": ("opt_",),
    "separable": ("sep_conv_",),
    "dilated": ("dil_conv_",),
    "pooling": ("max_pool_", "avg_pool_"),
}
# Red and blue stay apart under the common kinds of colour blindness.
_FAMILY_COLOURS = {"circular": "#d62728", "optimal separable": "#0b5fd0"}
_FONT = "Helvetica,Arial,Liberation Sans,DejaVu Sans,sans-serif"

_DRAW = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


def op_family(op: str) -> str:
    """The group that an op is coloured and counted in. Users' own ops are "other"."""
    for family, prefixes in _FAMILY_PREFIXES.items():
        if op.startswith(prefixes):
            return family
    return {"skip_connect": "skip", "none": "none"}.get(op, "other")


def cell_dot(genotype: Genotype, kind: str) -> str:
    """The "normal" or "reduce" cell as DOT source. As in the papers, the labels count the nodes from 0."""
    if kind not in KINDS:
        raise InputError(f"There is no '{kind}' cell. {suggest(kind, KINDS)}")
    edges = getattr(genotype, kind)
    graph = graphviz.Digraph(
        kind,
        graph_attr={"rankdir": "LR", "pad": "0.15", "nodesep": "0.4"},
        node_attr={"shape": "rect", "style": "filled", "penwidth": "2", "width": "0.5", "height": "0.5"},
    )
    for part in ("node", "edge"):
        graph.attr(part, fontname=_FONT, fontsize="18")
    graph.node("0", "c_{k-2}", fillcolor="darkseagreen2")
    graph.node("1", "c_{k-1}", fillcolor="darkseagreen2")
    for node in range(2, 2 + len(edges) // 2):
        graph.node(str(node), str(node - 2), fillcolor="lightblue")
    graph.node("output", "c_{k}", fillcolor="palegoldenrod")
    for index, (op, source) in enumerate(edges):
        colour = _FAMILY_COLOURS.get(op_family(op))
        style = {"color": colour, "fontcolor": colour, "penwidth": "2"} if colour else {}
        # Graphviz reads entities such as &lt; even in plain labels.
        graph.edge(str(source), str(2 + index // 2), graphviz.escape(op.replace("&", "&amp;")), **style)
    for node in getattr(genotype, f"{kind}_concat"):
        graph.edge(str(node), "output")
    return graph.source


def draw_cell(genotype: Genotype, kind: str, format: str) -> bytes:
    """One cell as the content of a file in one of `FORMATS`."""
    if format not in FORMATS:
        raise InputError(f"Cannot draw in the format '{format}'. {suggest(format.lower(), FORMATS)}")
    source = cell_dot(genotype, kind).encode()
    return source if format == "dot" else _run_graphviz(source, format)


def render_cells(genotype: Genotype, out: Path, format: str = "svg") -> list[Path]:
    """Write `normal.*` and `reduce.*` into the folder `out`, and return their paths."""
    pictures = {out / f"{kind}.{format}": draw_cell(genotype, kind, format) for kind in KINDS}
    with writing_output():
        for path, picture in pictures.items():
            write_atomically(path, picture)
    return list(pictures)


def try_to_render_cells(genotype: Genotype, out: Path) -> bool:
    """For a run, whose training is worth more than its pictures. Where Graphviz fails, it gets the DOT files."""
    try:
        render_cells(genotype, out)
    except DrawingFailed as error:
        log.warning(f"{error} The run goes on, with .dot files in {out}.")
        render_cells(genotype, out, "dot")
        return False
    return True


@lru_cache(maxsize=64)  # a run draws its cell for the folder and again for the report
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
