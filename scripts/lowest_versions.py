"""Prints the lowest version of each dependency that pyproject.toml allows, as pip's requirements."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["onnx"], *extras["parquet"]):
    print(re.sub(r">=([\d.]+).*", r"==\1", requirement))
