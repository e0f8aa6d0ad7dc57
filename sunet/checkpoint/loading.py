"""Putting weights into a model: all of them to predict, and whatever fits to start training."""

import logging
import re
from collections.abc import Iterable

from detectron2.config import CfgNode
from torch import Tensor, nn

from sunet.checkpoint.renaming import BOTTOM_UP
from sunet.checkpoint.settings import check_compatible
from sunet.checkpoint.timm_weights import for_timm_backbone
from sunet.checkpoint.weights import Weights, read_weights
from sunet.modeling.pyramids import uses_timm
from sunet.utils.errors import InputError, name_some

logger = logging.getLogger(__name__)

# State that says nothing about what a model computes, or that the config defines.
INCIDENTAL = re.compile(r"num_batches_tracked$|^pixel_(mean|std)$|\.cell_anchors\.")
# Our context blocks, which sit in `activation`, and EfficientNet's gates may be added or left out.
OPTIONAL = re.compile(r"\.(activation|se)\.")


def load_pretrained(model: nn.Module, cfg: CfgNode) -> None:
    """Start any Detectron2 model from `cfg.MODEL.WEIGHTS`, such as `timm/NAME`."""
    weights = starting_weights(cfg)
    if weights is None:
        raise InputError("MODEL.WEIGHTS is empty, so there is nothing to load")
    check_compatible(weights, cfg)
    warm_start(model, for_timm_backbone(weights, model, cfg))


def starting_weights(cfg: CfgNode) -> Weights | None:
    """Those of `MODEL.WEIGHTS`, or None to start from random ones."""
    if uses_timm(cfg) and "MODEL.WEIGHTS" in cfg.SUNET.AUTO:  # They follow the backbone's name.
        return read_weights(cfg.SUNET.BACKBONE.NAME)
    if cfg.MODEL.WEIGHTS:
        return read_weights(cfg.MODEL.WEIGHTS)
    if cfg.SUNET.NEEDS_WEIGHTS and "MODEL.WEIGHTS" in cfg.SUNET.AUTO:
        raise InputError(f"this config starts from {cfg.SUNET.NEEDS_WEIGHTS}: set MODEL.WEIGHTS")
    return None


def load_exactly(model: nn.Module, weights: Weights) -> None:
    """Refuse weights that leave any parameter unloaded, or that belong to a larger model."""
    missing, unused = _load_what_fits(model, weights.tensors)
    if missing or unused:
        faults = [f"nothing fits {_modules(missing)}"] if missing else []
        faults += [f"the model has no place for {_modules(unused)}"] if unused else []
        raise InputError(
            f"{weights.source}: not the trained weights of this model: {'; '.join(faults)}. "
            "Give a checkpoint and the config that it was trained with"
        )


def warm_start(model: nn.Module, weights: Weights) -> None:
    """Load whatever fits, and say what did not. The pretrained network must be the same one."""
    state, home = model.state_dict(), BOTTOM_UP
    tensors = weights.tensors
    if not any(name.startswith(BOTTOM_UP) for name in state):  # The backbone has no neck.
        home = "backbone."
        tensors = {_without_neck(name, state): tensor for name, tensor in tensors.items()}
    missing, unused = _load_what_fits(model, tensors)

    # A model may leave out a network's last stages, but no part of a stage that it has.
    stages = tuple({f"{home}{name.removeprefix(home).split('.')[0]}." for name in state})
    lacking = [name for name in missing if name.startswith(home) and not OPTIONAL.search(name)]
    surplus = [name for name in unused if name.startswith(stages) and not OPTIONAL.search(name)]
    if lacking or surplus:
        fault = f"lacks {name_some(lacking, 2)}" if lacking else f"also has {name_some(surplus, 2)}"
        raise InputError(
            f"{weights.source}: does not fit this backbone; it {fault}. "
            "Give weights of the same network, or the config that they were made for"
        )
    logger.info(f"Starting from {weights.source}")
    if missing:
        logger.info(f"New layers: {_modules(missing)}")
    if unused:
        logger.info(f"Not used from the file: {_modules(unused)}")


def _without_neck(name: str, state: dict[str, Tensor]) -> str:
    """A model without a neck has its ResNet as `backbone`, and may have res5 in its ROI heads."""
    in_heads = name.replace(BOTTOM_UP, "roi_heads.")
    return in_heads if in_heads in state else name.replace(BOTTOM_UP, "backbone.")


def _load_what_fits(model: nn.Module, tensors: dict[str, Tensor]) -> tuple[list[str], list[str]]:
    """Returns the model's names that got nothing, and the file's that the model lacks."""
    state = model.state_dict()
    fitting = {
        name: tensor
        for name, tensor in tensors.items()
        if name in state and state[name].shape == tensor.shape
    }
    model.load_state_dict({**state, **fitting})
    missing = [name for name in state if name not in fitting and not INCIDENTAL.search(name)]
    unused = [name for name in tensors if name not in state and not INCIDENTAL.search(name)]
    return missing, unused


def _modules(names: Iterable[str]) -> str:
    """Parameter names, shortened to the few parts of the model that hold them."""

    def part(name: str) -> str:
        if name.startswith(BOTTOM_UP):
            blocks = " context blocks" if ".activation." in name else " gates" * (".se." in name)
            return f"backbone.bottom_up{blocks}"
        path = name.split(".")[:-1] or [name]
        is_last_layer = path[-1] == "predictor"
        return re.sub(r"\d+$", "*", ".".join(path if is_last_layer else path[:2]))

    return name_some(dict.fromkeys(map(part, names)), 12)
