# Tables II and III: the 2-way FPN, which adds its pathways and has no attention.
_BASE_: "baseline.yaml"
MODEL:
  BACKBONE:
    NAME: "build_resnet_cn_backbone"
SUNET:
  NECK:
    ATTENTION: False
