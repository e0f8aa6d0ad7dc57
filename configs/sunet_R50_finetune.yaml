# Our recipe for small data sets, and the default of `sunet train`. It is not from a paper.
_BASE_: "sunet_R50_cityscapes.yaml"
MODEL:
  RPN:
    BOUNDARY_THRESH: -1  # most large anchors cross the border of a small crop
    SMOOTH_L1_BETA: 0.0
    PRE_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TRAIN: 1000
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    SMOOTH_L1_BETA: 0.0
  SEM_SEG_HEAD:
    NAME: "SemSegFPNHead"  # on short runs it learns faster than the paper's shared tower
    LOSS_WEIGHT: 1.0
  PANOPTIC_FPN:
    COMBINE:
      STUFF_AREA_LIMIT: 512
SUNET:
  SOLVER:
    OPTIMIZER: "AdamW"
    BACKBONE_LR_FACTOR: 0.133
DATASETS:
  TRAIN: []
  TEST: []
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
INPUT:
  MIN_SIZE_TRAIN: [352, 560]
  MIN_SIZE_TRAIN_SAMPLING: "range"
  MIN_SIZE_TEST: 448
  CROP:
    ENABLED: True
    TYPE: "absolute"
    SIZE: [352, 640]
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0003
  WEIGHT_DECAY: 0.05
  BIAS_LR_FACTOR: 1.0
  LR_SCHEDULER_NAME: "WarmupPolyLR"
  MAX_ITER: 3000
  STEPS: []
  WARMUP_ITERS: 100
  WARMUP_FACTOR: 0.01
  CHECKPOINT_PERIOD: 500
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: "full_model"
    CLIP_VALUE: 10.0
