"""Reads pickles of plain values and NumPy arrays. Nothing that a file names is ever imported or called."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *placeholders: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, fortran, raw = state
        self.array = _from_buffer(raw, dtype, shape, "F" if fortran else "C")


def _from_buffer(raw: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    buffer = _latin1(raw) if isinstance(raw, str) else raw  # Python 2 wrote bytes as text
    return np.frombuffer(buffer, dtype.dtype).reshape(shape, order=order)


def _scalar(dtype: _Dtype, raw: Any) -> Any:
    return _from_buffer(raw, dtype, (), "C").item()


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_NUMPY = {"dtype": _Dtype, "ndarray": _Array, "_reconstruct": _Array, "_frombuffer": _from_buffer, "scalar": _scalar}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY:
            return _NUMPY[name]
        if (module, name) == ("_codecs", "encode"):
            return _latin1
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain data is read")


def load_plain_dict(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _Unpickler(file, encoding="latin1").load()
    return {
        key.decode() if isinstance(key, bytes) else key: value.array if isinstance(value, _Array) else value
        for key, value in content.items()
    }
