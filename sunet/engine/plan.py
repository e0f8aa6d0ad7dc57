"""Everything that is settled and checked before the first training step."""

import logging
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm

from sunet.checkpoint.loading import match_convention
from sunet.checkpoint.weights import Weights, read_weights
from sunet.data.catalog import open_configured
from sunet.data.records import Dataset
from sunet.engine.run_folder import RunFolder
from sunet.errors import InputError
from sunet.inference.trained_model import set_class_counts
from sunet.joint_labels import join
from sunet.labels import LabelSpace
from sunet.runtime import check_device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A run's final config, its data, and the weights that it starts or resumes from."""

    cfg: CfgNode
    train_sets: list[Dataset]
    test_sets: list[Dataset]
    labels: LabelSpace
    weights: Weights | None
    resumes: bool


def plan_run(cfg: CfgNode, resume: bool = False, user_keys: Collection[str] = ()) -> Plan:
    """`user_keys` are the config keys that the user set on the command line."""
    cfg = DefaultTrainer.auto_scale_workers(cfg.clone(), comm.get_world_size())
    cfg.defrost()
    _check_settings(cfg)
    folder = RunFolder(cfg.OUTPUT_DIR)
    if not resume:
        folder.refuse_if_used()
    checkpoint = folder.latest() if resume else None

    train_sets = [open_configured(cfg, name, "train") for name in cfg.DATASETS.TRAIN]
    test_sets = [open_configured(cfg, name, "val") for name in cfg.DATASETS.TEST]
    labels = join([dataset.labels for dataset in train_sets])
    if not labels.things:
        raise InputError(
            f"{train_sets[0].name}: every class is marked as stuff, as CVAT and Datumaro write it. "
            "Say which really are with --stuff NAME,...; at least one must be a thing"
        )
    set_class_counts(cfg, labels)

    if checkpoint and checkpoint.config:
        if checkpoint.labels != labels:
            raise InputError(f"{checkpoint.source}: cannot resume, since the classes have changed")
        cfg.SEED = checkpoint.config.SEED
    elif cfg.SEED < 0:
        cfg.SEED = comm.all_gather(secrets.randbelow(2**31))[0]
    weights = checkpoint or (read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS else None)
    if weights:
        match_convention(cfg, weights, user_keys, adopt=True)
    elif cfg.SUNET.NEEDS_WEIGHTS and "MODEL.WEIGHTS" not in user_keys:
        raise InputError(f"this config starts from {cfg.SUNET.NEEDS_WEIGHTS}: set MODEL.WEIGHTS")
    return Plan(cfg, train_sets, test_sets, labels, weights, resumes=checkpoint is not None)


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
    if cfg.INPUT.FORMAT not in ("RGB", "BGR"):
        raise InputError(f"INPUT.FORMAT is {cfg.INPUT.FORMAT!r}; use RGB or BGR")
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" and len(cfg.INPUT.MIN_SIZE_TRAIN) == 1:
        cfg.INPUT.MIN_SIZE_TRAIN = tuple(cfg.INPUT.MIN_SIZE_TRAIN) * 2
