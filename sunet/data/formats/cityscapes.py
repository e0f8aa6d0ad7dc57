"""Cityscapes as downloaded, and KITTI, which uses its classes."""

from pathlib import Path

import numpy as np
from cityscapesscripts.helpers.labels import labels as official_labels

from sunet.data.records import Dataset, Decoder, ReadOptions, Record, make_record
from sunet.io.pictures import find_files, open_image
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Meaning, Panoptic
from sunet.structures.standard_labels import CITYSCAPES
from sunet.utils.errors import InputError

LAST_LABEL = max(label.id for label in official_labels)


def read_cityscapes(path: Path, options: ReadOptions) -> Dataset | None:
    """`path` is the folder with leftImg8bit/ and gtFine/, or a split's folder in either."""
    if path.parent.name in ("leftImg8bit", "gtFine") and path.is_dir():
        root, split = path.parent.parent, path.name
    elif (path / "leftImg8bit").is_dir() or (path / "gtFine").is_dir():
        root, split = path, options.split
    else:
        return None
    # The test split's label files mark only the ego vehicle and the image border.
    label_folder = root / "gtFine" / split if split != "test" else None
    suffixes = "_leftImg8bit", "_gtFine_instanceIds"
    pictures = options.images or root / "leftImg8bit" / split
    records = _pair(pictures, label_folder, suffixes, _decode_cityscapes, options)
    return Dataset(str(path), "cityscapes", CITYSCAPES, records, kind="cityscapes")


def read_kitti(path: Path, options: ReadOptions) -> Dataset | None:
    """`path` holds image_2/ and, if labelled, instance/; or it holds such a folder per split."""
    for folder in (path, path / options.split, path / "training"):
        if (
            (folder / "image_2").is_dir()
            or any(folder.glob("instance/*_10.png"))
            or (options.images and (folder / "instance").is_dir())
        ):
            pictures = options.images or folder / "image_2"
            records = _pair(pictures, folder / "instance", ("", ""), _decode_kitti, options)
            return Dataset(str(path), "kitti", CITYSCAPES, records, kind="kitti")
    return None


def _pair(
    pictures: Path,
    labels: Path | None,
    suffixes: tuple[str, str],
    decode: Decoder,
    options: ReadOptions,
) -> list[Record]:
    """Records by frame, which is a file's name less its suffix. Either file may be missing."""
    picture_suffix, label_suffix = suffixes
    picture_of = {
        file.stem.removesuffix(picture_suffix): file
        for file in (find_files(pictures) if pictures.is_dir() else ())
    }
    label_of = {
        file.stem.removesuffix(label_suffix): file
        for file in (find_files(labels, frozenset({".png"})) if labels and labels.is_dir() else ())
        if file.stem.endswith(label_suffix)
    }
    # A folder that the user names may hold the pictures of other splits too.
    frames = label_of.keys() if label_of and options.images else label_of.keys() | picture_of.keys()
    records = []
    for frame in sorted(frames):
        picture = picture_of.get(frame, pictures / f"{frame}{picture_suffix}.png")
        expected = labels / f"{frame}{label_suffix}.png" if labels and label_of else None
        label_file = label_of.get(frame, expected)
        records.append(make_record(picture, picture.stem, decode, label_file, image_id=frame))
    return records


def read_codes(record: Record) -> np.ndarray:
    """(H, W) values of a record's 16-bit label PNG."""
    with open_image(str(record["pan_seg_file_name"])) as image:
        if image.mode not in ("I", "I;16", "L"):
            raise InputError(f"expected a 16-bit grey PNG, not {image.mode}. Restore the original")
        return np.asarray(image)


def _decode_cityscapes(record: Record, labels: LabelSpace) -> Panoptic:
    """A value is label × 1000 + instance, or the bare label for stuff and crowds."""
    return Panoptic.from_codes(
        read_codes(record), lambda v: _segment(*((v // 1000, v % 1000) if v >= 1000 else (v, None)))
    )


def _decode_kitti(record: Record, labels: LabelSpace) -> Panoptic:
    """A value is label × 256 + instance, with instance 0 for crowds."""
    codes = read_codes(record)
    if codes.dtype == np.uint8:
        raise InputError("has 8 bits where KITTI's instance labels have 16. Restore the original")
    return Panoptic.from_codes(codes, lambda v: _segment(v // 256, v % 256 or None))


def _segment(label: int, instance: int | None) -> tuple[int, Meaning] | None:
    """Ids as in Cityscapes' own panoptic files. Instance numbers on stuff are dropped."""
    category = CITYSCAPES.by_id.get(label)
    if category is None:
        if label > LAST_LABEL and label != 65:  # the licence plate, -1, wraps round to 65,535
            raise InputError(f"{label} is no Cityscapes label. Restore the original file")
        return None
    if category.isthing and instance is not None:
        return label * 1000 + instance, Meaning(category)
    return label, Meaning(category, iscrowd=category.isthing)
