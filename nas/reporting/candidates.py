"""What a page shows of a search's trials."""

from collections.abc import Sequence
from typing import Any

from nas.reporting.charts import Chart, Series, line_chart
from nas.reporting.tables import Table
from nas.store.run_folder import RunFolder
from nas.trials.ledger import Candidate, Ledger

_LISTED = 20


def trials(folder: RunFolder) -> dict[str, Any] | None:
    ledger = Ledger.read(folder)
    scored = [candidate for candidate in ledger.candidates if candidate.outcomes]
    if not scored:
        return None
    sound = [candidate for candidate in scored if not candidate.outcomes[0].failure]
    epochs, chosen = scored[0].outcomes[0].epochs, folder.genotype() if ledger.finished else None
    score = f"Score after {epochs} epoch(s)" if epochs else "Score"
    charts = [
        *progress_chart({"best": ledger.best_so_far()}, in_seconds=epochs > 0),
        *_front_chart(score, sound, "macs", "MACs (M)", chosen),
        *_front_chart(score, sound, "parameters", "parameters (M)", chosen),
    ]
    best = sorted(enumerate(scored, 1), key=lambda numbered: numbered[1].standing(), reverse=True)[:_LISTED]
    rows = [
        (
            number,
            last.failure or last.score,
            last.epochs or None,
            candidate.parameters,
            candidate.macs,
            candidate.genotype.text,
        )
        for number, candidate in best
        for last in candidate.outcomes[-1:]
    ]
    table = Table(("candidate", "score", "epochs", "parameters", "MACs", "genotype"), rows)
    return {"charts": charts, "table": table, "count": len(scored)}


def progress_chart(curves: Series, in_seconds: bool) -> list[Chart]:
    stairs = {name: _stairs(curve) for name, curve in curves.items()}
    return line_chart("best-so-far", "Best score so far", stairs, "seconds" if in_seconds else "trials")


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, score) pairs that no other beats in one without losing in the other, cheapest first."""
    front: list[tuple[float, float]] = []
    for cost, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or score > front[-1][1]:
            front.append((cost, score))
    return front


def _front_chart(score: str, candidates: list[Candidate], cost: str, across: str, chosen: object) -> list[Chart]:
    points = {
        candidate.genotype: (getattr(candidate, cost) / 1e6, candidate.outcomes[0].score) for candidate in candidates
    }
    dots = {
        "candidates": list(points.values()),
        "chosen": [at for genotype, at in points.items() if genotype == chosen],
    }
    front = {"Pareto front": _stairs(pareto_front(list(points.values())))}
    dots = {name: some for name, some in dots.items() if some}
    return [Chart(f"candidates-{cost}", across, score, front, dots)] if dots else []


def _stairs(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Each value holds until the next."""
    held = [(x, before) for (x, _), (_, before) in zip(points[1:], points, strict=False)]
    return [*points[:1], *(point for step in zip(held, points[1:], strict=True) for point in step)]
