"""Plain data as other tools lay it out: nested by node, with weights, under a key, or NNI's export."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from nas import limits
from nas.errors import InputError
from nas.genotype.cells import KINDS, Genotype, brief, whole_number

_NNI_KEY = re.compile(r"(normal|reduce)/(op|input)_")


def holds_genotype(data: Any) -> bool:
    """Whether `data` is meant as a genotype, valid or not."""
    return isinstance(data, Mapping) and any(key in (*KINDS, "genotype") or _is_nni(key) for key in data)


def from_data(data: Any) -> Genotype:
    if isinstance(data, Mapping) and "genotype" in data and "normal" not in data:
        data = data["genotype"]
    if isinstance(data, Mapping):
        if any(map(_is_nni, data)):
            return _from_nni(data)
        if "normal_n2_switch" in data:
            raise InputError("NNI 1's exports are not read. Write each cell as (op, input) pairs, two per node.")
        cells = {kind: _drop_weights(kind, _flatten(kind, data[kind])) for kind in KINDS if kind in data}
        data = {**data, **cells}
    return Genotype.from_dict(data)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _flatten(kind: str, cell: Any) -> Any:
    """A cell nested by node as a flat one. Anything else is left for `Genotype` to judge."""
    if not _is_list(cell) or not all(_is_list(node) and _is_list(node[0]) for node in cell):
        return cell
    for node, edges in enumerate(cell, start=2):
        if len(edges) != 2:  # flattened, the extra edges would silently move to other nodes
            raise InputError(f"Each node takes exactly two edges, but node {node} of '{kind}' has {len(edges)}.")
    return [edge for edges in cell for edge in edges]


def _drop_weights(kind: str, cell: Any) -> Any:
    if not _is_list(cell) or not all(_is_list(edge) and len(edge) == 3 for edge in cell):
        return cell
    # Some tools write (op, to, from). Only a fraction shows that the third items are weights.
    if not any(_is_weight(edge[2]) for edge in cell):
        raise InputError(
            f"'{kind}' has triples like {brief(cell[0])}, whose third items are not weights: they may be "
            "(op, to, from). Write each edge as (op, input), two per node, in the order of the nodes."
        )
    return [edge[:2] for edge in cell]


def _is_weight(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"-?\d*(\.\d+|(\.\d+)?[eE]-\d+)", value))
    return isinstance(value, Real) and (isinstance(value, float) or type(whole_number(value)) is not int)


def _is_nni(key: Any) -> bool:
    return isinstance(key, str) and bool(_NNI_KEY.match(key))


def _from_nni(data: Mapping[str, Any]) -> Genotype:
    """NNI 3 exports `normal/op_2_0` and `normal/input_2_0` for node 2's first edge, and no concat."""
    unread = {key: value for key, value in data.items() if _is_nni(key)}
    fields: dict[str, Any] = {}
    for kind in KINDS:
        nodes = [2, *(node for node in range(3, limits.NODES + 2) if f"{kind}/op_{node}_0" in unread)]
        if len(nodes) == 5:
            raise InputError(
                "This NNI export has five nodes, as in the NASNet-like spaces, and does not say which of "
                "them are concatenated. Write it as a genotype with normal_concat and reduce_concat."
            )
        fields[f"{kind}_concat"] = concat = range(2, 2 + len(nodes))
        fields[kind] = [_pop_nni_edge(unread, kind, f"{node}_{slot}") for node in concat for slot in (0, 1)]
    if unread:
        raise InputError(f"The NNI export has {brief(min(unread))}, which fits no cell of two edges per node.")
    return Genotype.from_dict(fields)


def _pop_nni_edge(unread: dict[str, Any], kind: str, place: str) -> tuple[Any, Any]:
    try:
        op, source = unread.pop(f"{kind}/op_{place}"), unread.pop(f"{kind}/input_{place}")
    except KeyError as missing:
        raise InputError(f"The NNI export lacks the key {missing}. Export the architecture again.") from None
    return op, source[0] if _is_list(source) and len(source) == 1 else source
