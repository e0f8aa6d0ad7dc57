"""Panoptic segmentation for Detectron2. Importing registers the models, and reads no data."""

from sunet import modeling
from sunet.config import add_sunet_config, get_config
from sunet.errors import InputError
from sunet.inference.predictor import Prediction, Predictor
from sunet.layers.pixel_relation import PixelRelationBlock
from sunet.modeling.necks.convectional import ConvectionalNetwork

__all__ = [
    "ConvectionalNetwork",
    "InputError",
    "PixelRelationBlock",
    "Prediction",
    "Predictor",
    "add_sunet_config",
    "get_config",
    "modeling",
]
