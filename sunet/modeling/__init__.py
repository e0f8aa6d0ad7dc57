"""Backbones -> necks -> heads -> fusion and losses -> meta-architecture, all registered here."""

from sunet.modeling import meta_arch, pyramids
from sunet.modeling.heads import deformable_semantic, efficientps_mask, efficientps_semantic, rpn

__all__ = [
    "deformable_semantic",
    "efficientps_mask",
    "efficientps_semantic",
    "meta_arch",
    "pyramids",
    "rpn",
]
