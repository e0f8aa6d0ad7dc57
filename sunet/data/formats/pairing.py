"""Pairing label files with pictures by name."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sunet.io.pictures import PICTURE_SUFFIXES, find_files
from sunet.utils.problems import refusal


class Pair(NamedTuple):
    """An image's files. A picture that is missing has the path where it was expected."""

    name: str
    picture: Path
    label_file: Path | None


def without_suffix(file: str) -> str:
    stem, dot, suffix = file.rpartition(".")
    return stem if f"{dot}{suffix.lower()}" in PICTURE_SUFFIXES else file


def name_in(folder: Path, file: Path) -> str:
    """A file's path within a folder, without its suffix."""
    return file.relative_to(folder).with_suffix("").as_posix()


def match_names(wanted: Sequence[str], stored: Sequence[str]) -> list[int | None]:
    """For each wanted name, the position of the one stored name that it can only mean.

    Whole paths are compared first, and then their last parts, since files are often moved.
    """
    found: list[int | None] = [None] * len(wanted)
    keys: list[Callable[[str], str]] = [_composed, lambda name: _composed(name).rpartition("/")[2]]
    for key in keys:
        ours, theirs = list(map(key, wanted)), list(map(key, stored))
        uses = Counter(ours) + Counter(theirs)
        unique = {name: position for position, name in enumerate(theirs) if uses[name] == 2}
        found = [unique.get(name) if known is None else known for known, name in zip(found, ours)]
    return found


def find_pictures(names: Sequence[str], folder: Path) -> list[Path | None]:
    """The picture of each name, which has no suffix, at any depth under `folder`."""
    pictures = find_files(folder)
    found = match_names(names, [name_in(folder, picture) for picture in pictures])
    return [None if position is None else pictures[position] for position in found]


def pair_files(
    label_files: Mapping[str, Path],
    folder: Path,
    *,
    ending: str = "",
    with_unlabelled: bool = True,
) -> list[Pair]:
    """Pair label files, given by name, with the pictures under a folder.

    Args:
        ending: what the pictures' names may have at their end, and the label files' names lack.
        with_unlabelled: also list the pictures that have no label file.
    """
    taken = set(label_files.values())
    pictures = [picture for picture in find_files(folder) if picture not in taken]
    names = [name_in(folder, picture).removesuffix(ending) for picture in pictures]
    positions = match_names(list(label_files), names)
    uses, suffix = Counter(names), pictures[0].suffix if pictures else ".png"
    if twice := [name for name in label_files if uses[name] > 1]:
        cause = f"could belong to either of several pictures called {twice[0]} in {folder}"
        raise refusal(label_files[twice[0]], cause, "Keep one of them")
    pairs = [
        Pair(name, folder / f"{name}{ending}{suffix}" if found is None else pictures[found], file)
        for (name, file), found in zip(label_files.items(), positions)
    ]
    if with_unlabelled or not label_files:
        unpaired = sorted(set(range(len(pictures))) - set(positions))
        pairs += [Pair(names[position], pictures[position], None) for position in unpaired]
    return sorted(pairs, key=lambda pair: pair.name)


def label_files_in(folder: Path, suffixes: set[str], ending: str = "") -> dict[str, Path]:
    """The files whose names have `ending` before the suffix, by their names without either."""
    files = find_files(folder, frozenset(suffixes))
    return {name_in(folder, f).removesuffix(ending): f for f in files if f.stem.endswith(ending)}


def _composed(name: str) -> str:
    """One form of accented letters, which macOS stores differently from other systems."""
    return unicodedata.normalize("NFC", name)
