"""The command line: argument parsing and calls, nothing else."""

import argparse
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sunet.commands import DEFAULT_CONFIG, run_command

DATA = "a data set: a folder, a COCO JSON or a registered name"
COMMANDS = {  # the function under sunet.commands, and the help
    "demo": ("models.demo", "Train and score a small SUNet on generated street scenes"),
    "train": ("models.train", "Train on your data"),
    "eval": ("models.evaluate", "Score a checkpoint on a data set: PQ, mask AP and mIoU"),
    "predict": ("models.predict", "Label pictures and videos"),
    "score": ("labels.score", "Compute PQ of any model's COCO panoptic output"),
    "check": ("labels.check", "Find every problem in a data set, and show what it holds"),
    "export": ("models.export", "Write a checkpoint as ONNX"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """`sunet`"""
    args = build_parser().parse_args(argv)
    _start(COMMANDS[args.command][0], args)


def train_net(argv: Sequence[str] | None = None) -> None:
    """`train_net.py`"""
    from detectron2.engine import default_argument_parser  # imports torch

    parser = default_argument_parser()
    args = parser.parse_args(argv)
    if not args.config_file:
        parser.error("--config-file is required")
    if args.num_machines == 1 and args.dist_url == parser.get_default("dist_url"):
        args.dist_url = "auto"  # Detectron2's fixed port would allow one run at a time
    args.config, args.overrides = args.config_file, args.opts
    _start("models.train_net", args)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sunet", description="Panoptic segmentation on Detectron2.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, *groups: Callable[[Any], None]) -> Callable[..., Any]:
        subparser = subparsers.add_parser(
            name, help=COMMANDS[name][1], description=COMMANDS[name][1]
        )
        for add_group in groups:
            add_group(subparser.add_argument)
        return subparser.add_argument

    add = command("demo", _overrides)
    add("--out", type=Path, default=Path("output/demo"), metavar="DIR", help="default: output/demo")

    add = command("train", _data, _overrides, _processes)
    add("data", nargs="+", metavar="DATA", help=DATA)
    add("--out", type=Path, required=True, metavar="DIR", help="for checkpoints and logs")
    add("--val", action="append", metavar="DATA", help="default: a held-out tenth of DATA")
    add("--val-images", type=Path, metavar="DIR", help="--images for the validation set")
    add("--config", metavar="NAME_OR_FILE", help=f"default: {DEFAULT_CONFIG}")
    add("--steps", type=_positive, metavar="N", help="fit the schedule into this many steps")
    add("--resume", action="store_true", help="continue from the last checkpoint in DIR, if any")

    add = command("eval", _model, _inference, _data, _overrides, _processes)
    add("data", metavar="DATA", help=DATA)
    add("--out", type=Path, metavar="DIR", help="for the report")

    add = command("predict", _model, _inference, _data, _overrides)
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="pictures, videos, folders, globs, or one data set",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="for labels and overlays")

    add = command("score", _data)
    add("truth", metavar="TRUTH", help=DATA)
    add("prediction", type=Path, metavar="PREDICTION", help="a COCO panoptic JSON")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add("--out", type=Path, metavar="DIR", help="for the report")

    add = command("check", _data)
    add("data", metavar="DATA", help=DATA)
    add("--out", type=Path, metavar="DIR", help="for the labels drawn over the pictures")

    add = command("export", _model, _overrides)
    add("--out", type=Path, required=True, metavar="FILE.onnx")
    return parser


def _model(add: Callable[..., Any]) -> None:
    add("checkpoint", metavar="CHECKPOINT", help="such as DIR/model_final.pth")
    add("--config", metavar="NAME_OR_FILE", help="for weights that hold no config")


def _inference(add: Callable[..., Any]) -> None:
    add("--tta", action="store_true", help="average over flips and scales: slower, often better")
    add("--compile", action="store_true", help="use torch.compile; see docs/speed.md")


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


def _start(function: str, args: argparse.Namespace) -> None:
    module_name, name = function.split(".")
    module = importlib.import_module(f"sunet.commands.{module_name}")
    run = module.run_in_processes if "num_gpus" in args else run_command
    run(getattr(module, name), args)
