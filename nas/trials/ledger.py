"""The candidates so far, and how their trials went. It is all that a search by trials needs to go on."""

import json
import math
import time
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any, Self

from nas.common.files import write_atomically
from nas.common.formats import CANDIDATE, LEDGER
from nas.errors import InputError
from nas.genotype import AnyGenotype
from nas.spaces.genotypes import stored_genotype
from nas.store.run_folder import LEDGER_FILE, RunFolder


@dataclass
class Outcome:
    """Of a trial at one rung."""

    epochs: int  # that its weights have trained for; 0 for a look-up in a table
    score: float  # 0 if it failed
    seconds: float = 0.0
    ended: float = 0.0  # in seconds since the first proposal was sought
    failure: str | None = None
    projected: float | None = None  # the score by which it is ranked, under `search.horizon_epochs`

    @property
    def merit(self) -> float:
        return -math.inf if self.failure else self.score if self.projected is None else self.projected

    def __str__(self) -> str:
        result = f"it {self.failure}" if self.failure else f"{self.score:.2f}% held out"
        result += "" if self.projected is None else f", which counts as {self.projected:.2f}"
        return f"{self.epochs} epoch(s), {result}, {self.seconds:.1f} s"


@dataclass
class Candidate:
    genotype: AnyGenotype
    parameters: int
    macs: int
    outcomes: list[Outcome] = field(default_factory=list)  # one for each rung that it reached

    def standing(self) -> tuple[bool, int, float]:
        """A failure stands last, and a longer trial above any shorter one."""
        return not self.outcomes[-1].failure, len(self.outcomes), self.outcomes[-1].merit

    def line(self) -> dict[str, Any]:
        """For `candidates.jsonl`: its last outcome, and under `rungs`, all of them."""
        last = self.outcomes[-1]
        line = {"text": self.genotype.text, "score": last.score, "epochs": last.epochs}
        line |= {"parameters": self.parameters, "macs": self.macs, "failure": last.failure}
        return CANDIDATE.stamped(line | {"rungs": list(map(asdict, self.outcomes))})


@dataclass
class Ledger:
    folder: RunFolder | None = None  # where it is saved, if it is
    candidates: list[Candidate] = field(default_factory=list)
    measurements: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by proxy, then by genotype's text
    seconds: float = 0.0  # when it was last saved
    has_all_candidates: bool = False
    finished: bool = False

    def __post_init__(self) -> None:
        self._began = time.monotonic() - self.seconds

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        def candidate(genotype: dict, outcomes: list[dict], **cost: int) -> Candidate:
            return Candidate(stored_genotype(genotype), **cost, outcomes=[Outcome(**facts) for facts in outcomes])

        stored = {key: value for key, value in folder.read(LEDGER_FILE).items() if key != "version"}
        try:
            return cls(folder, [candidate(**facts) for facts in stored.pop("candidates", ())], **stored)
        except TypeError:
            raise InputError(f"{folder.path / LEDGER_FILE} is damaged. Restore it, or remove it.") from None

    def save(self) -> None:
        """`candidates.jsonl` goes first, so that it is whole once the ledger says that the search has finished."""
        self.seconds = self.elapsed
        if self.folder is None:
            return
        lines = (json.dumps(candidate.line()) + "\n" for candidate in self.candidates if candidate.outcomes)
        write_atomically(self.folder.path / "candidates.jsonl", "".join(lines))
        stored = {key: value for key, value in vars(self).items() if key not in ("folder", "_began")}
        stored["candidates"] = [
            vars(candidate)
            | {"genotype": candidate.genotype.to_dict(), "outcomes": list(map(vars, candidate.outcomes))}
            for candidate in self.candidates
        ]
        write_atomically(self.folder.path / LEDGER_FILE, json.dumps(LEDGER.stamped(stored)))

    @property
    def elapsed(self) -> float:
        """Over all the commands that it took."""
        return time.monotonic() - self._began

    def best_first(self) -> list[Candidate]:
        """Those whose last trial did not fail."""
        sound = (candidate for candidate in self.candidates if candidate.outcomes and candidate.standing()[0])
        return sorted(sound, key=Candidate.standing, reverse=True)

    def best_so_far(self) -> list[tuple[float, float]]:
        """After each trial: the seconds spent, a supernet's too, or for look-ups their number; and the best score."""
        before = sum(line["train_seconds"] for line in self.folder.metrics("search")) if self.folder else 0
        outcomes = [outcome for candidate in self.candidates for outcome in candidate.outcomes if not outcome.failure]
        outcomes.sort(key=lambda outcome: outcome.ended)
        places = (before + outcome.ended if outcome.epochs else number for number, outcome in enumerate(outcomes, 1))
        return list(zip(places, accumulate((outcome.score for outcome in outcomes), max), strict=True))
