"""Where outputs go and what they are called: never over an input, and never two to one name."""

import os
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from sunet.utils.errors import InputError

LONGEST_NAME = 220  # bytes


def unique_names(paths: Sequence[Path], wanted: Sequence[str]) -> list[str]:
    """Names that stay inside the output folder, and differ even where case is ignored.

    Those that would clash get their folders, then their suffix, then a number.
    """
    names = [
        path.stem if ".." in PurePosixPath(name).parts or name.startswith("/") else name
        for path, name in zip(paths, wanted)
    ]
    absolute = [Path(os.path.normpath(path.absolute())) for path in paths]
    root = os.path.commonpath([path.parent for path in absolute]) if paths else ""
    for longer in (
        lambda n, _: absolute[n].relative_to(root).with_suffix("").as_posix(),
        lambda n, name: f"{name}_{paths[n].suffix[1:]}",
        lambda n, name: f"{name}_{n}",
    ):
        uses = Counter(name.casefold() for name in names)
        names = [
            longer(n, name) if uses[name.casefold()] > 1 else name for n, name in enumerate(names)
        ]
    return list(map(_shortened, names))


def _shortened(name: str) -> str:
    """With room left for the suffixes of outputs, within what file systems allow."""
    folder, slash, last = os.fsencode(name).rpartition(b"/")
    if len(last) <= LONGEST_NAME:
        return name
    kept = last[:LONGEST_NAME].decode(errors="ignore")
    return f"{os.fsdecode(folder + slash)}{kept}_{zlib.crc32(last):08x}"


def refuse_inputs_in(folder: Path, inputs: Collection[Path]) -> None:
    """Raise if one of the inputs, or the file that it links to, lies under an output folder."""
    places = {file.parent for file in inputs} | {
        f.resolve().parent for f in inputs if f.is_symlink()
    }
    if any(place.resolve().is_relative_to(folder.resolve()) for place in places):
        raise InputError(f"{folder}: holds input files, which could be overwritten. Change --out")


def without_private_path(name: str) -> str:
    """Of a path that leads out of the current folder, only its last part. Other text stays."""
    path = PureWindowsPath(name)  # It knows both kinds of slash, and drives too.
    return path.name if path.anchor or name.startswith("~") or ".." in path.parts else name
