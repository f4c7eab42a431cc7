"""The description of a normal and a reduction cell, and the readers of the forms that people keep it in."""

from nas.genotype.cells import Genotype
from nas.genotype.finding import GenotypeSource, load_genotype, shipped_genotypes

__all__ = ["Genotype", "GenotypeSource", "load_genotype", "shipped_genotypes"]
