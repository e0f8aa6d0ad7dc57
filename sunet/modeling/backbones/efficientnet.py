"""The EfficientPS encoder: timm's EfficientNet without squeeze-and-excitation, with leaky ReLU."""

from functools import partial
from itertools import pairwise
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from sunet.layers.norm_act import SyncBatchNorm
from sunet.layers.recompute import recomputed
from sunet.ops.conv import FoldingConv2d
from sunet.utils.errors import InputError

# The stages whose outputs are tapped, under a ResNet's names, so that any neck takes either.
TAPS = {1: "res2", 2: "res3", 4: "res4"}


class EfficientNetEncoder(Backbone):
    """Outputs "res2" to "res5" at strides 4 to 32. Each norm is named `norm` in its convolution.

    Args:
        name: a timm architecture, such as "tf_efficientnet_b5".
        stripped: as in EfficientPS. Otherwise gates and swish stay as ImageNet trained them.
        frozen_norms: keep ImageNet's statistics, which only hold for an unstripped network.
        recompute: checkpoint the activations of each block.
    """

    @configurable
    def __init__(
        self,
        *,
        name: str,
        stripped: bool = True,
        frozen_norms: bool = False,
        recompute: bool = False,
    ) -> None:
        import timm  # slow to import, and needed by no other model

        super().__init__()
        if not timm.is_model(name) or "efficientnet_b" not in name:
            raise InputError(f"SUNET.EFFICIENTNET.NAME is {name!r}; use tf_efficientnet_b0 to b7")
        changes: Any = {"act_layer": nn.LeakyReLU, "se_layer": nn.Identity} if stripped else {}
        network: Any = timm.create_model(name, num_classes=0, **changes)
        for parent in list(network.modules()):
            _absorb_norms(parent, FrozenBatchNorm2d if frozen_norms else SyncBatchNorm)
        self.conv_stem = network.conv_stem
        self.blocks = network.blocks
        self.conv_head = network.conv_head
        self.recompute = recompute

        widths = {
            name: self.blocks[stage][-1].conv_pwl.out_channels for stage, name in TAPS.items()
        }
        self._out_feature_channels = {**widths, "res5": self.conv_head.out_channels}
        self._out_features = list(self._out_feature_channels)
        self._out_feature_strides = dict(zip(self._out_features, (4, 8, 16, 32)))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        encoder = cfg.SUNET.EFFICIENTNET
        return {
            "name": encoder.NAME,
            "stripped": encoder.STRIPPED,
            "frozen_norms": encoder.FROZEN_NORMS,
            "recompute": cfg.SUNET.RECOMPUTE_ACTIVATIONS,
        }

    @property
    def size_divisibility(self) -> int:
        return 32

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(B, 3, H, W), H and W multiples of 32 -> the four feature maps."""
        x, features = self.conv_stem(images), {}
        for index, stage in enumerate(self.blocks):
            for block in stage:
                x = recomputed(block, x) if self.recompute else block(x)
            if index in TAPS:
                features[TAPS[index]] = x
        return {**features, "res5": self.conv_head(x)}


@BACKBONE_REGISTRY.register()
def build_efficientnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> EfficientNetEncoder:
    return EfficientNetEncoder(cfg)


def _absorb_norms(parent: nn.Module, norm_class: type[nn.Module]) -> None:
    """Turn each convolution and the norm-and-activation after it into one Detectron2 `Conv2d`.

    Norms can then be frozen, synchronised and folded like all others, and keep their activation.
    """
    for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
        if not (isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)):
            continue
        size = conv.kernel_size[0]
        pads_itself = type(conv) is not nn.Conv2d
        unit = FoldingConv2d(
            conv.in_channels,
            conv.out_channels,
            size,
            conv.stride,
            padding=0 if pads_itself else size // 2,
            groups=conv.groups,
            bias=False,
            norm=norm_class(conv.out_channels, eps=norm.eps),
            activation=None if isinstance(norm.act, nn.Identity) else norm.act,
        )
        unit.weight = conv.weight
        if pads_itself:  # TensorFlow's "same" at stride 2, on an even size: one less before
            unit.register_forward_pre_hook(partial(_pad, (size // 2 - 1, size // 2) * 2))
        parent.add_module(conv_name, unit)
        parent.add_module(norm_name, nn.Identity())


def _pad(padding: tuple[int, ...], _conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return F.pad(inputs[0], padding)
