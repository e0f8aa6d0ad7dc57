"""Panoptic fusion: semantic logits and detections in, one segment id per pixel out."""

from sunet.modeling.fusion.adaptive import AdaptiveFusion
from sunet.modeling.fusion.base import FUSION_REGISTRY, Fusion
from sunet.modeling.fusion.heuristic import HeuristicMerge
from sunet.modeling.fusion.panoptic_head import PanopticHead

__all__ = ["FUSION_REGISTRY", "AdaptiveFusion", "Fusion", "HeuristicMerge", "PanopticHead"]
