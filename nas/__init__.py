"""Differentiable architecture search with circular and optimal separable convolutions."""

__version__ = "0.1.0"
