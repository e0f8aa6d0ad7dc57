"""Everything that is settled and checked before the first training step."""

import logging
import secrets
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from sunet.checkpoint.loading import starting_weights
from sunet.checkpoint.seen import seen_pictures
from sunet.checkpoint.settings import check_compatible, set_class_counts, settings_from_weights
from sunet.checkpoint.weights import Weights
from sunet.config import config_to_dict, get_config, resolve
from sunet.config.files import SCHEDULE_KEYS
from sunet.config.resolution import fitted_schedule
from sunet.data.splits import Splits, open_splits
from sunet.data.statistics import describe_pictures
from sunet.engine.auto import settings_from_data
from sunet.engine.config_checks import check_config
from sunet.engine.run_folder import RunFolder
from sunet.structures.joint_labels import check_overlap, find_channels
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A run's config, not yet scaled to its processes; its data; and the weights to start from."""

    cfg: CfgNode
    data: Splits
    weights: Weights | None
    resumes: bool


def plan_run(cfg: CfgNode, resume: bool = False, steps: int | None = None) -> Plan:
    """`steps` is the run's length, if the config's schedule is to be fitted into another."""
    cfg = get_config(cfg)
    check_config(cfg)
    folder = RunFolder(cfg.OUTPUT_DIR)
    if not resume:
        folder.refuse_if_used()
    checkpoint = folder.latest() if resume else None
    weights = checkpoint or starting_weights(cfg)
    seen = seen_pictures(weights.description if weights else None)
    data = open_splits(cfg, seen, weights.labels if weights else None)
    for dataset in data.validation:
        check_overlap(data.labels, dataset.labels, dataset.name)

    # The schedule is scaled from the config's own length, before that is replaced.
    offers: dict[str, dict[str, Any]] = {}
    schedule = partial(fitted_schedule, cfg.clone(), is_trained=bool(weights and weights.labels))
    if steps:
        offers["the number of steps"] = schedule(steps)
        cfg.SOLVER.MAX_ITER = steps
    if checkpoint and checkpoint.config and checkpoint.labels:
        data = replace(
            data, labels=_resumed_labels(checkpoint.source, checkpoint.labels, data.labels)
        )
        _check_resumable(checkpoint, checkpoint.config, cfg)
        offers["the run so far"] = _choices_of(checkpoint.config, cfg)
        cfg.SEED = checkpoint.config.SEED
    else:
        offers["the weights"] = settings_from_weights(weights, cfg) if weights else {}
        offers["the data"] = settings_from_data(cfg, data)
        if "SOLVER.MAX_ITER" in cfg.SUNET.AUTO:
            offers["the data"] |= schedule(offers["the data"]["SOLVER.MAX_ITER"])
        if cfg.SEED < 0:
            cfg.SEED = comm.all_gather(secrets.randbelow(2**31))[0]
    resolve(cfg, offers)
    # A resumed run keeps what it noted of its first pictures, since its scale rests on that.
    noted = checkpoint and checkpoint.config and checkpoint.config.SUNET.INPUT
    for key, value in describe_pictures(data.train).items():
        cfg.SUNET.INPUT[key] = (noted and noted[key]) or value
    set_class_counts(cfg, data.labels)
    if weights:
        check_compatible(weights, cfg)
    return Plan(cfg, data, weights, resumes=checkpoint is not None)


def _choices_of(earlier: CfgNode, cfg: CfgNode) -> dict[str, Any]:
    """A config that states its own length brings its own schedule too."""
    own = () if "SOLVER.MAX_ITER" in cfg.SUNET.AUTO else SCHEDULE_KEYS
    return {key: value for key, value in config_to_dict(earlier).items() if key not in own}


def _resumed_labels(source: str, was: LabelSpace, now: LabelSpace) -> LabelSpace:
    """The run keeps its own numbering, in which the data's classes are found by name."""
    known = find_channels(was, now).keys() - {UNLABELLED.id}
    if not len(known) == len(now.to_json()) == len(was.to_json()):
        raise InputError(
            f"{source}: cannot resume, since the classes have changed. Start a run in another "
            "folder with --from this one, which keeps what it knows"
        )
    if now.background and not was.background:
        logger.warning(
            f"{source}: this run ignores unlabelled pixels, and goes on doing so. To learn them as "
            "background, start a run in another folder with --from this one"
        )
    return was


def _check_resumable(checkpoint: Weights, was: CfgNode, cfg: CfgNode) -> None:
    refusal = f"{checkpoint.source}: cannot resume"
    assert checkpoint.trainer
    if was.SUNET.SOLVER.OPTIMIZER != cfg.SUNET.SOLVER.OPTIMIZER:
        raise InputError(f"{refusal} with another optimiser")
    processes = checkpoint.trainer["processes"]
    if cfg.SOLVER.REFERENCE_WORLD_SIZE and processes != comm.get_world_size():
        raise InputError(
            f"{refusal} on {comm.get_world_size()} processes: SOLVER.REFERENCE_WORLD_SIZE scaled "
            f"its steps for {processes}. Use as many again"
        )
