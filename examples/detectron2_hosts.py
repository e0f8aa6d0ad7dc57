"""PB-ResNet and the Convectional Network in Detectron2's own models, by one config key."""

from importlib.resources import files

import detectron2
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.projects import point_rend

import sunet

HOSTS = {
    "Mask R-CNN": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
    "RetinaNet": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
    "Panoptic FPN": "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
    "PointRend": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
}
POINT_REND = [
    *("MODEL.ROI_MASK_HEAD.NAME", "PointRendMaskHead", "MODEL.ROI_MASK_HEAD.POOLER_TYPE", ""),
    *("MODEL.ROI_MASK_HEAD.POINT_HEAD_ON", True, "INPUT.MASK_FORMAT", "bitmask"),
]


def build_host(name, backbone="build_pb_resnet_cn_backbone"):
    cfg = get_cfg()
    point_rend.add_pointrend_config(cfg)
    sunet.add_sunet_config(cfg)
    cfg.merge_from_file(str(files(detectron2) / "model_zoo" / "configs" / HOSTS[name]))
    cfg.merge_from_list(POINT_REND if name == "PointRend" else [])
    cfg.MODEL.BACKBONE.NAME = backbone  # the only change that SUNet's modules need
    cfg.MODEL.RESNETS.NORM = "BN"  # this example loads no weights
    cfg.MODEL.DEVICE = "cpu"
    return build_model(cfg)


if __name__ == "__main__":
    for name in HOSTS:
        pyramid = build_host(name).backbone(torch.rand(1, 3, 128, 128))
        print(f"{name}: {', '.join(pyramid)}")
