# EfficientPS-B1 for small data sets. Its encoder stays as ImageNet trained it.
_BASE_: ["efficientps_B5_cityscapes.yaml", "base_finetune.yaml"]
MODEL:
  WEIGHTS: "timm/tf_efficientnet_b1.ns_jft_in1k"
SUNET:
  EFFICIENTNET:
    NAME: "tf_efficientnet_b1"
    STRIPPED: False
    FROZEN_NORMS: True
SOLVER:
  BASE_LR: 0.001
