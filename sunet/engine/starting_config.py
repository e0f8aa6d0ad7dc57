"""The config that `sunet train` trains with, before it is resolved."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sunet.checkpoint.renaming import BOTTOM_UP
from sunet.checkpoint.settings import own_config
from sunet.checkpoint.weights import read_weights
from sunet.config import ConfigSource, add_sunet_config, get_config
from sunet.config.files import SCHEDULE_KEYS
from sunet.engine.run_folder import RunFolder

DEFAULT_CONFIG = "sunet_finetune"
RESNET_CONFIG = "sunet_R50_finetune"
RESNET_KEYS = ("MODEL.RESNETS.", "MODEL.BACKBONE.")
DEFAULT_HOLDOUT = 0.1
WARMUP_STEPS = 100


def starting_config(
    out: Path,
    config: ConfigSource | None,
    start: str | PathLike | None,
    resume: bool,
    changes: Mapping[str, Any],
) -> CfgNode:
    """The first of: the given config, that of the run to resume, the start's, and the default.

    The user's `changes` are laid over it.
    """
    folder = RunFolder(out)
    earlier = folder.latest(quiet=True) if resume and config is None else None
    if earlier and earlier.config:
        return get_config(earlier.config, folder.paths() | dict(changes))
    if config is not None:
        cfg = get_config(config)
    elif start is not None:
        cfg = _config_of(start)
    else:
        cfg = get_config(_default_config(changes))
    cfg.DATASETS.TEST = ()
    if start is not None:
        cfg.MODEL.WEIGHTS = str(start)
    if cfg.SUNET.DATA.HOLDOUT is None:
        cfg.SUNET.DATA.HOLDOUT = DEFAULT_HOLDOUT
    return get_config(cfg, changes)


def _default_config(changes: Mapping[str, Any]) -> str:
    """Settings or weights for a ResNet ask for the recipe that has one."""
    weights = str(changes.get("MODEL.WEIGHTS") or "")
    is_resnet = any(key.startswith(RESNET_KEYS) for key in changes)
    if weights and not weights.startswith("timm/"):
        is_resnet |= f"{BOTTOM_UP}res2.0.conv1.weight" in read_weights(weights).tensors
    return RESNET_CONFIG if is_resnet or weights.startswith("timm/resnet50.") else DEFAULT_CONFIG


def _config_of(start: str | PathLike) -> CfgNode:
    """A model's own settings, but for those that were about its data or the length of its run."""
    weights = read_weights(start)
    if weights.config is None and weights.labels is None:  # They may be a bare backbone.
        return get_config(_default_config({"MODEL.WEIGHTS": start}))
    cfg, fresh = get_config(own_config(weights, "panoptic_fpn_R50_finetune")), CfgNode()
    add_sunet_config(fresh)
    cfg.SUNET.DATA.update(fresh.SUNET.DATA)
    cfg.SUNET.WRITERS = []
    cfg.SOLVER.WARMUP_ITERS = max(cfg.SOLVER.WARMUP_ITERS, WARMUP_STEPS)
    length = ("SOLVER.MAX_ITER", "TEST.EVAL_PERIOD", *SCHEDULE_KEYS)
    # Format 1 did not record which keys its recipe had chosen from the data.
    is_format1 = weights.description and weights.description.seen is None
    is_recipe = cfg.SUNET.SOLVER.OPTIMIZER == "AdamW" and cfg.INPUT.CROP.ENABLED
    chosen = get_config(RESNET_CONFIG).SUNET.AUTO if is_format1 and is_recipe else []
    cfg.SUNET.AUTO = list(dict.fromkeys([*cfg.SUNET.AUTO, *length, *chosen]))
    return cfg
