"""Katib's names for our ops."""

import logging
import sys

from nas.genotype.cells import Edge, Genotype

log = logging.getLogger("nas")

_OURS = {
    "skip_connection": "skip_connect",
    "max_pooling_3x3": "max_pool_3x3",
    "avg_pooling_3x3": "avg_pool_3x3",
    "average_pooling_3x3": "avg_pool_3x3",
    **{f"separable_convolution_{size}x{size}": f"sep_conv_{size}x{size}" for size in (3, 5, 7)},
    **{f"dilated_convolution_{size}x{size}": f"dil_conv_{size}x{size}" for size in (3, 5, 7)},
}
_AS_WRITTEN = "_as_written"


def translated(genotype: Genotype, origin: str) -> Genotype:
    """With our names for Katib's, except those that a plugin has registered."""
    if names := _translations(genotype):
        log.info("%s: read %s.", origin, ", ".join(f"{theirs} as {ours}" for theirs, ours in names.items()))
    return _renamed(genotype, names)


def retranslated(genotype: Genotype) -> Genotype:
    """Gives their names back to plugins that were loaded after the genotype was read, as a config's are."""
    written = getattr(genotype, _AS_WRITTEN, None)
    return _renamed(written, _translations(written)) if written else genotype


def _translations(genotype: Genotype) -> dict[str, str]:
    # Importing the registry would load torch, and until it is imported no op has been registered.
    registry = sys.modules.get("nas.ops.registry")
    registered = registry.op_names() if registry else []
    return {op: _OURS[op] for op in sorted(genotype.ops) if op in _OURS and op not in registered}


def _renamed(written: Genotype, names: dict[str, str]) -> Genotype:
    def rename(cell: tuple[Edge, ...]) -> list[Edge]:
        return [(names.get(op, op), source) for op, source in cell]

    if not names:
        return written
    genotype = Genotype(rename(written.normal), written.normal_concat, rename(written.reduce), written.reduce_concat)
    vars(genotype)[_AS_WRITTEN] = written  # not a field, since it is no part of the value
    return genotype
