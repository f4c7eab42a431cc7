"""YAML as plain data, with line numbers and without YAML 1.1's surprises (`3e-4` as text, `010` as 8)."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from nas.common import limits
from nas.errors import InputError

KeyPath = tuple[str, ...]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_REAL = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")


@dataclass(frozen=True)
class Document:
    value: Any
    lines: dict[KeyPath, int]


def parse_yaml(text: str, origin: str) -> Document:
    """Parse `text`. Every refusal names `origin` and the line."""
    try:
        _check_events(text, origin)
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "YAML allows no tab here; use spaces" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{origin}, line {line}: {problem}.") from None
    except (yaml.YAMLError, OverflowError, UnicodeError) as error:
        raise InputError(f"{origin} is not YAML text: {str(error).splitlines()[0]}.") from None
    builder = _Builder(origin)
    return Document(None if root is None else builder.build(root, ()), builder.lines)


def _check_events(text: str, origin: str) -> None:
    """Composing recurses, so depth is checked first, on the flat stream of events."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.BaseLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        place = f"{origin}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        _check_size(place, depth, count)
        if tag := getattr(event, "tag", None):
            raise InputError(f"{place}: tags such as '{tag[:80]}' are not read. Write plain values.")


def _check_size(place: str, depth: int, values: int) -> None:
    if depth > limits.NESTING:
        raise InputError(f"{place}: nested deeper than the limit of {limits.NESTING} levels.")
    if values > limits.YAML_VALUES:
        raise InputError(f"{place}: more values than the limit of {limits.YAML_VALUES:,}.")


class _Builder:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.lines: dict[KeyPath, int] = {}
        self.values = 0

    def build(self, node: yaml.Node, path: KeyPath) -> Any:
        self.values += 1
        _check_size(self._place(node), len(path), self.values)  # again, now that aliases are expanded
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, str(index))) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style else _plain_scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            if not isinstance(key, str):
                raise InputError(f"{self._place(key_node)}: a key must be a plain name.")
            if key in mapping:
                raise InputError(
                    f"{self._place(key_node)}: duplicate key '{key}', first given on line "
                    f"{self.lines[(*path, key)]}. Keep one of them."
                )
            self.lines[(*path, key)] = key_node.start_mark.line + 1
            mapping[key] = self.build(value_node, (*path, key))
        merged = mapping.pop("<<") if isinstance(mapping.get("<<"), dict) else {}
        return merged | mapping

    def _place(self, node: yaml.Node) -> str:
        return f"{self.origin}, line {node.start_mark.line + 1}"


def _plain_scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _REAL.fullmatch(text) else text
