# SUNet-R50, Table V: UPSNet with PB-ResNet and the Convectional Network.
_BASE_: ["upsnet_R50_cityscapes.yaml", "base_pixel_relation.yaml"]
MODEL:
  BACKBONE:
    NAME: "build_pb_resnet_cn_backbone"
  SEM_SEG_HEAD:
    LOSS_WEIGHT: 1.5  # λs
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  MAX_ITER: 96000
  STEPS: [72000]
