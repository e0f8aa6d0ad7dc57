# Tables I and II: the Pixel-relation Block in res3 and res4.
_BASE_: ["baseline.yaml", "../base_pixel_relation.yaml"]
MODEL:
  BACKBONE:
    NAME: "build_pb_resnet_fpn_backbone"
