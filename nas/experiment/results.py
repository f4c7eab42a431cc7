"""A run's result. It all follows from the checkpoints, so a run killed after its last one loses nothing."""

import logging
from dataclasses import asdict
from typing import Any

from nas.experiment.latency import latency_result
from nas.genotype import AnyGenotype
from nas.reporting.baseline import baseline_section
from nas.reporting.flattery import flattery_warning
from nas.reporting.page import write_report
from nas.runtime.session import Session
from nas.store.checkpoints import read_position
from nas.trials.ledger import Ledger

log = logging.getLogger("nas")

_TEST_SCORES = ("top1", "top5", "balanced_top1", "macro_f1", "largest_class")


def conclude(session: Session, genotype: AnyGenotype | None, whose: str = "") -> dict[str, Any]:
    """Writes `result.json` and the report. `whose` begins any warning."""
    return session.ranks.from_leader(lambda: _conclude(session, genotype, whose))


def _conclude(session: Session, genotype: AnyGenotype | None, whose: str) -> dict[str, Any]:
    folder, space, ledger = session.folder, session.space, Ledger.read(session.folder)
    result: dict[str, Any] = {}
    seconds, skipped = {"search_seconds": ledger.seconds} if ledger.finished else {}, set[str]()
    for stage in folder.checkpointed():
        at, unreadable = read_position(folder.checkpoint(stage))
        skipped.update(unreadable)
        folder.write_metrics(stage, at.history)
        key = f"{stage}_seconds"
        seconds[key] = seconds.get(key, 0) + sum(epoch["train_seconds"] for epoch in at.history)
        for last in at.history[-1:] if stage == "train" and at.finished else ():
            result |= {key: last[f"test_{key}"] for key in _TEST_SCORES if f"test_{key}" in last}
            result |= {key: last[key] for key in ("val_top1", "val_balanced_top1") if key in last}
    result |= asdict(space.cost(genotype)) | latency_result(space, genotype, "search_seconds" in seconds)
    result |= {key: round(value, 2) for key, value in seconds.items()} | {"skipped_images": len(skipped)}
    if warning := flattery_warning(result):
        log.warning(whose + warning)
    if skipped:
        log.warning(f"{len(skipped)} unreadable image(s) were skipped; result.json names them.")
    if space.pretraining():
        result["pretrained"] = True
    if planned := folder.planned():
        result["chosen"] = {key: choice["chosen"] for key, choice in planned.items()}
    if resnet := folder.baseline.read("result.json"):
        result["baseline"] = {key: resnet[key] for key in ("top1", "balanced_top1", "parameters", "macs")}
    folder.write("result.json", result | ({"skipped": sorted(skipped)} if skipped else {}))
    if comparison := baseline_section(folder):
        log.info(comparison["verdict"])
    write_report(folder, folder.path / "report.html")
    result = folder.read("result.json") | {"run": str(folder.path)}
    session.hooks.tell("on_result", result)
    return result
