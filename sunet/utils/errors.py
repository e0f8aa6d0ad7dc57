"""The error that stands for a user's mistake."""

from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the file and the cause; commands print it with no traceback."""


def name_some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items for a message: 'a, b, c and 12 more'."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
