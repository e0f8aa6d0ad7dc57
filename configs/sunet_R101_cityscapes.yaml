# SUNet-R101, Table V.
_BASE_: "sunet_R50_cityscapes.yaml"
MODEL:
  WEIGHTS: "timm/resnet101.tv_in1k"
  RESNETS:
    DEPTH: 101
SOLVER:
  MAX_ITER: 288000
  STEPS: [96000, 192000]
