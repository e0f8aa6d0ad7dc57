"""Other libraries' parameter names, turned into those of our models."""

import re

import torch
from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from torch import Tensor

BOTTOM_UP = "backbone.bottom_up."


def from_classifier(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The names of an ImageNet classifier of torchvision or timm -> Detectron2's."""
    renamed = {}
    for name, tensor in tensors.items():
        if name.startswith(("fc.", "classifier.")):
            continue
        if "layer1.0.conv1.weight" in tensors:
            name = re.sub(r"^layer(\d)", lambda layer: f"res{int(layer[1]) + 1}", name)
            name = re.sub(r"bn(\d)", r"conv\1.norm", name if name[:3] == "res" else f"stem.{name}")
            name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
        else:
            name = re.sub(r"^(blocks\.(\d+)\.\d+\.)?bn(\d)", _efficientnet_norm, name)
        renamed[BOTTOM_UP + name] = tensor
    return renamed


def _efficientnet_norm(name: re.Match[str]) -> str:
    """timm numbers a block's norms; we name each after its convolution."""
    block, stage, number = name.groups()
    convs = {None: ("stem", "head"), "0": ("dw", "pw")}.get(stage, ("pw", "dw", "pwl"))
    return f"{block or ''}conv_{convs[int(number) - 1]}.norm"


def from_caffe2(blobs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Caffe2's norms are a bare scale and shift, so they get statistics that change nothing."""
    tensors = from_detectron2(convert_c2_detectron_names(blobs)[0])
    for name, scale in list(tensors.items()):
        if name.endswith(".norm.weight"):
            norm = name.removesuffix("weight")
            tensors.setdefault(f"{norm}running_mean", torch.zeros_like(scale))
            tensors.setdefault(f"{norm}running_var", torch.ones_like(scale) - 1e-5)
    return tensors


def from_detectron2(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Put the names of a lone ResNet, or of Caffe2's detectors, where our models have them."""
    homes = {
        r"(backbone\.)?(?=stem\.|res\d\.)": BOTTOM_UP,
        r"(?=fpn_)": "backbone.",
        r"(?=box_head\.|mask_head\.)": "roi_heads.",
        r"(?=cls_score\.|bbox_pred\.)": "roi_heads.box_predictor.",
    }
    for pattern, home in homes.items():
        tensors = {re.sub(f"^{pattern}", home, name): tensor for name, tensor in tensors.items()}
    return tensors
