"""Fast ways to compute a cell. They give the plain modules' function, on the plain modules' weights."""

from nas.engine.dispatch import FusedEngine, build_engine

__all__ = ["FusedEngine", "build_engine"]
