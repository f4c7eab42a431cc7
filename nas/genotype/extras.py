"""The fields that other tools add to a genotype's four: which may be ignored, and which describe another network."""

import re
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from nas.errors import InputError
from nas.genotype.cells import KEYS, Genotype, brief, whole_number

# What our own files have beside the cells.
_PROVENANCE = {"version", "genotype_version", "epoch", "ops", "alpha", "beta", "source", "rule", "chosen_from"}
_PROVENANCE |= {"family", "text"}
# The words of a field's name tell what it is about.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_STRUCTURE = re.compile(
    r"layout|topology|macro|connect\w*|concat|stem|head|bottleneck|att|attn|attention|se|act|activation|norm"
    r"|combine|aggregation|residual|shortcut|kernel|stride|dilation|group|expansion|pool|pooling|recurrent"
    r"|up|down|upsample|downsample|bit|position"
)
_RECORD = re.compile(
    r"alpha|beta|weight|prob\w*|score|acc|accuracy|top|loss|losses|error|fitness|reward|metric|param|flop|mac|latency"
    r"|name|id|tag|note|comment|author|seed|epoch|history|parent|primitive|meta|metadata|info"
)
_CELL = re.compile(r"normal|reduce|reduction|cell")
_AS_WE_BUILD = {"", "none", "cell", "darts", "relu", "bn", "sum"}
_NODE_COUNT = re.compile(r"(n_|num_)?(steps|nodes)")
_UNNAMED = re.compile(r"field \d+")


class Fields(dict[str, Any]):
    """A constructor's arguments. Unlike a dict's keys, which may be anybody's notes, they are the genotype's own."""


def positional_names(count: int) -> list[str]:
    """What to call the fields of a class whose declaration is not at hand."""
    return [*KEYS, *(f"field {number}" for number in range(len(KEYS) + 1, count + 1))][:count]


def warnings_about(extras: Mapping[Any, Any], genotype: Genotype, of_constructor: bool) -> list[str]:
    """Name what is ignored. A constructor's field that changes the network is refused instead."""
    keys = [key for key in extras if of_constructor or key not in _PROVENANCE]
    changing = [key for key in keys if _changes_network(str(key)[:100], extras[key], genotype)]
    if changing and of_constructor:
        raise InputError(
            f"The field {brief(changing[0])} is {brief(extras[changing[0]])}, which may describe a network that "
            "cannot be built here. Remove it to use the two cells alone."
        )
    warnings = [f"ignored {_listed(keys)}. Only the two cells are read."] if keys else []
    if changing:
        warnings.append(f"{_listed(changing)} may describe a network other than the one that is built here.")
    return warnings


def _listed(keys: Sequence[Any], most: int = 20) -> str:
    return ", ".join(map(brief, keys[:most])) + (f" and {len(keys) - most} more" if len(keys) > most else "")


def _changes_network(name: str, value: Any, genotype: Genotype) -> bool:
    def is_about(subject: re.Pattern[str]) -> bool:
        words = [word.lower() for word in _WORD.findall(name)]
        return any(subject.fullmatch(word) or subject.fullmatch(word.removesuffix("s")) for word in words)

    is_collection = isinstance(value, list | tuple | range | Mapping)
    if value is None or value is False or (is_collection and not value):
        return False
    if isinstance(value, str) and value.lower() in _AS_WE_BUILD:
        return False
    if _NODE_COUNT.fullmatch(name):  # some tools count a cell's inputs, and its output too
        return not _is_among(value, [len(genotype.normal) // 2 + others for others in (0, 2, 3)])
    if name == "multiplier":
        return not _is_among(value, [len(genotype.normal_concat)])
    if _UNNAMED.fullmatch(name):
        return isinstance(value, Sized)
    if is_about(_STRUCTURE):
        return True
    return name not in _PROVENANCE and not is_about(_RECORD) and (is_collection or is_about(_CELL))


def _is_among(value: Any, counts: list[int]) -> bool:
    return type(count := whole_number(value)) is int and count in counts
