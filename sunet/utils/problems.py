"""Faults in a user's files, as values that can be collected, counted and compared."""

from dataclasses import dataclass
from os import PathLike

from sunet.utils.errors import InputError


@dataclass(frozen=True)
class Problem:
    """What is wrong with one file, and how to mend it.

    Attributes:
        image: which image is meant, where one file labels many.
    """

    file: str | PathLike
    cause: str
    fix: str = ""
    image: str = ""

    def __str__(self) -> str:
        place = f"{self.file} (image {self.image})" if self.image else self.file
        return f"{place}: {self.cause}" + (f". {self.fix}" if self.fix else "")


class ProblemError(InputError):
    """Raised with one `Problem` or several, which are its `args`."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


def refusal(file: str | PathLike, cause: str, fix: str = "") -> ProblemError:
    return ProblemError(Problem(file, cause, fix))


def problems_in(error: InputError, file: str | PathLike, image: str = "") -> list[Problem]:
    """The problems that an error carries. A plain message becomes a problem of `file`."""
    if isinstance(error, ProblemError):
        return list(error.args)
    return [Problem(file, str(error).removeprefix(f"{file}: "), image=image)]
