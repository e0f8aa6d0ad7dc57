"""Config keys and config files."""

from sunet.config.files import (
    CONFIG_DIR,
    apply_overrides,
    as_overrides,
    config_for_set,
    config_from_dict,
    config_to_dict,
    fill_auto,
    get_config,
    shipped_configs,
)
from sunet.config.keys import add_sunet_config

__all__ = [
    "CONFIG_DIR",
    "add_sunet_config",
    "apply_overrides",
    "as_overrides",
    "config_for_set",
    "config_from_dict",
    "config_to_dict",
    "fill_auto",
    "get_config",
    "shipped_configs",
]
