# SUNet for small data sets, on a ResNet.
_BASE_: ["sunet_R50_cityscapes.yaml", "base_finetune.yaml"]
MODEL:
  WEIGHTS: "timm/resnet50.a1_in1k"
  ANCHOR_GENERATOR:
    SIZES: [[24], [48], [96], [192], [384]]
  SEM_SEG_HEAD:
    NAME: "SemSegFPNHead"  # on short runs it learns faster than the paper's shared tower
    LOSS_WEIGHT: 1.0
