"""Backbones -> necks -> heads -> fusion and losses -> meta-architecture. Importing registers all."""

from sunet.modeling import meta_arch, pyramids
from sunet.modeling.heads import deformable_semantic, rpn

__all__ = ["deformable_semantic", "meta_arch", "pyramids", "rpn"]
