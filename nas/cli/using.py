"""Commands that bring in, score and ship trained networks."""

from pathlib import Path
from typing import Annotated

import typer

import nas
from nas.cli.app import JsonOption, NameOption, RunArgument, Settings, command, print_json
from nas.reporting.tables import evaluation_table, prediction_table, robustness_table

_PANEL = "Use a trained network"


@command("import", rich_help_panel=_PANEL)
def import_checkpoint(
    checkpoint: Annotated[Path, typer.Argument(help="Weights saved by the original training scripts.")],
    genotype: Annotated[str, typer.Option(metavar="G", help="The genotype that they were trained with.")],
    settings: Settings = None,
    name: NameOption = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The new run folder.")] = None,
) -> None:
    """Turn a DARTS, PC-DARTS or circular-kernel checkpoint into a run folder."""
    print_json(nas.import_checkpoint(checkpoint, settings or (), genotype=nas.load_genotype(genotype, name), out=out))


@command(rich_help_panel=_PANEL)
def evaluate(
    run: RunArgument,
    settings: Settings = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Other images to score: anything that data.root may be.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Score a trained run on its test split: top-1, top-5 and per class."""
    result = nas.evaluate(run, settings or (), data=data)
    print_json(result) if json else print(evaluation_table(result).text())


@command(rich_help_panel=_PANEL)
def predict(
    run: RunArgument,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")],
    top: Annotated[int, typer.Option(help="Classes to give for each image.")] = 3,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a CSV file, with a row for each.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Name the likeliest classes of images, with their probabilities."""
    result = nas.predict(run, images, top=top, device=device, out=out)
    print_json(result) if json else print(prediction_table(result).text())


@command(rich_help_panel=_PANEL)
def export(
    run: RunArgument,
    format: Annotated[
        str | None, typer.Option(help="onnx, pt2 or safetensors. By default, that of --out, or onnx.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default RUN/export/model.FORMAT.")] = None,
) -> None:
    """Export a trained network, with its class names and preprocessing."""
    print(nas.export(run, format, out=out))


@command(rich_help_panel=_PANEL)
def robustness(
    words: Annotated[list[str], typer.Argument(metavar="RUN... KEY=VALUE...", help="Trained runs, and settings.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the JSON and the plot. By default the run's, or robustness/."),
    ] = None,
    repeats: Annotated[int, typer.Option(help="Seeded repeats at each angle.")] = 3,
    json: JsonOption = False,
) -> None:
    """Measure the test error on rotated and sheared images."""
    settings = [word for word in words if "=" in word and not Path(word).is_dir()]
    result = nas.robustness([word for word in words if word not in settings], settings, out=out, repeats=repeats)
    print_json(result) if json else print(robustness_table(result).text())
