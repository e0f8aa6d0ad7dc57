"""Putting weights into a model: all of them to predict, and whatever fits to start training."""

import logging
import re
from collections.abc import Collection, Iterable

from detectron2.config import CfgNode
from torch import nn

from sunet.checkpoint.conventions import CAFFE, TORCHVISION, Convention
from sunet.checkpoint.weights import BOTTOM_UP, Weights, read_weights
from sunet.config import apply_overrides, as_overrides
from sunet.utils.errors import InputError, name_some

logger = logging.getLogger(__name__)

# State that says nothing about what a model computes, or that the config defines.
INCIDENTAL = re.compile(r"num_batches_tracked$|^pixel_(mean|std)$|\.cell_anchors\.")


def load_pretrained(model: nn.Module, cfg: CfgNode) -> None:
    """Start any Detectron2 model with a pyramid from `cfg.MODEL.WEIGHTS`, such as `timm/NAME`."""
    weights = read_weights(cfg.MODEL.WEIGHTS)
    match_convention(cfg, weights, user_keys=(), adopt=False)
    warm_start(model, weights)


def load_exactly(model: nn.Module, weights: Weights) -> None:
    """Refuse weights that leave any parameter unloaded, or that belong to a larger model."""
    missing, unused = _load_what_fits(model, weights)
    if missing or unused:
        faults = [f"nothing fits {_modules(missing)}"] if missing else []
        faults += [f"the model has no place for {_modules(unused)}"] if unused else []
        raise InputError(
            f"{weights.source}: not the trained weights of this model: {'; '.join(faults)}. "
            "Give a checkpoint and the config that it was trained with"
        )


def warm_start(model: nn.Module, weights: Weights) -> None:
    """Load whatever fits, and say what did not. The pretrained network must fit whole."""
    missing, unused = _load_what_fits(model, weights)
    # Context blocks, which sit in `activation`, are new to any pretrained network.
    if bare := [n for n in missing if n.startswith(BOTTOM_UP) and ".activation." not in n]:
        raise InputError(
            f"{weights.source}: does not fit this backbone; it lacks {name_some(bare, 2)}. "
            "Set MODEL.WEIGHTS to weights of the same network"
        )
    logger.info(f"Starting from {weights.source}")
    if missing:
        logger.info(f"New layers: {_modules(missing)}")
    if unused:
        logger.info(f"Not used from the file: {_modules(unused)}")


def match_convention(
    cfg: CfgNode, weights: Weights, user_keys: Collection[str], adopt: bool
) -> None:
    """Make sure that the config prepares its input as the weights expect.

    With `adopt`, a stock setting gives way to the weights. Any other mismatch is an error if the
    file states its convention, and a warning if it could only be guessed.
    """
    expected = weights.convention or Convention.guess(weights.tensors)
    current = Convention.of(cfg)
    if expected is None or not (differences := expected.differences(current)):
        return
    settings = ", ".join(f"{key} {value}" for key, value in differences.items())
    if adopt and current in (CAFFE, TORCHVISION) and not differences.keys() & user_keys:
        apply_overrides(cfg, as_overrides(differences))
        logger.warning(f"To match {weights.source}, using {settings}")
    elif weights.convention:
        raise InputError(f"{weights.source}: these weights need {settings}, but the config differs")
    else:
        logger.warning(
            f"{weights.source}: these weights seem to need {settings}; the config differs"
        )


def _load_what_fits(model: nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    """Returns the model's names that got nothing, and the file's that the model lacks."""
    state = model.state_dict()
    fitting = {
        name: tensor
        for name, tensor in weights.tensors.items()
        if name in state and state[name].shape == tensor.shape
    }
    model.load_state_dict({**state, **fitting})
    missing = [name for name in state if name not in fitting and not INCIDENTAL.search(name)]
    unused = [name for name in weights.tensors if name not in state and not INCIDENTAL.search(name)]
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
