"""Pretrained weights for a backbone that is a timm model."""

import re
from dataclasses import replace

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from sunet.checkpoint.conventions import TORCHVISION, Convention
from sunet.checkpoint.renaming import BOTTOM_UP
from sunet.checkpoint.weights import Weights, read_weights

NETWORK, DETAIL = f"{BOTTOM_UP}network.", f"{BOTTOM_UP}detail."


def for_timm_backbone(weights: Weights, model: nn.Module, cfg: CfgNode) -> Weights:
    """A classifier's weights under the model's names, with those of its convolutional path.

    The weights of a whole model, and those for any other backbone, stay as they are.
    """
    state = model.state_dict()
    kinds = {_kind(name) for name in state if name.startswith((NETWORK, DETAIL))}
    if not (kinds and weights.classifier):
        return weights
    tensors = {NETWORK + name: tensor for name, tensor in weights.classifier.items()}
    detail = {name: tensor for name, tensor in state.items() if name.startswith(DETAIL)}
    tensors |= _detail_weights(cfg) if detail and cfg.SUNET.BACKBONE.DETAIL_WEIGHTS else detail
    # The backbone has lost its last layers. Surplus blocks stay, so that they are refused.
    return replace(
        weights, tensors={n: tensor for n, tensor in tensors.items() if _kind(n) in kinds}
    )


def _kind(name: str) -> str:
    """A parameter's name without the numbers of its blocks."""
    return re.sub(r"\.\d+\.", ".", name)


def _detail_weights(cfg: CfgNode) -> dict[str, Tensor]:
    """The ResNet's stem is changed to take pixels that are normalised for the transformer."""
    resnet = read_weights(cfg.SUNET.BACKBONE.DETAIL_WEIGHTS)
    tensors = {name.replace(BOTTOM_UP, DETAIL): tensor for name, tensor in resnet.tensors.items()}
    weight, mean = f"{DETAIL}stem.conv1.weight", f"{DETAIL}stem.conv1.norm.running_mean"
    if weight in tensors and mean in tensors:
        ours, theirs = Convention.of(cfg), resnet.convention or TORCHVISION
        scale = torch.tensor(ours.std) / torch.tensor(theirs.std)
        shift = (torch.tensor(ours.mean) - torch.tensor(theirs.mean)) / torch.tensor(theirs.std)
        tensors[mean] = tensors[mean] - tensors[weight].sum(dim=(2, 3)) @ shift
        tensors[weight] = tensors[weight] * scale[:, None, None]
    return tensors
