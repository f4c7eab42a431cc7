"""What a search by trials has done so far. It is all that such a search needs to go on."""

from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

from nas.genotype import AnyGenotype
from nas.spaces.genotypes import stored_genotype


@dataclass
class Outcome:
    """Of one trial. A look-up in a table has no epochs."""

    epochs: int
    score: float  # 0 if it failed
    seconds: float = 0.0
    ended: float = 0.0  # in seconds since the first proposal was sought
    failure: str | None = None

    def __str__(self) -> str:
        result = f"it {self.failure}" if self.failure else f"{self.score:.2f}% held out"
        return f"{self.epochs} epoch(s), {result}, {self.seconds:.1f} s"


@dataclass
class Candidate:
    genotype: AnyGenotype
    parameters: int
    macs: int
    outcomes: list[Outcome] = field(default_factory=list)  # one for each rung that it reached

    def standing(self) -> tuple[bool, int, float]:
        """A failure stands last, and a longer trial above any shorter one."""
        return not self.outcomes[-1].failure, len(self.outcomes), self.outcomes[-1].score

    def line(self) -> dict[str, Any]:
        """For `candidates.jsonl`: its last trial, and under `rungs`, all of them."""
        last = self.outcomes[-1]
        line = {"text": self.genotype.text, "score": last.score, "epochs": last.epochs}
        line |= {"parameters": self.parameters, "macs": self.macs, "failure": last.failure}
        return line | {"rungs": list(map(asdict, self.outcomes))}


@dataclass
class Ledger:
    candidates: list[Candidate] = field(default_factory=list)
    measurements: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by proxy, then by genotype's text
    seconds: float = 0.0
    has_all_candidates: bool = False
    finished: bool = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Ledger":
        def candidate(genotype: dict, outcomes: list[dict], **cost: int) -> Candidate:
            return Candidate(stored_genotype(genotype), **cost, outcomes=[Outcome(**own) for own in outcomes])

        facts = {key: value for key, value in data.items() if key not in ("version", "candidates")}
        return cls([candidate(**own) for own in data.get("candidates", ())], **facts)

    def to_dict(self) -> dict[str, Any]:
        candidates = [
            vars(own) | {"genotype": own.genotype.to_dict(), "outcomes": list(map(asdict, own.outcomes))}
            for own in self.candidates
        ]
        return vars(self) | {"candidates": candidates}

    def best_first(self) -> list[AnyGenotype]:
        """The candidates whose last trial did not fail."""
        sound = [own for own in self.candidates if own.outcomes and not own.outcomes[-1].failure]
        return [own.genotype for own in sorted(sound, key=Candidate.standing, reverse=True)]

    def best_so_far(self, seconds_before: float = 0) -> list[tuple[float, float]]:
        """After each trial: the seconds spent, or for look-ups their number, and the highest score yet."""
        outcomes = [outcome for own in self.candidates for outcome in own.outcomes if not outcome.failure]
        outcomes.sort(key=lambda outcome: outcome.ended)
        places = (seconds_before + own.ended if own.epochs else number for number, own in enumerate(outcomes, 1))
        return list(zip(places, accumulate((outcome.score for outcome in outcomes), max), strict=True))

    @property
    def has_begun(self) -> bool:
        return bool(self.candidates or self.measurements or self.finished)
