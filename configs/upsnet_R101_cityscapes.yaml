# UPSNet-R101, which its authors fine-tune from a COCO model.
_BASE_: "upsnet_R50_cityscapes.yaml"
MODEL:
  WEIGHTS: ""
  RESNETS:
    DEPTH: 101
SUNET:
  NEEDS_WEIGHTS: "a ResNet-101 model trained on COCO"
SOLVER:
  MAX_ITER: 3000
  STEPS: [2000]
  WARMUP_ITERS: 0
