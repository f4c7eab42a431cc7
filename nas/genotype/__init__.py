"""What a genotype is, and the readers of the many forms that people keep DARTS's cells in."""

from nas.genotype.base import AnyGenotype
from nas.genotype.cells import Genotype

__all__ = ["AnyGenotype", "Genotype"]
