"""Config keys, config files, and the step that resolves a config from the data and the weights."""

from sunet.config.files import (
    CONFIG_DIR,
    ConfigSource,
    Overrides,
    config_from_dict,
    config_to_dict,
    extend_config,
    get_config,
    shipped_configs,
)
from sunet.config.keys import add_sunet_config
from sunet.config.node import apply_overrides, as_dict
from sunet.config.resolution import config_for_set, resolve

__all__ = [
    "CONFIG_DIR",
    "ConfigSource",
    "Overrides",
    "add_sunet_config",
    "apply_overrides",
    "as_dict",
    "config_for_set",
    "config_from_dict",
    "config_to_dict",
    "extend_config",
    "get_config",
    "resolve",
    "shipped_configs",
]
