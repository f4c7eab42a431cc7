"""The op registry and the named lists of ops."""

from nas.ops.built_in import NONE, SKIP
from nas.ops.lists import OP_LISTS, named_ops, resolve_ops
from nas.ops.registry import OpContext, build_op, check_ops, op_names, op_structure, register_op

__all__ = [
    "NONE",
    "OP_LISTS",
    "SKIP",
    "OpContext",
    "build_op",
    "check_ops",
    "named_ops",
    "op_names",
    "op_structure",
    "register_op",
    "resolve_ops",
]
