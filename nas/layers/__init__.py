"""Plain `nn.Module`s that know nothing of search."""

from nas.layers.circular import LAYOUTS, CircularConv2d, IntegratedConv2d, interpolation_matrix, sample_points
from nas.layers.convert import convert_convolutions, fold_convolutions
from nas.layers.factory import KINDS, SQUARE, ConvFactory
from nas.layers.initialise import initialise_convolutions
from nas.layers.optimal import OptimalSeparableConv2d, OptimalSeparableLinear
from nas.layers.optimal_plan import INTERNAL_WIDTHS, LayerPlan, plan_convolution, real_valued_cost

__all__ = [
    "INTERNAL_WIDTHS",
    "KINDS",
    "LAYOUTS",
    "SQUARE",
    "CircularConv2d",
    "ConvFactory",
    "IntegratedConv2d",
    "LayerPlan",
    "OptimalSeparableConv2d",
    "OptimalSeparableLinear",
    "convert_convolutions",
    "fold_convolutions",
    "initialise_convolutions",
    "interpolation_matrix",
    "plan_convolution",
    "real_valued_cost",
    "sample_points",
]
