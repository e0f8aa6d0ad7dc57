"""The former place of `build_network`."""

from sunet.modeling.build import build_network

__all__ = ["build_network"]
