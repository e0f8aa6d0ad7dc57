# A recipe with the parts of plugin.py.
_BASE_: sunet_R50_finetune.yaml
MODEL:
  SEM_SEG_HEAD:
    NAME: OneLayerHead
SUNET:
  FUSION:
    NAME: WithoutSpecks
  INPUT:
    AUGMENTATIONS: [dusk]
  WRITERS: [LatestFigures]
PLANTS:
  SMALLEST_BOX: 6.0
