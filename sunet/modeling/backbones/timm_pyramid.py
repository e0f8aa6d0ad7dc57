"""Any pyramid network of timm, such as ConvNeXt, Swin or ResNet, as a Detectron2 backbone."""

from typing import Any

from detectron2.modeling import Backbone
from torch import Tensor

STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class TimmPyramid(Backbone):
    """Outputs "res2" to "res5" at strides 4 to 32, under a ResNet's names, so any neck takes it.

    Args:
        network: a timm model, whose parameters keep their names under `network`. It loses the
            layers after its last stage, and its batch norms are frozen.
    """

    def __init__(self, network: Any) -> None:
        from timm.utils import freeze

        super().__init__()
        stages = list(network.feature_info)
        last_at_stride = {stage["reduction"]: index for index, stage in enumerate(stages)}
        self.taps = [last_at_stride[stride] for stride in STRIDES.values()]
        network.prune_intermediate_layers(self.taps, prune_norm=True)
        freeze(network)  # This replaces the batch norms, which leaves them no parameters to thaw.
        self.network = network.requires_grad_(True)

        self._out_features = list(STRIDES)
        self._out_feature_strides = STRIDES
        self._out_feature_channels = {
            name: stages[tap]["num_chs"] for name, tap in zip(STRIDES, self.taps)
        }

    @property
    def size_divisibility(self) -> int:
        return 32

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(B, 3, H, W), H and W multiples of 32 -> the four feature maps."""
        maps = self.network.forward_intermediates(images, self.taps, intermediates_only=True)
        return dict(zip(STRIDES, maps))
