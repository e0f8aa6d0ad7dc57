"""Short messages on the terminal, and everything, Detectron2's too, in a run's log.txt."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from detectron2.utils import comm
from PIL import Image
from tqdm import tqdm

# iopath is here to keep a harmless traceback of its telemetry off the terminal.
LOGGERS = ("sunet", "detectron2", "fvcore", "iopath")


class _Terminal(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("sunet") and comm.is_main_process():
            warning = record.levelno >= logging.WARNING
            stream = sys.stderr if warning else self.stream
            tqdm.write(("warning: " if warning else "") + record.getMessage(), stream)
            stream.flush()


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the run stops with its own message, and needs no traceback per line."""


def ignore_others_warnings() -> None:
    """For a process that is ours: its user can do nothing about Detectron2's use of torch."""
    warnings.filterwarnings("ignore", "torch.meshgrid|TypedStorage")
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # We have our own limit.


@contextmanager
def log_to_terminal(stream: TextIO, unless_set_up: bool = False) -> Iterator[None]:
    """`unless_set_up` leaves the messages to the handlers that there are, if there are any."""
    is_handled = unless_set_up and logging.getLogger("sunet").hasHandlers()
    with nullcontext() if is_handled else _handled_by(_Terminal(stream)):
        yield


@contextmanager
def log_to_file(folder: str | Path, rank: int = 0) -> Iterator[None]:
    Path(folder).mkdir(parents=True, exist_ok=True)
    name = f"log.txt.rank{rank}" if rank else "log.txt"
    handler = _LogFile(Path(folder) / name, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s %(name)s] %(message)s"))
    with _handled_by(handler):
        yield


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, LOGGERS)}
    for logger in levels:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)
        handler.close()
