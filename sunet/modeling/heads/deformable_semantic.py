"""The Semantic Stuff Branch (SUNet, figure 4), which is UPSNet's deformable semantic head."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, get_norm
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn

from sunet.layers.deform_conv import DeformableConv
from sunet.modeling.heads.semantic import LevelClassifier, SemanticHead


@SEM_SEG_HEADS_REGISTRY.register()
class DeformableSemanticHead(SemanticHead):
    """One tower of deformable convolutions, shared by all levels, then a 1×1 classifier."""

    @configurable
    def __init__(
        self,
        input_shape: dict[str, ShapeSpec],
        *,
        num_classes: int,
        tower_dims: Sequence[int] = (128, 128),
        deformable: bool = True,
        norm: str = "",
        **head_arguments: Any,
    ) -> None:
        super().__init__(input_shape, **head_arguments)
        self.tower = nn.Sequential()
        channels = input_shape[self.in_features[0]].channels
        for width in tower_dims:
            conv = (
                DeformableConv(channels, width)
                if deformable
                else nn.Conv2d(channels, width, kernel_size=3, padding=1)
            )
            nn.init.kaiming_normal_(conv.weight)
            nn.init.zeros_(conv.get_parameter("bias"))
            self.tower.extend([conv, get_norm(norm, width) or nn.Identity(), nn.ReLU(inplace=True)])
            channels = width
        self.predictor = LevelClassifier(channels, len(self.in_features), num_classes)
        nn.init.normal_(self.predictor.weight, std=0.01)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return {
            **super().from_config(cfg, input_shape),
            "tower_dims": cfg.SUNET.TOWER.DIMS,
            "deformable": cfg.SUNET.TOWER.DEFORMABLE,
            "norm": cfg.SUNET.TOWER.NORM,
        }

    def layers(self, features: dict[str, Tensor]) -> Tensor:
        return self.predictor([self.tower(features[name]) for name in self.in_features])
