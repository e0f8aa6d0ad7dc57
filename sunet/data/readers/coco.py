"""What the COCO formats share: categories, images, and where the pictures lie."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from sunet.data.records import Decoder, ReadOptions, Record, stated_or_real_size
from sunet.errors import InputError, name_some
from sunet.labels import LabelSpace
from sunet.pictures import PICTURE_SUFFIXES, find_files

Json = dict[str, Any]


def read_categories(path: Path, categories: list[Json], options: ReadOptions) -> LabelSpace:
    """Things and stuff as `--stuff` says, or else as the file's `isthing` does."""
    if not categories:
        raise InputError(f"{path}: lists no categories. Export the labels again with their classes")
    if repeated := [id for id, uses in Counter(c["id"] for c in categories).items() if uses > 1]:
        raise InputError(f"{path}: category id {name_some(repeated)} is listed twice. Keep one")
    if negative := [c["id"] for c in categories if int(c["id"]) < 0]:
        raise InputError(f"{path}: category id {name_some(negative)} is negative. Renumber it")
    names = [str(c.get("name", c["id"])) for c in categories]
    marked = all(c.get("isthing") is not None for c in categories)
    # CVAT and Datumaro write `isthing: 0` for every class, which says nothing.
    informative = marked and any(int(c["isthing"]) for c in categories)
    if options.stuff is not None and not (informative and options.stuff_is_hint):
        stuff = options.stuff_among(names, path)
        categories = [{**c, "isthing": name not in stuff} for c, name in zip(categories, names)]
    elif not marked:
        raise InputError(
            f"{path}: the categories have no `isthing`, so things cannot be told from stuff. "
            f'Name the stuff with --stuff NAME,... (--stuff "" for none): {name_some(names, 20)}'
        )
    return LabelSpace.from_json({**c, "color": _color(c.get("color"))} for c in categories)


def image_records(
    path: Path, images: list[Json], options: ReadOptions, decode: Decoder
) -> dict[str, Record]:
    """An unlabelled record for each entry of `images`, by its id as text."""
    files = [image["file_name"].replace("\\", "/") for image in images]
    records: dict[str, Record] = {}
    for image, file, picture in zip(images, files, _locate(path, files, options.images)):
        if str(image["id"]) in records:
            raise InputError(f"{path}: image id {image['id']!r} is listed twice. Renumber one")
        records[str(image["id"])] = {
            "file_name": picture,
            "image_id": image["id"],
            "name": without_suffix(file),
            **stated_or_real_size(image, picture),  # type: ignore[typeddict-item]
            "pan_seg_file_name": None,
            "segments_info": [],
            "decode": decode,
        }
    return records


def without_suffix(file: str) -> str:
    stem, dot, suffix = file.rpartition(".")
    return stem if f"{dot}{suffix.lower()}" in PICTURE_SUFFIXES else file


def _locate(path: Path, files: list[str], folder: Path | None) -> list[str]:
    """Paths of the pictures. Those that are not found keep the path where they were expected."""
    split = re.sub(r"^(panoptic|instances|image_info)_", "", path.stem).replace("-dev", "")
    here, above = path.parent, path.absolute().parent.parent
    usual = [above / split, above / "images" / split, here / split, here / "images" / split]
    usual += [here / "images", here / "JPEGImages", above / "images", here]
    samples = files[:: len(files) // 8 + 1]
    for candidate in [folder] if folder else usual:
        # A folder of label PNGs may have the split's name, and its files the pictures' names.
        if candidate.absolute() != path.absolute().with_suffix("") and any(
            (candidate / file).is_file() for file in samples
        ):
            return [os.path.join(candidate, file) for file in files]  # noqa: PTH118 (10× faster)

    # Pictures were moved or saved in another format: pair them by name, where that is unambiguous.
    folder = folder or next((f for f in usual[:-1] if f.is_dir() and f != here / path.stem), usual[0])
    pictures = find_files(folder) if folder.is_dir() else []
    stems = [without_suffix(file.rpartition("/")[2]) for file in files]
    uses = Counter(picture.stem for picture in pictures) + Counter(stems)
    found = {picture.stem: picture for picture in pictures if uses[picture.stem] == 2}
    found_by_path = {without_suffix(p.relative_to(folder).as_posix()): p for p in pictures}
    return [
        str(found_by_path.get(without_suffix(file)) or found.get(stem) or folder / file)
        for file, stem in zip(files, stems)
    ]


def _color(value: Any) -> list[int] | None:
    """Annotation tools write [r, g, b], "#rrggbb" or nothing."""
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        return list(bytes.fromhex(value[1:]))
    is_rgb = isinstance(value, list) and len(value) == 3 and all(c in range(256) for c in value)
    return value if is_rgb else None
