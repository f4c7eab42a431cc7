"""Fast ways to compute a cell. They give the plain modules' function, on the plain modules' weights."""

from nas.engine.dispatch import PLAIN, FusedEngine, build_engine

__all__ = ["PLAIN", "FusedEngine", "build_engine"]
