"""Settings that the user wrote and that nothing would read."""

from collections.abc import Mapping

from nas.config.fields import Key
from nas.config.schema import DEFAULTS, STAGES, Config, StageConfig, keys_marked
from nas.errors import InputError

_OF_OWN_DATA = ("image_column", "label_column", "split_column", "group_column", "no_label", "merge_case", "labels")


class Unused(InputError):
    keys: frozenset[str] = frozenset()


def refuse_unused(config: Config, reasons: Mapping[str, str]) -> None:
    """`reasons` says of each key why it is not read. A recipe's value is no wish of the user's, nor is a default."""
    values = config.flat()
    if keys := [key for key in reasons if key in config.written and values[key] not in (DEFAULTS[key], False)]:
        same = [key for key in keys if reasons[key] == reasons[keys[0]]]
        error = Unused(f"{', '.join(same)} would be ignored {reasons[keys[0]]}. Remove {'them' if same[1:] else 'it'}.")
        error.keys = frozenset(same)
        raise error


def supernet_keys() -> list[str]:
    """Those that change a supernet or its training, and nothing else."""
    of_any_stage = [f"search.{key}" for key in StageConfig.model_fields]
    return [key for key in (*of_any_stage, *keys_marked(Key.SUPERNET)) if key not in keys_marked(Key.ROUNDING)]


def unused_keys(config: Config) -> dict[str, str]:
    """Those that another setting leaves without a meaning."""
    data, search, reasons = config.data, config.search, {}
    for stage in STAGES:
        if (schedule := config.settings_of(stage).schedule) != "step":
            reasons[f"{stage}.milestones"] = f"by {stage}.schedule={schedule}, as only `step` has them"
        if schedule not in ("cosine", "linear"):
            reasons[f"{stage}.min_lr"] = f"by {stage}.schedule={schedule}"
        if config.settings_of(stage).optimizer == "adamw":
            reasons[f"{stage}.nesterov"] = f"by {stage}.optimizer=adamw: nesterov is a form of SGD and of Muon"
    if not config.train.teacher:
        reasons |= dict.fromkeys(
            (f"train.teacher_{key}" for key in ("weight", "temperature", "features")), "without train.teacher"
        )
    if search.order == 1:
        reasons["search.probe"] = "without search.order=2"
    if not search.max_latency_ms:
        reasons["search.latency_table"] = "without search.max_latency_ms"
    if config.train.trial_epochs:
        reasons["time_limit_minutes"] = "beside train.trial_epochs"
    if not search.has_budget:
        reasons["search.budget_weight"] = "without a budget, such as search.max_macs"
    if data.crop == "resized" or (data.crop, data.name) == ("auto", "imagenet"):
        reasons["data.padding"] = reasons["data.margin"] = "without data.crop=pad"
    if data.name not in ("folder", "imagenet", "custom"):
        reasons |= {f"data.{key}": f"by data.name={data.name}, which has labels of its own" for key in _OF_OWN_DATA}
    return reasons
