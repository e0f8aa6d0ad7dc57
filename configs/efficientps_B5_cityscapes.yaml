# EfficientPS (Mohan and Valada, 2021) in the paper's layout, with its released recipe for 16 GPUs.
_BASE_: "base_rcnn.yaml"
MODEL:
  META_ARCHITECTURE: "EfficientPS"
  WEIGHTS: "timm/tf_efficientnet_b5.ra_in1k"
  BACKBONE:
    NAME: "build_efficientnet_cn_backbone"
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256]]
  RPN:
    IN_FEATURES: ["p2", "p3", "p4", "p5"]
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 256
  ROI_MASK_HEAD:
    NAME: "EfficientPSMaskHead"
  SEM_SEG_HEAD:
    NAME: "EfficientPSSemanticHead"
  PANOPTIC_FPN:
    COMBINE:
      INSTANCES_CONFIDENCE_THRESH: 0.5
      OVERLAP_THRESH: 0.5
      STUFF_AREA_LIMIT: 2048
SUNET:
  EFFICIENTNET:
    NAME: "tf_efficientnet_b5"
  NECK:  # the 2-way FPN
    ATTENTION: False
    CONVS: "separable"
    TOP_BLOCK: "none"
  LOSS:
    HARDEST_FRACTION: 0.25
  FUSION:
    NAME: "AdaptiveFusion"
  INPUT:
    MAX_SIDE: 2048
    SCALE_RANGE: [0.5, 2.0]
    TTA_SCALES: [0.75, 1.0, 1.25, 1.5, 1.75, 2.0]
  DATA:
    PER_SET: [["vistas", "SUNET.INPUT.MAX_SIDE", 1920]]
DATASETS:
  TRAIN: ["cityscapes_fine_panoptic_train"]
  TEST: ["cityscapes_fine_panoptic_val"]
INPUT:
  MIN_SIZE_TRAIN: [0]  # pictures keep their own size
  MIN_SIZE_TEST: 0
  MAX_SIZE_TRAIN: 2048
  MAX_SIZE_TEST: 2048
  CROP:
    ENABLED: True
    TYPE: "absolute"
    SIZE: [1024, 2048]
TEST:
  AUG:
    MAX_SIZE: 4096
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.07
  WEIGHT_DECAY_NORM: 0.0001
  MAX_ITER: 29760  # 160 epochs of 186 steps
  STEPS: [22320, 26784]
  WARMUP_ITERS: 500
  WARMUP_FACTOR: 0.3333
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: "full_model"
    CLIP_VALUE: 35.0
