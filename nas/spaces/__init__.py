"""The families of networks, a folder for each.

A folder's `space.py` lists its `FAMILIES`, and its `genotype.py`, which imports no torch, names its `GENOTYPE`.
"""

import pkgutil
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def modules_named(name: str) -> list[ModuleType]:
    """That module of each family that has one."""
    paths = [f"{__name__}.{folder.name}.{name}" for folder in pkgutil.iter_modules(__path__) if folder.ispkg]
    return [import_module(path) for path in paths if find_spec(path)]
