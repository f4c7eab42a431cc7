"""Plain data as other tools lay it out: nested by node, with weights, under a key, or NNI's export."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nas.common import limits
from nas.errors import InputError
from nas.genotype.cells import KEYS, KINDS, Genotype, brief, whole_number
from nas.genotype.extras import Fields, positional_names, warnings_about
from nas.genotype.triples import as_pairs

_NNI_KEY = re.compile(r"(normal|reduce)/(op|input)_")
# Beside `version`, one of these marks a file from a search, `derive`, a study or an export.
_WRITTEN_BY_A_RUN = ("ops", "rule", "chosen_from", "preprocessing")


@dataclass(frozen=True)
class Reading:
    """A genotype with its ops named as they were written, and what else its data showed."""

    genotype: Genotype
    warnings: list[str]
    is_a_runs: bool


def holds_genotype(data: Any) -> bool:
    """Whether `data` is meant as a genotype, valid or not."""
    return isinstance(data, Mapping) and any(key in (*KINDS, "genotype") or _is_nni(key) for key in data)


def is_positional(data: Any) -> bool:
    """Whether `data` is a genotype's fields in order, as JSON stores a namedtuple."""
    if not _is_list(data) or len(data) < len(KEYS):
        return False
    cells, concats = data[0:4:2], data[1:4:2]
    return all(_is_list(cell) and _is_list(cell[0]) for cell in cells) and all(
        isinstance(concat, range) or (_is_list(concat) and type(whole_number(concat[0])) is int) for concat in concats
    )


def from_data(data: Any) -> Reading:
    is_a_runs = isinstance(data, Mapping) and "version" in data and any(key in data for key in _WRITTEN_BY_A_RUN)
    if isinstance(data, Mapping) and "genotype" in data and "normal" not in data:
        data = data["genotype"]
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        data = Fields(zip(data._fields, data, strict=True))
    elif is_positional(data):
        data = Fields(zip(positional_names(len(data)), data, strict=True))
    genotype = _genotype(data)
    extras = {key: value for key, value in data.items() if key not in KEYS and not _is_nni(key)}
    return Reading(genotype, warnings_about(extras, genotype, isinstance(data, Fields)), is_a_runs)


def _genotype(data: Any) -> Genotype:
    if isinstance(data, Fields) and data.keys() >= set(KEYS):
        data = {key: data[key] for key in KEYS}  # a field called `version` is not about our format
    if isinstance(data, Mapping):
        if any(map(_is_nni, data)):
            return _from_nni(data)
        if "normal_n2_switch" in data:
            raise InputError("NNI 1's exports are not read. Write each cell as (op, input) pairs, two per node.")
        cells = {kind: _paired(kind, _flatten(kind, data[kind])) for kind in KINDS if kind in data}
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


def _paired(kind: str, cell: Any) -> Any:
    has_triples = _is_list(cell) and all(_is_list(edge) and len(edge) == 3 for edge in cell)
    return as_pairs(kind, cell) if has_triples else cell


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
