"""Telling which form a text is in, and reading it with errors that name the place."""

import json
import logging
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from nas.common import limits
from nas.common.yaml_text import parse_yaml
from nas.errors import InputError
from nas.genotype.cells import MisspeltKey, brief
from nas.genotype.documents import Reading, from_data, holds_genotype
from nas.genotype.literals import (
    Definition,
    SourceError,
    collection_definitions,
    genotype_definitions,
    has_collection,
    parse,
)
from nas.genotype.logs import Printed, last_printed
from nas.genotype.several import chosen_name, entries

log = logging.getLogger("nas")

FENCE_OR_COMMENT = re.compile(r"^[ \t]*+(//.*|```\w*)$", re.MULTILINE)  # Markdown's, and JSON editors'
_OUR_ONE_LINE_COPY = re.compile(r'"text": "Genotype\([^"\n]*+"')
_QUOTED_FIRST_KEY = re.compile(r"""\s*+\{\s*+["']""")
_YAML_CELLS = re.compile(r"^[ \t]*+(normal|reduce)_concat *+:", re.MULTILINE)
_YAML_KEY = re.compile(r"""(^|\{)[ \t]*+["']?(genotype|(normal|reduce)[\w/]*+)["']? *+:""", re.MULTILINE)
_NOT_FOUND = (
    "No genotype found. Give JSON or YAML with the keys normal, normal_concat, reduce and reduce_concat, "
    f"or text that has a printed Genotype(normal=[...], ...). YAML may be {limits.CONFIG_BYTES // 2**20} MB."
)
_CUT_OFF = "The genotype is cut off: its brackets never close. Copy the whole of it."
_SEVERAL = "This has several genotypes, and none can be chosen by name. Give just the one that you want."


def from_text(text: str, origin: str, name: str | None = None) -> Reading:
    """Try the forms that must parse as a whole first, since they may quote a genotype that is not theirs."""
    text = FENCE_OR_COMMENT.sub("", text)
    if '"normal_concat"' in text:  # or damaged JSON would be read by its one-line copy, which lacks the edits
        text = _OUR_ONE_LINE_COPY.sub('"text": ""', text)
    printed = last_printed(text)
    is_short = len(text) <= limits.CONFIG_BYTES  # only a log or JSON is longer, and the other parsers are slow
    with _located(origin, text):
        data = _parse_json(text)
        if data is None and is_short and (definitions := _parse_python(text, printed)):
            return _choose(definitions, name, origin)
    if data is None and is_short:
        data = _parse_yaml(text, origin, printed)
    with _located(origin, text):
        if data is not None:
            return from_document(data, origin, name)
        if not printed:
            raise InputError(_NOT_FOUND)
        if _has_several_names(printed):
            raise InputError(_SEVERAL)
        refuse_name(name)
        return _from_log(text, printed, origin)


def from_document(data: Any, origin: str, name: str | None) -> Reading:
    """Parsed data that is one genotype, or has some in its lists and dicts."""
    found = entries(data)
    if not found:
        refuse_name(name)
        return _from_entry(data)
    chosen = chosen_name(found, name)
    try:
        reading = _from_entry(found[chosen])
    except InputError as error:
        raise InputError(f"In the genotype {brief(chosen)}: {error}") from None
    if name is None:
        log.info("%s: took the genotype under %s.", origin, brief(chosen))
    return reading


def refuse_name(name: str | None) -> None:
    if name is not None:
        raise InputError(f"There are no named genotypes to choose from. Leave out the name {brief(name)}.")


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
    definitions = genotype_definitions(statements) or _collected(collection_definitions(statements))
    if not definitions and has_collection(statements):
        raise InputError(_SEVERAL)
    return definitions


def _collected(collections: dict[str, Definition]) -> dict[str, Definition]:
    """The genotypes in Python's lists and dicts."""
    for collection in collections.values():
        if isinstance(collection.value, SourceError):
            raise collection.value
    found = entries({name: collection.value for name, collection in collections.items()})
    line = min((collection.line for collection in collections.values()), default=1)
    return {name: Definition(value, line, is_wanted=True) for name, value in found.items()}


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


def _from_entry(data: Any) -> Reading:
    """Parsed data, where the genotype may also be a string in the printed form."""
    inner = data.get("genotype") if isinstance(data, Mapping) and "normal" not in data else data
    if isinstance(inner, str) and len(printed := last_printed(inner)) == 1:
        if printed[0].source is None:
            raise InputError(_CUT_OFF)
        try:
            return _from_call(printed[0].source)
        except SourceError as error:
            raise InputError(str(error)) from None  # its line counts from the start of the string
    return from_data(data)


def _from_definition(definition: Definition) -> Reading:
    if isinstance(definition.value, SourceError):
        raise definition.value
    try:
        return _from_entry(definition.value)
    except MisspeltKey:
        raise
    except InputError as error:
        raise SourceError(str(error), definition.line) from None


def _from_call(source: str) -> Reading:
    definitions = genotype_definitions(parse(source))
    if "" not in definitions:
        raise SourceError(_NOT_FOUND)
    return _from_definition(definitions[""])


def _choose(definitions: dict[str, Definition], name: str | None, origin: str) -> Reading:
    chosen = definitions[chosen_name({known: each.value for known, each in definitions.items()}, name)]
    reading = _from_definition(chosen)
    if name is None and chosen.line > 1:
        log.info("%s: took the genotype on line %d.", origin, chosen.line)
    return reading


def _from_log(text: str, printed: list[Printed], origin: str) -> Reading:
    """The last complete genotype. If that one is invalid, an earlier one is no substitute."""
    for call in printed:
        if call.source is None:
            continue
        line = _line_at(text, call.start)
        try:
            reading = _from_call(call.source)
        except SourceError as error:
            raise SourceError(str(error), line + error.line - 1) from None
        note = "" if call is printed[0] else "; a later one is cut off"
        log.info("%s: took the last complete genotype, on line %d%s.", origin, line, note)
        return reading
    raise SourceError(_CUT_OFF, _line_at(text, printed[0].start))
