"""Runs and studies side by side: grouped over their seeds, and told apart by the settings that differ."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nas.common.significance import mean_and_deviation, welch_p_value
from nas.config import Key, keys_marked
from nas.reporting.labels import abridged, setting_text, three_digits
from nas.reporting.summaries import Chosen, Summary, distinct_names, summaries_in_study, summary_of
from nas.reporting.tables import Table, spread
from nas.store.run_folder import RunFolder

# A row is judged by the first of these that it has.
SCORES = {
    "balanced_top1": "balanced accuracy (%)",
    "top1": "top-1 (%)",
    "val_balanced_top1": "validation balanced accuracy (%)",
    "val_top1": "validation top-1 (%)",
    "table_score": "table's score",
    "trial_score": "best trial's score",
    "supernet_top1": "supernet's top-1 (%)",
}
COSTS = {
    "parameters": ("parameters (M)", 1e6),
    "macs": ("MACs (M)", 1e6),
    "latency_ms": ("latency (ms)", 1),
    "search_seconds": ("search (s)", 1),
    "train_seconds": ("training (s)", 1),
}
_BALANCED = ("balanced_top1", "val_balanced_top1")
_FIGURES = ("top1", "top5", *SCORES, *COSTS)
_DATA = ("data.name", "data.root")
_LONGEST_GENOTYPE = 32
_KEYS_IN_A_LABEL = 3


@dataclass
class Row:
    """Runs that differ only in their seed."""

    runs: list[Summary]
    is_balanced: bool = False  # it is judged by balanced accuracy

    @cached_property
    def score(self) -> str | None:
        had = {key for run in self.runs if run.state == "finished" for key in run.figures}
        return next((key for key in SCORES if key in had and (self.is_balanced or key not in _BALANCED)), None)

    @cached_property
    def finished(self) -> list[Summary]:
        """A search that was never retrained is not, beside others that were."""
        return [run for run in self.runs if run.state == "finished" and (not self.score or self.score in run.figures)]

    @cached_property
    def counted(self) -> list[Summary]:
        """To leave out a run that diverged would flatter the mean."""
        return [run for run in self.runs if run.state == "diverged" or run in self.finished]

    @property
    def diverged(self) -> int:
        return len(self.counted) - len(self.finished)

    @property
    def unfinished(self) -> int:
        return len(self.runs) - len(self.counted)

    @property
    def mark(self) -> str:
        return "†" * (len(self.finished) < len(self.runs))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {key: "chosen" if isinstance(own, Chosen) else own for key, own in self.runs[0].settings.items()}

    @property
    def data(self) -> tuple[Any, ...]:
        return tuple(map(self.settings.get, _DATA))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(run.name for run in self.runs))

    def values(self, key: str | None) -> list[float]:
        """Nothing, unless every finished run has one. A run that diverged has no costs, and scores by chance."""
        if key is None or not self.finished or any(key not in run.figures for run in self.finished):
            return []
        chances = [run.chance for run in self.runs if run.state == "diverged" and key not in COSTS]
        return [run.figures[key] for run in self.finished] + [min(5 * c, 100) if key == "top5" else c for c in chances]

    def statistics(self, key: str | None) -> tuple[float | None, float | None]:
        return mean_and_deviation(values) if (values := self.values(key)) else (None, None)


@dataclass
class Comparison:
    rows: list[Row]
    warnings: list[str]  # of runs that diverged or are unfinished
    prefix: str = ""  # of the names of a lone study's groups, which need not be shown

    @cached_property
    def keys(self) -> list[str]:
        """The settings that differ. Those that follow from the data differ only with it, and say nothing more."""
        from_data = keys_marked(Key.FROM_DATA)

        def differs(key: str) -> bool:
            values = ((row.data, row.runs[0].settings[key]) for row in self.rows if key in row.settings)
            found = {(data, _canonical(own.instead_of if isinstance(own, Chosen) else own)) for data, own in values}
            return len(found) > len(dict(found)) if key in from_data else len({value for _, value in found}) > 1

        return list(filter(differs, dict.fromkeys(key for row in self.rows for key in row.settings)))

    def reference(self, row: Row) -> Row:
        """The first row of the same data and score, which may be this one."""
        return next(other for other in self.rows if (other.data, other.score) == (row.data, row.score))

    def p_value(self, row: Row) -> float | None:
        reference = self.reference(row)
        return None if reference is row else welch_p_value(row.values(row.score), reference.values(row.score))

    @cached_property
    def labels(self) -> dict[str, Row]:
        """For a chart's legend: the settings, if they are few and tell the rows apart."""
        by_settings, by_names = self._settings_in_a_line, self._title
        for way in (by_settings, by_names) if len(self.keys) <= _KEYS_IN_A_LABEL else (by_names,):
            if len(set(filter(None, map(way, self.rows)))) == len(self.rows):
                return {way(row) + row.mark: row for row in self.rows}
        return {f"{by_names(row)}, {by_settings(row)}{row.mark}": row for row in self.rows}

    def records(self) -> list[dict[str, Any]]:
        """A row's `p_value` is against the row whose index is its `reference`."""
        places = {id(row): place for place, row in enumerate(self.rows)}
        return [
            {
                "runs": row.names,
                "data": row.settings["data.name"],
                "settings": {key: row.settings[key] for key in self.keys if key in row.settings},
                "seeds": [run.seed for run in row.counted if run.seed is not None],
                "count": len(row.counted),
                "diverged": row.diverged,
                "unfinished": row.unfinished,
                "score": row.score,
                **{name: value for key in _FIGURES for name, value in _named(key, row.statistics(key)).items()},
                "p_value": self.p_value(row),
                "reference": places[id(self.reference(row))],
            }
            for row in self.rows
        ]

    def sheet(self) -> Table:
        """For a spreadsheet: a number in each cell, unrounded."""
        figures = [key + end for key in dict.fromkeys(_FIGURES) for end in ("", "_std")]
        columns = ["count", "diverged", "unfinished", *figures, "score", "p_value"]
        rows = [
            (
                *(", ".join(row.names), record["data"], " ".join(map(str, record["seeds"]))),
                "; ".join(dict.fromkeys(run.progress for run in row.runs)),
                *(_in_a_cell(row.settings[key]) if key in row.settings else None for key in self.keys),
                *map(record.get, columns),
            )
            for row, record in zip(self.rows, self.records(), strict=True)
        ]
        return Table(("run", "data", "seed", "progress", *self.keys, *columns), rows)

    def table(self) -> Table:
        """For people: mean ± deviation, and only the columns that hold something."""
        scores = [key for key in SCORES if any(row.score == key for row in self.rows)]
        costs = [key for key in COSTS if any(row.statistics(key)[0] for row in self.rows)]
        is_tested = any(self.p_value(row) is not None for row in self.rows)
        header = ["run", *self.keys, "seeds", *map(SCORES.__getitem__, scores), *["p"] * is_tested]
        rows = [
            [
                *(self._title(row), *self._shown_settings(row)),
                _shown_seeds(row),
                *(_shown_score(row, key) for key in scores),
                *[self._shown_p_value(row)] * is_tested,
                *(_shown_cost(row.statistics(key)[0], COSTS[key][1]) for key in costs),
            ]
            for row in self.rows
        ]
        notes = ["± is the standard deviation over seeds."] * any(len(row.counted) > 1 for row in self.rows)
        notes += ["p: Welch's two-sided t-test against the row marked ref., uncorrected."] * is_tested
        header += [COSTS[key][0] for key in costs]
        return Table(header, rows, [*notes, *self.warnings], numbers_from=len(self.keys) + 1)

    def _title(self, row: Row) -> str:
        return abridged(row.names).removeprefix(self.prefix)

    def _settings_in_a_line(self, row: Row) -> str:
        pairs = zip(self.keys, self._shown_settings(row), strict=True)
        return ", ".join(f"{key}={value}" for key, value in pairs if value)

    def _shown_settings(self, row: Row) -> Iterator[str]:
        for key in self.keys:
            text = setting_text(row.settings[key]) if key in row.settings else ""
            if key == "genotype" and len(text) > _LONGEST_GENOTYPE:
                text = "of " + next(other for other in self.rows if other.settings.get(key) == text).names[0]
            yield text

    def _shown_p_value(self, row: Row) -> str:
        if (p := self.p_value(row)) is not None:
            return ("<0.001" if p < 0.001 else f"{p:.3f}") + (row.mark or self.reference(row).mark)
        return "ref." * any(self.reference(other) is row and self.p_value(other) is not None for other in self.rows)


def compare(folders: Sequence[RunFolder]) -> Comparison:
    """Rows come in the order of their first run. A study gives a row for each of its groups."""
    folders = list({folder.path.resolve(): folder for folder in folders}.values())
    groups: dict[object, list[Summary]] = {}
    repeats: Counter[object] = Counter()
    lost_in_studies = []
    for name, folder in zip(distinct_names(folders), folders, strict=True):
        if study := folder.read("study.json"):
            groups |= {(name, place): runs for place, runs in enumerate(summaries_in_study(folder, name))}
            if not any("diverged" in group for group in study["groups"]):  # the first releases left them out
                lost_in_studies += [f"{name}: {run} diverged, and is in no mean." for run in study.get("diverged", ())]
            continue
        run, data = summary_of(folder, name), folder.read("data.json")
        alike = _canonical([run.settings, data.get("classes"), data.get("counts")])
        repeats[alike, run.seed] += 1  # the same seed again is no new sample, so it begins another row
        groups.setdefault((alike, repeats[alike, run.seed]), []).append(run)

    is_balanced = all(run.settings["train.balance_classes"] for runs in groups.values() for run in runs)
    rows = [Row(runs, is_balanced) for runs in groups.values()]
    warnings = [*(warning for row in rows for warning in _warnings(row)), *lost_in_studies]
    return Comparison(rows, warnings, f"{name}: " if len(folders) == 1 else "")


def _warnings(row: Row) -> Iterator[str]:
    for run in row.runs:
        name = run.name + f" ({run.trial})" * bool(run.trial)
        if run.state == "diverged":
            yield f"† {name} diverged, and counts at chance."
        elif run not in row.finished:
            yield f"† {name} is unfinished, and is in no mean."


def _named(key: str, statistics: tuple[float | None, float | None]) -> dict[str, float | None]:
    mean, deviation = statistics
    return {key: mean and round(mean) if key in ("parameters", "macs") else mean, f"{key}_std": deviation}


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=vars)


def _in_a_cell(value: Any) -> Any:
    return value if type(value) in (int, float) else setting_text(value)


def _shown_score(row: Row, key: str) -> str:
    if row.values(key):
        return spread(*row.statistics(key)) + row.mark
    return "" if row.finished else "unfinished" if row.unfinished else "diverged"


def _shown_cost(mean: float | None, unit: float) -> str:
    return "" if mean is None else three_digits(mean / unit)


def _shown_seeds(row: Row) -> str:
    counted = f"{len(row.counted)}" + f" of {len(row.runs)}" * bool(row.unfinished)
    return counted + f" ({row.diverged} diverged)" * bool(row.diverged)
