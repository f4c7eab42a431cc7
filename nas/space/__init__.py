"""The op registry and the named search spaces."""

from nas.space.ops import NONE, SKIP
from nas.space.registry import OpContext, build_op, check_ops, op_names, op_structure, register_op
from nas.space.spaces import SPACES, resolve_space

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
