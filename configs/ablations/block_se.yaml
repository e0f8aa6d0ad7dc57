# Table II: squeeze-and-excitation in place of the Pixel-relation Block.
_BASE_: "baseline.yaml"
MODEL:
  BACKBONE:
    NAME: "build_pb_resnet_fpn_backbone"
SUNET:
  BLOCK:
    TYPE: "se"
