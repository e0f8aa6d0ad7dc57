# Table I: the Pixel-relation Block in res3, res4 and res5.
_BASE_: ["baseline.yaml", "../base_pixel_relation.yaml"]
MODEL:
  BACKBONE:
    NAME: "build_pb_resnet_fpn_backbone"
SUNET:
  BLOCK:
    STAGES: ["res3", "res4", "res5"]
