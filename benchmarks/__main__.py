"""Runs the chosen benchmarks and prints their tables."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import commands, growth, inference, labels, recipes, training
from benchmarks.harness import Setup, machine

BENCHMARKS = {
    "recipes": recipes.run,
    "inference": inference.run,
    "fusion": inference.run_fusion,
    "training": training.run,
    "commands": commands.run,
    "growth": growth.run,
    "score": labels.run_score,
    "open": labels.run_open,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    data = os.environ.get("SUNET_TEST_DATA")
    parser.add_argument(
        "--data", type=Path, default=data, required=not data, help="has kitti/, coco/"
    )
    summary = "runs on KITTI, for `recipes`; `commands` and `growth` take the first"
    parser.add_argument("--checkpoints", type=Path, nargs="+", default=[], help=summary)
    parser.add_argument(
        "--repeats", type=int, default=3, help="timed calls, of which the median counts"
    )
    parser.add_argument("--only", nargs="+", default=(), help="sides of `inference` to run")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(
            args.data.resolve(), Path(scratch), args.checkpoints, args.repeats, tuple(args.only)
        )
        for name in args.names or BENCHMARKS:
            if args.checkpoints or name not in ("recipes", "commands", "growth"):
                BENCHMARKS[name](setup)
            else:
                print(f"\n`{name}` needs --checkpoints")


if __name__ == "__main__":
    main()
