"""A compiled kernel's instructions, and which of them decide where it branches."""

import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_LINE = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@(\S+)\s+)?([\w.]+)\s*(.*?)\s*;")
_LABEL = re.compile(r"\.L_\w+")
_REGISTER = re.compile(r"\bU?[RP]\d+")
_PREDICATE = re.compile(r"U?P[\dT]")
_ALL_PREDICATES = [f"P{number}" for number in range(7)]

JUMPS = "BRA", "EXIT"


class Instruction(NamedTuple):
    guard: str | None  # the predicate on which it runs
    name: str  # without the U of the uniform unit, which computes the same
    modifiers: tuple[str, ...]
    results: list[str]  # an operand of several registers stands once for each
    operands: list[str]
    target: int | None  # of a branch

    @property
    def reads(self) -> set[str]:
        words = [self.guard or "", *self.operands]
        words += [following(pair) for word in words for pair in re.findall(r"(U?R\d+)\.64", word)]
        return set(_REGISTER.findall(" ".join(words)))


def parse(listing: str) -> list[Instruction]:
    """From the text that `nvdisasm` prints."""
    lines: list[re.Match] = []
    labels = {}
    for line in listing.replace(".reuse", "").splitlines():
        if label := _LABEL.match(line):
            labels[label[0]] = len(lines)
        elif match := _LINE.match(line):
            lines.append(match)
    return [_instruction(line[1], line[2], line[3], labels) for line in lines]


def following(register: str, count: int = 1) -> str:
    return re.sub(r"\d+", lambda number: str(int(number[0]) + count), register) if "R" in register else register


def steering(code: Sequence[Instruction], understood: set[str]) -> set[int]:
    """The branches, and all that their conditions are computed from. That ends at instructions not `understood`."""
    needed: list[set[str]] = [set() for _ in range(len(code) + 1)]  # the registers that matter, before each
    found, is_settled = set(), False
    while not is_settled:
        is_settled = True
        for place, instruction in reversed(list(enumerate(code))):
            before = set().union(*(needed[later] for later in _successors(instruction, place)))
            if instruction.name in JUMPS or before.intersection(instruction.results):
                found.add(place)
                before -= set() if instruction.guard else set(instruction.results)
                before |= (
                    instruction.reads if instruction.name in understood else instruction._replace(operands=[]).reads
                )
            is_settled &= before == needed[place]
            needed[place] = before
    return found


def _successors(instruction: Instruction, place: int) -> Iterator[int]:
    if instruction.target is not None:
        yield instruction.target
    if instruction.name not in JUMPS or instruction.guard or instruction.operands:
        yield place + 1


def _instruction(guard: str | None, opcode: str, text: str, labels: dict[str, int]) -> Instruction:
    name, *modifiers = opcode.removeprefix("U").split(".")
    words = re.split(r",\s*", text) if text else []
    if name in JUMPS:
        target = labels[_LABEL.findall(words.pop())[0]] if name == "BRA" else None
        return Instruction(guard, name, tuple(modifiers), [], words, target)
    count = _results_among(name, words)
    results, operands = words[:count], words[count:]
    width = 4 if "128" in modifiers else 2 if name == "CS2R" or {"64", "WIDE"} & set(modifiers) else 1
    results[:1] = [following(word, offset) for word in results[:1] for offset in range(width)]
    if name == "IMAD" and {"WIDE", "HI"} & set(modifiers):
        operands[2] += ".64"
    if name == "HFMA2" and operands[:2] == ["-RZ", "RZ"]:  # a constant, moved by an idle unit
        name, operands = "MOV", ["0x" + struct.pack(">ee", *map(_half, operands[2:])).hex()]
    if name == "LDC":
        operands[0] += ".64"
    if name == "IADD3" and width == 2:
        name = "IADD3.64"  # which only makes descriptors
    if name == "P2R":
        operands[:1] = _ALL_PREDICATES
    if name == "R2P":
        results = [own for bit, own in enumerate(_ALL_PREDICATES) if int(operands[1], 16) >> bit & 1]
    return Instruction(guard, name, tuple(modifiers), results, operands, None)


def _results_among(name: str, words: Sequence[str]) -> int:
    """Results come first: two predicates, or a register with the predicates on either side of it."""
    if name.endswith("SETP") or name == "PLOP3":
        return 2
    if not words or "[" in words[0]:
        return 0
    registers = [place for place, word in enumerate(words) if not _PREDICATE.fullmatch(word)]
    return registers[1] if len(registers) > 1 else 1


def _half(word: str) -> float:
    return float(word.replace("QNAN", "nan"))
