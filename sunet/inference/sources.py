"""What `sunet predict` is given: pictures, videos, folders, globs or a data set."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from pathlib import Path

from sunet.data.catalog import find_dataset, resolve
from sunet.data.records import Dataset, ReadOptions, Record
from sunet.io.naming import unique_names
from sunet.io.pictures import PICTURE_SUFFIXES, find_files
from sunet.utils.errors import InputError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"}
)
# Photos that Pillow cannot read are reported, rather than passed over as if they were not there.
SUFFIXES = PICTURE_SUFFIXES | VIDEO_SUFFIXES | {".heic", ".heif"}


@dataclass(frozen=True)
class Source:
    """A picture or a video. No other source has its `name`, after which its outputs are called."""

    path: Path
    name: str
    record: Record | None = None

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(
    inputs: Sequence[str], options: ReadOptions, earlier_outputs: Sequence[Path] = ()
) -> tuple[list[Source], Dataset | None]:
    """The sources, and the data set if the input is one. Folders skip `earlier_outputs`."""
    if len(inputs) == 1:
        if dataset := find_dataset(inputs[0], options):
            paths = [Path(record["file_name"]) for record in dataset.records]
            # A folder of one's own pictures, some of them labelled, may hold videos too.
            is_labelme = dataset.layout == "labelme"
            found = _expand(str(resolve(inputs[0])), earlier_outputs) if is_labelme else []
            videos = [file for file in found if file.suffix.lower() in VIDEO_SUFFIXES]
            wanted = [record["name"] for record in dataset.records] + [v.stem for v in videos]
            names = unique_names(paths + videos, wanted)
            return list(
                starmap(Source, zip_longest(paths + videos, names, dataset.records))
            ), dataset
    elif labels := next((text for text in inputs if text.lower().endswith(".json")), None):
        raise InputError(f"{labels}: a data set must be the only INPUT, since it sets the classes")

    files = {}
    for text in inputs:
        if not (found := _expand(text, earlier_outputs)):
            raise InputError(f"{text}: no pictures or videos there")
        files.update({file.resolve(): file for file in found})
    paths = list(files.values())
    return list(map(Source, paths, unique_names(paths, [path.stem for path in paths]))), None


def _expand(text: str, skipped: Sequence[Path]) -> list[Path]:
    path = Path(text).expanduser()
    if path.is_file() or not (path.exists() or glob.escape(text) != text):
        return [path]  # if it is missing, that is reported in its turn
    matches = [path] if path.is_dir() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    skipped = [folder.resolve() for folder in skipped]
    return [
        file
        for match in matches
        for file in (find_files(match, SUFFIXES) if match.is_dir() else [match])
        if file.suffix.lower() in SUFFIXES and not any(map(file.resolve().is_relative_to, skipped))
    ]
