# Detectron2's Panoptic FPN under our recipe for small data sets: what `--from coco` trains.
_BASE_: ["panoptic_fpn_R50_coco.yaml", "base_finetune.yaml"]
MODEL:
  WEIGHTS: "coco"
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: False  # The zoo's model has boxes and masks for each class.
  ROI_MASK_HEAD:
    CLS_AGNOSTIC_MASK: False
  PANOPTIC_FPN:
    COMBINE:
      INSTANCES_CONFIDENCE_THRESH: 0.5
SOLVER:
  BASE_LR: 0.0002  # Its heads are trained already.
