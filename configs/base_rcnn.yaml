# What all our models share: Mask R-CNN on a pyramid, with torchvision-style ImageNet weights.
# Class counts here are Cityscapes'; training replaces them with those of the data.
VERSION: 2
MODEL:
  MASK_ON: True
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    OUT_FEATURES: ["res2", "res3", "res4", "res5"]
    STRIDE_IN_1X1: False
  FPN:
    IN_FEATURES: ["res2", "res3", "res4", "res5"]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
    OFFSET: 0.5
  PROPOSAL_GENERATOR:
    NAME: "SparseRPN"
  RPN:
    IN_FEATURES: ["p2", "p3", "p4", "p5", "p6"]
    BOUNDARY_THRESH: 0
    SMOOTH_L1_BETA: 0.1111
    PRE_NMS_TOPK_TRAIN: 2000
    POST_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: "StandardROIHeads"
    IN_FEATURES: ["p2", "p3", "p4", "p5"]
    NUM_CLASSES: 8
  ROI_BOX_HEAD:
    NAME: "FastRCNNConvFCHead"
    NUM_FC: 2
    POOLER_RESOLUTION: 7
    POOLER_SAMPLING_RATIO: 2
    SMOOTH_L1_BETA: 1.0
  ROI_MASK_HEAD:
    NUM_CONV: 4
    POOLER_SAMPLING_RATIO: 2
  SEM_SEG_HEAD:
    NUM_CLASSES: 19  # stuff and things
    IGNORE_VALUE: -1
SUNET:
  AUTO:  # These follow the starting weights, unless you set them.
    - INPUT.FORMAT
    - MODEL.PIXEL_MEAN
    - MODEL.PIXEL_STD
    - MODEL.RESNETS.STRIDE_IN_1X1
    - SUNET.BLOCK.GAIN
INPUT:
  FORMAT: "RGB"
  MASK_FORMAT: "bitmask"
TEST:
  AUG:
    MIN_SIZES: []  # so SUNET.INPUT.TTA_SCALES apply
