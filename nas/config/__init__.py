"""The config's schema and its loading. Nothing here imports torch."""

from nas.config.changes import refused_changes
from nas.config.loading import ConfigSource, Overrides, dump_config, load_config, recipe_names
from nas.config.schema import Config, DataConfig, ModelConfig, SearchConfig, StageConfig, TrainConfig

__all__ = [
    "Config",
    "ConfigSource",
    "DataConfig",
    "ModelConfig",
    "Overrides",
    "SearchConfig",
    "StageConfig",
    "TrainConfig",
    "dump_config",
    "load_config",
    "recipe_names",
    "refused_changes",
]
