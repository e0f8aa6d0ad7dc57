"""Detectron2's own models, saved as its model zoo saves them."""

import pickle

from detectron2.config import get_cfg
from detectron2.modeling import build_model

from tests.support import TINY


def stock_model(architecture, **settings):
    """Detectron2's own model, from its own defaults and its Base-RCNN-FPN settings."""
    cfg, levels = get_cfg(), ["p2", "p3", "p4", "p5"]
    base = {
        "MODEL.META_ARCHITECTURE": architecture,
        "MODEL.MASK_ON": True,
        "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
        "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
        "MODEL.RPN.IN_FEATURES": [*levels, "p6"],
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
        "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
        "MODEL.ROI_HEADS.IN_FEATURES": levels,
        "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
        "MODEL.ROI_MASK_HEAD.NUM_CONV": 4,
    }
    values = {k: v for k, v in (base | TINY | settings).items() if not k.startswith("SUNET")}
    cfg.merge_from_list([item for pair in values.items() for item in pair])
    model = build_model(cfg)
    model.backbone.bottom_up.stem.conv1.norm.weight /= 100  # keeps random features in range
    for name, scale in model.named_buffers():
        if name.endswith("conv3.norm.weight"):
            scale.fill_(0.2)
    return model


def save_as_in_the_zoo(model, path):
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    path.write_bytes(
        pickle.dumps({"model": tensors, "__author__": "Detectron2 Model Zoo"}, protocol=2)
    )
    return path
