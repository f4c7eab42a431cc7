"""From a recipe or a YAML file, through its parents and the overrides, to a validated `Config`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nas.common import limits
from nas.common.files import read_text, shipped
from nas.common.formats import CONFIG
from nas.common.yaml_text import KeyPath, parse_yaml
from nas.config.editions import EDITION, as_in_edition, earlier_recipes
from nas.config.schema import CHOOSABLE, FROM_DATA, Config, MobileStage
from nas.errors import InputError, suggest

ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any]
Overrides = Iterable[str] | Mapping[str, Any]

RUN_HEADER = "# The settings of this run, as nas resolved them.\n"

_KEYS = Config().flat().keys()
_SECTIONS = {key.partition(".")[0] for key in _KEYS if "." in key}
_TEXT_KEYS = {
    *("data.root", "data.cache", "data.image_column", "data.label_column", "model.genotype", "train.init_from"),
    *("search.table", "search.table_column", "search.latency_table", "study.table_column"),
}


def recipe_names() -> list[str]:
    """The shipped recipes. Those that start with an underscore are only parents of others."""
    return sorted(path.stem for path in shipped("configs").glob("[!_]*.yaml"))


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Load a recipe's name, a YAML path or a mapping. Overrides are `key=value` texts, or a mapping."""
    return load_in_edition(source, overrides, EDITION)


def load_in_edition(source: ConfigSource, overrides: Overrides, edition: int) -> Config:
    """With the shipped recipes as they were then."""
    layers = _Layers(edition)
    if isinstance(source, Config):
        layers.add(source.model_dump(), "the config")
        layers.written = set(source.written)
    elif isinstance(source, Mapping):
        layers.add_with_parent(dict(source), "the config", {}, Path(), ())
    else:
        layers.add_file(_locate(os.fspath(source), Path()), ())
    if isinstance(overrides, Mapping):
        layers.add(overrides, "the overrides")
    else:
        for override in [overrides] if isinstance(overrides, str) else overrides:
            layers.add(_parse_override(override), "the command line")
    return layers.validate()


def without_recipe_changes(config: Config, stored: Config, edition: int) -> Config:
    """A loaded config no longer says which recipe it came from. So it loses what any recipe gained since `edition`."""
    now, before, undone = config.flat(), stored.flat(), dict[str, Any]()
    for name in {path.stem for path in earlier_recipes(edition)}:
        old, new = (load_in_edition(name, (), own).flat() for own in (edition, EDITION))
        undone |= {key: old[key] for key in new if (before[key], now[key]) == (old[key], new[key])}
    return config.updated(undone)


def dump_config(config: Config) -> str:
    return yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # PyYAML would leave a folder named 1e3 unquoted, and we would read a number back.
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if data[:1].isdigit() else None)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


def _locate(name: str, folder: Path, child: Path | None = None) -> Path:
    path = folder / os.path.expanduser(name)
    for candidate in (path, shipped("configs") / f"{name}.yaml", path / "config.yaml"):
        if os.path.isfile(candidate) and candidate.resolve() != child:
            return candidate
    subject = f"{child} extends '{name}', which" if child else f"'{name}'"
    raise InputError(f"{subject} is neither a config file nor a recipe. {suggest(name, recipe_names())}")


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"'{override}' is not a setting. Write key=value, such as train.epochs=10.")
    if key in ("data.group_column", "data.split_column") and text.lower() not in ("", "null", "false", "true"):
        return {key: text}
    if key in _TEXT_KEYS and text not in ("", "null"):  # a path is not YAML: it may hold '#' or ': '
        return {key: text}
    return {key: parse_yaml(text, f"The value of {key}").value}


class _Layers:
    """Values merged in order, remembering where each was last given."""

    def __init__(self, edition: int) -> None:
        self.edition = edition
        self.values: dict[str, Any] = {}
        self.places: dict[KeyPath, str] = {}
        self.chosen_for_data: set[KeyPath] = set()  # by an earlier run; other data needs other choices
        self.set_by_user: dict[str, int] = {}  # the number of the last layer that has each key, if that is no recipe
        self.count = 0
        self.written: set[str] = set()

    def add_file(self, path: Path, children: tuple[Path, ...]) -> None:
        if path.resolve() in children or len(children) > limits.NESTING:
            raise InputError(f"{path} extends itself, or has too many parents. Remove an 'extends'.")
        text = read_text(as_in_edition(path, self.edition), limits.CONFIG_BYTES)
        document = parse_yaml(text, str(path))
        if not isinstance(values := document.value, dict):
            raise InputError(f"{path} holds no settings. Write them as 'key: value', such as 'extends: quickstart'.")
        is_a_runs = text.startswith(RUN_HEADER) or (path.parent / "checkpoints" / "train.safetensors").exists()
        if "plugins" in values:  # a run folder from someone else must not choose code to run
            values["plugins"] = [] if is_a_runs else _beside(path.parent, values["plugins"])
        if isinstance(model := values.get("model"), dict) and isinstance(genotype := model.get("genotype"), str):
            beside = path.parent / genotype
            if is_a_runs or (os.path.exists(beside) and not genotype.isidentifier()):
                model["genotype"] = os.path.abspath(beside)
        self.add_with_parent(values, str(path), document.lines, path.parent, (*children, path.resolve()))
        if is_a_runs or self.written >= _KEYS:  # a list of every key was made by a program, and chooses none
            self.written.clear()
        if is_a_runs:
            self.chosen_for_data = {
                tuple(key.split(".")) for key in ("data.root", "data.image_column", "data.label_column", *FROM_DATA)
            }

    def add_with_parent(
        self, values: dict[str, Any], origin: str, lines: dict[KeyPath, int], folder: Path, chain: tuple[Path, ...]
    ) -> None:
        version = str(values.get("version", 1))
        if version in map(str, range(1, CONFIG.version)):  # the schema refuses any other but the latest
            values = CONFIG.upgraded(values | ({"version": int(version)} if "version" in values else {}), origin)
        if (parent := values.pop("extends", None)) is not None:
            self.add_file(_locate(str(parent), folder, chain[-1] if chain else None), chain)
        self.add(values, origin, lines)

    def add(
        self, values: Mapping[str, Any], origin: str, lines: dict[KeyPath, int] | None = None, at: KeyPath = ()
    ) -> None:
        self.count += not at
        for key, value in values.items():
            written = (*at, str(key))
            path = tuple(".".join(written).split("."))
            place = f"{origin}, line {lines[written]}" if lines and written in lines else origin
            self.places |= {path[: length + 1]: place for length in range(len(path))}
            if len(path) == 1 and key in _SECTIONS and (value is None or isinstance(value, Mapping)):
                self.add(value or {}, origin, lines, written)
            else:
                self._set(path, os.fspath(value) if isinstance(value, os.PathLike) else value)
                if Path(origin).parent != shipped("configs"):
                    self.set_by_user[".".join(path)] = self.count
                    self.written.add(".".join(path[:2]))

    def _set(self, path: KeyPath, value: Any) -> None:
        self.chosen_for_data.discard(path)
        if path == ("data", "name") and self.chosen_for_data and value != self.values.get("data", {}).get("name"):
            for section, key in self.chosen_for_data:
                self.values.get(section, {}).pop(key, None)
        holder = self.values
        for name in path[:-1]:
            inner = holder.get(name)
            if path[:2] == ("search", "methods") and isinstance(inner, str | list):
                inner = dict.fromkeys(map(str, inner if isinstance(inner, list) else [inner]))
            holder[name] = dict(inner) if isinstance(inner, dict) else {}
            holder = holder[name]
        holder[path[-1]] = value

    def validate(self) -> Config:
        try:
            return self._with_open_keys(Config.model_validate(self.values).with_written(self.written))
        except ValidationError as error:
            # A union reports once for each of its members; the first is enough.
            problems = {detail["loc"][:2]: self._describe(detail) for detail in reversed(error.errors())}
            raise InputError("\n".join(list(reversed(problems.values()))[:10])) from None

    def _with_open_keys(self, config: Config) -> Config:
        """Only here is it known which values are the user's own. One that comes after a list of open keys leaves it."""
        if not config.time_limit_minutes:
            return config
        listed = config.time_limit_chooses
        since = 0 if listed is None else self.set_by_user.get("time_limit_chooses", 0)
        keys = [key for key in (CHOOSABLE if listed is None else listed) if self.set_by_user.get(key, 0) <= since]
        return config.updated({"time_limit_chooses": keys})

    def _describe(self, detail: ErrorDetails) -> str:
        path = tuple(map(str, detail["loc"][:2]))
        key = ".".join(path)
        place = self.places.get(path) or self.places.get(path[:1], "the config")
        place = place[0].upper() + place[1:] if place.startswith("the ") else place
        if path == ("model", "stages") and len(detail["loc"]) > 2:
            where = " ".join([f"stage {int(detail['loc'][2]) + 1}", *map(repr, detail["loc"][3:])])
            keys = ", ".join(MobileStage.model_fields)
            return f"{place}: in model.stages, {where}: {detail['msg']}. A stage is a mapping with the keys {keys}."
        if detail["type"] == "extra_forbidden":
            return f"{place}: unknown key '{key}'. {_nearest_key(key)}"
        if detail["type"] == "model_type":
            return f"{place}: '{key}' is a section. Give its keys, as in {key}.KEY=VALUE."
        problem = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if key in _SECTIONS:
            return f"{place}: in '{key}', {problem}."
        return f"{place}: {key} is {repr(detail['input'])[:80]}, but {problem[0].lower()}{problem[1:]}."


def _nearest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    if elsewhere := [f"'{known}'" for known in _KEYS if known.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    if not section:
        return suggest(name, [*Config.model_fields, "extends"])
    return suggest(key, [known for known in _KEYS if known.startswith(f"{section}.")])


def _beside(folder: Path, plugins: Any) -> Any:
    """A plugin file beside the config that names it is found from any working folder."""
    if isinstance(plugins, list):
        return [_beside(folder, plugin) for plugin in plugins]
    if isinstance(plugins, str):
        path = folder / (plugins if plugins.endswith(".py") else f"{plugins}.py")
        return str(path.resolve()) if os.path.isfile(path) else plugins
    return plugins
