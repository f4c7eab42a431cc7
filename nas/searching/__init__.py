"""The search: α and β, their gradients, the later methods, and derivation."""

from nas.searching import later_methods  # noqa: F401 (registers them)
