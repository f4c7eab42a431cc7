"""Starting Python processes that find the very modules that this one finds."""

import os
import sys


def python_module(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", name]  # -P keeps the working folder off the path


def child_environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
