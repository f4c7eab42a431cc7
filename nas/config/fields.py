"""The base of every config section, the value types that sections share, and the marks that a key can carry."""

from enum import Flag, auto
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from nas.common import limits


class Key(Flag):
    """What a key affects. It has the marks in its own annotation, and those of its section."""

    SEARCH = auto()  # the search's result depends on it, so it is fixed once that has begun
    TRAIN = auto()  # likewise a training's or a trial's
    STUDY = auto()
    COST = auto()  # the retrained network's size, on which a search within a budget depends
    LIMIT = auto()  # it bounds what is derived, so `nas derive` may set another
    FREE = auto()  # it says how or where a run goes, and may change on continuing
    ROUNDING = auto()  # it may change too, though the last bits follow it
    LOCAL = auto()  # it describes the machine, names a file or pauses the run, so a continued run does not keep it
    RISES = auto()  # it may be raised while only its own stage has begun
    SCORING = auto()  # it may differ when a trained run is scored
    FINAL = auto()  # it is for the full training, and a trial takes its default
    STEP = auto()  # it changes a step in a way that neither modules nor plans show, so the self-check depends on it
    FAMILY = auto()  # only the families that list it read it
    SUPERNET = auto()  # only a strategy with a supernet reads it, like the settings that both stages have
    FROM_DATA = auto()  # left open, it is filled in from the data
    CHOOSABLE = auto()  # a time limit may choose it


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take true as 1
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value, value]


def _flag_or_auto(value: Any) -> Any:
    try:
        return value if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("should be auto, true or false") from None


def _name_with_options(value: Any) -> Any:
    if isinstance(value, dict) and len(value) == 1:
        ((name, options),) = value.items()
        if options is None or options is True or isinstance(options, dict):
            return value if isinstance(options, dict) and options else name
    if not isinstance(value, str):
        raise ValueError("should be a name, or a mapping from one name to its options")
    return value


def name_and_options(value: "NameWithOptions") -> tuple[str, dict[str, Any]]:
    return (value, {}) if isinstance(value, str) else next(iter(value.items()))


NameWithOptions = Annotated[str | dict[str, dict[str, Any]], BeforeValidator(_name_with_options)]
FlagOrAuto = Annotated[bool | Literal["auto"], BeforeValidator(_flag_or_auto)]
OneOrMore = BeforeValidator(_as_list)
Real = Annotated[float, BeforeValidator(_not_a_flag)]
Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, lt=1)]
Share = Annotated[Real, Field(gt=0, lt=1)]
Width = Annotated[Whole, Field(ge=2, le=limits.CHANNELS)]
Cells = Annotated[Whole, Field(ge=3, le=limits.CELLS)]
Depth = Annotated[Count, Field(le=limits.DEPTH)]
Resolution = Annotated[Whole, Field(ge=2, le=limits.IMAGE_SIDE)]
Side = Annotated[Count, Field(le=limits.IMAGE_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_as_pair)]
