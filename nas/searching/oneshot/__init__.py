"""Gradient search in a supernet: α and β, their gradients, and the methods that change them."""

from nas.searching.oneshot import against_collapse  # noqa: F401 (registers them)
