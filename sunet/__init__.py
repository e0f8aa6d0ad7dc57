"""Panoptic segmentation for Detectron2. Importing registers the models, and reads no data."""

import importlib.util

if importlib.util.find_spec("detectron2") is None:  # It is not on PyPI, so pip cannot bring it.
    raise ModuleNotFoundError(
        "sunet needs Detectron2, which is not installed.\n"
        "Get it with `conda install -c conda-forge detectron2`, or run `make setup` in a clone.",
        name="detectron2",
    )

from sunet import modeling
from sunet.api import check, evaluate, export, predict, score, train
from sunet.checkpoint.loading import load_pretrained
from sunet.config import add_sunet_config, extend_config, get_config
from sunet.data.augmentation import AUGMENTATION_REGISTRY
from sunet.engine.trainer import WRITER_REGISTRY, Run
from sunet.inference.predictor import Prediction, Predictor
from sunet.layers.pixel_relation import PixelRelationBlock
from sunet.modeling.backbones.pb_resnet import add_context_blocks
from sunet.modeling.fusion import FUSION_REGISTRY
from sunet.modeling.necks.convectional import ConvectionalNetwork
from sunet.ops.optimize import optimize
from sunet.utils.errors import InputError

__version__ = "0.2.0"
__all__ = [
    "AUGMENTATION_REGISTRY",
    "FUSION_REGISTRY",
    "WRITER_REGISTRY",
    "ConvectionalNetwork",
    "InputError",
    "PixelRelationBlock",
    "Prediction",
    "Predictor",
    "Run",
    "add_context_blocks",
    "add_sunet_config",
    "check",
    "evaluate",
    "export",
    "extend_config",
    "get_config",
    "load_pretrained",
    "modeling",
    "optimize",
    "predict",
    "score",
    "train",
]
