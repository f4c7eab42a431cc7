"""Search in a supernet: α and β, their gradients, the methods that change them, and single paths."""

from nas.searching.oneshot import against_collapse, alignment, gdas, progressive, smoothing  # noqa: F401 (registers)
