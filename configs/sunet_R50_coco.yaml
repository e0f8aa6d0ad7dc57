# SUNet-R50, Table VII, on UPSNet's COCO variant: a global term, a third tower layer, an RoI loss.
_BASE_: "sunet_R50_cityscapes.yaml"
MODEL:
  ROI_HEADS:
    NUM_CLASSES: 80
  SEM_SEG_HEAD:
    NUM_CLASSES: 133
    LOSS_WEIGHT: 0.2  # λs
  PANOPTIC_FPN:
    COMBINE:
      STUFF_AREA_LIMIT: 4096
SUNET:
  NECK:
    GLOBAL_CONTEXT: True
  TOWER:
    DIMS: [256, 128, 128]
  LOSS:
    PANOPTIC_WEIGHT: 0.1  # λp
    ROI_WEIGHT: 0.2
DATASETS:
  TRAIN: ["coco_2017_train_panoptic"]
  TEST: ["coco_2017_val_panoptic"]
INPUT:
  MIN_SIZE_TRAIN: [800]
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
SOLVER:
  MAX_ITER: 720000
  STEPS: [480000, 640000]
