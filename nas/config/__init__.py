"""The config's schema and its loading. Nothing here imports torch."""

from nas.config.changes import refused_changes
from nas.config.fields import Key
from nas.config.loading import ConfigSource, Overrides, dump_config, load_config, recipe_names
from nas.config.schema import (
    STAGES,
    Config,
    DataConfig,
    ModelConfig,
    RuntimeConfig,
    SearchConfig,
    Stage,
    StageConfig,
    TrainConfig,
    keys_marked,
)

__all__ = [
    "STAGES",
    "Config",
    "ConfigSource",
    "DataConfig",
    "Key",
    "ModelConfig",
    "Overrides",
    "RuntimeConfig",
    "SearchConfig",
    "Stage",
    "StageConfig",
    "TrainConfig",
    "dump_config",
    "keys_marked",
    "load_config",
    "recipe_names",
    "refused_changes",
]
