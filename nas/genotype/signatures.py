"""Giving a genotype's positional arguments the names that its class declares."""

import ast

from nas.genotype.cells import KEYS


def callee(call: ast.Call) -> str:
    """The last part of the called name: `int64` for `np.int64(1)`."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def name_arguments(statements: list[ast.stmt]) -> None:
    """Rewrites the calls of each class that has a genotype's four fields, so that they use keywords alone."""
    classes: dict[str, list[str]] = {}
    for statement in statements:
        classes |= _declared(statement)
        for call in ast.walk(statement):
            if not isinstance(call, ast.Call):
                continue
            fields = classes.get(callee(call), [])
            if len(call.args) <= len(fields) and set(fields) >= set(KEYS):
                named = zip(fields, call.args, strict=False)
                call.keywords[:0] = [ast.copy_location(ast.keyword(field, value), value) for field, value in named]
                call.args = []


def _declared(statement: ast.stmt) -> dict[str, list[str]]:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(args=[_, fields, *_]) as call):
            if callee(call).lower() == "namedtuple":
                return {name: _field_names(fields)}
        case ast.ClassDef(name=name, body=body):
            return {name: [getattr(line.target, "id", "") for line in body if isinstance(line, ast.AnnAssign)]}
    return {}


def _field_names(node: ast.expr) -> list[str]:
    """From 'a b', 'a, b', ['a', 'b'] or [('a', list), ('b', list)]."""
    match node:
        case ast.Constant(value=str() as names):
            return names.replace(",", " ").split()
        case ast.List(elts=items) | ast.Tuple(elts=items):
            firsts = [item.elts[0] if isinstance(item, ast.Tuple) and item.elts else item for item in items]
            return [first.value for first in firsts if isinstance(first, ast.Constant) and isinstance(first.value, str)]
    return []
