"""YOLO polygons, as Ultralytics reads them: a YAML, and a text file for each picture."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import numpy as np
import yaml
from msgspec import Meta, Struct

from sunet.data.formats import coco
from sunet.data.formats.base import SPLIT_NAMES
from sunet.data.formats.classes import counted
from sunet.data.formats.pairing import Pair, label_files_in, pair_files
from sunet.data.formats.parsing import files_in, mentions, read_lines, validate
from sunet.data.formats.shapes import BOXES_NOTE, Region, Shape, ShapeFormat, decode_smaller_on_top
from sunet.data.formats.stencils import box_outline, trace_fractions
from sunet.data.records import Dataset, ReadOptions, make_record
from sunet.io.drafts import DESCRIPTION
from sunet.structures.labels import Category, LabelSpace
from sunet.utils.errors import InputError, name_some
from sunet.utils.problems import Problem, problems_in, refusal

SUFFIXES = (".yaml", ".yml")
MARGIN = 0.05  # how far outside the picture, as a share of its side, a point may lie

Name = Annotated[str, Meta(pattern=r"\S")]


class _Config(Struct):
    names: list[Name] | dict[Annotated[int, Meta(ge=0)], Name] | None = None
    nc: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    description: Any = None
    kpt_shape: Any = None


class Yolo(ShapeFormat):
    name = "yolo"
    expects = "a YAML with `names` and `train`, images/ and labels/ with polygons"
    follows_exif = True

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return bool(_yaml_files(path))

    def splits(self, path: Path, options: ReadOptions) -> dict[str, Path]:
        file, *others = _yaml_files(path)
        if others:
            raise refusal(path, "holds several YAMLs", f"Name one: {name_some([file, *others])}")
        return dict.fromkeys(_sources(file, _read_config(file)), file)

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        config = _read_config(path)
        labels = LabelSpace(
            (
                Category.named(id, n, not options.is_stuff(n))
                for id, n in _names(path, config).items()
            ),
            background=True,
        )
        sources = _sources(path, config)
        places = sources.get(options.split) or next(iter(sources.values()))
        pairs = [pair for place in places for pair in _pairs(place, options.images)]
        records, problems = [], []
        for name, picture, file in dict.fromkeys(pairs):
            try:
                shapes = _read_shapes(file, labels) if file else []
            except InputError as error:
                problems += problems_in(error, str(file))
                continue
            record = make_record(picture, name, decode_smaller_on_top, file, segments_info=shapes)
            records.append(record)
        listed = [(r["name"], shape) for r in records for shape in r["segments_info"]]
        boxes = [name for name, shape in listed if shape.label is Region.BOX]
        if boxes and len(boxes) == len(listed):
            problems.append(
                Problem(path, "has no polygons, only boxes", "Export a segmentation set")
            )
        notes = counted(len(boxes), BOXES_NOTE, dict.fromkeys(boxes))
        notes += (coco.PREDICTED_NOTE,) * (config.description == DESCRIPTION)
        if config.val and config.val != config.train and "val" not in sources:
            notes += (f"The YAML's `val`, {config.val}, does not exist",)
        return Dataset(str(path), self.name, labels, records, tuple(problems), notes=notes)


class _Loader(yaml.BaseLoader):
    """Keeps every value as text, so that a class may be called `no`, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is repeated", problem_mark=node.start_mark)
        return mapping


def _yaml_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() in SUFFIXES else []
    files = [f for f in files_in(path, *SUFFIXES) if mentions(f, "names:") or mentions(f, "nc:")]
    files = [file for file in files if mentions(file, "rain:") or mentions(file, "val:")]
    return [file for file in files if file.stem == "data"] or files


def _read_config(file: Path) -> _Config:
    try:
        content = yaml.load(file.read_bytes(), _Loader)
    except OSError as error:
        raise refusal(file, f"cannot be read ({error.strerror})") from None
    except yaml.YAMLError as error:
        raise refusal(file, f"not valid YAML in UTF-8 ({' '.join(str(error).split())})") from None
    if isinstance(content, dict):
        given = {k.lower(): value for k, value in content.items() if value not in ("", "~", "null")}
        content = {SPLIT_NAMES.get(key, key): value for key, value in given.items()}
    config = validate(content, _Config, file, "Write it as Ultralytics does")
    if config.kpt_shape:
        raise refusal(file, "describes keypoints, not polygons", "Export a segmentation set")
    if not (config.train or config.val):
        raise refusal(file, "has neither `train` nor `val`", "Name the folders of the pictures")
    return config


def _names(file: Path, config: _Config) -> dict[int, str]:
    listed = config.names or [f"class_{id}" for id in range(config.nc or 0)]
    if not listed:
        raise refusal(file, "has no `names`", "List the classes")
    if config.nc and config.nc != len(listed):
        raise refusal(
            file, f"`nc` is {config.nc}, but there are {len(listed)} names", "Mend either"
        )
    numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
    return {id: " ".join(name.split()) for id, name in numbered}


def _sources(file: Path, config: _Config) -> dict[str, list[Path]]:
    """The folders and lists of each split. `path` is often that of another machine."""
    roots = [file.parent / config.path.replace("\\", "/"), file.parent]
    sources: dict[str, list[Path]] = {}
    for split, entries in (("train", config.train), ("val", config.val)):
        written = [entries] if isinstance(entries, str) else entries
        places = [_find(entry, roots) for entry in written if entry]
        exists = any(place.exists() or _beside(place).exists() for place in places)
        if places and (not sources or (exists and places != sources["train"])):
            sources[split] = places
    return sources


def _find(entry: str, roots: list[Path], any_tail: bool = False) -> Path:
    """A path that leads out of the data set and to nothing is tried without its first parts."""
    written = PureWindowsPath(entry)
    parts = written.parts[bool(written.anchor) :]
    is_stale = any_tail or written.anchor or parts[:1] == ("..",)
    tails = [Path(*parts[start:]) for start in range(len(parts))] if is_stale else []
    candidates = [root / tail for tail in [Path(written.as_posix()), *tails] for root in roots]
    return next((c for c in candidates if c.exists() or _beside(c).exists()), candidates[1])


def _beside(pictures: Path) -> Path:
    """Where the labels lie: under labels/ in place of the last images/, or with the pictures."""
    parts = list(pictures.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _pairs(place: Path, images: Path | None) -> Iterator[Pair]:
    """From a folder of pictures, or from a file that lists them."""
    if place.is_file():
        for _, line in read_lines(place):
            picture = _find(line, [images or place.parent, place.parent], any_tail=True)
            file = _beside(picture).with_suffix(".txt")
            yield Pair(picture.stem, picture, file if file.is_file() else None)
        return
    place = place / "images" if (place / "images").is_dir() else place
    folder = _beside(place) if _beside(place).is_dir() else place
    if not (images or folder).is_dir():
        raise refusal(place, "no such folder or list of pictures", "Correct the path in the YAML")
    files = label_files_in(folder, {".txt"})
    files.pop("classes", None)  # labelImg keeps its list of names there
    yield from pair_files(files, images or place, with_unlabelled=not images)


def _read_shapes(file: Path, labels: LabelSpace) -> list[Shape]:
    """A line is a class and the points of its outline, as shares of the width and height."""
    shapes = []
    for number, line in read_lines(file):
        try:
            id, *numbers = map(float, line.split())
        except ValueError:
            cause = f"line {number}, {line[:40]!r}, is not numbers with spaces between"
            raise refusal(file, cause, "Write a class and x y pairs, with decimal points") from None
        if id < 0 or id not in labels.by_id:
            raise refusal(file, f"line {number} has class {id:g}, which `names` lacks", "List it")
        if len(numbers) < 4 or len(numbers) % 2:
            cause = f"line {number} has {len(numbers)} numbers after its class"
            raise refusal(file, cause, "Write x y pairs alone, with no confidence")
        points = np.array(numbers)
        if not (np.abs(points - 0.5) <= 0.5 + MARGIN).all():
            cause = f"line {number} has coordinates outside 0 to 1"
            raise refusal(file, cause, "Divide them by the picture's width and height")
        if len(points) == 4:  # the centre and the size of a box
            outline = box_outline(*(points[:2] - points[2:] / 2), *points[2:])
            shapes.append(Shape(Region.BOX, partial(trace_fractions, outline)))
        else:
            shapes.append(Shape(int(id), partial(trace_fractions, points)))
    return shapes
