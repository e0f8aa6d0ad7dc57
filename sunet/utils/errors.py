"""Errors that are no fault of the code, and so need a message and no traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """Bad input. The message names the file and the cause; commands print it with no traceback."""


class Stopped(KeyboardInterrupt):
    """A signal ended the work, after all of it was saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turn the ways in which torch reports divergence and a lack of memory into advice."""
    try:
        yield
    except FloatingPointError as error:
        cause = str(error).splitlines()[0].rstrip(".!")
        raise InputError(
            f"{cause}. Saved checkpoints are intact; try a lower SOLVER.BASE_LR"
        ) from error
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:160]
        if re.search("out of memory|can't allocate memory", cause):
            raise InputError(
                "the device is out of memory. Lower SOLVER.IMS_PER_BATCH or INPUT.CROP.SIZE in "
                f"training, and INPUT.MIN_SIZE_TEST otherwise ({cause})"
            ) from error
        if cause.startswith("DataLoader worker"):
            raise ChildProcessError(
                f"{cause.rstrip('. ')}. If memory ran out, lower DATALOADER.NUM_WORKERS"
            ) from error
        raise


def registered(registry: Any, name: str, key: str) -> Any:
    """The entry of one of Detectron2's registries that the config key `key` names."""
    if name not in registry:
        known = name_some((entry for entry, _ in registry), 12) or "none"
        raise InputError(
            f"{key}: {name} is not registered (these are: {known}). "
            "A part of your own needs --import MODULE"
        )
    return registry.get(name)


def name_some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items for a message: 'a, b, c and 12 more'."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
