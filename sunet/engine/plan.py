"""Everything that is settled and checked before the first training step."""

import logging
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from sunet.checkpoint.loading import match_convention
from sunet.checkpoint.weights import Weights, read_weights
from sunet.config import config_to_dict, fill_auto
from sunet.data.checks import check_before_training, refuse, without_things
from sunet.data.records import Dataset
from sunet.data.splits import open_test_sets, open_train_sets, set_aside_validation
from sunet.engine.auto import choose_settings
from sunet.engine.run_folder import RunFolder
from sunet.inference.classes import class_view, set_class_counts
from sunet.structures.joint_labels import join
from sunet.structures.labels import LabelSpace
from sunet.utils.devices import check_device
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A run's config, not yet scaled to its processes; its data; and the weights to start from."""

    cfg: CfgNode
    train_sets: list[Dataset]
    test_sets: list[Dataset]
    labels: LabelSpace
    weights: Weights | None
    resumes: bool


def plan_run(cfg: CfgNode, resume: bool = False, user_keys: Collection[str] = ()) -> Plan:
    """`user_keys` are the config keys that the user set on the command line."""
    cfg = cfg.clone()
    cfg.defrost()
    _check_settings(cfg)
    folder = RunFolder(cfg.OUTPUT_DIR)
    if not resume:
        folder.refuse_if_used()
    checkpoint = folder.latest() if resume else None

    train_sets, test_sets, labels = _open_data(cfg)
    set_class_counts(cfg, labels)

    if checkpoint and checkpoint.config:
        _check_resumable(checkpoint, checkpoint.config, cfg, labels)
        cfg.SEED = checkpoint.config.SEED
        fill_auto(cfg, config_to_dict(checkpoint.config))
    elif cfg.SEED < 0:
        cfg.SEED = comm.all_gather(secrets.randbelow(2**31))[0]
    weights = checkpoint or (read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None)
    if weights:
        match_convention(cfg, weights, user_keys, adopt=True)
    elif cfg.SUNET.NEEDS_WEIGHTS and "MODEL.WEIGHTS" not in user_keys:
        raise InputError(f"this config starts from {cfg.SUNET.NEEDS_WEIGHTS}: set MODEL.WEIGHTS")
    choose_settings(cfg, train_sets, weights)
    return Plan(cfg, train_sets, test_sets, labels, weights, resumes=checkpoint is not None)


def _open_data(cfg: CfgNode) -> tuple[list[Dataset], list[Dataset], LabelSpace]:
    """The training and test sets, checked, and the classes of the model."""
    train_sets = open_train_sets(cfg)
    for dataset in train_sets:
        refuse(dataset, without_things(dataset))
    labels = join([dataset.labels for dataset in train_sets])
    test_sets = open_test_sets(cfg, labels)
    if not test_sets and cfg.SUNET.DATA.HOLDOUT > 0:
        splits = [set_aside_validation(cfg, dataset) for dataset in train_sets]
        train_sets, test_sets = [rest for rest, _ in splits], [held for _, held in splits if held]

    for dataset in train_sets:
        check_before_training(dataset, whole=False)
    trained_on = {
        Path(r["file_name"]).absolute() for dataset in train_sets for r in dataset.records
    }
    for dataset in test_sets:
        check_before_training(dataset, whole=True)
        class_view(labels, dataset, cfg.SUNET.MERGED_THINGS)
        if seen := sum(Path(r["file_name"]).absolute() in trained_on for r in dataset.records):
            logger.warning(f"{dataset.name}: {seen} of its pictures are also trained on")
    return train_sets, test_sets, labels


def _check_resumable(checkpoint: Weights, was: CfgNode, cfg: CfgNode, labels: LabelSpace) -> None:
    refusal = f"{checkpoint.source}: cannot resume"
    if checkpoint.labels != labels:
        raise InputError(f"{refusal}, since the classes have changed")
    if was.SUNET.SOLVER.OPTIMIZER != cfg.SUNET.SOLVER.OPTIMIZER:
        raise InputError(f"{refusal} with another optimiser")
    processes = checkpoint.trainer and checkpoint.trainer["processes"]
    if cfg.SOLVER.REFERENCE_WORLD_SIZE and processes != comm.get_world_size():
        raise InputError(
            f"{refusal} on {comm.get_world_size()} processes: SOLVER.REFERENCE_WORLD_SIZE scaled "
            f"its steps for {processes}. Use as many again"
        )


def _check_settings(cfg: CfgNode) -> None:
    check_device(cfg.MODEL.DEVICE)
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty: there is nothing to train on")
    if cfg.SOLVER.MAX_ITER < 1:
        raise InputError(f"SOLVER.MAX_ITER is {cfg.SOLVER.MAX_ITER}; it must be 1 or more")
    if cfg.SOLVER.AMP.ENABLED:
        raise InputError(
            "SOLVER.AMP.ENABLED is not used: SUNET.PRECISION sets mixed precision, which is on by "
            "default where the hardware has bf16"
        )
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
