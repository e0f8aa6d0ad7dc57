"""What the COCO formats share: categories, images, and where the pictures lie."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from sunet.data.records import Decoder, ReadOptions, Record, make_record
from sunet.io.pictures import PICTURE_SUFFIXES, find_files
from sunet.structures.labels import LabelSpace, name_key
from sunet.utils.errors import InputError, name_some

Json = dict[str, Any]


def marks_things(categories: list[Json]) -> bool:
    """CVAT and Datumaro write `isthing: 0` for every class, which says nothing."""
    flags = [category.get("isthing") for category in categories]
    return None not in flags and any(map(int, flags))  # type: ignore[arg-type]


def read_categories(
    path: Path, categories: list[Json], options: ReadOptions, problems: list[str]
) -> LabelSpace:
    """Things and stuff as the file's `isthing` says, or else as the options do."""
    if not categories:
        raise InputError(f"{path}: lists no categories. Export the labels again with their classes")
    if repeated := [id for id, uses in Counter(c["id"] for c in categories).items() if uses > 1]:
        problems.append(f"{path}: category id {name_some(repeated)} is listed twice. Keep one")
    if negative := [c["id"] for c in categories if int(c["id"]) < 0]:
        problems.append(f"{path}: category id {name_some(negative)} is negative. Renumber it")
    if not marks_things(categories):
        names, stuff = [str(c.get("name") or c["id"]) for c in categories], options.stuff_keys()
        if stuff is None and any(c.get("isthing") is None for c in categories):
            problems.append(needs_stuff(path, "the categories have no `isthing`", names))
            stuff = set()
        if stuff is not None:
            categories = [
                {**c, "isthing": name_key(n) not in stuff} for c, n in zip(categories, names)
            ]
    return LabelSpace.from_json({**c, "color": _color(c.get("color"))} for c in categories)


def needs_stuff(source: object, cause: str, names: list[str]) -> str:
    return (
        f"{source}: {cause}, so things cannot be told from stuff. Name the stuff classes with "
        f'--stuff NAME,... (--stuff "" for none). The classes are {name_some(names, 30)}'
    )


def image_records(
    path: Path, images: list[Json], options: ReadOptions, decode: Decoder, problems: list[str]
) -> dict[str, Record]:
    """An unlabelled record for each entry of `images`, by its id as text."""
    files = [image["file_name"].replace("\\", "/") for image in images]
    records: dict[str, Record] = {}
    for image, file, picture in zip(images, files, _locate(path, files, options.images)):
        id, size = image["id"], {side: image.get(side) for side in ("height", "width")}
        if str(id) in records:
            problems.append(f"{path}: image id {id!r} is listed twice. Renumber one")
        records[str(id)] = make_record(picture, without_suffix(file), decode, image_id=id, **size)
    return records


def without_suffix(file: str) -> str:
    stem, dot, suffix = file.rpartition(".")
    return stem if f"{dot}{suffix.lower()}" in PICTURE_SUFFIXES else file


def pair_by_name(files: list[str], folder: Path) -> list[str | None]:
    """Find pictures that were moved or saved in another format, where that is unambiguous."""
    pictures = find_files(folder) if folder.is_dir() else []
    stored = [
        _composed(picture.relative_to(folder).with_suffix("").as_posix()) for picture in pictures
    ]
    wanted = [_composed(without_suffix(file)) for file in files]
    found: list[str | None] = [None] * len(files)
    for key in (lambda name: name, lambda name: name.rpartition("/")[2]):
        uses = Counter(map(key, stored)) + Counter(map(key, wanted))
        unique = {key(name): str(p) for name, p in zip(stored, pictures) if uses[key(name)] == 2}
        found = [known or unique.get(key(name)) for known, name in zip(found, wanted)]
    return found


def _locate(path: Path, files: list[str], given: Path | None) -> list[str]:
    """Paths of the pictures. Those that are not found keep the path where they were expected."""
    split = re.sub(r"^(panoptic|instances|image_info)_", "", path.stem).replace("-dev", "")
    here, above = path.parent, path.absolute().parent.parent
    usual = [
        here / "images" / split,
        here / "images",
        here / "JPEGImages",
        here / "img",
        here / split,
    ]
    if here.absolute().name in ("annotations", "panoptic"):
        usual = [above / split, above / "images" / split, above / "images", *usual, above]
        usual += [above.parent / "images"] if above.name == "v1.2" else []  # Vistas 2.0's download
    # Label PNGs, which lie in a folder named like the JSON, may have the pictures' names.
    usual = [folder for folder in usual if folder != here / path.stem] + [here]
    samples = files[:: len(files) // 8 + 1]
    for folder in [given] if given else usual:
        if any((folder / file).is_file() for file in samples):
            return [os.path.join(folder, file) for file in files]  # noqa: PTH118 (10× faster)
    folder = given or next((f for f in usual if f not in (here, above) and f.is_dir()), usual[0])
    return [found or str(folder / file) for found, file in zip(pair_by_name(files, folder), files)]


def _composed(name: str) -> str:
    """One form of accented letters, which macOS stores differently from other systems."""
    return unicodedata.normalize("NFC", name)


def _color(value: Any) -> list[int] | None:
    """Annotation tools write [r, g, b], "#rrggbb" or nothing."""
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        return list(bytes.fromhex(value[1:]))
    is_rgb = isinstance(value, list) and len(value) == 3 and all(c in range(256) for c in value)
    return value if is_rgb else None
