"""What the mask formats share: reading a mask, and finding the masks of a folder's pictures."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sunet.data.formats.base import Format, split_folders
from sunet.data.formats.pairing import Pair, name_in, pair_files
from sunet.data.records import Decoder, ReadOptions, Record, make_record
from sunet.io import tiff
from sunet.io.coco_panoptic import rgb_to_ids
from sunet.io.pictures import find_files, open_image, read_header
from sunet.structures.colors import Color
from sunet.structures.runs import Runs
from sunet.utils.errors import InputError
from sunet.utils.problems import refusal

PICTURE_FOLDERS = ("images", "image", "imgs", "img")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
# What a mask's name may have after its picture's. Cellpose keeps such masks beside the pictures.
MASK_ENDING = re.compile(r"(_cp)?[_-](masks?|labels?|seg|gt)$", re.IGNORECASE)


class Mask(NamedTuple):
    """A picture whose values stand for classes or objects.

    Attributes:
        values: (H, W) integers. Colours are packed as R + 256·G + 65536·B.
        palette: the colour of each value, if the file has a palette.
    """

    values: np.ndarray
    is_rgb: bool = False
    palette: list[Color] | None = None

    def color(self, value: int) -> Color | None:
        """How a value looks."""
        if self.is_rgb:
            return value & 255, value >> 8 & 255, value >> 16
        if self.palette:
            return self.palette[value] if value < len(self.palette) else None
        return (value, value, value) if 0 <= value <= 255 else None

    def number(self, value: int) -> int | None:
        """A value as a number. Of colours, only greys are one."""
        if not self.is_rgb:
            return value
        return value & 255 if value % 0x010101 == 0 else None


def read_mask(path: str | Path) -> Mask:
    if tiff.is_tiff(path) and read_header(path).pages > 1:
        raise refusal(path, "is a stack of masks", "Save each page, and its picture, as a file")
    if tiff.is_tiff(path) and (picture := tiff.list_pictures(path)[0]).is_plain:
        bands = tiff.read_bands(path, picture)
        if bands.shape[2] == 1:
            values = np.nan_to_num(bands[:, :, 0], nan=255)
            if values.dtype.kind == "f" and (values % 1).any():
                raise refusal(path, "holds fractions, not labels", "Save it with whole numbers")
            return Mask(values.astype(np.int64) if values.dtype.kind == "f" else values)
    with open_image(path) as image:
        if image.format == "JPEG":
            raise refusal(path, "is a JPEG, which blurs its values", "Export the masks as PNG")
        if image.mode == "P":
            colors = image.getpalette() or []
            return Mask(
                np.asarray(image), palette=list(zip(colors[::3], colors[1::3], colors[2::3]))
            )
        if image.mode.startswith(("I", "L", "1")):
            return Mask(np.asarray(image if image.mode[0] == "I" else image.convert("L")))
        return Mask(rgb_to_ids(np.asarray(image.convert("RGB"))), is_rgb=True)


def sample_masks(pairs: list[Pair], most: int) -> Iterator[Mask]:
    """Evenly spaced masks. Damaged ones are passed over here, and reported by the checks."""
    files = [pair.label_file for pair in pairs if pair.label_file]
    for file in files[:: len(files) // most + 1]:
        with suppress(InputError):
            yield read_mask(file)


def sample_values(pairs: list[Pair], most: int) -> list[set[int]]:
    """The distinct values of each of `sample_masks`."""
    return [set(Runs(mask.values).ids.tolist()) for mask in sample_masks(pairs, most)]


def mask_records(pairs: list[Pair], decode: Decoder) -> list[Record]:
    """Each record has its mask's size, which shows whether the picture's EXIF tag applies."""
    records = [make_record(picture, name, decode, mask) for name, picture, mask in pairs]
    for record in records:
        if mask := record["pan_seg_file_name"]:
            with suppress(InputError):  # the checks report it
                record["height"], record["width"] = read_header(mask).stored_size
    return records


class MaskFolderFormat(Format):
    """images/ and masks/, each perhaps with a subfolder for each split."""

    def splits(self, path: Path, options: ReadOptions) -> dict[str, Path]:
        return dict.fromkeys(_splits(path) or ["train"], path)

    def has_masks(self, path: Path, options: ReadOptions) -> bool:
        masks = _subfolder(path, MASK_FOLDERS)
        has_pictures = options.images or _subfolder(path, PICTURE_FOLDERS)
        return bool(masks and has_pictures and find_files(masks))

    def pairs(self, path: Path, options: ReadOptions) -> list[Pair]:
        pictures = options.images or _subfolder(path, PICTURE_FOLDERS) or path
        masks = _subfolder(path, MASK_FOLDERS) or path
        if split := _splits(path).get(options.split):
            masks, pictures = split, split_folders(pictures).get(options.split, pictures)
        files = {name_in(masks, file): file for file in find_files(masks)}
        if masks == path:
            files = {name: file for name, file in files.items() if MASK_ENDING.search(name)}
        stems = {picture.stem for picture in find_files(pictures)} if masks != path else set()
        files = {
            name if file.stem in stems else MASK_ENDING.sub("", name): file
            for name, file in files.items()
        }
        return pair_files(
            files, pictures, ending="_img" * (masks == path), with_unlabelled=not options.images
        )


def _subfolder(folder: Path, names: tuple[str, ...]) -> Path | None:
    spellings = (folder / spelling for name in names for spelling in (name, name.capitalize()))
    return next(filter(Path.is_dir, spellings), None)


def _splits(path: Path) -> dict[str, Path]:
    masks = _subfolder(path, MASK_FOLDERS)
    found = split_folders(masks) if masks else {}
    return found if len(found) == 2 else {}
