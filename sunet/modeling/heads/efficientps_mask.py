"""EfficientPS's mask head: Mask R-CNN's, with normalised and optionally separable convolutions."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_MASK_HEAD_REGISTRY
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead

from sunet.layers.norm_act import SeparableConv, conv_norm_act


@ROI_MASK_HEAD_REGISTRY.register()
class EfficientPSMaskHead(MaskRCNNConvUpsampleHead):
    """`separable` is the paper's head; the Robust Vision Challenge model has standard ones."""

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, separable: bool = True, **arguments: Any) -> None:
        super().__init__(input_shape, **arguments)
        plain: list[Any] = self.conv_norm_relus  # type: ignore[has-type]
        self.conv_norm_relus = [
            SeparableConv(conv.in_channels, conv.out_channels)
            if separable
            else conv_norm_act(conv.in_channels, conv.out_channels, 3)
            for conv in plain
        ]
        for number, unit in enumerate(self.conv_norm_relus, 1):
            self.add_module(f"mask_fcn{number}", unit)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {**super().from_config(cfg, input_shape), "separable": cfg.SUNET.SEPARABLE_MASK_HEAD}
