"""The commands that run a model."""

import logging
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from sunet.checkpoint.weights import read_weights
from sunet.commands import DEFAULT_CONFIG, plain_errors, read_options, run_command
from sunet.config import apply_overrides, as_overrides, get_config
from sunet.data.checks import open_labelled
from sunet.data.splits import open_test_sets
from sunet.demo.run import run_demo
from sunet.engine import trainer
from sunet.engine.evaluation import evaluate_all
from sunet.engine.launch import Cluster, launch
from sunet.engine.run_folder import RunFolder
from sunet.engine.solver import rescale_schedule
from sunet.inference.backends.onnx_export import export_onnx
from sunet.inference.batch import predict_files
from sunet.inference.predictor import Predictor
from sunet.inference.trained_model import TrainedModel
from sunet.utils.errors import InputError
from sunet.utils.logs import log_to_file

logger = logging.getLogger(__name__)

DEFAULT_HOLDOUT = 0.1


def run_in_processes(command: Callable[[Namespace], None], args: Namespace) -> None:
    """Run a command once on each device that the flags or torchrun ask for."""
    cluster = Cluster(args.num_gpus)
    if "num_machines" in args:
        cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    with plain_errors():
        on_gpu = get_config(args.config or DEFAULT_CONFIG, args.overrides).MODEL.DEVICE != "cpu"
        launch(partial(_run_as_this_rank, command, args), cluster, on_gpu)


def _run_as_this_rank(command: Callable[[Namespace], None], args: Namespace) -> None:
    run_command(command, args, comm.get_rank())


def demo(args: Namespace) -> None:
    run_demo(args.out, args.overrides)


def train(args: Namespace) -> None:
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
    model = TrainedModel.load(args.checkpoint, args.config, _model_overrides(args))
    dataset = open_labelled(args.data, read_options(args, known=model.labels))
    evaluate_all(model, [dataset], args.out)


def predict(args: Namespace) -> None:
    predictor = Predictor(args.checkpoint, _model_overrides(args), config=args.config)
    predict_files(
        predictor, args.inputs, args.out, read_options(args, known=predictor.labels, whole=True)
    )


def export(args: Namespace) -> None:
    export_onnx(args.checkpoint, args.out, args.config, args.overrides)
    logger.info(f"Wrote {args.out}")


def train_net(args: Namespace) -> None:
    """Train from a config file or, with --eval-only, evaluate MODEL.WEIGHTS."""
    cfg, user_keys = get_config(args.config, args.overrides), args.overrides[::2]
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
    with log_to_file(cfg.OUTPUT_DIR, comm.get_rank()):
        evaluate_all(model, datasets, Path(cfg.OUTPUT_DIR) / "inference")


def _model_overrides(args: Namespace) -> list[Any]:
    switches = {"TEST.AUG.ENABLED": args.tta, "SUNET.COMPILE": args.compile}
    return args.overrides + as_overrides({key: on for key, on in switches.items() if on})
