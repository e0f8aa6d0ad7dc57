"""The command line. It parses, calls `sunet.api` and prints; each flag is a keyword there."""

import argparse
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from detectron2.engine import default_argument_parser

import sunet
from sunet import api
from sunet.config import get_config
from sunet.demo.run import run_demo
from sunet.engine.experiment import run_experiment
from sunet.engine.launch import Cluster, launch
from sunet.engine.starting_config import DEFAULT_CONFIG
from sunet.evaluation.tables import without_nan
from sunet.inference.writers import DEFAULT_KINDS, WRITERS
from sunet.utils.errors import InputError
from sunet.utils.logs import ignore_others_warnings, log_to_terminal
from sunet.utils.system import handling, import_modules, keep_freed_memory, stop

DATA = "a data set: a folder, a label file or a registered name"
MODEL = "a file, a run's folder, a URL, hf://OWNER/REPO/FILE, or coco"

AddArgument = Callable[..., Any]


def main(argv: Sequence[str] | None = None) -> None:
    """`sunet`"""
    options = vars(build_parser().parse_args(argv))
    command, as_json = options.pop("command"), options.pop("json", False)
    with _as_a_command(sys.stderr if as_json else sys.stdout):
        import_modules(options["imports"] if "num_gpus" in options else options.pop("imports"))
        result = command(**options)
        if as_json:
            print(json.dumps(without_nan(result)))


def train_net(argv: Sequence[str] | None = None) -> None:
    """`train_net.py`"""
    parser = default_argument_parser()
    _imports(parser.add_argument)
    args = parser.parse_args(argv)
    if not args.config_file:
        parser.error("--config-file is required")
    if args.num_machines == 1 and args.dist_url == parser.get_default("dist_url"):
        args.dist_url = "auto"  # Detectron2's fixed port would allow one run at a time.
    with _as_a_command(sys.stdout):
        cluster = Cluster(
            args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, args.imports
        )
        cfg = get_config(args.config_file, args.opts)
        launch(partial(run_experiment, cfg, args.resume, args.eval_only), cluster, cfg.MODEL.DEVICE)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sunet", description="Panoptic segmentation on Detectron2.")
    parser.add_argument("--version", action="version", version=f"sunet {sunet.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable, summary: str, *groups: Callable) -> AddArgument:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=function)
        for add_group in (*groups, _imports):
            add_group(subparser.add_argument)
        return subparser.add_argument

    summary = "Train and score a small SUNet on generated street scenes"
    add = command("demo", run_demo, summary, _overrides)
    add("--out", type=Path, default=Path("output/demo"), metavar="DIR", help="default: output/demo")

    add = command("train", api.train, "Train on your data", _data, _overrides, _processes)
    add("data", nargs="+", metavar="DATA", help=DATA)
    add("--out", required=True, metavar="DIR", help="for checkpoints and logs")
    add("--val", action="append", metavar="DATA", help="default: a held-out tenth of DATA")
    add("--val-images", metavar="DIR", help="--images for the validation set")
    add("--from", dest="start", metavar="MODEL", help=f"start from {MODEL}")
    add("--config", metavar="NAME_OR_FILE", help=f"default: that of --from, or {DEFAULT_CONFIG}")
    add("--steps", type=_positive, metavar="N", help="fit the schedule into this many steps")
    add("--resume", action="store_true", help="continue from the last checkpoint in DIR, if any")

    running = _model, _inference, _data, _overrides, _processes
    summary = "Score a model on a data set: PQ, mask AP and mIoU"
    add = command("eval", api.evaluate, summary, *running)
    add("data", metavar="DATA", help=DATA)
    add("--out", metavar="DIR", help="for the report")
    add("--all-images", action="store_true", help="also score the pictures that it was trained on")

    add = command("predict", api.predict, "Label pictures and videos", *running)
    add("inputs", nargs="+", metavar="INPUT", help="pictures, videos, folders, globs or a data set")
    add("--out", required=True, metavar="DIR", help="for labels and overlays")
    summary = f"any of {', '.join(WRITERS)}; default: {','.join(DEFAULT_KINDS)}"
    add("--save", default=DEFAULT_KINDS, metavar="KIND,...", help=summary)

    add = command("score", api.score, "Compute PQ of any model's COCO panoptic output", _data)
    add("truth", metavar="TRUTH", help=DATA)
    add("prediction", metavar="PREDICTION", help="a COCO panoptic JSON, or its folder")
    add("against", nargs="?", metavar="OTHER", help="a second prediction, to compare with")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add("--out", metavar="DIR", help="for the report")

    add = command(
        "check", _check, "Find every problem in a data set, and show what it holds", _data
    )
    add("data", metavar="DATA", help=DATA)
    add("--out", metavar="DIR", help="for the labels drawn over the pictures")

    add = command("export", api.export, "Write a model to hand on", _model, _data, _overrides)
    add("--out", required=True, metavar="FILE", help="FILE.pth for its weights, or FILE.onnx")
    add("--int8", metavar="DATA", help="write 8 bits, calibrated and scored on this data set")
    return parser


def _check(data: str, **options: Any) -> None:
    survey = api.check(data, **options)
    print(survey)
    if problems := len(survey.problems):
        raise InputError(f"{data} has {problems} problem{'s' * (problems > 1)}")


def _model(add: AddArgument) -> None:
    add("model", metavar="MODEL", help=MODEL)
    add("--config", metavar="NAME_OR_FILE", help="for weights that hold no config")


def _inference(add: AddArgument) -> None:
    add("--conf", type=float, metavar="P", help="the score from which an object counts")
    summary = "1 for pictures as sharp as those of training, 0.25 for four times as sharp"
    add("--scale", type=float, metavar="FACTOR", help=summary)
    add("--tta", action="store_true", help="average over flips and scales: slower, often better")
    add("--compile", action="store_true", help="use torch.compile; see docs/speed.md")


def _data(add: AddArgument) -> None:
    add("--stuff", metavar="NAME,...", help="the stuff classes, if the files do not say")
    add("--images", metavar="DIR", help="the pictures, if the layout does not say where")
    add("--format", metavar="NAME", help="the layout of the labels, if guessing fails")
    add("--unlabelled", choices=("background", "ignore"), help="what pixels without a label are")
    add("--exif", choices=("apply", "ignore"), help="whether labels were drawn on turned photos")
    summary = "pictures without labels show only background, and are not left out"
    add("--keep-empty", action="store_true", default=None, help=summary)


def _overrides(add: AddArgument) -> None:
    options = {"nargs": 2, "action": "extend", "default": [], "metavar": ("KEY", "VALUE")}
    add("--set", dest="overrides", help="change a config value; may be repeated", **options)


def _imports(add: AddArgument) -> None:
    summary = "a module or .py file that registers parts of your own; may be repeated"
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help=summary)


def _processes(add: AddArgument) -> None:
    add("--num-gpus", type=_positive, default=1, metavar="N", help="or CPU processes, without GPUs")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


@contextmanager
def _as_a_command(stream: TextIO) -> Iterator[None]:
    """Make the settings that are a program's to make, and a library's to leave alone."""
    keep_freed_memory()
    if reconfigure := getattr(sys.stdout, "reconfigure", None):  # A terminal may lack "×" or "é".
        reconfigure(errors="backslashreplace")
    with (
        handling([signal.SIGTERM], stop),
        warnings.catch_warnings(),
        log_to_terminal(stream),
        _plain_errors(),
    ):
        ignore_others_warnings()
        yield


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Exit with a message, not a traceback, for all that is no fault of the code."""
    try:
        yield
    except (InputError, OSError) as error:
        if os.environ.get("SUNET_DEBUG", "0") not in ("", "0"):
            raise
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        # Under torchrun only the main process fails, or it would be killed while it saves.
        is_main = os.environ.get("RANK", "0") == "0"
        sys.exit(128 + getattr(interrupt, "signal", signal.SIGINT) if is_main else 0)
