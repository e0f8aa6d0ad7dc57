"""Backbones -> necks -> heads -> fusion and losses -> meta-architecture, all registered here."""

from sunet.modeling import meta_arch, pyramids
from sunet.modeling.backbones import efficientnet, pb_resnet
from sunet.modeling.fusion import naming
from sunet.modeling.heads import (
    centred_mask,
    deformable_semantic,
    direct,
    efficientps_mask,
    efficientps_semantic,
    refining,
    rpn,
)

__all__ = [
    "centred_mask",
    "deformable_semantic",
    "direct",
    "efficientnet",
    "efficientps_mask",
    "efficientps_semantic",
    "meta_arch",
    "naming",
    "pb_resnet",
    "pyramids",
    "refining",
    "rpn",
]
