"""Panoptic segmentation for Detectron2. Importing registers the models, and reads no data."""

from sunet import _requirements, modeling  # noqa: F401 (it explains a missing Detectron2)
from sunet.checkpoint.loading import load_pretrained
from sunet.config import add_sunet_config, get_config
from sunet.errors import InputError
from sunet.inference.predictor import Prediction, Predictor
from sunet.layers.pixel_relation import PixelRelationBlock
from sunet.modeling.backbones.pb_resnet import add_context_blocks
from sunet.modeling.necks.convectional import ConvectionalNetwork

__all__ = [
    "ConvectionalNetwork",
    "InputError",
    "PixelRelationBlock",
    "Prediction",
    "Predictor",
    "add_context_blocks",
    "add_sunet_config",
    "get_config",
    "load_pretrained",
    "modeling",
]
