"""Differentiable architecture search with circular and optimal separable convolutions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Imported at first use, so that `nas --help` and reading a genotype do not load torch.
_EXPORTS = {
    "common.hooks": ("Hook", "Stop", "register_hook"),
    "config": ("Config", "load_config"),
    "errors": ("InputError", "NasError", "Paused", "RunError"),
    "experiment.library": ("build_network", "build_supernet", "load_supernet"),
    "genotype": ("Genotype",),
    "spaces.genotypes": ("load_genotype",),
    "spaces.module.choice": ("Choice",),
    "spaces.module.kernel_choices": ("with_kernel_choices",),
    "spaces.module.space": ("register_network",),
    "layers": (
        *("CircularConv2d", "IntegratedConv2d", "OptimalSeparableConv2d", "OptimalSeparableLinear"),
        *("convert_convolutions", "fold_convolutions"),
    ),
    "library.supernet": ("Supernet",),
    "searching.methods.base": ("Method", "SearchEpoch", "register_method"),
    "searching.proxies": ("register_proxy",),
    "searching.strategies": ("Strategy", "register_strategy"),
    "ops": ("OpContext", "register_op"),
    "training.losses": ("Outputs", "register_loss"),
    "training.optimisers": ("register_optimizer",),
    "training.stored": ("load_model",),
    "workflows.benchmarking": ("bench",),
    "workflows.costing": ("cost",),
    "workflows.deriving": ("derive",),
    "workflows.doctoring": ("doctor",),
    "workflows.drawing": ("draw_kernels", "render"),
    "workflows.evaluating": ("evaluate", "predict"),
    "workflows.exporting": ("export",),
    "workflows.importing": ("import_checkpoint",),
    "workflows.planning": ("plan",),
    "workflows.reporting": ("report",),
    "workflows.robustness": ("robustness",),
    "workflows.running": ("run", "search", "train"),
    "workflows.scoring": ("score",),
    "workflows.studying": ("study",),
    "workflows.timing": ("latency",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from nas.common.hooks import Hook, Stop, register_hook
    from nas.config import Config, load_config
    from nas.errors import InputError, NasError, Paused, RunError
    from nas.experiment.library import build_network, build_supernet, load_supernet
    from nas.genotype import Genotype
    from nas.layers import (
        CircularConv2d,
        IntegratedConv2d,
        OptimalSeparableConv2d,
        OptimalSeparableLinear,
        convert_convolutions,
        fold_convolutions,
    )
    from nas.library.supernet import Supernet
    from nas.ops import OpContext, register_op
    from nas.searching.methods.base import Method, SearchEpoch, register_method
    from nas.searching.proxies import register_proxy
    from nas.searching.strategies import Strategy, register_strategy
    from nas.spaces.genotypes import load_genotype
    from nas.spaces.module.choice import Choice
    from nas.spaces.module.kernel_choices import with_kernel_choices
    from nas.spaces.module.space import register_network
    from nas.training.losses import Outputs, register_loss
    from nas.training.optimisers import register_optimizer
    from nas.training.stored import load_model
    from nas.workflows.benchmarking import bench
    from nas.workflows.costing import cost
    from nas.workflows.deriving import derive
    from nas.workflows.doctoring import doctor
    from nas.workflows.drawing import draw_kernels, render
    from nas.workflows.evaluating import evaluate, predict
    from nas.workflows.exporting import export
    from nas.workflows.importing import import_checkpoint
    from nas.workflows.planning import plan
    from nas.workflows.reporting import report
    from nas.workflows.robustness import robustness
    from nas.workflows.running import run, search, train
    from nas.workflows.scoring import score
    from nas.workflows.studying import study
    from nas.workflows.timing import latency
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'nas' has no attribute '{name}'")
        return getattr(import_module(f"nas.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
