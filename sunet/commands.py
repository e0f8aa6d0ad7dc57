"""What each command does with its arguments. The docstrings are the commands' help."""

import json
import logging
from argparse import Namespace
from pathlib import Path

from sunet.checkpoint.weights import read_weights
from sunet.config import get_config
from sunet.data.catalog import open_configured, open_dataset
from sunet.engine import trainer
from sunet.engine.evaluation import evaluate_all
from sunet.engine.logs import log_to_file
from sunet.engine.run_folder import RunFolder
from sunet.engine.solver import rescale_schedule
from sunet.errors import InputError
from sunet.evaluation.pq import summarize
from sunet.evaluation.scoring import Comparison
from sunet.evaluation.tables import format_results, without_nan
from sunet.inference.trained_model import TrainedModel

logger = logging.getLogger(__name__)


def demo(args: Namespace) -> None:
    """Train and score a small SUNet on generated street scenes."""


def train(args: Namespace) -> None:
    """Train on your data."""
    cfg, user_keys = get_config(args.config, args.overrides), args.overrides[::2]
    cfg.OUTPUT_DIR = str(args.out)
    cfg.DATASETS.TRAIN = tuple(args.data)
    if args.val or "DATASETS.TEST" not in user_keys:
        cfg.DATASETS.TEST = tuple(args.val or ())
    if args.steps:
        rescale_schedule(cfg, args.steps, user_keys)
    trainer.train(cfg, args.resume, user_keys)


def evaluate(args: Namespace) -> None:
    """Score a checkpoint on a data set: PQ, mask AP and mIoU."""
    dataset = open_dataset(args.data)
    model = TrainedModel.load(args.checkpoint, args.config, args.overrides)
    evaluate_all(model, [dataset], args.out)


def predict(args: Namespace) -> None:
    """Label pictures."""


def score(args: Namespace) -> None:
    """Compute PQ of any model's COCO panoptic output."""
    comparison = Comparison(open_dataset(args.truth), args.prediction)
    outcomes = comparison.outcomes()
    scores = summarize((o for image in outcomes for o in image), comparison.truth.labels)
    print(json.dumps(without_nan(scores)) if args.json else format_results({"panoptic_seg": scores}))


def train_net(args: Namespace) -> None:
    """Train from a config file or, with --eval-only, evaluate MODEL.WEIGHTS."""
    cfg, user_keys = get_config(args.config_file, args.overrides), args.overrides[::2]
    if not args.eval_only:
        trainer.train(cfg, args.resume, user_keys)
        return
    weights = RunFolder(cfg.OUTPUT_DIR).latest() if args.resume else None
    if weights is None and not cfg.MODEL.WEIGHTS:
        raise InputError("--eval-only needs trained weights: set MODEL.WEIGHTS")
    if not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty: there is nothing to evaluate on")
    model = TrainedModel.from_weights(weights or read_weights(cfg.MODEL.WEIGHTS), cfg, user_keys)
    datasets = [open_configured(cfg, name, "val") for name in cfg.DATASETS.TEST]
    with log_to_file(cfg.OUTPUT_DIR):
        evaluate_all(model, datasets, Path(cfg.OUTPUT_DIR) / "inference")
