"""The report's view of the test split: each class's scores, the confusion matrix and the worst mistakes."""

from collections import Counter
from typing import Any, NamedTuple

from nas.reporting.tables import Table
from nas.store.run_folder import RunFolder

_MOST_ROWS, _MOST_IN_MATRIX = 100, 20


class Square(NamedTuple):
    images: int
    share: float  # of its row's class
    is_right: bool


def classes_section(folder: RunFolder) -> dict[str, Any] | None:
    """Where there are too many classes to show, those with the lowest recall are."""
    if not (record := folder.read("review.json")):
        return None
    names = folder.classes()
    counts = Counter({(label, guess): count for label, guess, count in record["confusion"]})
    images, guessed = Counter[int](), Counter[int]()
    for (label, guess), count in counts.items():
        images[label] += count
        guessed[guess] += count

    def row(label: int) -> tuple[Any, ...]:
        right, present, guesses = 100 * counts[label, label], images[label], guessed[label]
        recall, precision = (right / total if total else None for total in (present, guesses))
        return names[label], present, recall, precision, 2 * right / (present + guesses)

    def squares(label: int) -> list[Square]:
        row = [(counts[label, guess], guess == label) for guess in in_matrix]
        return [Square(count, count / max(images[label], 1), is_right) for count, is_right in row]

    worst_first = sorted(
        images | guessed, key=lambda label: (counts[label, label] / images[label] if images[label] else 2, label)
    )
    in_matrix = sorted(worst_first[:_MOST_IN_MATRIX])
    header = ("class", "images", "recall (%)", "precision (%)", "F1 (%)")
    return {
        "count": len(worst_first),
        "table": Table(header, [row(label) for label in sorted(worst_first[:_MOST_ROWS])]),
        "matrix": [(names[label], squares(label)) for label in in_matrix],
    }


def worst_mistakes(folder: RunFolder) -> list[dict[str, Any]]:
    mistakes = folder.read("review.json").get("mistakes", [])
    names = folder.classes() if mistakes else []
    return [mistake | {"label": names[mistake["label"]], "guess": names[mistake["guess"]]} for mistake in mistakes]
