"""Building a backbone from the name of a timm model."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import Backbone

from sunet.modeling.backbones.pb_resnet import with_configured_blocks
from sunet.modeling.backbones.timm_pyramid import STRIDES, TimmPyramid
from sunet.modeling.backbones.timm_transformer import TimmTransformer
from sunet.utils.errors import InputError

PREFIX = "timm/"


def build_timm_backbone(cfg: CfgNode) -> Backbone:
    """The network that `SUNET.BACKBONE.NAME` names, with random weights: nothing is downloaded."""
    settings = cfg.SUNET.BACKBONE
    if min(settings.TOKEN_SIZE, settings.WINDOW) < 1 or not 0 <= settings.FROZEN_SHARE <= 1:
        raise InputError(
            "SUNET.BACKBONE: TOKEN_SIZE and WINDOW must be 1 or more, and FROZEN_SHARE from 0 to 1"
        )
    network = _create(settings.NAME.removeprefix(PREFIX))
    strides = {stage["reduction"] for stage in getattr(network, "feature_info", ())}
    if hasattr(network, "forward_intermediates") and strides >= set(STRIDES.values()):
        return TimmPyramid(network)
    if len(strides) == 1 and getattr(network, "dynamic_img_size", False):
        backbone = TimmTransformer(
            network,
            token_size=settings.TOKEN_SIZE,
            window=settings.WINDOW,
            frozen_share=settings.FROZEN_SHARE,
        )
        if settings.DETAIL_BLOCKS:
            with_configured_blocks(backbone.detail, cfg, stages=["res3"])
        return backbone
    raise InputError(
        f"SUNET.BACKBONE.NAME: {settings.NAME} is neither a pyramid with strides 4 to 32 nor a "
        "plain transformer that takes any picture size"
    )


def _create(name: str) -> Any:
    import timm  # It is slow to import, and the papers' ResNets do without it.

    if not timm.is_model(name):
        raise InputError(f"SUNET.BACKBONE.NAME: timm {timm.__version__} has no model {name!r}")
    if "." in name and name not in timm.list_pretrained(name):
        raise InputError(f"SUNET.BACKBONE.NAME: timm {timm.__version__} has no weights {name!r}")
    with torch.device("meta"):  # Only the class is wanted, so no weights are made.
        plain: Any = timm.create_model(name)
    any_size: Any = {"dynamic_img_size": True} if hasattr(plain, "dynamic_img_size") else {}
    if plain.pretrained_cfg.get("fixed_input_size") and not any_size:
        raise InputError(f"SUNET.BACKBONE.NAME: timm's {name} takes pictures of one size only")
    return timm.create_model(name, num_classes=0, **any_size)
