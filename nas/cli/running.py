"""Commands that search and train."""

from pathlib import Path
from typing import Annotated

import typer

import nas
from nas.cli.app import (
    ConfigArgument,
    GenotypeOption,
    JsonOption,
    NameOption,
    OutOption,
    RunArgument,
    Settings,
    command,
    named_genotype,
    print_json,
)
from nas.errors import printable
from nas.reporting.machine import bench_text, plan_text
from nas.reporting.tables import study_table

_PANEL = "Search and train"


@command(rich_help_panel=_PANEL)
def run(config: ConfigArgument, settings: Settings = None, out: OutOption = None) -> None:
    """Search for a cell, retrain it, test it and write the report."""
    loaded = nas.load_config(config, settings or ())  # refuses a bad one before torch has loaded
    print_json(nas.run(loaded, out=out))


@command(rich_help_panel=_PANEL)
def search(config: ConfigArgument, settings: Settings = None, out: OutOption = None) -> None:
    """Search for a cell, and save its genotype."""
    loaded = nas.load_config(config, settings or ())
    print_json(nas.search(loaded, out=out))


@command(rich_help_panel=_PANEL)
def train(
    config: ConfigArgument,
    settings: Settings = None,
    genotype: GenotypeOption = None,
    name: NameOption = None,
    out: OutOption = None,
) -> None:
    """Train a network from scratch, and test it."""
    loaded = nas.load_config(config, settings or ())
    print_json(nas.train(loaded, genotype=named_genotype(genotype, name), out=out))


@command(rich_help_panel=_PANEL)
def plan(
    config: ConfigArgument,
    settings: Settings = None,
    genotype: GenotypeOption = None,
    name: NameOption = None,
    json: JsonOption = False,
) -> None:
    """Time a few real steps, and say how long a run will take and how much memory it needs."""
    loaded = nas.load_config(config, settings or ())
    result = nas.plan(loaded, genotype=named_genotype(genotype, name))
    print_json(result) if json else print(plan_text(result))


@command(rich_help_panel=_PANEL)
def study(
    config: ConfigArgument,
    settings: Settings = None,
    genotype: Annotated[
        list[str] | None, typer.Option(metavar="G", help="Compare these instead of searching. Repeat it for each.")
    ] = None,
    name: Annotated[
        list[str] | None, typer.Option(help="Which of the first --genotype's, if it has several. Repeat it for each.")
    ] = None,
    out: OutOption = None,
    json: JsonOption = False,
) -> None:
    """Search with several seeds, against random cells, and retrain the winner. Or run an ablation, by study.vary."""
    from nas.reporting.comparison import compare
    from nas.store.run_folder import RunFolder

    result = nas.study(config, settings or (), genotypes=genotype or (), names=name or (), out=out)
    table = compare([RunFolder.existing(result["run"])]).table() if "table" in result else study_table(result)
    print_json(result) if json else print(table.text(), *map(printable, result["verdicts"]), sep="\n")


@command(rich_help_panel=_PANEL)
def derive(
    run: RunArgument,
    settings: Settings = None,
    alpha: Annotated[bool, typer.Option("--alpha", help="Go by α, even if trials chose another.")] = False,
    epoch: Annotated[int | None, typer.Option(help="Use α as it was after this epoch, counted from 0.")] = None,
    perturb: Annotated[bool, typer.Option("--perturb", help="Derive from the supernet, by DARTS-PT.")] = False,
    tuning_epochs: Annotated[int, typer.Option(help="With --perturb: epochs between decisions.")] = 5,
    max_skips: Annotated[
        int | None, typer.Option(help="The most skip connections; for DARTS, in the normal cell.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the genotype.")] = None,
) -> None:
    """Print a search's genotype, or derive another from it."""
    genotype = nas.derive(
        run,
        settings or (),
        alpha=alpha,
        epoch=epoch,
        perturb=perturb,
        tuning_epochs=tuning_epochs,
        max_skips=max_skips,
        out=out,
    )
    print(genotype.to_json(), end="")


@command(rich_help_panel=_PANEL)
def bench(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE... KEY=VALUE...", help="Cases to run (all by default), and settings for them."),
    ] = None,
    steps: Annotated[int, typer.Option(help="Timed steps of each side.")] = 5,
    compiled: Annotated[bool, typer.Option(help="Also time torch.compile, which takes minutes a case.")] = True,
    json: JsonOption = False,
) -> None:
    """Time steps against the textbook baseline and the compiled plain modules."""
    cases, settings = ([word for word in words or () if ("=" in word) == wanted] for wanted in (False, True))
    result = nas.bench(cases, settings, steps=steps, compiled=compiled)
    print_json(result) if json else print(bench_text(result))
