"""Panoptic segmentation for Detectron2. Importing registers the models, and reads no data."""

import importlib.util
import sys
from pathlib import Path

_PROGRAM = Path(sys.argv[0]).name

if importlib.util.find_spec("detectron2") is None:  # it is not on PyPI, so pip cannot bring it
    _ADVICE = (
        "sunet needs Detectron2, which is not installed.\n"
        "Get it with `conda install -c conda-forge detectron2`, or run `make setup` in a clone."
    )
    if _PROGRAM in ("sunet", "train_net.py"):
        raise SystemExit(_ADVICE)
    raise ModuleNotFoundError(_ADVICE, name="detectron2")

# The `sunet` command imports what each subcommand needs: `score` and `check` do without torch.
if _PROGRAM != "sunet":
    from sunet import modeling
    from sunet.checkpoint.loading import load_pretrained
    from sunet.config import add_sunet_config, get_config
    from sunet.inference.predictor import Prediction, Predictor
    from sunet.layers.pixel_relation import PixelRelationBlock
    from sunet.modeling.backbones.pb_resnet import add_context_blocks
    from sunet.modeling.necks.convectional import ConvectionalNetwork
    from sunet.utils.errors import InputError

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
