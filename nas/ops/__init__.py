"""The op registry and the named search spaces."""

from nas.ops.built_in import NONE, SKIP
from nas.ops.lists import SPACES, resolve_space
from nas.ops.registry import OpContext, build_op, check_ops, op_names, op_structure, register_op

__all__ = [
    "NONE",
    "SKIP",
    "SPACES",
    "OpContext",
    "build_op",
    "check_ops",
    "op_names",
    "op_structure",
    "register_op",
    "resolve_space",
]
