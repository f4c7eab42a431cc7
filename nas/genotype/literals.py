"""Python source as plain data, read from its syntax tree. Nothing is executed."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nas.common import limits
from nas.errors import InputError
from nas.genotype.cells import KINDS, brief
from nas.genotype.documents import holds_genotype
from nas.genotype.extras import Fields, positional_names
from nas.genotype.logs import last_printed
from nas.genotype.signatures import callee, name_arguments

_JSON_WORDS = {"true": True, "false": False, "null": None}
# Calls that only wrap their first argument: NumPy's and PyTorch's scalars, and conversions.
_WRAPPER = re.compile(r"(u?int|float)\d+|str_|tensor|array|list|tuple")


class SourceError(InputError):
    """A fault on a known line of the source."""

    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Definition:
    """What a top-level statement gives: plain data, or the `SourceError` that says why it cannot be read."""

    value: Any
    line: int
    is_wanted: bool


def parse(source: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes and such, in text we never run
            statements = ast.parse(source).body
    except SyntaxError as error:
        message = f"{error.msg[:200].rstrip('.')}. Check the brackets, commas and quotes."
        raise SourceError(message, error.lineno or 1) from None
    except (ValueError, RecursionError, MemoryError):  # the parser's answers to null bytes and deep nesting
        raise SourceError("This cannot be parsed as a genotype. Is it the right text?") from None
    name_arguments(statements)
    return statements


def genotype_definitions(statements: list[ast.stmt]) -> dict[str, Definition]:
    """The genotypes by name, as they stand after the last statement. A bare expression has the name ""."""
    return _definitions(statements, _is_genotype)


def collection_definitions(statements: list[ast.stmt]) -> dict[str, Definition]:
    """Likewise the lists and dicts of several genotypes."""
    found = _definitions(statements, _is_collection)
    if sum(isinstance(statement, ast.Expr) for statement in statements) > 1:
        found.pop("", None)  # these are the lines of a log
    return found


def _definitions(statements: list[ast.stmt], is_wanted: Callable[[ast.expr], bool]) -> dict[str, Definition]:
    scope: dict[str, Definition] = {}
    for statement in statements:
        names, expression = _binding(statement)
        if expression is not None:
            definition = _define(expression, scope, is_wanted(expression))
            for name in names:
                # A genotype that is replaced by other code stays listed, and is refused if it is chosen.
                was_wanted = name in scope and scope[name].is_wanted
                if name or definition.is_wanted:
                    scope[name] = Definition(definition.value, definition.line, definition.is_wanted or was_wanted)
        for name in (scope.keys() & set(_changed_names(statement))) - set(names):
            error = SourceError(
                f"{name} is changed by code, which is never run. Print the genotype, and give that.", statement.lineno
            )
            scope[name] = Definition(error, statement.lineno, scope[name].is_wanted)
    return {name: definition for name, definition in scope.items() if definition.is_wanted}


def has_collection(statements: list[ast.stmt]) -> bool:
    """Whether one statement has several genotypes, as a list, a dict or a function may."""
    return any(sum(map(_is_genotype_call, ast.walk(statement))) > 1 for statement in statements)


def _binding(statement: ast.stmt) -> tuple[list[str], ast.expr | None]:
    match statement:
        case ast.Assign(targets=targets, value=value):
            return [target.id for target in targets if isinstance(target, ast.Name)], value
        case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
            return [name], value
        case ast.Expr(value=ast.Call() | ast.Dict() | ast.List() as value):
            return [""], value
    return [], None


def _changed_names(statement: ast.stmt) -> Iterator[str]:
    """The names that a statement may rebind or alter: in a branch or loop, by item, or by a list method."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return
    for node in ast.walk(statement):
        written = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if written or (isinstance(node, ast.Attribute) and hasattr(list, node.attr)):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id


def _define(node: ast.expr, scope: Mapping[str, Definition], is_wanted: bool) -> Definition:
    if isinstance(node, ast.Name) and node.id in scope:
        return scope[node.id]
    try:
        return Definition(evaluate(node, scope), node.lineno, is_wanted)
    except SourceError as error:
        return Definition(error, node.lineno, is_wanted)


def _is_genotype(node: ast.AST) -> bool:
    keys = [getattr(key, "value", None) for key in node.keys] if isinstance(node, ast.Dict) else []
    return _is_genotype_call(node) or holds_genotype(dict.fromkeys(keys))


def _is_collection(node: ast.expr) -> bool:
    return _genotypes_in(node) > 1


def _genotypes_in(node: ast.expr) -> int:
    match node:
        case _ if _is_genotype(node):
            return 1
        case ast.Constant(value=str() as text):
            return int(bool(last_printed(text)))
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(values=items):
            return sum(map(_genotypes_in, items))
    return 0


def _is_genotype_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and (
        callee(node) == "Genotype" or any(keyword.arg in KINDS for keyword in node.keywords)
    )


def evaluate(node: ast.expr, scope: Mapping[str, Definition], depth: int = 0) -> Any:
    """The value of a literal. A genotype's constructor gives a dict of its fields."""
    if depth > limits.NESTING:
        raise SourceError(f"This is nested more than {limits.NESTING} levels deep.", node.lineno)

    def inner(child: ast.expr) -> Any:
        return evaluate(child, scope, depth + 1)

    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [inner(item) for item in items]
        case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
            pairs = zip(filter(None, keys), values, strict=True)
            return _unique([(inner(key), inner(value), key.lineno) for key, value in pairs])
        case ast.Name(id=name):
            return _look_up(name, scope, node.lineno)
        case ast.Call(args=args, keywords=keywords) if _is_genotype_call(node):
            fields = [(key, inner(arg), arg.lineno) for key, arg in zip(positional_names(len(args)), args, strict=True)]
            fields += [(word.arg or "**", inner(word.value), word.lineno) for word in keywords]
            return Fields(_unique(fields))
        case ast.Call(args=args, keywords=[]) if callee(node) == "range":
            bounds = [inner(arg) for arg in args]
            if 1 <= len(bounds) <= 3 and all(type(bound) is int for bound in bounds) and bounds[2:] != [0]:
                return range(*bounds)
        case ast.Call(args=[wrapped]) if _WRAPPER.fullmatch(callee(node)):
            return inner(wrapped)
    raise SourceError("This is code, which is never run. Write the values out in full.", node.lineno)


def _look_up(name: str, scope: Mapping[str, Definition], line: int) -> Any:
    if name in _JSON_WORDS:
        return _JSON_WORDS[name]
    if name not in scope:
        raise SourceError(
            f"{brief(name)} is not defined. If it is an op, it needs quotes: a shell keeps the single ones "
            "when the whole genotype is in double ones.",
            line,
        )
    value = scope[name].value
    if isinstance(value, SourceError):
        raise SourceError(str(value), value.line)
    return value


def _unique(entries: list[tuple[Any, Any, int]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value, line in entries:
        if key in found:
            raise SourceError(f"The key {brief(key)} appears twice. Remove one.", line)
        found[key] = value
    return found
