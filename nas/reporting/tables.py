"""Results as tables, for the terminal, a page or a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nas.errors import printable

Result = dict[str, Any]

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return name.capitalize() if letter.isupper() else name


# A bracket or a star at a row's start would be read as an argument of the line break before it.
_LATEX = str.maketrans(
    {letter: rf"\{letter}" for letter in "&%$#_{}"}
    | {letter: f"{{{letter}}}" for letter in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": "{`}"}
    | {"±": r"$\pm$", "†": r"$^\dagger$", "×": r"$\times$", "→": r"$\to$"}
    | {letter: rf"$\{_greek_command(letter)}$" for letter in _GREEK}
)
# An underscore within a word is no markup.
_MARKDOWN = re.compile(r"[\\|`*<\[\]&$~]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()
    numbers_from: int | None = None  # the first of the columns that LaTeX sets flush right

    def text(self) -> str:
        """For a terminal."""
        return self._with_pipes(lambda cell: cell.replace("|", "\\|"))

    def markdown(self) -> str:
        return self._with_pipes(lambda cell: _MARKDOWN.sub(r"\\\g<0>", cell)) + "\n"

    def _with_pipes(self, escape: Callable[[str], str]) -> str:
        cells = [[escape(printable(cell)) for cell in row] for row in self.shown()]
        widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        grid = "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
        return "\n\n".join([grid, *(escape(printable(note)) for note in self.notes)])

    def shown(self) -> list[list[str]]:
        """The header and the rows, as people read them."""
        return [list(map(_shown, row)) for row in (self.header, *self.rows)]

    def csv(self) -> str:
        text = io.StringIO()
        csv.writer(text).writerows([map(_never_a_formula, row) for row in (self.header, *self.rows)])
        return text.getvalue()

    def latex(self) -> str:
        """A `tabular` that needs no package."""
        header, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in self.shown())
        count = len(self.header)
        columns = ("l" * count)[: self.numbers_from].ljust(count, "r")
        notes = [rf"\multicolumn{{{count}}}{{l}}{{\footnotesize {_in_latex(note)}}} \\" for note in self.notes]
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline", *notes]
        return "\n".join([*lines, r"\end{tabular}"]) + "\n"


def _in_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(_LATEX))  # two hyphens would become a dash


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _never_a_formula(value: Any) -> Any:
    risky = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
    return f"'{value}" if risky else value


def spread(mean: float | None, deviation: float | None, digits: int = 2) -> str:
    if mean is None:
        return "diverged"
    return f"{mean:.{digits}f}" + ("" if deviation is None else f" ± {deviation:.{digits}f}")


def study_groups(study: Result) -> list[Result]:
    return [*study["groups"], *([study["baseline"]] if "baseline" in study else [])]


def metric_of(group: Result) -> str:
    return group.get("metric", "top1")  # the first releases knew no other


def scores_of(group: Result, metric: str | None = None) -> list[float]:
    """One for each run. One that diverged counts at chance."""
    scores = [trial[metric or metric_of(group)] for trial in group["trials"]]
    return scores + [group["chance"] for _ in group.get("diverged", ())]


def score_title(study: Result) -> str:
    if (first := study["groups"][0])["epochs"] is None:
        return "score"  # whatever a table's column holds
    return "top-1 (%)" if metric_of(first) == "top1" else "balanced (%)"


def study_table(study: Result) -> Table:
    header = ("cells", "runs", "epochs", "scored on", score_title(study), "mean parameters", "mean MACs")
    rows = [
        (g["name"], len(scores_of(g)), g["epochs"], g["split"], spread(g["mean"], g["std"]), g["parameters"], g["macs"])
        for g in study_groups(study)
    ]
    seconds = [group.get("search_seconds") for group in study_groups(study)]
    if not any(seconds):
        return Table(header, rows)
    return Table((*header, "search (s)"), [(*row, time) for row, time in zip(rows, seconds, strict=True)])


def evaluation_table(result: Result) -> Table:
    keys = ["images", "top1", *(["top5"] if "top5" in result else [])]
    rows = [(name, *(scores[key] for key in keys)) for name, scores in (*result["classes"].items(), ("(all)", result))]
    balanced = ("(balanced)", None, result["balanced_top1"], *[None] * ("top5" in result))
    return Table(["class", *keys], [*rows[:-1], balanced, rows[-1]])


def prediction_table(predictions: list[Result]) -> Table:
    rows = [
        (prediction["image"] if place == 0 else "", guess["class"], f"{guess['probability']:.4f}")
        for prediction in predictions
        for place, guess in enumerate(prediction["classes"])
    ]
    return Table(("image", "class", "probability"), rows)


def prediction_sheet(predictions: list[Result]) -> Table:
    """A row for each image, with its guesses side by side."""
    places = range(1, len(predictions[0]["classes"]) + 1)
    header = [key + f"_{place}" * (place > 1) for place in places for key in ("class", "probability")]
    rows = [
        (prediction["image"], *(guess[key] for guess in prediction["classes"] for key in ("class", "probability")))
        for prediction in predictions
    ]
    return Table(("image", *header), rows)


def robustness_table(result: Result) -> Table:
    rows = [
        (group["name"], kind, *(spread(*pair, digits=1) for pair in zip(errors["mean"], errors["std"], strict=True)))
        for group in result["groups"]
        for kind, errors in group["errors"].items()
    ]
    return Table(("test error (%)", "", *(f"{angle}°" for angle in result["angles"])), rows)
