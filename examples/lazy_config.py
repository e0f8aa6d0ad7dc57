"""SUNet's two modules in Detectron2's lazy config of Mask R-CNN."""

from importlib.resources import files

import detectron2
import torch
from detectron2.config import LazyCall, LazyConfig, instantiate

import sunet


def build_mask_rcnn():
    file = files(detectron2) / "model_zoo" / "configs" / "common" / "models" / "mask_rcnn_fpn.py"
    model = LazyConfig.load(str(file)).model
    model.backbone._target_ = sunet.ConvectionalNetwork
    model.backbone.in_features = ["res2", "res3", "res4", "res5"]
    model.backbone.bottom_up = LazyCall(sunet.add_context_blocks)(resnet=model.backbone.bottom_up)
    return instantiate(model)


if __name__ == "__main__":
    mask_rcnn = build_mask_rcnn().eval()
    print(
        type(mask_rcnn.backbone).__name__, mask_rcnn([{"image": torch.rand(3, 64, 64)}])[0].keys()
    )
