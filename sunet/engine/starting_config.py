"""The config that `sunet train` starts from, before the user's values are laid over it."""

from os import PathLike
from pathlib import Path

from detectron2.config import CfgNode

from sunet.checkpoint.settings import own_config
from sunet.checkpoint.weights import read_weights
from sunet.config import ConfigSource, add_sunet_config, get_config
from sunet.config.files import SCHEDULE_KEYS
from sunet.engine.run_folder import RunFolder

DEFAULT_CONFIG = "sunet_R50_finetune"
DEFAULT_HOLDOUT = 0.1
WARMUP_STEPS = 100


def starting_config(
    out: Path, config: ConfigSource | None, start: str | PathLike | None, resume: bool
) -> CfgNode:
    """The first of: the given config, that of the run to resume, the start's, and the default."""
    folder = RunFolder(out)
    earlier = folder.latest() if resume and config is None else None
    if earlier and earlier.config:
        return get_config(earlier.config, folder.paths())
    if config is None and start is not None:
        cfg = _config_of(start)
    else:
        cfg = get_config(config or DEFAULT_CONFIG)
    cfg.DATASETS.TEST = ()
    if start is not None:
        cfg.MODEL.WEIGHTS = str(start)
    if cfg.SUNET.DATA.HOLDOUT is None:
        cfg.SUNET.DATA.HOLDOUT = DEFAULT_HOLDOUT
    return cfg


def _config_of(start: str | PathLike) -> CfgNode:
    """A model's own settings, but for those that were about its data or the length of its run."""
    weights = read_weights(start)
    if weights.config is None and weights.labels is None:  # They may be a bare backbone.
        return get_config(DEFAULT_CONFIG)
    cfg, fresh = get_config(own_config(weights, "panoptic_fpn_R50_finetune")), CfgNode()
    add_sunet_config(fresh)
    cfg.SUNET.DATA.update(fresh.SUNET.DATA)
    cfg.SUNET.WRITERS = []
    cfg.SOLVER.WARMUP_ITERS = max(cfg.SOLVER.WARMUP_ITERS, WARMUP_STEPS)
    length = ("SOLVER.MAX_ITER", "TEST.EVAL_PERIOD", *SCHEDULE_KEYS)
    cfg.SUNET.AUTO = list(dict.fromkeys([*cfg.SUNET.AUTO, *length]))
    return cfg
