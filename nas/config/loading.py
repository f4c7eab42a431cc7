"""From a recipe or a YAML file, through its parents and the overrides, to a validated `Config`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nas.common import limits
from nas.common.files import read_text, shipped
from nas.common.formats import CONFIG
from nas.common.yaml_text import KeyPath, parse_yaml
from nas.config.fields import Key
from nas.config.schema import MARKS, TEXT_KEYS, Config, MobileStage, Origin, keys_marked
from nas.errors import InputError, suggest

ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any]
Overrides = Iterable[str] | Mapping[str, Any]

RUN_HEADER = "# The settings of this run, as nas resolved them.\n"

_KEYS = MARKS.keys()
_SECTIONS = {key.partition(".")[0] for key in _KEYS if "." in key}


def recipe_names() -> list[str]:
    """The shipped recipes. Those that start with an underscore are only parents of others."""
    return sorted(path.stem for path in shipped("configs").glob("[!_]*.yaml"))


def with_overrides(config: Config, overrides: Mapping[str, Any], place: str) -> Config:
    """`place` says in an error where they were written."""
    layers = _Layers()
    layers.add(config.model_dump(), "the config")
    layers.origin = config.origin
    layers.add(overrides, place)
    return layers.validate()


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Load a recipe's name, a YAML path or a mapping. Overrides are `key=value` texts, or a mapping."""
    layers = _Layers()
    if isinstance(source, Config):
        layers.add(source.model_dump(), "the config")
        layers.origin = source.origin
    elif isinstance(source, Mapping):
        layers.add_with_parent(dict(source), "the config", {}, Path(), ())
    else:
        layers.add_file(_locate(os.fspath(source), Path()), ())
        layers.origin = replace(layers.origin, name=Path(source).stem)
    if isinstance(overrides, Mapping):
        layers.add(overrides, "the overrides")
    else:
        for override in [overrides] if isinstance(overrides, str) else overrides:
            layers.add(_parse_override(override), "the command line")
    return layers.validate()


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


def _is_shipped(path: Path) -> bool:
    return path.suffix == ".yaml" and path.resolve().parent == shipped("configs").resolve()


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"'{override}' is not a setting. Write key=value, such as train.epochs=10.")
    if key in ("data.group_column", "data.split_column") and text.lower() not in ("", "null", "false", "true"):
        return {key: text}
    if key in TEXT_KEYS and text not in ("", "null"):  # a path is not YAML: it may hold '#' or ': '
        return {key: text}
    return {key: parse_yaml(text, f"The value of {key}").value}


class _Layers:
    """Values merged in order, remembering where each was last given."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.places: dict[KeyPath, str] = {}
        self.chosen_for_data: set[KeyPath] = set()  # by an earlier run; other data needs other choices
        self.set_by_user: dict[str, int] = {}  # the number of the last layer that has each key, if that is no recipe
        self.count = 0
        self.origin = Origin()

    def add_file(self, path: Path, children: tuple[Path, ...]) -> None:
        if path.resolve() in children or len(children) > limits.NESTING:
            raise InputError(f"{path} extends itself, or has too many parents. Remove an 'extends'.")
        text = read_text(path, limits.CONFIG_BYTES)
        document = parse_yaml(text, str(path))
        if not isinstance(values := document.value, dict):
            raise InputError(f"{path} holds no settings. Write them as 'key: value', such as 'extends: quickstart'.")
        is_a_runs = text.startswith(RUN_HEADER) or (path.parent / "checkpoints" / "train.safetensors").exists()
        if "plugins" in values:  # a run folder from someone else must not choose code to run
            values["plugins"] = [] if is_a_runs else _beside(path.parent, values["plugins"])
        if is_a_runs and isinstance(study := values.get("study"), dict):  # nor commands for a job to run
            study.pop("slurm", None)
        if isinstance(model := values.get("model"), dict) and isinstance(genotype := model.get("genotype"), str):
            beside = path.parent / genotype
            if is_a_runs or (os.path.exists(beside) and not genotype.isidentifier()):
                model["genotype"] = os.path.abspath(beside)
        self.add_with_parent(values, str(path), document.lines, path.parent, (*children, path.resolve()))
        if is_a_runs or self.origin.written >= _KEYS:  # a list of every key was made by a program, and chooses none
            self.origin = replace(self.origin, written=frozenset(), is_listing=True)
        if _is_shipped(path):
            self.origin = replace(self.origin, recipe=path.stem)
        if is_a_runs:
            keys = "data.root", "data.image_column", "data.label_column", *keys_marked(Key.FROM_DATA)
            self.chosen_for_data = {tuple(key.split(".")) for key in keys}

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
        is_users = not _is_shipped(Path(origin))
        for key, value in values.items():
            written = (*at, str(key))
            path = tuple(".".join(written).split("."))
            place = f"{origin}, line {lines[written]}" if lines and written in lines else origin
            self.places |= {path[: length + 1]: place for length in range(len(path))}
            if len(path) == 1 and key in _SECTIONS and (value is None or isinstance(value, Mapping)):
                self.add(value or {}, origin, lines, written)
            else:
                self._set(path, os.fspath(value) if isinstance(value, os.PathLike) else value)
                if is_users:
                    self.set_by_user[".".join(path)] = self.count
                    self.origin = replace(self.origin, written=self.origin.written | {".".join(path[:2])})

    def _set(self, path: KeyPath, value: Any) -> None:
        self.chosen_for_data.discard(path)
        if path == ("data", "name") and self.chosen_for_data and value != self.values.get("data", {}).get("name"):
            for section, key in self.chosen_for_data:
                self.values.get(section, {}).pop(key, None)
        if path[:2] == ("study", "vary") and path[2:]:
            path = (*path[:2], ".".join(path[2:]))
        holder = self.values
        for name in path[:-1]:
            inner = holder.get(name)
            if path[:2] == ("search", "methods") and isinstance(inner, str | list):
                inner = dict.fromkeys(map(str, inner if isinstance(inner, list) else [inner]))
            if path[1:2] == (name,) and name in ("loss", "optimizer") and isinstance(inner, dict):
                inner = {key: options for key, options in inner.items() if key == path[2]}  # there can be only one
            holder[name] = dict(inner) if isinstance(inner, dict) else {}
            holder = holder[name]
        holder[path[-1]] = value

    def validate(self) -> Config:
        try:
            return self._with_open_keys(Config.model_validate(self.values).with_origin(self.origin))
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
        keys = keys_marked(Key.CHOOSABLE) if listed is None else list(listed)
        keys = [key for key in keys if self.set_by_user.get(key, 0) <= since]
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
