"""The ResNet that a result is held against: of the same MACs, and trained in the same way."""

from bisect import bisect_left
from functools import cache

from nas.config import Config, ModelConfig
from nas.config.schema import DEFAULTS
from nas.data.catalog import stem_for
from nas.spaces.families import space_of

_NOT_FOR_A_RESNET = ("auxiliary_weight", "drop_path", "init_from", "frozen_stages", "from_trial", "baseline")
_DEPTHS = (20, 14, 8)
_WIDTHS = [channels / 64 for channels in range(4, 128 * 64 + 1)]  # by the channels of the last stage


def baseline_config(config: Config, macs: int) -> Config:
    """The deepest ResNet that can have the paper's width, made as wide as comes nearest to `macs`."""
    # For a stack, `cpp` takes a precision that it refuses for other networks.
    backend = {"runtime.backend": "auto"} if config.runtime.backend == "cpp" and space_of(config).is_layered else {}
    assert config.data.image_size is not None
    # A time limit may have shrunk the images for a network that resizes them, and has no use for the stem.
    stem = stem_for(config.data.image_size) if space_of(config).finest_side() else config.model.stem

    def sized(depth: int, width: float) -> Config:
        model = ModelConfig(family="resnet_baseline", depth=depth, width=width, stem=stem)
        unused = {f"train.{key}": DEFAULTS[f"train.{key}"] for key in _NOT_FOR_A_RESNET}
        return config.updated({"model": model.model_dump(), **unused, **backend})

    @cache
    def excess(depth: int, width: float) -> int:
        return space_of(sized(depth, width)).cost(None).macs - macs

    depth = next((depth for depth in _DEPTHS if excess(depth, 1) <= 0), _DEPTHS[-1])
    above = bisect_left(_WIDTHS, 0, key=lambda width: excess(depth, width))
    return sized(depth, min(_WIDTHS[max(above - 1, 0) : above + 1], key=lambda width: abs(excess(depth, width))))
