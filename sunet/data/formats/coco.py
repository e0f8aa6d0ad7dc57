"""What the COCO formats share: finding and parsing the files, categories, and the pictures."""

import filecmp
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypedDict

from sunet.data.formats.base import Format
from sunet.data.formats.classes import needs_stuff
from sunet.data.formats.pairing import find_pictures, without_suffix
from sunet.data.formats.parsing import files_in, mentions, validate
from sunet.data.records import Decoder, ReadOptions, Record, make_record
from sunet.io.coco_panoptic import is_prediction_file
from sunet.io.drafts import DESCRIPTION
from sunet.io.files import read_json
from sunet.structures.labels import Category, LabelSpace
from sunet.utils.errors import name_some
from sunet.utils.problems import Problem, refusal

Json = dict[str, Any]
Flag = bool | float | None  # Tools write true, 1, 1.0 or "1".

FIX = "Correct it, or export the labels again"
PREDICTED_NOTE = "These labels are a model's own predictions"
# By this, CVAT's and Datumaro's files are known. Their `iscrowd` only means "stored as a mask".
DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]
SPLIT_PATTERNS = {"train": "train", "val": "(?<![a-z])val"}


class _Numbered(TypedDict):
    id: int


class _Category(_Numbered, total=False):
    name: str | int | None
    isthing: Flag
    color: Any
    supercategory: Any


class _Named(TypedDict):
    id: int | str
    file_name: str


class _Image(_Named, total=False):
    height: int | None
    width: int | None


class _File(TypedDict, total=False):
    info: Any
    licenses: Any
    categories: list[_Category] | None
    images: list[_Image] | None
    annotations: list[dict] | None


class CocoFormat(Format):
    """Finds the JSON files of one kind in a folder. `word` is how such files are often named."""

    word: ClassVar[str]

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return bool(self.find_files(path))

    def splits(self, path: Path, options: ReadOptions) -> dict[str, Path]:
        files = self.find_files(path)
        named = {
            split: matches
            for split, pattern in SPLIT_PATTERNS.items()
            if (matches := [file for file in files if re.search(pattern, file.stem.lower())])
        }
        # Where the names do not settle it, taking one file would pass over the others' labels.
        is_settled = len(named) == 2 or all(map(_names_a_split, files))
        rivals = named.get(options.split, []) if named and is_settled else files
        if len(rivals) > 1:
            raise refusal(path, "holds several label files", f"Name one: {name_some(rivals)}")
        return {split: matches[0] for split, matches in named.items()} or {"train": files[0]}

    def find_files(self, path: Path) -> list[Path]:
        if path.is_dir():
            files = _json_files(path)
            named = [file for file in files if self.word in file.name.lower()]
            files = named or [file for file in files if mentions(file, '"image_id"')] or files
        else:
            files = [path] if path.suffix.lower() == ".json" else []
        return [file for file in files if _word_for(file) == self.word]


def parse_coco(path: Path) -> tuple[Json, bool]:
    """The file's content, with its images and categories checked, and whether it is panoptic."""
    content = read_json(path)
    if isinstance(content, dict) and "shapes" in content:
        raise refusal(path, "one labelme file, not a data set", "Give its folder")
    if not isinstance(content, dict) or not {"images", "annotations"} & content.keys():
        kind = "a bare list, such as detection results" if isinstance(content, list) else "a JSON"
        raise refusal(path, f"{kind} with no `images`, `annotations` or segments; not COCO")
    content = check_coco(path, content)
    annotations = content["annotations"]
    return content, not annotations or any("segments_info" in entry for entry in annotations)


def check_coco(path: Path, content: Json) -> Json:
    """The content with every key that we read, each an empty list where the file has none."""
    checked = validate(content, _File, path, FIX)
    return {key: checked.get(key) or [] for key in _File.__annotations__}


def is_predicted(content: Json) -> bool:
    return isinstance(content["info"], dict) and content["info"].get("description") == DESCRIPTION


def marks_things(categories: list[Json]) -> bool:
    """CVAT and Datumaro write `isthing: 0` for every class, which says nothing."""
    flags = [category.get("isthing") for category in categories]
    return None not in flags and any(flags)


def marks_kinds(content: Json, options: ReadOptions) -> bool:
    """Whether the file's `isthing` is to be believed.

    Where it is 0 for every class, it is only in a file that treats every class as stuff, with one
    segment in an image, and that is not from a tool that always writes 0.
    """
    if marks_things(content["categories"]) or is_predicted(content):
        return True
    all_zero = all(category.get("isthing") == 0 for category in content["categories"])
    if not all_zero or options.tells_stuff or content["licenses"] == DATUMARO_LICENSES:
        return False
    images = [annotation.get("segments_info") for annotation in content["annotations"]]
    return all(
        isinstance(segments, list)
        and len({str(s.get("category_id")) for s in segments if isinstance(s, dict)})
        == len(segments)
        for segments in images
    )


def read_categories(
    path: Path, content: Json, options: ReadOptions, unmarked: str
) -> tuple[LabelSpace, list[Problem]]:
    """Things and stuff as the file's `isthing` says, or else as the options do.

    `unmarked` is the cause to tell if the file has labels, no `isthing`, and no options for it.
    """
    listed, problems = content["categories"], []
    if not listed:
        raise refusal(path, "lists no categories", "Export the labels again with their classes")
    if repeated := [id for id, uses in Counter(c["id"] for c in listed).items() if uses > 1]:
        problems.append(
            Problem(path, f"category id {name_some(repeated)} is listed twice", "Keep one")
        )
    if negative := [c["id"] for c in listed if c["id"] < 0]:
        problems.append(
            Problem(path, f"category id {name_some(negative)} is negative", "Renumber it")
        )
    names = [str(c.get("name") or c["id"]) for c in listed]
    if marks_kinds(content, options):
        kinds = [bool(c.get("isthing")) for c in listed]
    else:
        kinds = [not options.is_stuff(name) for name in names]
        if content["annotations"] and not options.tells_stuff:
            all_zero = all(c.get("isthing") == 0 for c in listed)
            cause = "every class has `isthing` 0, as CVAT and Datumaro write it"
            problems.append(needs_stuff(path, cause if all_zero else unmarked, names))
    categories = (
        Category.named(c["id"], name, isthing, read_color(c.get("color")))
        for c, name, isthing in zip(listed, names, kinds)
    )
    return LabelSpace(categories), problems


def crowds_are_meant(content: Json, flags: Sequence[bool]) -> bool:
    """Given each thing's `iscrowd`. Some tools set it only to say that the shape is a mask."""
    return content["licenses"] != DATUMARO_LICENSES and not all(flags)


def notes_on(content: Json, crowd_flags: Sequence[bool]) -> tuple[str, ...]:
    """Whose labels these are, and what was made of a surprising share of crowds."""
    notes = [PREDICTED_NOTE] * is_predicted(content)
    if any(crowd_flags) and not crowds_are_meant(content, crowd_flags):
        notes.append('`iscrowd` is taken to mean "stored as a mask", so crowds are read as objects')
    elif sum(crowd_flags) > len(crowd_flags) / 2:
        notes.append("Most objects have `iscrowd` 1, and crowds are neither learned nor scored")
    return tuple(notes)


def image_records(
    path: Path, images: list[Json], options: ReadOptions, decode: Decoder
) -> tuple[dict[str, Record], list[Problem]]:
    """An unlabelled record for each entry of `images`, by its id as text."""
    # Cityscapes' own converter lists pictures under names that they do not have.
    files = [
        image["file_name"].replace("\\", "/").replace("_gtFine_leftImg8bit", "_leftImg8bit")
        for image in images
    ]
    records: dict[str, Record] = {}
    problems = []
    for image, file, picture in zip(images, files, _locate(path, files, options.images)):
        id, size = image["id"], {side: image.get(side) for side in ("height", "width")}
        if str(id) in records:
            problems.append(Problem(path, f"image id {id!r} is listed twice", "Renumber one"))
        records[str(id)] = make_record(picture, without_suffix(file), decode, image_id=id, **size)
    return records, problems


def holds_some(folder: Path, files: list[str]) -> bool:
    return any((folder / file).is_file() for file in files[:: len(files) // 8 + 1])


def read_color(value: Any) -> list[int] | None:
    """Annotation tools write [r, g, b], "#rrggbb" or nothing."""
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        return list(bytes.fromhex(value[1:]))
    is_rgb = isinstance(value, list) and len(value) == 3 and all(c in range(256) for c in value)
    return value if is_rgb else None


def _json_files(folder: Path) -> list[Path]:
    """Those that are named as COCO's are or else, unless this is labelme's folder, look so."""
    listed = files_in(folder, ".json") + files_in(folder / "annotations", ".json")
    named = [file for file in listed if re.search("(?i)panoptic|instances|annotations", file.name)]
    if named := [f for f in named if not (is_prediction_file(f) or mentions(f, '"shapes"'))]:
        # `predict` writes its instances twice. They are one set until either is changed.
        is_twin = len(named) == 2 and filecmp.cmp(named[0], named[1], shallow=False)
        return named[:1] if is_twin and not _names_a_split(named[0]) else named
    if any(mentions(file, '"shapes"') for file in listed):
        return []
    return [f for f in listed if mentions(f, '"annotations"') and not is_prediction_file(f)]


def _word_for(file: Path) -> str:
    """A file that lists only pictures counts as panoptic."""
    is_panoptic = mentions(file, '"segments_info"') or not mentions(file, '"category_id"')
    return "panoptic" if is_panoptic else "instances"


def _names_a_split(file: Path) -> bool:
    return bool(re.search("train|(?<![a-z])(val|test)", file.stem.lower()))


def _locate(path: Path, files: list[str], given: Path | None) -> list[str]:
    """Paths of the pictures. Those that are not found keep the path where they were expected."""
    split = re.sub(r"^(\w*panoptic|instances|image_info)_", "", path.stem).replace("-dev", "")
    here, above = path.parent, path.absolute().parent.parent
    usual = [here / place for place in (f"images/{split}", "images", "JPEGImages", "img", split)]
    if here.absolute().name in ("annotations", "panoptic"):
        usual = [above / split, above / "images" / split, above / "images", *usual, above]
        usual += [above.parent / "images"] if above.name in ("v1.2", "v2.0") else []  # Vistas
    elif here.absolute().name == "gtFine":
        usual.insert(0, above / "leftImg8bit" / split)
    # Label PNGs, which lie in a folder named like the JSON, may have the pictures' names.
    usual = [folder for folder in usual if folder != here / path.stem] + [here]
    for folder in [given] if given else usual:
        if holds_some(folder, files):
            return [os.path.join(folder, file) for file in files]  # noqa: PTH118 (10× faster)
    folder = given or next((f for f in usual if f not in (here, above) and f.is_dir()), usual[0])
    moved = find_pictures([without_suffix(file) for file in files], folder)
    return [str(found or folder / file) for found, file in zip(moved, files)]
