# Tables II and III: the Convectional Network.
_BASE_: "baseline.yaml"
MODEL:
  BACKBONE:
    NAME: "build_resnet_cn_backbone"
