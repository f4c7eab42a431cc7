"""The options chosen in a user's network."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote, unquote

from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.genotype.cells import brief
from nas.genotype.graphs import Graph, Node

FAMILY_NAME = r"\w[\w.-]{0,63}"
NAME_LENGTH = 200

_WORD = r"[\w.%+*/-]++"
_TEXT = re.compile(rf"({FAMILY_NAME}):({_WORD}={_WORD}(?:,{_WORD}={_WORD})*+)")
_GROUPS = {"square": "square", "circular": "circular", "optimal": "optimal separable"}
_ROW_LENGTH = 5


@dataclass(frozen=True)
class ModuleGenotype(AnyGenotype):
    family: str  # the network's registered name
    choices: dict[str, str]  # each choice's option

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.choices.items())))

    @property
    def text(self) -> str:
        pairs = (f"{_escaped(name)}={_escaped(option)}" for name, option in self.choices.items())
        return f"{self.family}:{','.join(pairs)}"

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        if not (match := _TEXT.fullmatch(text)):
            return None
        choices: dict[str, str] = {}
        for name, option in (map(unquote, pair.split("=")) for pair in match[2].split(",")):
            if choices.setdefault(checked_name(name), checked_name(option)) != option:
                raise InputError(f"The genotype gives {brief(name)} two options. Keep one.")
        return cls(match[1], choices)

    @classmethod
    def from_stored(cls, data: Mapping[str, Any]) -> Self | None:
        if "choices" not in data:
            return None
        family, choices = data["family"], data["choices"]
        if not (isinstance(family, str) and re.fullmatch(FAMILY_NAME, family)):
            raise InputError(f"'family' must be the name of a registered network, not {brief(family)}.")
        if not isinstance(choices, Mapping) or not choices:
            raise InputError(f"'choices' must give each choice's name its option, but it is {brief(choices)}.")
        return cls(family, {checked_name(name): checked_name(option) for name, option in choices.items()})

    def to_dict(self) -> dict[str, Any]:
        return {"family": self.family, "choices": dict(self.choices)}

    def ops_by_kind(self) -> dict[str, list[str]]:
        return {"choices": list(self.choices.values())}

    def op_group(self, op: str) -> str:
        return _GROUPS.get(op, op)

    def decision_names(self) -> list[str]:
        return list(self.choices)

    def graphs(self) -> dict[str, Graph]:
        """No arrows, since only the user's `forward` knows how the places are wired."""
        nodes = [Node(str(number), name, op=option) for number, (name, option) in enumerate(self.choices.items())]
        return {"choices": Graph("Choices", nodes, [], _ROW_LENGTH)}


def checked_name(name: Any) -> str:
    """Of a choice or an option. A number, such as a kernel's size, stands for its text."""
    text = str(name) if type(name) in (int, float) and abs(name) < 10**18 else name
    if not (isinstance(text, str) and 0 < len(text) <= NAME_LENGTH and text.isprintable()):
        raise InputError(
            f"Choices and options are named by 1 to {NAME_LENGTH} printable characters, not {brief(name)}."
        )
    return text


def _escaped(name: str) -> str:
    return re.sub(r"[^\w.+*/-]", lambda match: quote(match[0], safe="").replace("~", "%7E"), name)


GENOTYPE = ModuleGenotype
