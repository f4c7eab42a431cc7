"""Importing users' modules, which register their own ops and methods."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from nas.errors import InputError

_loaded: list[str] = []


def load_plugins(names: Iterable[str]) -> None:
    """Each name is a `.py` file, or a module that is installed or in the working folder."""
    for name in names:
        file = Path(os.path.expanduser(name if name.endswith(".py") else f"{name}.py"))
        plugin = str(file.resolve()) if os.path.isfile(file) else name
        if plugin in _loaded:
            continue
        if os.path.isfile(file):
            _import_file(file.resolve())
        else:
            _import_module(name)
        _loaded.append(plugin)


def loaded_plugins() -> list[str]:
    return list(_loaded)


def plugin_files() -> list[Path]:
    """The source of each loaded plugin that has one, and of the loaded modules beside it."""
    files = (getattr(sys.modules.get(plugin), "__file__", plugin) for plugin in _loaded)
    folders = {os.path.dirname(file) for file in files if file and os.path.isfile(file)}
    modules = [module for name, module in list(sys.modules.items()) if name != "__main__"]
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return sorted({Path(file) for file in loaded if file and os.path.dirname(file) in folders and os.path.isfile(file)})


def _import_file(file: Path) -> None:
    if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
        return
    name = f"nas_plugin_{len(_loaded)}" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    _search_in(file.parent)  # for the modules beside it
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _import_module(name: str) -> None:
    missing = InputError(f"The plugin '{name}' is neither a file nor a module. Check its name and the working folder.")
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise missing
    _search_in(Path.cwd())
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
