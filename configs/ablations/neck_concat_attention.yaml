# Table III: the pathways concatenated, then attention.
_BASE_: "baseline.yaml"
MODEL:
  BACKBONE:
    NAME: "build_resnet_cn_backbone"
SUNET:
  NECK:
    MERGE: "concat"
