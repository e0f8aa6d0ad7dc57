# "UPSNet-r" in SUNet's Tables I to III: UPSNet on the schedule of SUNet's two GPUs.
_BASE_: "../upsnet_R50_cityscapes.yaml"
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  MAX_ITER: 96000
  STEPS: [72000]
