# EfficientPS for the Robust Vision Challenge 2020: one model for six data sets.
# "Not given" marks each value that our copy of the report lacks. So do all that are inherited
# from the Cityscapes recipe: the detector's and the fusion's settings, and the hardest fraction.
_BASE_: "efficientps_B5_cityscapes.yaml"
MODEL:
  WEIGHTS: "timm/tf_efficientnet_b1.ns_jft_in1k"  # not given: which ImageNet weights
  ROI_HEADS:
    NUM_CLASSES: 109
  SEM_SEG_HEAD:
    NUM_CLASSES: 186
  PANOPTIC_FPN:
    COMBINE:
      STUFF_AREA_LIMIT: 2048  # not given
SUNET:
  EFFICIENTNET:
    NAME: "tf_efficientnet_b1"
  SEPARABLE_MASK_HEAD: False
  INPUT:
    SCALE_RANGE: [0.5, 2.0]  # not given
    TTA_SCALES: [0.75, 1.0, 1.25, 1.5, 1.75, 2.0]  # not given
  DATA:
    REPEAT: 3.0
    PER_SET:
      - ["coco", "SUNET.DATA.REPEAT", 1.0]
      - ["coco", "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT", 512]  # not given
      - ["vistas", "SUNET.INPUT.MAX_SIDE", 1920]
DATASETS:  # folders are under $DETECTRON2_DATASETS
  TRAIN: ["coco_2017_train_panoptic", "cityscapes_fine_panoptic_train", "kitti", "vistas", "viper", "wilddash"]
  TEST: ["coco_2017_val_panoptic", "cityscapes_fine_panoptic_val", "vistas", "viper", "wilddash"]
INPUT:
  CROP:
    SIZE: [1024, 2048]  # not given: a further crop, to bound memory
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.01
  MOMENTUM: 0.9  # not given
  WEIGHT_DECAY: 0.0001  # not given
  MAX_ITER: 600000  # not given in steps: about 10 epochs
  STEPS: [400000, 520000]
  WARMUP_ITERS: 200
  WARMUP_FACTOR: 0.3333  # not given
  CLIP_GRADIENTS:
    CLIP_VALUE: 35.0  # not given
