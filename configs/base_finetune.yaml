# Our recipe for short runs on small data sets, to be laid over a model. It is from no paper.
MODEL:
  FPN:
    OUT_CHANNELS: 128  # neck and heads have half the usual width, for speed
  RPN:
    BOUNDARY_THRESH: -1  # most large anchors cross the border of a small crop
    SMOOTH_L1_BETA: 0.0
    PRE_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TRAIN: 1000
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    FC_DIM: 512
    CLS_AGNOSTIC_BBOX_REG: True  # rare classes share what the common ones teach
    SMOOTH_L1_BETA: 0.0
  ROI_MASK_HEAD:
    CONV_DIM: 128
    CLS_AGNOSTIC_MASK: True
  PANOPTIC_FPN:
    COMBINE:
      INSTANCES_CONFIDENCE_THRESH: 0.3
      STUFF_AREA_LIMIT: 512
SUNET:
  AUTO:  # chosen when training starts, unless you set them; the values in this file stand in
    - INPUT.MIN_SIZE_TRAIN
    - INPUT.MIN_SIZE_TEST
    - INPUT.CROP.SIZE
    - MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT
    - SOLVER.MAX_ITER
    - TEST.EVAL_PERIOD
    - MODEL.FPN.OUT_CHANNELS
    - MODEL.ROI_BOX_HEAD.FC_DIM
    - MODEL.ROI_MASK_HEAD.CONV_DIM
    - INPUT.FORMAT
    - MODEL.PIXEL_MEAN
    - MODEL.PIXEL_STD
    - MODEL.RESNETS.STRIDE_IN_1X1
    - SUNET.BLOCK.GAIN
  BLOCK:
    GAIN: True
  LOSS:
    DICE_WEIGHT: 1.0
  FUSION:
    MIN_EXPECTED_IOU: 0.45
  INPUT:
    OBJECT_CROPS: 0.7
    SCALE_RANGE: []
    TTA_SCALES: [0.8, 1.0, 1.2]  # within the sizes that it trains on
  SOLVER:
    OPTIMIZER: "AdamW"
    BACKBONE_LR_FACTOR: 0.15
DATASETS:
  TRAIN: []
  TEST: []
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
  SAMPLER_TRAIN: "RepeatFactorTrainingSampler"
  REPEAT_THRESHOLD: 0.3
INPUT:
  MIN_SIZE_TRAIN: [352, 560]
  MIN_SIZE_TRAIN_SAMPLING: "range"
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 448
  MAX_SIZE_TEST: 2048
  CROP:
    ENABLED: True
    TYPE: "absolute"
    SIZE: [352, 640]
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0007
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_NORM: 0.0
  WEIGHT_DECAY_BIAS: 0.0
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
