"""What each command does with its arguments. The docstrings are the commands' help."""

import json
import logging
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from sunet.checkpoint.weights import read_weights
from sunet.config import apply_overrides, get_config
from sunet.data.catalog import open_dataset
from sunet.data.records import ReadOptions
from sunet.data.splits import check_stuff_names, open_labelled, open_test_sets, own_validation_split
from sunet.data.survey import survey
from sunet.demo.run import run_demo
from sunet.engine import trainer
from sunet.engine.evaluation import evaluate_all
from sunet.engine.logs import log_to_file
from sunet.engine.run_folder import RunFolder
from sunet.engine.solver import rescale_schedule
from sunet.errors import InputError
from sunet.evaluation.pq import summarize
from sunet.evaluation.report import write_report
from sunet.evaluation.scoring import Comparison
from sunet.evaluation.tables import format_results, without_nan
from sunet.inference.batch import predict_files
from sunet.inference.onnx_export import export_onnx
from sunet.inference.predictor import Predictor
from sunet.inference.trained_model import TrainedModel

logger = logging.getLogger(__name__)

DEFAULT_CONFIG = "sunet_R50_finetune"
DEFAULT_HOLDOUT = 0.1


def demo(args: Namespace) -> None:
    """Train and score a small SUNet on generated street scenes."""
    run_demo(args.out, args.overrides)


def train(args: Namespace) -> None:
    """Train on your data."""
    # A resumed run keeps its own settings, unless they are given again.
    earlier = RunFolder(args.out).latest() if args.resume and not args.config else None
    cfg = (
        earlier.config if earlier and earlier.config else get_config(args.config or DEFAULT_CONFIG)
    )
    if not earlier:
        cfg.DATASETS.TEST = ()
    apply_overrides(cfg, args.overrides)
    user_keys = args.overrides[::2]
    cfg.OUTPUT_DIR = str(args.out)
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = tuple(args.data), tuple(args.val or cfg.DATASETS.TEST)
    data = cfg.SUNET.DATA
    data.STUFF = data.STUFF if args.stuff is None else list(args.stuff)
    data.IMAGES, data.VAL_IMAGES = (
        str(args.images or data.IMAGES),
        str(args.val_images or data.VAL_IMAGES),
    )
    if "SUNET.DATA.HOLDOUT" not in user_keys and not earlier:
        data.HOLDOUT = data.HOLDOUT or DEFAULT_HOLDOUT
    if args.steps:
        rescale_schedule(cfg, args.steps, user_keys)
    trainer.train(cfg, args.resume, user_keys)


def evaluate(args: Namespace) -> None:
    """Score a checkpoint on a data set: PQ, mask AP and mIoU."""
    model = TrainedModel.load(args.checkpoint, args.config, _model_overrides(args))
    dataset = open_labelled(args.data, _read_options(args, known=model.labels))
    evaluate_all(model, [dataset], args.out)


def predict(args: Namespace) -> None:
    """Label pictures and videos."""
    predictor = Predictor(args.checkpoint, _model_overrides(args), config=args.config)
    predict_files(
        predictor, args.inputs, args.out, _read_options(args, known=predictor.labels, whole=True)
    )


def score(args: Namespace) -> None:
    """Compute PQ of any model's COCO panoptic output."""
    comparison = Comparison(args.truth, args.prediction, _read_options(args))
    truth, outcomes = comparison.truth, comparison.outcomes()
    scores = summarize((outcome for image in outcomes for outcome in image), truth.labels)
    results = {"panoptic_seg": scores}
    print(json.dumps(without_nan(scores)) if args.json else format_results(results))
    if args.out:
        page = write_report(args.out, truth, outcomes, lambda n: comparison.read(n)[1], results)
        logger.info(f"\nReport: {page}")


def check(args: Namespace) -> None:
    """Find every problem in a data set, and show what it holds."""
    options = _read_options(args, split="train", whole=True)
    dataset = open_dataset(args.data, options)
    check_stuff_names([dataset], options)
    splits = {"": dataset}
    if validation := own_validation_split(dataset, replace(options, known=dataset.labels)):
        splits = {"train": dataset, "val": validation}
    problems = sum(survey(split, args.out and args.out / name) for name, split in splits.items())
    if problems:
        raise InputError(f"{args.data} has {problems} problem{'s' * (problems > 1)}")
    logger.info("No problems found")


def export(args: Namespace) -> None:
    """Write a checkpoint as ONNX."""
    export_onnx(args.checkpoint, args.out, args.config, args.overrides)
    logger.info(f"Wrote {args.out}")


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
    datasets = open_test_sets(cfg, model.labels)
    with log_to_file(cfg.OUTPUT_DIR):
        evaluate_all(model, datasets, Path(cfg.OUTPUT_DIR) / "inference")


def _model_overrides(args: Namespace) -> list[Any]:
    switches = {"TEST.AUG.ENABLED": args.tta, "SUNET.COMPILE": args.compile}
    return args.overrides + [item for key, on in switches.items() if on for item in (key, True)]


def _read_options(args: Namespace, **options: Any) -> ReadOptions:
    return ReadOptions(images=args.images, stuff=args.stuff, **options)
