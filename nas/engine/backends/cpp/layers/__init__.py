"""A stack's layers on the CPU: channels-last, and in bfloat16 too."""

from nas.engine.backends.cpp.layers.paths import LayeredCell

__all__ = ["LayeredCell"]
