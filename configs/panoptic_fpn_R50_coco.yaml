# Detectron2's Panoptic FPN R50 (1x) on our skeleton. It loads the model zoo's checkpoints as they
# are, so input and strides are Caffe-style; training switches to whatever MODEL.WEIGHTS needs.
_BASE_: "base_rcnn.yaml"
MODEL:
  META_ARCHITECTURE: "SUNet"
  WEIGHTS: "timm/resnet50.tv_in1k"
  PIXEL_MEAN: [103.53, 116.28, 123.675]
  PIXEL_STD: [1.0, 1.0, 1.0]
  BACKBONE:
    NAME: "build_resnet_fpn_backbone"
  RESNETS:
    STRIDE_IN_1X1: True
  ANCHOR_GENERATOR:
    OFFSET: 0.0
  RPN:
    BOUNDARY_THRESH: -1
    SMOOTH_L1_BETA: 0.0
    POST_NMS_TOPK_TRAIN: 1000
  ROI_HEADS:
    NUM_CLASSES: 80
  ROI_BOX_HEAD:
    POOLER_SAMPLING_RATIO: 0
    SMOOTH_L1_BETA: 0.0
  ROI_MASK_HEAD:
    POOLER_SAMPLING_RATIO: 0
  SEM_SEG_HEAD:
    NAME: "SemSegFPNHead"
    NUM_CLASSES: 54
    LOSS_WEIGHT: 0.5
SUNET:
  AUTO:
    - INPUT.FORMAT
    - MODEL.PIXEL_MEAN
    - MODEL.PIXEL_STD
    - MODEL.RESNETS.STRIDE_IN_1X1
    - SUNET.BLOCK.GAIN
  MERGED_THINGS: True
  FUSION:
    NAME: "HeuristicMerge"
DATASETS:
  TRAIN: ["coco_2017_train_panoptic"]
  TEST: ["coco_2017_val_panoptic"]
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
INPUT:
  FORMAT: "BGR"
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
  MAX_ITER: 90000
  STEPS: [60000, 80000]
