"""Detectron2 is not on PyPI, so pip cannot bring it. Say how to get it."""

import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("detectron2") is None:
    MESSAGE = (
        "sunet needs Detectron2, which is not installed.\n"
        "Get it with `conda install -c conda-forge detectron2`, or run `make setup` in a clone."
    )
    is_our_command = Path(sys.argv[0]).name in ("sunet", "train_net.py")
    raise SystemExit(MESSAGE) if is_our_command else ModuleNotFoundError(MESSAGE, name="detectron2")
