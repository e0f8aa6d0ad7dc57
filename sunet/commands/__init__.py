"""What each command does with its arguments, and how any of them is run."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image

from sunet.data.records import ReadOptions
from sunet.utils.errors import InputError
from sunet.utils.logs import log_to_terminal
from sunet.utils.system import keep_freed_memory

DEFAULT_CONFIG = "sunet_R50_finetune"


def run_command(command: Callable[[Namespace], None], args: Namespace, rank: int = 0) -> None:
    """Run in this process, with the process-wide settings that are ours to make."""
    keep_freed_memory()
    stream = sys.stderr if getattr(args, "json", False) else sys.stdout
    with warnings.catch_warnings(), log_to_terminal(stream, rank), plain_errors():
        warnings.filterwarnings("ignore", "torch.meshgrid|TypedStorage")  # raised inside Detectron2
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have our own limit
        command(args)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with a message, not a traceback, for all that is no fault of the code."""
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(f"error: {cause}")
    except FloatingPointError as error:
        cause = str(error).splitlines()[0]
        sys.exit(f"error: {cause} Saved checkpoints are intact; try a lower SOLVER.BASE_LR")
    except KeyboardInterrupt:
        sys.exit(130)


def read_options(args: Namespace, **options: Any) -> ReadOptions:
    return ReadOptions(images=args.images, stuff=args.stuff, **options)
