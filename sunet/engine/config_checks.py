"""Settings that the trainer cannot follow, found before any data is read."""

from detectron2.config import CfgNode

from sunet.utils.devices import check_device
from sunet.utils.errors import InputError


def check_config(cfg: CfgNode) -> None:
    check_device(cfg.MODEL.DEVICE)
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty: there is nothing to train on")
    if cfg.SOLVER.MAX_ITER < 1:
        raise InputError(f"SOLVER.MAX_ITER is {cfg.SOLVER.MAX_ITER}; it must be 1 or more")
    share = cfg.SUNET.DATA.HOLDOUT or 0
    if not (isinstance(share, int | float) and 0 <= share < 1):
        raise InputError(f"SUNET.DATA.HOLDOUT is {share!r}; give a share from 0 to below 1")
    unsupported = {
        "TEST.PRECISE_BN.ENABLED": cfg.TEST.PRECISE_BN.ENABLED,
        "TEST.EXPECTED_RESULTS": cfg.TEST.EXPECTED_RESULTS,
        "MODEL.LOAD_PROPOSALS": cfg.MODEL.LOAD_PROPOSALS,
        "MODEL.KEYPOINT_ON": cfg.MODEL.KEYPOINT_ON,
    }
    if keys := [key for key, value in unsupported.items() if value]:
        raise InputError(f"our trainer does not support {', '.join(keys)}")
    if cfg.INPUT.FORMAT not in ("RGB", "BGR"):
        raise InputError(f"INPUT.FORMAT is {cfg.INPUT.FORMAT!r}; use RGB or BGR")
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" and len(cfg.INPUT.MIN_SIZE_TRAIN) == 1:
        cfg.INPUT.MIN_SIZE_TRAIN = tuple(cfg.INPUT.MIN_SIZE_TRAIN) * 2
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" and len(cfg.INPUT.MIN_SIZE_TRAIN) != 2:
        raise InputError(
            f"INPUT.MIN_SIZE_TRAIN is {cfg.INPUT.MIN_SIZE_TRAIN}, but a range has two ends. "
            'To draw from a list, set INPUT.MIN_SIZE_TRAIN_SAMPLING "choice"'
        )
    crop = cfg.INPUT.CROP
    if crop.ENABLED and crop.TYPE.startswith("relative") and max(crop.SIZE) > 1:
        raise InputError(f"INPUT.CROP.TYPE {crop.TYPE} needs an INPUT.CROP.SIZE of shares up to 1")
