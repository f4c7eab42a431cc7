"""`search.table`: a CSV file of networks that have been trained already."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from nas.common import limits
from nas.common.files import read_text
from nas.errors import InputError, suggest
from nas.genotype import AnyGenotype
from nas.spaces.base import Space
from nas.spaces.families import check_genotype
from nas.spaces.genotypes import genotype_in_text

_ARCH = "arch"
_SEPARATORS = ",;\t"
_LINES_ABOVE_HEADER = 100
_BLANKS = ("", "na", "n/a", "#n/a", "null", "none", "-")
_DECIMAL_COMMA, _THOUSANDS = re.compile(r"-?[\d.]+,\d+ ?%?"), re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_WORD = r"(?<![a-z])(val|valid|test|train)?({})(?![a-z])"
_LOWER = re.compile("loss|error|perplexity|entropy|regret|" + _WORD.format("errs?|nll|ce|r?mse|mae|ppl|wer|cer"))
_HIGHER = re.compile("accura|" + _WORD.format("acc|auc|f1"))
_COSTS = re.compile("latency|flops|param|" + _WORD.format("time|seconds|ms|macs|cost|size|rank"))


class ScoreTable:
    """A column is parsed only when it is asked for, so a search never reads the one that will judge it."""

    def __init__(self, path: Path) -> None:
        self.path, self.separator = path, ","
        rows = self._rows(read_text(path, limits.TABLE_BYTES))
        self.header = [_spelling(name) for name in next(rows)[1]]
        self.arch = self._place(_ARCH, "A table")
        self.rows = [(line, self._genotype(line, row), row) for line, row in rows if self._is_data(line, row)]
        if not self.rows:
            raise InputError(f"{path} has no rows below its header.")
        cells = (cell for *_, row in self.rows for cell in row) if self.separator == ";" else ()
        self.has_decimal_commas = any(map(_DECIMAL_COMMA.fullmatch, cells))
        self._columns: dict[str, dict[str, float]] = {}

    def has(self, name: str) -> bool:
        return _spelling(name) in self.header

    def check_family(self, space: Space) -> None:
        alike = {(net.family, net.ops, *map(len, net.ops_by_kind().values())): (at, net) for at, net, _ in self.rows}
        for line, genotype in alike.values():
            check_genotype(space, genotype, f"line {line} of {self.path}")

    def column(self, name: str, key: str) -> dict[str, float]:
        """The numbers by the genotypes' texts, without the blanks. `key` is the setting that named it."""
        if name not in self._columns:
            place, values = self._place(name, key), dict[str, float]()
            for line, genotype, row in self.rows:
                value = self._number(line, name, row[place] if place < len(row) else "")
                if value is not None and values.setdefault(genotype.text, value) != value:
                    raise InputError(
                        f"{self.path}, line {line}: an earlier row gives this network another '{name}'. "
                        "Keep one row for each, such as the mean of its runs."
                    )
            if not values:
                raise InputError(f"The column '{name}' of {self.path} holds no number.")
            self._columns[name] = values
        return self._columns[name]

    def merits(self, name: str, key: str, better: str = "auto") -> dict[str, float]:
        """As `column`, but negated where lower is better."""
        values = self.column(name, key)
        return {text: -value for text, value in values.items()} if self._is_lower_better(name, better) else values

    def scores(self, column: str | None, better: str) -> dict[str, float]:
        """The merits that trials look up. A table with one column of numbers need not name it."""
        others = [name for name in self.header if name not in ("", _ARCH)]
        if not column and len(others) != 1:
            raise InputError(f"Set search.table_column to a column of {self.path}: {', '.join(others[:50])}.")
        return self.merits(column or others[0], "search.table_column", better)

    def proxies(self, names: Iterable[str]) -> dict[str, dict[str, float]]:
        """Those that it has. A proxy is better higher, as size is, unless its column holds a loss or an error."""
        listed = filter(self.has, names)
        return {name: self.merits(name, "", "lower" if _LOWER.search(name.lower()) else "higher") for name in listed}

    def _is_lower_better(self, name: str, better: str) -> bool:
        if better != "auto":
            return better == "lower"
        words = _spelling(name)
        is_lower, is_higher = (bool(pattern.search(words)) for pattern in (_LOWER, _HIGHER))
        if is_lower == is_higher and (is_lower or _COSTS.search(words)):
            raise InputError(
                f"Is a higher or a lower '{name}' better, in {self.path}? Set search.table_better to higher or lower."
            )
        return is_lower

    def genotypes_in(self, columns: Iterable[dict[str, float]]) -> list[AnyGenotype]:
        texts = {genotype.text: genotype for _, genotype, _ in self.rows}
        for column in columns:
            texts = {text: genotype for text, genotype in texts.items() if text in column}
        return list(texts.values())

    def _rows(self, text: str) -> Iterator[tuple[int, list[str]]]:
        """From the header on. The separator is the one that sets `arch` apart."""
        for start, line in enumerate(text.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER]):
            for separator in _SEPARATORS:
                if separator in line and _ARCH in (_spelling(cell.strip(' "')) for cell in line.split(separator)):
                    self.separator = separator
                    return self._rows_from(text.split("\n", start)[-1], start)
        raise InputError(
            f"{self.path} has no header with a column called '{_ARCH}'. Give that name to the column of genotypes, "
            "and separate the columns by commas, semicolons or tabs."
        )

    def _rows_from(self, text: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            yield from ((skipped + reader.line_num, row) for row in reader)
        except csv.Error as error:
            line = skipped + reader.line_num
            raise InputError(f"{self.path}, line {line}: {error}. Is a quotation mark left open?") from None

    def _is_data(self, line: int, row: list[str]) -> bool:
        if any(map(str.strip, row[len(self.header) :])):
            raise InputError(
                f"{self.path}, line {line} has {len(row)} cells, and the header {len(self.header)}. "
                f"Put quotation marks round a cell that holds {self.separator!r}."
            )
        return any(map(str.strip, row)) and list(map(_spelling, row)) != self.header

    def _genotype(self, line: int, row: list[str]) -> AnyGenotype:
        return genotype_in_text(row[self.arch] if self.arch < len(row) else "", f"{self.path}, line {line}")

    def _place(self, name: str, key: str) -> int:
        if (count := self.header.count(_spelling(name))) > 1:
            raise InputError(f"{self.path} has {count} columns called '{name}'. Rename all but one.")
        if not count:
            advice = suggest(_spelling(name), [other for other in self.header[:50] if other and other != _ARCH])
            raise InputError(f"{key} is '{name}', but {self.path} has no such column. {advice}")
        return self.header.index(_spelling(name))

    def _number(self, line: int, name: str, cell: str) -> float | None:
        if _spelling(cell) in _BLANKS:
            return None
        if self.has_decimal_commas and _THOUSANDS.fullmatch(cell):
            raise InputError(
                f"{self.path}, line {line}: '{name}' is {cell!r}, and other cells have decimal commas. "
                "Write it with a decimal comma, or without the points between its thousands."
            )
        with suppress(ValueError):
            value = float((cell.replace(",", ".") if self.separator == ";" else cell).strip().removesuffix("%"))
            return value if math.isfinite(value) else None
        raise InputError(f"{self.path}, line {line}: '{name}' is {cell[:40]!r}. Write a number, such as 93.5.")


def read_table(path: str) -> ScoreTable:
    """A program that searches with many seeds parses the file once."""
    file = Path(path).expanduser()
    with suppress(OSError):
        return _kept_table(file.resolve(), file.stat().st_mtime_ns, file.stat().st_size)
    return ScoreTable(file)


@lru_cache(maxsize=2)
def _kept_table(path: Path, changed: int, size: int) -> ScoreTable:
    return ScoreTable(path)


def _spelling(name: str) -> str:
    return name.strip().lower()
