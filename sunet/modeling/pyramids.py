"""Any backbone under any neck, as entries of Detectron2's backbone registry."""

from collections.abc import Callable
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import nn

from sunet.layers.norm_act import SeparableConv, conv_norm_act
from sunet.modeling.backbones.timm_models import PREFIX, build_timm_backbone
from sunet.modeling.necks.convectional import ConvectionalNetwork
from sunet.modeling.necks.fpn import FeaturePyramid
from sunet.utils.errors import InputError


@BACKBONE_REGISTRY.register()
def build_pyramid_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FeaturePyramid:
    """The network of `SUNET.BACKBONE.NAME` under the neck of `SUNET.NECK.NAME`."""
    return _build(cfg.SUNET.BACKBONE.NAME, cfg.SUNET.NECK.NAME, cfg, input_shape)


def uses_timm(cfg: CfgNode) -> bool:
    """Whether the backbone is a timm model that keeps timm's parameter names."""
    is_chosen_by_keys = build_pyramid_backbone.__name__ == cfg.MODEL.BACKBONE.NAME
    return is_chosen_by_keys and cfg.SUNET.BACKBONE.NAME.startswith(PREFIX)


def _build(backbone: str, neck: str, cfg: CfgNode, input_shape: ShapeSpec) -> FeaturePyramid:
    if neck not in NECKS:
        raise InputError(f"SUNET.NECK.NAME is {neck!r}; use one of {', '.join(NECKS)}")
    bottom_up = _bottom_up(backbone, cfg, input_shape)
    if unknown := set(cfg.SUNET.NECK.PASS_ON) - bottom_up.output_shape().keys():
        raise InputError(f"SUNET.NECK.PASS_ON: the backbone has no {', '.join(sorted(unknown))}")
    return NECKS[neck](
        cfg,
        bottom_up=bottom_up,
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=_top_block(cfg, bottom_up),
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
        pass_on=cfg.SUNET.NECK.PASS_ON,
    )


def _bottom_up(name: str, cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    if name.startswith(PREFIX):
        return build_timm_backbone(cfg)
    for entry in (f"build_{name}_backbone", name):
        if entry in BACKBONE_REGISTRY:
            return BACKBONE_REGISTRY.get(entry)(cfg, input_shape)
    raise InputError(
        f"SUNET.BACKBONE.NAME is {name!r}; use timm/NAME, resnet, pb_resnet, efficientnet, or a "
        "name in Detectron2's backbone registry"
    )


def _fpn(cfg: CfgNode, **arguments: Any) -> FeaturePyramid:
    return FeaturePyramid(**arguments)


def _convectional(cfg: CfgNode, **arguments: Any) -> ConvectionalNetwork:
    neck = cfg.SUNET.NECK
    convs = {"plain": None, "standard": conv_norm_act, "separable": _separable}
    if neck.CONVS not in convs:
        raise InputError(f"SUNET.NECK.CONVS is {neck.CONVS!r}; use one of {', '.join(convs)}")
    if neck.START_AS_FPN and neck.CONVS != "plain":
        raise InputError(f"SUNET.NECK.START_AS_FPN needs plain convolutions, not {neck.CONVS}")
    network = ConvectionalNetwork(
        **arguments,
        merge=neck.MERGE,
        attention=neck.ATTENTION,
        global_context=neck.GLOBAL_CONTEXT,
        conv=convs[neck.CONVS],
    )
    if neck.START_AS_FPN:
        network.start_as_fpn()
    return network


def _separable(in_channels: int, out_channels: int, size: int) -> nn.Module:
    if size == 1:
        return conv_norm_act(in_channels, out_channels, size)
    return SeparableConv(in_channels, out_channels)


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


NECKS: dict[str, Callable[..., FeaturePyramid]] = {"fpn": _fpn, "convectional": _convectional}

# These names choose both parts at once, as Detectron2's own builders do.
for _name, _parts in {
    "build_resnet_cn_backbone": ("resnet", "convectional"),
    "build_pb_resnet_fpn_backbone": ("pb_resnet", "fpn"),
    "build_pb_resnet_cn_backbone": ("pb_resnet", "convectional"),
    "build_efficientnet_fpn_backbone": ("efficientnet", "fpn"),
    "build_efficientnet_cn_backbone": ("efficientnet", "convectional"),
}.items():
    _builder: Any = partial(_build, *_parts)
    _builder.__name__ = _name
    BACKBONE_REGISTRY.register(_builder)
