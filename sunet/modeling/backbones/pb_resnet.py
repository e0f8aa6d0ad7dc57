"""PB-ResNet (SUNet, figure 4): Detectron2's ResNet with a context block in each residual branch."""

from collections.abc import Callable, Sequence
from functools import partial

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, ResNet, build_resnet_backbone
from torch import nn

from sunet.layers.attention import CBAM, SqueezeExcitation
from sunet.layers.pixel_relation import PixelRelationBlock
from sunet.utils.errors import InputError

BLOCKS: dict[str, Callable[[int], nn.Module]] = {
    "pixel_relation": PixelRelationBlock,
    "se": SqueezeExcitation,
    "cbam": CBAM,
}


def add_context_blocks(
    resnet: ResNet,
    *,
    block: Callable[[int], nn.Module] = PixelRelationBlock,
    stages: Sequence[str] = ("res3", "res4"),
) -> ResNet:
    """Put `block(channels)` at the end of every residual branch of `stages`, in place.

    It sits after the last norm and before the shortcut is added. On the sum it would compound from
    block to block, which frozen norms cannot absorb. That place is the free `activation` slot of
    the branch's last convolution, so all of the ResNet's parameters keep their names.
    """
    for stage in stages:
        if stage not in resnet.stage_names:
            raise InputError(f"SUNET.BLOCK.STAGES: {stage!r} is not one of {resnet.stage_names}")
        for residual in resnet.get_submodule(stage):
            conv = last_conv(residual)
            conv.activation = block(conv.out_channels).requires_grad_(conv.weight.requires_grad)
    return resnet


def last_conv(residual: nn.Module) -> nn.Conv2d:
    """The end of the residual branch of a bottleneck or a basic block."""
    conv = residual.get_submodule("conv3" if hasattr(residual, "conv3") else "conv2")
    assert isinstance(conv, nn.Conv2d)
    return conv


def with_configured_blocks(resnet: ResNet, cfg: CfgNode, stages: Sequence[str]) -> ResNet:
    """`add_context_blocks` with the kind of block that `SUNET.BLOCK` asks for."""
    kind = cfg.SUNET.BLOCK.TYPE
    if kind not in BLOCKS:
        raise InputError(f"SUNET.BLOCK.TYPE is {kind!r}; use one of {', '.join(BLOCKS)}")
    block = BLOCKS[kind]
    if block is PixelRelationBlock:
        block = partial(PixelRelationBlock, gain=cfg.SUNET.BLOCK.GAIN)
    return add_context_blocks(resnet, block=block, stages=stages)


@BACKBONE_REGISTRY.register()
def build_pb_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    resnet = build_resnet_backbone(cfg, input_shape)
    return with_configured_blocks(resnet, cfg, cfg.SUNET.BLOCK.STAGES)
