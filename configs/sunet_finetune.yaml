# The default of `sunet train`: DINOv2-S (Apache 2.0) in SUNet's skeleton, for small data sets.
_BASE_: ["base_rcnn.yaml", "base_finetune.yaml"]
MODEL:
  META_ARCHITECTURE: "SUNet"
  WEIGHTS: "timm/vit_small_patch14_dinov2.lvd142m"
  BACKBONE:
    NAME: "build_pyramid_backbone"
  FPN:
    OUT_CHANNELS: 96
  ANCHOR_GENERATOR:
    SIZES: [[12, 20], [32, 48], [72, 108], [160, 240], [360, 540]]
  RPN:
    IOU_THRESHOLDS: [0.3, 0.55]  # More anchors count as examples of each object.
    PRE_NMS_TOPK_TRAIN: 400
    POST_NMS_TOPK_TRAIN: 400
    PRE_NMS_TOPK_TEST: 600
    POST_NMS_TOPK_TEST: 400
  ROI_HEADS:
    NAME: "RefiningROIHeads"
    POSITIVE_FRACTION: 0.5
  ROI_MASK_HEAD:
    NAME: "CentredMaskHead"
    CONV_DIM: 96
  SEM_SEG_HEAD:
    NAME: "DirectSemanticHead"
    CONVS_DIM: 64
  PANOPTIC_FPN:
    COMBINE:
      OVERLAP_THRESH: 0.3
SUNET:
  AUTO:  # These are chosen when training starts, unless you set them.
    - INPUT.MIN_SIZE_TRAIN
    - INPUT.MIN_SIZE_TEST
    - INPUT.CROP.SIZE
    - MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT
    - SOLVER.MAX_ITER
    - SOLVER.STEPS
    - SOLVER.WARMUP_ITERS
    - TEST.EVAL_PERIOD
    - TEST.DETECTIONS_PER_IMAGE
    - MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE
    - SUNET.INPUT.SAME_SCALE
    - SUNET.INPUT.AUGMENTATIONS
    - SUNET.INPUT.PATCHES
    - SUNET.DIRECT_WEIGHT
    - INPUT.FORMAT
    - MODEL.PIXEL_MEAN
    - MODEL.PIXEL_STD
    - MODEL.WEIGHTS
    - SUNET.BACKBONE.NAME
  BACKBONE:
    NAME: "timm/vit_small_patch14_dinov2.lvd142m"
    WINDOW: 40  # This holds a whole crop. Objects suffer at the seams between windows.
    FROZEN_SHARE: 0.33
    DETAIL_BLOCKS: True
  NECK:
    NAME: "convectional"
    PASS_ON: ["res4"]
    START_AS_FPN: True
  INPUT:
    MOST_ZOOM: 1.4
    PATCHES: 4
  FUSION:
    NAME: "NamingPanopticHead"
  SOLVER:
    BACKBONE_LR_FACTOR: 0.05
    LR_FACTORS: [[".activation.", 1.0], [".detail.", 0.15], [".direct.", 0.25]]
