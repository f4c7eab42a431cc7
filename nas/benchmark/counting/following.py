"""Counts the instructions of a launch, by following its machine code's branches for every program at once.

Only what steers is computed, from the launch's own numbers and tables. So the count knows nothing of a kernel's
source, and takes in whatever the compiler unrolled. A program's warps are taken to go the way of its first thread,
and all floating-point results to be zero.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nas.benchmark.counting.arithmetic import ARITHMETIC, WORD, Word
from nas.benchmark.counting.machine_code import JUMPS, Instruction, following, parse, steering

_PARAMETERS, _PROGRAMS = 0x210, 0xC  # their places in sm_90's constant memory
_APART = 48  # the bits of an address within its tensor
_FLOATING = re.compile(r"[FHD](ADD|MUL|FMA|SET|SEL|MNMX|CHK|2F|GMMA|MMA)|I2FP")
_TABLE_JUMPS = "BRX", "BRXU", "JMX", "JMXU"
_PROGRAM = "SR_CTAID.X"

Registers = dict[str, Word]


class MachineCode:
    def __init__(self, listing: str) -> None:
        self.code = parse(listing)
        if any(instruction.name in _TABLE_JUMPS for instruction in self.code):
            raise NotImplementedError("The code jumps through a table, which its listing does not show.")
        self.followed: list[tuple[_Memory, np.ndarray]] = []  # a network repeats its cells
        places = np.array(sorted(steering(self.code, {*ARITHMETIC, *JUMPS})))
        self.next_steering = places[np.searchsorted(places, np.arange(places[-1] + 1))].tolist()
        names = {self.code[place].name for place in places} - {*ARITHMETIC, *JUMPS}
        if unknown := sorted(name for name in names if not _FLOATING.match(name)):
            raise NotImplementedError(f"A branch depends on {', '.join(unknown)}. Add that to ARITHMETIC.")

    def executed(self, programs: int, arguments: Sequence[Any]) -> np.ndarray:
        """How often each instruction is issued, by one warp of each program.

        `arguments` leave out the constexprs. Tables are NumPy arrays, and any other tensor reads as zeros.
        """
        memory = _Memory(programs, arguments)
        for earlier, counts in self.followed:
            if memory.agrees_with(earlier):
                return counts
        self.followed.append((memory, self._follow(programs, memory)))
        return self.followed[-1][1]

    def _follow(self, programs: int, memory: "_Memory") -> np.ndarray:
        changes = np.zeros(len(self.code) + 1, np.int64)
        paths: list[tuple[int, Registers]] = [(0, {_PROGRAM: np.arange(programs)})]
        while paths:
            start, registers = paths.pop()
            place = self.next_steering[start]
            with np.errstate(all="ignore"):
                while (instruction := self.code[place]).name not in JUMPS:
                    _execute(instruction, registers, memory)
                    place = self.next_steering[place + 1]
            changes[[start, place + 1]] += len(registers[_PROGRAM]) * np.array([1, -1])
            conditions = (instruction.guard or "PT", *instruction.operands)
            jumps = np.all([_value(word, registers, memory) for word in conditions], axis=0)
            for later, chosen in ((instruction.target, jumps), (place + 1, ~jumps)):
                if later is not None and chosen.any():
                    own = registers if chosen.all() else {name: word[chosen] for name, word in registers.items()}
                    paths.append((later, own))
        return changes.cumsum()[:-1]


class _Memory:
    def __init__(self, programs: int, arguments: Sequence[Any]) -> None:
        self.constants, self.tables = {_PROGRAMS: programs}, {}
        self.read: set[int] = set()
        place = _PARAMETERS
        for number, argument in enumerate(arguments, 1):
            if isinstance(argument, int):
                self.constants[place] = argument & WORD
            else:
                place += place % 8 + 4  # to an address's upper half
                self.constants[place] = number << _APART - 32
                self.tables[number] = argument if isinstance(argument, np.ndarray) else np.zeros(1, np.int64)
            place += 4

    def agrees_with(self, other: "_Memory") -> bool:
        """In all that was read from the other."""
        tables = (np.array_equal(self.tables[number], other.tables[number]) for number in other.read)
        return self.constants == other.constants and all(tables)

    def load(self, addresses: Word) -> Word:
        """Eight bytes. Programs whose load is masked may bring any address."""
        if (owner := int(addresses.max()) >> _APART) not in self.tables:
            return np.zeros_like(addresses)
        self.read.add(owner)
        words, place = self.tables[owner].view(np.uint32), (addresses & 2**_APART - 1) // 4
        low, high = (words.take(place + half, mode="clip").astype(np.int64) for half in (0, 1))
        return high << 32 | low


def _execute(instruction: Instruction, registers: Registers, memory: _Memory) -> None:
    guard, results = _value(instruction.guard or "PT", registers, memory), [0] * len(instruction.results)
    if not guard.any():
        return
    if instruction.name in ARITHMETIC:
        operands = [_value(word, registers, memory) for word in instruction.operands]
        results = ARITHMETIC[instruction.name](instruction.modifiers, *operands)
    if instruction.name == "LOP3" and len(instruction.results) == 2:
        results = [results[0] != 0, results[0]]
    for name, result in zip(instruction.results, results, strict=False):
        if not name.endswith(("RZ", "PT")):
            registers[name] = np.where(guard, result & np.int64(WORD), registers.get(name, 0))


def _value(word: str, registers: Registers, memory: _Memory) -> Word:
    def same(number: int) -> Word:
        return np.full(len(registers[_PROGRAM]), number)

    if word in registers:
        return registers[word]
    if re.fullmatch(r"-?0x\w+", word):
        return same(int(word, 16) & WORD)
    if word[0] in "!-~":
        return {"!": 1, "-": WORD + 1, "~": WORD}[word[0]] - _value(word[1:], registers, memory)
    if constant := re.fullmatch(r"c\[0x0\]\[(0x\w+)\](\.64)?", word):
        low, high = (memory.constants.get(int(constant[1], 16) + half, 0) for half in (0, 4))
        return same(high << 32 | low if constant[2] else low)
    if address := re.fullmatch(r"desc\[\w+\]\[(\w+\.64)(?:\+(\S+))?\]", word):
        return memory.load(_value(address[1], registers, memory) + int(address[2] or "0", 16))
    if word.endswith(".64"):
        return _value(following(word[:-3]), registers, memory) << 32 | _value(word[:-3], registers, memory)
    return same(int(word.endswith("PT")))  # else RZ, the thread's number, or a register that nothing has set
