"""Finding printed genotypes amid other text: a search log or a shell command."""

import re
from collections import deque
from dataclasses import dataclass

from nas.common import limits

# The opening bracket of `Genotype(`, or of any class whose first field is one of a genotype's.
_OPENING = re.compile(r"\((?:(?<=Genotype\()|(?=[\s\\]*+(?:normal|reduce)(?:_concat)?\s*=\s*(?:[\[(]|range|list)))")
_COMMENT = re.compile(r"[ \t]*#")
_ASSIGNMENT = re.compile(r"""(\w++) ?= ?["']?[\w.]++\(""")
_STRING_OR_BRACKET = re.compile(r"""'[^'\n]*+'|"[^"\n]*+"|[()\[\]]""")
# How quotes and line breaks look inside a shell's, JSON's or Python's string.
_ESCAPES = {"'\\''": "'", "'\"'\"'": "'", '\\"': '"', "\\'": "'", "\\\n": "\n"}
# Only the end of a log matters, and the largest valid genotype is far shorter than this.
_LAST_FEW = 50
_LONGEST = limits.NODES * 2048


@dataclass(frozen=True)
class Printed:
    """A genotype's constructor call, as found in the text."""

    source: str | None  # None when it is cut off
    start: int
    name: str  # of the variable that its line assigns, if the line starts with one


def last_printed(text: str) -> list[Printed]:
    """The last few that are not commented out, latest first."""
    found = []
    end = len(text)
    for opening in reversed(deque(_OPENING.finditer(text), maxlen=_LAST_FEW)):
        start = opening.start()
        line_start = text.rfind("\n", 0, start) + 1
        head = text[line_start : min(start + 1, line_start + 200)]
        if not _COMMENT.match(head):
            assignment = _ASSIGNMENT.match(head)
            source = _closed_call(text[start : min(end, start + _LONGEST)])
            found.append(Printed(source, start, assignment[1] if assignment else ""))
        end = start
    return found


def _closed_call(text: str) -> str | None:
    """`text` up to the bracket that closes its first, as a call that Python's parser takes."""
    for escaped, plain in _ESCAPES.items():
        text = text.replace(escaped, plain)
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token[0] in "([") - (token[0] in ")]")
        if depth == 0:
            return "Genotype" + text[: token.end()]
    return None
