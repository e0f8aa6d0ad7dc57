"""What is given to predict: pictures, videos, folders, globs or a data set."""

import glob
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sunet.data.catalog import find_dataset, resolve
from sunet.data.checks import refuse
from sunet.data.formats.coco_instances import CocoInstances
from sunet.data.records import Dataset, ReadOptions, Record, read_record_picture
from sunet.inference.folder import earlier_kinds, output_folders
from sunet.io.naming import unique_names
from sunet.io.pictures import PICTURE_SUFFIXES, find_files, page_count, read_picture
from sunet.io.video import VIDEO_SUFFIXES, VideoReader
from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)

# Photos that Pillow cannot read are reported, rather than passed over as if they were not there.
SUFFIXES = PICTURE_SUFFIXES | VIDEO_SUFFIXES | {".heic", ".heif"}


class Part(NamedTuple):
    """One picture that is yet to be read."""

    path: Path | None
    number: int | None  # of the page or the frame, in a file that has several
    read: Callable[[], np.ndarray]  # gives (H, W, 3) RGB
    video: Path | None = None  # the file, if this is a frame


@dataclass(frozen=True)
class Source:
    """A picture, a stack of pages or a video. Its outputs are called after its unique `name`.

    With `as_stored`, a photo is not turned as its EXIF tag says.
    """

    path: Path
    name: str
    record: Record | None = None
    as_stored: bool = False

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES

    def parts(self) -> Iterator[Part]:
        """Its one picture, its pages or its frames. A damaged video raises after its last."""
        if self.is_video:
            for number, frame in enumerate(VideoReader(self.path)):
                yield Part(self.path, number, frame.pixels, self.path)
        elif self.record:
            yield Part(self.path, None, partial(read_record_picture, self.record))
        else:
            for page in range(pages := page_count(self.path)):
                read = partial(read_picture, self.path, page, as_stored=self.as_stored)
                yield Part(self.path, page if pages > 1 else None, read)

    @cached_property
    def digest(self) -> str:
        """A hash of the file's content and how it is read, or "" if it cannot be read."""
        digest = hashlib.sha256(b"as stored" * self.as_stored)
        try:
            with self.path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        except OSError:
            return ""
        return digest.hexdigest()

    def name_of(self, part: int | None) -> str:
        """The name of a page or a frame."""
        return self.name if part is None else f"{self.name}/{part:06d}"

    def image_id(self, part: int | None) -> int | str:
        return self.record["image_id"] if self.record else self.name_of(part)


def find_sources(
    inputs: Sequence[str], options: ReadOptions, out: Path
) -> tuple[list[Source], Dataset | None]:
    """The sources, and the data set if the input is one. What `out` holds is no source."""
    dataset, files = None, None
    if len(inputs) > 1:
        if labels := next((text for text in inputs if text.lower().endswith(".json")), None):
            raise InputError(f"{labels}: a data set must be the only INPUT, as it sets the classes")
    elif resolve(inputs[0]).is_dir():
        dataset, files = _read_folder(inputs[0], options, out)
    elif dataset := find_dataset(inputs[0], options):
        refuse(dataset, dataset.problems)
    if dataset:
        paths = [Path(record["file_name"]) for record in dataset.records]
        names = unique_names(paths, [record["name"] for record in dataset.records])
        as_stored = [record["as_stored"] for record in dataset.records]
        return list(map(Source, paths, names, dataset.records, as_stored)), dataset
    files = files or [file for text in inputs for file in expand(text, out)]
    paths = list({file.resolve(): file for file in files}.values())
    names = unique_names(paths, [path.stem for path in paths])
    return [Source(*each, as_stored=options.exif == "ignore") for each in zip(paths, names)], None


def expand(text: str, out: Path | None = None) -> list[Path]:
    """The pictures and videos of a file, a folder or a glob, without earlier predictions' own."""
    path = Path(text).expanduser()
    if path.is_file() or not (path.exists() or glob.escape(text) != text):
        return [path]  # If it is missing, that is reported in its turn.
    matches = [path] if path.is_dir() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files, places = [], {out} if out else set()
    for match in matches:
        found = find_files(match, SUFFIXES) if match.is_dir() else [match]
        files += [file for file in found if file.suffix.lower() in SUFFIXES]
        folders = {file.parent for file in found}
        places |= {p for folder in folders for p in folder.parents if p.is_relative_to(match)}
    skipped = [f.resolve() for place in places for f in output_folders(place, earlier_kinds(place))]
    files = [file for file in files if not any(map(file.resolve().is_relative_to, skipped))]
    if not files:
        raise InputError(f"{text}: no pictures or videos there")
    return files


def with_all_classes(dataset: Dataset, model: LabelSpace) -> Dataset:
    """The data set, with the model's other classes too unless it says which may occur.

    A list of pictures with no labels only says how to number them: COCO's leaves out its stuff.
    Labels that share no class with the model say nothing about it.
    """
    channels = find_channels(model, dataset.labels)
    is_complete = dataset.has_labels and dataset.lists_classes
    if channels.keys() - {UNLABELLED.id} and (is_complete or dataset.kind not in ("", "coco")):
        return dataset
    listed = [c for c in dataset.labels.categories if c.id in channels and c != UNLABELLED]
    known = {model.categories[channel] for channel in channels.values()} | {UNLABELLED}
    free_ids = count(max([*model.by_id, *dataset.labels.by_id]) + 1)
    others = [
        replace(c, id=next(free_ids)) if c.id in dataset.labels.by_id else c
        for c in model.categories
        if c not in known
    ]
    return replace(dataset, labels=LabelSpace(listed + others, model.background))


def _read_folder(name: str, options: ReadOptions, out: Path) -> tuple[Dataset | None, list[Path]]:
    """The data set that a folder is, or else its photos. A label file alone makes it none."""
    folder = resolve(name)
    try:
        dataset = find_dataset(name, options)
    except InputError as error:
        if options.format or options.images:
            raise
        logger.info(f"Taking {name} as a folder of pictures, as it is no data set: {error}")
        dataset = None
    labels = {Path(r["pan_seg_file_name"] or "") for r in dataset.records} if dataset else set()
    has_masks = any(file.suffix.lower() in PICTURE_SUFFIXES for file in labels)
    has_annotations = (folder / "annotations").is_dir() and "coco" not in earlier_kinds(folder)
    is_laid_out = has_masks or options.images or has_annotations
    pictures = [Path(record["file_name"]) for record in dataset.records] if dataset else []
    listed = {file.resolve() for file in (*pictures, *labels)}
    if not dataset or not (is_laid_out or dataset.kind):
        photos = expand(str(folder), out)
        # A COCO file beside a folder of just its own pictures is a data set too.
        is_whole = all(photo.parent != folder and photo.resolve() in listed for photo in photos)
        if not (dataset and dataset.layout == CocoInstances.name and is_whole):
            return None, photos

    if dataset.kind and not dataset.problems:  # A benchmark may label only some of its frames.
        return dataset, []
    places = {folder, *(picture.parent for picture in pictures)}
    unlisted = [
        file
        for place in sorted(filter(Path.is_dir, places))
        for file in sorted(place.glob("[!.]*"))
        if file.suffix.lower() in SUFFIXES and file.resolve() not in listed
    ]
    return (None, pictures + unlisted) if unlisted or dataset.problems else (dataset, [])
