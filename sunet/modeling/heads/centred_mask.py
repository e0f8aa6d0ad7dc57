"""A mask head that tells the object in the middle of a box from its neighbours."""

from typing import Any

import torch
from detectron2.config import configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_MASK_HEAD_REGISTRY
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from torch import Tensor, nn


@ROI_MASK_HEAD_REGISTRY.register()
class CentredMaskHead(MaskRCNNConvUpsampleHead):
    """Mask R-CNN's head, in which each cell also knows how it differs from the box's middle.

    The inner convolutions are dilated, so that a cell sees the whole box, and all but the first are
    residual, so that the head learns in few steps.
    """

    @configurable
    def __init__(self, input_shape: ShapeSpec, **arguments: Any) -> None:
        super().__init__(ShapeSpec(channels=2 * input_shape.channels), **arguments)
        for depth, conv in enumerate(self.conv_norm_relus[1:-1], 1):
            conv.dilation = conv.padding = (2 * depth, 2 * depth)
        for conv in self.conv_norm_relus[1:]:
            conv.weight.data *= 0.5
        nn.init.normal_(self.predictor.weight, std=0.02)

    def layers(self, x: Tensor) -> Tensor:
        """(N, C, M, M) pooled features -> (N, K, 2·M, 2·M) logits."""
        margin = int(x.shape[2]) // 3
        middle = x[:, :, margin:-margin, margin:-margin].mean(dim=(2, 3), keepdim=True)
        x = torch.cat([x, x - middle], dim=1)
        for depth, conv in enumerate(self.conv_norm_relus):
            x = x + conv(x) if depth else conv(x)
        return self.predictor(self.deconv_relu(self.deconv(x)))
