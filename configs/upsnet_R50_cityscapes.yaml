# UPSNet (Xiong et al., 2019) with its authors' recipe for 16 GPUs.
_BASE_: "base_rcnn.yaml"
MODEL:
  META_ARCHITECTURE: "SUNet"
  WEIGHTS: "timm/resnet50.tv_in1k"
  BACKBONE:
    NAME: "build_resnet_fpn_backbone"
  SEM_SEG_HEAD:
    NAME: "DeformableSemanticHead"
    LOSS_WEIGHT: 1.0  # λs
  PANOPTIC_FPN:
    COMBINE:
      INSTANCES_CONFIDENCE_THRESH: 0.6
      OVERLAP_THRESH: 0.3
      STUFF_AREA_LIMIT: 2048
SUNET:
  LOSS:
    INSTANCE_WEIGHT: 1.0  # λi
    PANOPTIC_WEIGHT: 0.5  # λp
DATASETS:
  TRAIN: ["cityscapes_fine_panoptic_train"]
  TEST: ["cityscapes_fine_panoptic_val"]
INPUT:
  MIN_SIZE_TRAIN: [800, 832, 864, 896, 928, 960, 992, 1024]
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 2048
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
  MAX_ITER: 12000
  STEPS: [9000]
  WARMUP_ITERS: 1500
  WARMUP_FACTOR: 0.1
  BIAS_LR_FACTOR: 2.0
  WEIGHT_DECAY_BIAS: 0.0
