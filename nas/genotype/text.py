"""Telling which form a text is in, and reading it with errors that name the place."""

import json
import logging
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from nas import limits
from nas.errors import InputError, suggest
from nas.genotype.cells import Genotype, MisspeltKey, brief
from nas.genotype.layouts import from_data, holds_genotype
from nas.genotype.literals import Definition, SourceError, genotype_definitions, has_collection, parse
from nas.genotype.logs import Printed, last_printed
from nas.yaml_text import parse_yaml

log = logging.getLogger("nas")

_FENCE_OR_COMMENT = re.compile(r"^[ \t]*+(//.*|```\w*)$", re.MULTILINE)  # Markdown's, and JSON editors'
_QUOTED_FIRST_KEY = re.compile(r"""\s*+\{\s*+["']""")
_YAML_CELLS = re.compile(r"^[ \t]*+(normal|reduce)_concat *+:", re.MULTILINE)
_YAML_KEY = re.compile(r"""(^|\{)[ \t]*+["']?(genotype|(normal|reduce)[\w/]*+)["']? *+:""", re.MULTILINE)
_NOT_FOUND = (
    "No genotype found. Give JSON or YAML with the keys normal, normal_concat, reduce and reduce_concat, "
    f"of up to {limits.CONFIG_BYTES // 2**20} MB, or text that has a printed Genotype(normal=[...], ...)."
)
_SEVERAL = "This has several genotypes, and none can be chosen by name. Give just the one that you want."


def from_text(text: str, origin: str, name: str | None = None) -> Genotype:
    """Try the forms that must parse as a whole first, since they may quote a genotype that is not theirs."""
    text = _FENCE_OR_COMMENT.sub("", text)
    printed = last_printed(text)
    if len(text) <= limits.CONFIG_BYTES:  # only a log is longer, and parsing one whole would be slow
        with _located(origin, text):
            data = _parse_json(text)
            if data is None and (definitions := _parse_python(text, printed)):
                return _choose(definitions, name, origin)
        if data is None:
            data = _parse_yaml(text, origin, printed)
        if data is not None:
            with _located(origin, text):
                refuse_name(name)
                return _from_document(data)
    with _located(origin, text):
        if not printed:
            raise InputError(_NOT_FOUND)
        if _has_several_names(printed):
            raise InputError(_SEVERAL)
        refuse_name(name)
        return _from_log(text, printed, origin)


def refuse_name(name: str | None) -> None:
    if name is not None:
        raise InputError(f"Only Python source has named genotypes. Leave out the name {brief(name)}.")


@contextmanager
def _located(origin: str, text: str) -> Iterator[None]:
    """Start the message of any refusal with the file, and with the line where that is known."""
    try:
        yield
    except SourceError as error:
        raise InputError(f"{origin}, line {error.line}: {error}") from None
    except MisspeltKey as error:
        key = re.search(rf"""(?<!\w){re.escape(error.key[:100])}["']?\s*[:=]""", text)
        place = f"{origin}, line {_line_at(text, key.start())}" if key else origin
        raise InputError(f"{place}: {error}") from None
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _parse_json(text: str) -> Any:
    """None for other text, and for JSON with a repeated key, whose line the Python reader then names."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("repeated key")
        return dict(pairs)

    too_deep = InputError(f"This is nested more than {limits.NESTING} levels deep. Is it the right file?")
    try:
        data = json.loads(text, object_pairs_hook=unique)
    except ValueError:
        return None
    except RecursionError:
        raise too_deep from None
    level = [data]
    for _ in range(limits.NESTING + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for group in groups if not isinstance(group, str | int | float | None) for item in group]
    if level:
        raise too_deep
    return data


def _parse_python(text: str, printed: list[Printed]) -> dict[str, Definition]:
    """The genotypes that `text` defines, or none when it is not meant as Python."""
    try:
        statements = parse(textwrap.dedent(text))
    except SourceError:
        if _has_several_names(printed) or (_QUOTED_FIRST_KEY.match(text) and not printed):
            raise
        return {}
    definitions = genotype_definitions(statements)
    if not definitions and has_collection(statements):
        raise InputError(_SEVERAL)
    return definitions


def _has_several_names(printed: list[Printed]) -> bool:
    """Such a text is no log, and its last genotype is no better than the others."""
    return len({call.name for call in printed if call.name}) > 1


def _parse_yaml(text: str, origin: str, printed: list[Printed]) -> Any:
    """None when `text` is not meant as YAML."""
    if origin.lower().endswith((".yaml", ".yml")) or _YAML_CELLS.search(text):
        return parse_yaml(text, origin).value
    if not _YAML_KEY.search(text):
        return None
    if not printed:
        return parse_yaml(text, origin).value
    with suppress(InputError):  # a log, too, may have lines that start with "genotype:"
        if holds_genotype(data := parse_yaml(text, origin).value):
            return data
    return None


def _from_document(data: Any) -> Genotype:
    """Parsed data, where the genotype may also be a string in the printed form."""
    inner = data.get("genotype") if isinstance(data, Mapping) and "normal" not in data else data
    if isinstance(inner, str) and len(printed := last_printed(inner)) == 1 and printed[0].source:
        try:
            return _from_call(printed[0].source)
        except SourceError as error:
            raise InputError(str(error)) from None  # its line counts from the start of the string
    return from_data(data)


def _from_definition(definition: Definition) -> Genotype:
    if isinstance(definition.value, SourceError):
        raise definition.value
    try:
        return _from_document(definition.value)
    except MisspeltKey:
        raise
    except InputError as error:
        raise SourceError(str(error), definition.line) from None


def _from_call(source: str) -> Genotype:
    definitions = genotype_definitions(parse(source))
    if "" not in definitions:
        raise SourceError(_NOT_FOUND)
    return _from_definition(definitions[""])


def _choose(definitions: dict[str, Definition], name: str | None, origin: str) -> Genotype:
    names = [known for known in definitions if known]
    if name is not None:
        if name not in names:
            mend = suggest(name, names) if names else "Leave the name out."
            raise InputError(f"No genotype is called {brief(name)}. {mend}")
        return _from_definition(definitions[name])
    first, *others = definitions.values()
    if any(other.value is not first.value for other in others):  # aliases of one genotype need no choice
        raise InputError(f"There are several genotypes. Choose one with --name: {', '.join(names)}.")
    genotype = _from_definition(first)
    if first.line > 1:
        log.info("%s: took the genotype on line %d.", origin, first.line)
    return genotype


def _from_log(text: str, printed: list[Printed], origin: str) -> Genotype:
    """The last complete genotype. If that one is invalid, an earlier one is no substitute."""
    for call in printed:
        if call.source is None:
            continue
        line = _line_at(text, call.start)
        try:
            genotype = _from_call(call.source)
        except SourceError as error:
            raise SourceError(str(error), line + error.line - 1) from None
        note = "" if call is printed[0] else "; a later one is cut off"
        log.info("%s: took the last complete genotype, on line %d%s.", origin, line, note)
        return genotype
    message = "The genotype is cut off: its brackets never close. Copy the whole of it."
    raise SourceError(message, _line_at(text, printed[0].start))
