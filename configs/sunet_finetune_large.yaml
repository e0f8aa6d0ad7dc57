# The default recipe for accuracy: DINOv2-B (Apache 2.0), of which the last half learns.
_BASE_: "sunet_finetune.yaml"
MODEL:
  FPN:
    OUT_CHANNELS: 128
  ROI_MASK_HEAD:
    CONV_DIM: 128
SUNET:
  BACKBONE:
    NAME: "timm/vit_base_patch14_dinov2.lvd142m"  # MODEL.WEIGHTS follows this.
    FROZEN_SHARE: 0.5
  INPUT:
    MOST_ZOOM: 1.5
