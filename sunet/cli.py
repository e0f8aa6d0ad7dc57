"""The command line: argument parsing and calls, nothing else."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.engine import default_argument_parser
from PIL import Image

from sunet import commands
from sunet.config import get_config
from sunet.engine.launch import Cluster, launch
from sunet.engine.logs import log_to_terminal
from sunet.errors import InputError
from sunet.runtime import keep_freed_memory

Command = Callable[[argparse.Namespace], None]

DATA = "a data set: a folder, a COCO JSON or a registered name"


def main(argv: Sequence[str] | None = None) -> None:
    """`sunet`"""
    args = build_parser().parse_args(argv)
    _start(args.command, args)


def train_net(argv: Sequence[str] | None = None) -> None:
    """`train_net.py`"""
    parser = default_argument_parser()
    args = parser.parse_args(argv)
    if not args.config_file:
        parser.error("--config-file is required")
    if args.num_machines == 1 and args.dist_url == parser.get_default("dist_url"):
        args.dist_url = "auto"  # Detectron2's fixed port would allow one run at a time
    args.overrides = args.opts
    _start(commands.train_net, args)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sunet", description="Panoptic segmentation on Detectron2.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Command, *groups: Callable[[Any], None]) -> Callable[..., Any]:
        subparser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(command=run)
        for add_group in groups:
            add_group(subparser.add_argument)
        return subparser.add_argument

    add = command("demo", commands.demo, _overrides)
    add("--out", type=Path, default=Path("output/demo"), metavar="DIR", help="default: output/demo")

    add = command("train", commands.train, _data, _overrides, _processes)
    add("data", nargs="+", metavar="DATA", help=DATA)
    add("--out", type=Path, required=True, metavar="DIR", help="for checkpoints and logs")
    add("--val", action="append", metavar="DATA", help="default: a held-out tenth of DATA")
    add("--val-images", type=Path, metavar="DIR", help="--images for the validation set")
    add("--config", metavar="NAME_OR_FILE", help=f"default: {commands.DEFAULT_CONFIG}")
    add("--steps", type=_positive, metavar="N", help="fit the schedule into this many steps")
    add("--resume", action="store_true", help="continue from the last checkpoint in DIR, if any")

    add = command("eval", commands.evaluate, _model, _inference, _data, _overrides, _processes)
    add("data", metavar="DATA", help=DATA)
    add("--out", type=Path, metavar="DIR", help="for the report")

    add = command("predict", commands.predict, _model, _inference, _data, _overrides)
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="pictures, videos, folders, globs, or one data set",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="for labels and overlays")

    add = command("score", commands.score, _data)
    add("truth", metavar="TRUTH", help=DATA)
    add("prediction", type=Path, metavar="PREDICTION", help="a COCO panoptic JSON")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add("--out", type=Path, metavar="DIR", help="for the report")

    add = command("check", commands.check, _data)
    add("data", metavar="DATA", help=DATA)
    add("--out", type=Path, metavar="DIR", help="for the labels drawn over the pictures")

    add = command("export", commands.export, _model, _overrides)
    add("--out", type=Path, required=True, metavar="FILE.onnx")
    return parser


def _model(add: Callable[..., Any]) -> None:
    add("checkpoint", metavar="CHECKPOINT", help="such as DIR/model_final.pth")
    add("--config", metavar="NAME_OR_FILE", help="for weights that hold no config")


def _inference(add: Callable[..., Any]) -> None:
    add("--tta", action="store_true", help="average over flips and scales: slower, often better")
    add("--compile", action="store_true", help="torch.compile: slow to start, then faster")


def _data(add: Callable[..., Any]) -> None:
    add(
        "--stuff",
        type=_names,
        metavar="NAME,...",
        help="the stuff classes, if the files do not say",
    )
    add("--images", type=Path, metavar="DIR", help="the pictures, if the layout does not say where")


def _overrides(add: Callable[..., Any]) -> None:
    options = {"nargs": 2, "action": "extend", "default": [], "metavar": ("KEY", "VALUE")}
    add("--set", dest="overrides", help="change a config value; may be repeated", **options)


def _processes(add: Callable[..., Any]) -> None:
    add("--num-gpus", type=_positive, default=1, metavar="N", help="or CPU processes, without GPUs")


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _start(command: Command, args: argparse.Namespace) -> None:
    job = partial(_run, command, args)
    if "num_gpus" not in args:
        return job()
    cluster = Cluster(args.num_gpus)
    if "num_machines" in args:
        cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    try:
        config = getattr(args, "config_file", None) or args.config or commands.DEFAULT_CONFIG
        launch(job, cluster, on_gpu=get_config(config, args.overrides).MODEL.DEVICE != "cpu")
    except InputError as error:
        sys.exit(f"error: {error}")


def _run(command: Command, args: argparse.Namespace) -> None:
    """Run a command in this process, with the process-wide settings that are ours to make."""
    keep_freed_memory()
    stream = sys.stderr if getattr(args, "json", False) else sys.stdout
    with warnings.catch_warnings(), log_to_terminal(stream):
        warnings.filterwarnings("ignore", "torch.meshgrid")  # raised inside Detectron2
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have our own limit
        try:
            command(args)
        except InputError as error:
            sys.exit(f"error: {error}")
        except OSError as error:
            sys.exit(
                f"error: {error.filename}: {error.strerror}"
                if error.filename
                else f"error: {error}"
            )
        except FloatingPointError as error:
            cause = str(error).splitlines()[0]
            sys.exit(f"error: {cause} Saved checkpoints are intact; try a lower SOLVER.BASE_LR")
        except KeyboardInterrupt:
            sys.exit(130)
