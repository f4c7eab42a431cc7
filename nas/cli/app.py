"""The application, and the arguments and printing that commands share."""

import json
import os
import re
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import nas
from nas.common.plugins import load_plugins


class _BareFlags:
    """Typer would show each flag as taking a `<bool>`."""

    def get_params(self, context: Any) -> list[Any]:
        parameters = super().get_params(context)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_BareFlags, TyperCommand): ...


class SeveralGenotypes(_Command):
    """Reads `CONFIG --genotype A B` as `CONFIG --genotype A --genotype B`. A Typer option takes one value at a time."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        words: list[str] = []
        has_config = False
        for word in arguments:
            is_bare = not word.startswith("-") and words[-1:] not in (["--genotype"], ["--name"])
            is_setting = re.match(r"[\w.]+=", word) and not os.path.exists(word)
            follows_one = words[-2:-1] == ["--genotype"] or "".join(words[-1:]).startswith("--genotype=")
            words += ["--genotype", word] if has_config and is_bare and follows_one and not is_setting else [word]
            has_config |= is_bare
        return super().parse_args(context, words)


class _Group(_BareFlags, TyperGroup): ...


app = typer.Typer(cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
command = partial(app.command, cls=_Command)

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a recipe from `nas list`.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Such as train.epochs=10.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
RunsArgument = Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")]
_GENOTYPE_HELP = "A file, a run folder, a name from `nas list`, or the pasted text."
GenotypeArgument = Annotated[str, typer.Argument(metavar="G", help=_GENOTYPE_HELP)]
GenotypeOption = Annotated[str | None, typer.Option("--genotype", metavar="G", help=_GENOTYPE_HELP)]
NameOption = Annotated[str | None, typer.Option(help="Which genotype, of a file that has several.")]
OutOption = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="The run folder; a run in it continues. By default, a new one in runs/."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: Any) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(value, indent=2))


def named_genotype(genotype: str | None, name: str | None) -> Any:
    if name is not None and genotype is None:
        raise nas.InputError("--name chooses among the genotypes of a file. Give that file with --genotype.")
    return genotype if genotype is None or name is None else nas.load_genotype(genotype, name)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(nas.__version__)
        raise typer.Exit


@app.callback()
def _common(
    plugin: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE", help="Import a module or .py file that registers things of your own."),
    ] = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Differentiable architecture search. To begin: nas run quickstart"""
    load_plugins(plugin or ())
