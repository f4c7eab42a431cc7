"""The methods that change a gradient search."""

from nas.searching.methods import against_collapse, alignment, gdas, progressive, smoothing  # noqa: F401 (registers)
