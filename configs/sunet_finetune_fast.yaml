# The default recipe for speed: pictures are never enlarged, with fewer tokens and narrower heads.
_BASE_: "sunet_finetune.yaml"
MODEL:
  FPN:
    OUT_CHANNELS: 64
  RPN:
    PRE_NMS_TOPK_TEST: 300
    POST_NMS_TOPK_TEST: 150
  ROI_BOX_HEAD:
    FC_DIM: 256
  ROI_MASK_HEAD:
    CONV_DIM: 64
  SEM_SEG_HEAD:
    CONVS_DIM: 32
SUNET:
  BACKBONE:
    TOKEN_SIZE: 24
    WINDOW: 18
    DETAIL_BLOCKS: False
  NECK:
    NAME: "fpn"
  INPUT:
    MOST_ZOOM: 1.0
