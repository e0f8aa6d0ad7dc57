"""Each backbone under each neck, as entries of Detectron2's backbone registry."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import nn

from sunet.layers.norm_act import SeparableConv, conv_norm_act
from sunet.modeling.backbones.efficientnet import build_efficientnet_backbone
from sunet.modeling.backbones.pb_resnet import build_pb_resnet_backbone
from sunet.modeling.necks.convectional import ConvectionalNetwork
from sunet.utils.errors import InputError


@BACKBONE_REGISTRY.register()
def build_pb_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return FPN(**_fpn_arguments(cfg, build_pb_resnet_backbone(cfg, input_shape)))


@BACKBONE_REGISTRY.register()
def build_resnet_cn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ConvectionalNetwork:
    return _convectional(cfg, build_resnet_backbone(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_pb_resnet_cn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ConvectionalNetwork:
    return _convectional(cfg, build_pb_resnet_backbone(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_efficientnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return FPN(**_fpn_arguments(cfg, build_efficientnet_backbone(cfg, input_shape)))


@BACKBONE_REGISTRY.register()
def build_efficientnet_cn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ConvectionalNetwork:
    return _convectional(cfg, build_efficientnet_backbone(cfg, input_shape))


def _separable(in_channels: int, out_channels: int, size: int) -> nn.Module:
    if size == 1:
        return conv_norm_act(in_channels, out_channels, size)
    return SeparableConv(in_channels, out_channels)


def _convectional(cfg: CfgNode, bottom_up: Backbone) -> ConvectionalNetwork:
    neck = cfg.SUNET.NECK
    convs = {"plain": None, "standard": conv_norm_act, "separable": _separable}
    if neck.CONVS not in convs:
        raise InputError(f"SUNET.NECK.CONVS is {neck.CONVS!r}; use one of {', '.join(convs)}")
    return ConvectionalNetwork(
        **_fpn_arguments(cfg, bottom_up),
        merge=neck.MERGE,
        attention=neck.ATTENTION,
        global_context=neck.GLOBAL_CONTEXT,
        conv=convs[neck.CONVS],
    )


def _fpn_arguments(cfg: CfgNode, bottom_up: Backbone) -> dict[str, Any]:
    return {
        "bottom_up": bottom_up,
        "in_features": cfg.MODEL.FPN.IN_FEATURES,
        "out_channels": cfg.MODEL.FPN.OUT_CHANNELS,
        "norm": cfg.MODEL.FPN.NORM,
        "top_block": _top_block(cfg, bottom_up),
        "fuse_type": cfg.MODEL.FPN.FUSE_TYPE,
    }


def _top_block(cfg: CfgNode, bottom_up: Backbone) -> nn.Module | None:
    kind = cfg.SUNET.NECK.TOP_BLOCK
    if kind == "auto":
        kind = "p6p7" if cfg.MODEL.META_ARCHITECTURE == "RetinaNet" else "p6"
    match kind:
        case "p6":
            return LastLevelMaxPool()
        case "p6p7":
            coarsest = cfg.MODEL.FPN.IN_FEATURES[-1]
            channels = bottom_up.output_shape()[coarsest].channels
            return LastLevelP6P7(channels, cfg.MODEL.FPN.OUT_CHANNELS, coarsest)
        case "none":
            return None
        case other:
            raise InputError(f"SUNET.NECK.TOP_BLOCK is {other!r}; use auto, p6, p6p7 or none")
