"""The peer: Detectron2's Panoptic FPN R50, as shipped and tuned."""

from contextlib import AbstractContextManager
from importlib.resources import files

import detectron2
import torch
from detectron2.config import CfgNode, get_cfg
from torch import nn

from sunet.checkpoint.conventions import TORCHVISION
from sunet.checkpoint.weights import read_weights
from sunet.config import apply_overrides
from sunet.utils.devices import choose_precision, default_device
from sunet.utils.system import keep_freed_memory

USUAL_WIDTHS = {
    "MODEL.FPN.OUT_CHANNELS": 256,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 1024,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 256,
}


def peer_config() -> CfgNode:
    """The model zoo's config with Cityscapes' classes and the ImageNet weights that ours use."""
    cfg = get_cfg()
    zoo = files(detectron2) / "model_zoo" / "configs" / "COCO-PanopticSegmentation"
    cfg.merge_from_file(str(zoo / "panoptic_fpn_R_50_1x.yaml"))
    apply_overrides(cfg, TORCHVISION.overrides())
    cfg.MODEL.ROI_HEADS.NUM_CLASSES, cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES = 8, 12
    cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE = "", default_device()
    return cfg


def prepare_peer(model: nn.Module, tuned: bool) -> AbstractContextManager:
    """Load the backbone and, if `tuned`, give the peer our allocator, layout and precision.

    Returns the context to run it in.
    """
    model.load_state_dict(read_weights("timm/resnet50.tv_in1k").tensors, strict=False)
    device = torch.device(default_device())
    if tuned:
        keep_freed_memory()
        model.to(memory_format=torch.channels_last)
    in_bf16 = tuned and choose_precision("auto", device) == "bf16"
    return torch.autocast(device.type, torch.bfloat16, enabled=in_bf16)
