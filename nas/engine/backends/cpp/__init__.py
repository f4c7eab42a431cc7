"""Cells on the CPU: C++ kernels, and the tables that drive them."""

from nas.engine.backends.cpp.cells import runner
from nas.engine.backends.cpp.library import obstacle

__all__ = ["obstacle", "runner"]
