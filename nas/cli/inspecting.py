"""Commands that show and draw."""

from pathlib import Path
from typing import Annotated

import typer

import nas
from nas.cli.app import (
    ConfigArgument,
    GenotypeArgument,
    GenotypeOption,
    JsonOption,
    NameOption,
    RunsArgument,
    Settings,
    SeveralGenotypes,
    command,
    named_genotype,
    print_json,
)
from nas.errors import InputError, suggest
from nas.reporting.machine import doctor_text
from nas.reporting.tables import Table

_PANEL = "Inspect"


@command(rich_help_panel=_PANEL)
def genotype(
    source: GenotypeArgument,
    name: NameOption = None,
    python: Annotated[bool, typer.Option("--python", help="Print the form that the original scripts take.")] = False,
) -> None:
    """Read a genotype in any known form, and print it as JSON."""
    cells = nas.load_genotype(source, name)
    print(cells.to_python() if python else cells.described().rstrip())


@command(rich_help_panel=_PANEL)
def render(
    source: GenotypeArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the pictures go.")] = Path("cells"),
    format: Annotated[str, typer.Option(help="svg, png, pdf or dot.")] = "svg",
    highlight: Annotated[list[str] | None, typer.Option(metavar="OP", help="An op to draw in bold orange.")] = None,
    name: NameOption = None,
) -> None:
    """Draw a genotype's cells, blocks or choices."""
    print(*nas.render(nas.load_genotype(source, name), out, format, highlight=highlight or ()), sep="\n")


@command(rich_help_panel=_PANEL)
def report(
    runs: RunsArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .html, .csv, .md or .tex. By default RUN/report.html or comparison.html."),
    ] = None,
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write each chart there, as a PDF.")] = None,
    json: JsonOption = False,
) -> None:
    """Write the page of a run or a study; or compare any runs in one table, grouped over their seeds."""
    from nas.workflows.reporting import report_rows

    files = list(map(str, nas.report(runs, out=out, figures=figures)))
    print_json({"rows": report_rows(runs), "files": files}) if json else print(*files, sep="\n")


@command(rich_help_panel=_PANEL)
def cost(
    config: ConfigArgument,
    settings: Settings = None,
    genotype: GenotypeOption = None,
    name: NameOption = None,
    latency: Annotated[bool, typer.Option("--latency", help="Also time one image through the network.")] = False,
    json: JsonOption = False,
) -> None:
    """Count the parameters and MACs of the network that would be trained."""
    result = nas.cost(config, settings or (), genotype=named_genotype(genotype, name), latency=latency)
    print_json(result) if json else print(*(f"{key}: {value}" for key, value in result.items()), sep="\n")


@command(rich_help_panel=_PANEL)
def latency(
    config: ConfigArgument,
    settings: Settings = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the timings, for another machine.")] = None,
    json: JsonOption = False,
) -> None:
    """Time a search's ops on this machine, and give the range for search.max_latency_ms."""
    result = nas.latency(config, settings or (), out=out)
    print_json(result) if json else print(*(f"{key}: {value}" for key, value in result.items()), sep="\n")


@command(rich_help_panel=_PANEL, cls=SeveralGenotypes)
def score(
    config: ConfigArgument,
    settings: Settings = None,
    genotype: Annotated[
        list[str] | None, typer.Option(metavar="G...", help="Files, run folders, names from `nas list`, or texts.")
    ] = None,
    name: NameOption = None,
    json: JsonOption = False,
) -> None:
    """Score networks by the zero-cost proxies, and on a run's supernet. Higher is better."""
    first = named_genotype(genotype[0] if genotype else None, name)
    rows = nas.score(config, settings or (), genotypes=[first, *genotype[1:]] if genotype else ())
    shown = [["failed" if value is None else value for value in row.values()] for row in rows]
    for row, given in zip(shown, genotype or (), strict=False):
        row[0] = min(row[0], given, key=len)  # a DARTS cell's text is far wider than a terminal
    print_json(rows) if json else print(Table(["genotype", *list(rows[0])[1:]], shown).text())


@command(rich_help_panel=_PANEL)
def kernels(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")] = Path("kernel-points.png"),
    layout: Annotated[str, typer.Option(help="even or radial.")] = "even",
) -> None:
    """Draw the sample points of circular kernels of size 3, 5 and 7."""
    print(nas.draw_kernels(out, layout))


@command(rich_help_panel=_PANEL)
def doctor(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG] KEY=VALUE...", help="The config whose stages are checked, and settings."),
    ] = None,
    compile: Annotated[
        str | None, typer.Option(metavar="CARD", help="Only compile the Triton kernels, for a card such as sm_90.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Show the devices and back ends, and check each back end against the plain modules."""
    settings = list(words or ())
    config = settings.pop(0) if settings and ("=" not in settings[0] or Path(settings[0]).is_file()) else None
    result = nas.doctor(config, settings, compile=compile)
    print_json(result) if json else print(doctor_text(result))


@command("list", rich_help_panel=_PANEL)
def list_names(
    kind: Annotated[str | None, typer.Argument(help="One of the lists, such as recipes or ops.")] = None,
) -> None:
    """List the recipes, genotypes, families, spaces, ops, methods, strategies, proxies, losses and optimizers."""
    from nas.workflows.listing import LISTS

    if kind is not None and kind not in LISTS:
        raise InputError(f"There is no list of '{kind}'. {suggest(kind, LISTS)}")
    for title in [kind] if kind else LISTS:
        entries = LISTS[title]()
        width = max(map(len, entries))
        print(f"{title}:", *(f"  {name:{width}}  {note}".rstrip() for name, note in entries.items()), sep="\n")
