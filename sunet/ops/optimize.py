"""Speed-ups for a whole model. They change no parameter's name, and no result beyond rounding."""

from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlign
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, MaskRCNNConvUpsampleHead
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from torch import Tensor, nn

from sunet.ops.conv import FoldingConv2d, bake_norms
from sunet.ops.group_norm import RepeatableGroupNorm
from sunet.ops.linear import Float32Linear, WideLinear
from sunet.ops.roi_align import ChannelsLastPooler, GatherROIAlign

# The libraries whose layers are known to run under autocast whenever the model does.
KNOWN_PACKAGES = ("torch", "detectron2", "timm", "sunet")


def optimize[Model: nn.Module](model: Model) -> Model:
    """Swap in faster kernels, in place. Modules of any other kind are left as they are.

    Boxes, scores and mask logits are also kept in fp32 under autocast. The model can still train.
    """
    modules: list[Any] = list(model.modules())
    for module in modules:
        if type(module) is Conv2d and isinstance(module.norm, FrozenBatchNorm2d):
            module.__class__ = FoldingConv2d
        elif type(module) is nn.GroupNorm:
            module.__class__ = RepeatableGroupNorm
        elif type(module) is ROIPooler and all(type(p) is ROIAlign for p in module.level_poolers):
            module.__class__ = ChannelsLastPooler
            module.level_poolers = nn.ModuleList(
                GatherROIAlign(p.output_size, p.spatial_scale, p.sampling_ratio, p.aligned)
                for p in module.level_poolers
            )
        elif isinstance(module, FastRCNNConvFCHead):
            _replace_linear_layers(module, WideLinear)
        elif isinstance(module, FastRCNNOutputLayers):
            _replace_linear_layers(module, Float32Linear)
        elif isinstance(module, StandardRPNHead):
            module.objectness_logits.register_forward_hook(_output_to_float32)
            module.anchor_deltas.register_forward_hook(_output_to_float32)
        elif isinstance(module, MaskRCNNConvUpsampleHead):
            module.predictor.register_forward_hook(_output_to_float32)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def freeze(module: nn.Module, dtype: torch.dtype) -> None:
    """Fold the norms for good, and store the weights in the precision that autocast gives them.

    The module can then only predict.
    """
    bake_norms(module.eval().requires_grad_(False))
    _store_weights(module, dtype)


def _store_weights(module: nn.Module, dtype: torch.dtype) -> None:
    if type(module).__module__.partition(".")[0] not in KNOWN_PACKAGES:
        return
    is_dense = isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)
    if is_dense and not isinstance(module, Float32Linear):
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(dtype)
    for child in module.children():
        _store_weights(child, dtype)


def _replace_linear_layers(parent: nn.Module, kind: type[nn.Linear]) -> None:
    for layer in parent.children():
        if type(layer) is nn.Linear:
            layer.__class__ = kind


def _output_to_float32(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.float()
