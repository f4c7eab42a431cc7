"""What a time limit has chosen, in the run's files."""

import logging
from typing import Any

from nas.config import Config, Stage
from nas.errors import InputError
from nas.experiment.opening import record_settings
from nas.runtime.session import Session

log = logging.getLogger("nas")


def store_choices(session: Session, stage: Stage, chosen: dict[str, Any]) -> Config:
    """They join those that the stage has. The leader calls it."""
    folder, before = session.folder, session.config.flat()
    plan = folder.read("plan.json")
    choices = plan.get(stage, {})
    for key, value in chosen.items():
        choices[key] = {"instead_of": before[key]} | choices.get(key, {}) | {"chosen": value}
    folder.write("plan.json", plan | {stage: choices})
    record_settings(folder, config := session.config.updated(chosen), session.device, session.ranks)
    return config


def without_stale_plan(config: Config, images: int) -> Config:
    """A run's `config.yaml` may be used with other epochs, batches or data than its steps were planned for."""
    settings = config.train
    if not settings.step_plan:
        return config
    last = -(-settings.step_plan[-1][1] // settings.steps_per_epoch(images))
    if last == settings.length:
        return config
    said = f"train.step_plan ends in epoch {last}, and the training has {settings.length}"
    if "train.step_plan" in config.written:
        raise InputError(f"{said}. Make them agree, or remove train.step_plan.")
    log.info(f"{said}, so it runs whole epochs.")
    return config.updated({"train.step_plan": None})
