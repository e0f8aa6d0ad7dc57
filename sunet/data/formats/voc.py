"""Pascal VOC's masks, which CVAT's "Segmentation mask" export and labelme2voc also write."""

from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np

from sunet.data.formats.base import SPLIT_NAMES, Format
from sunet.data.formats.class_masks import (
    VOID_VALUE,
    classify,
    count_strays,
    decode_classes,
    find_label_map,
    unnamed_classes,
)
from sunet.data.formats.label_maps import Entry, MaskClasses, read_label_map
from sunet.data.formats.masks import mask_records, read_mask
from sunet.data.formats.pairing import label_files_in, pair_files
from sunet.data.formats.parsing import files_in, read_lines
from sunet.data.records import Dataset, ReadOptions, Record, check_same_size, panoptic_from_codes
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import VOID, Meaning, Panoptic

OFFICIAL_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


class PascalVoc(Format):
    name = "voc"
    expects = "JPEGImages/, SegmentationClass/ and perhaps SegmentationObject/"

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return (path / "SegmentationClass").is_dir()

    def splits(self, path: Path, options: ReadOptions) -> dict[str, Path]:
        return dict.fromkeys(_split_lists(path) or ["train"], path)

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        masks = label_files_in(path / "SegmentationClass", {".png"})
        if split := _split_lists(path).get(options.split):
            masks = {name: masks[name] for _, name in read_lines(split) if name in masks}
        # The official folder also holds the pictures of other tasks.
        pictures, whole = options.images or path / "JPEGImages", not (split or options.images)
        pairs = pair_files(masks, pictures, with_unlabelled=whole)
        label_map, is_official = find_label_map(path), path.absolute().name.startswith("VOC20")
        if label_map:
            entries = read_label_map(label_map)
        elif is_official:
            entries = [Entry(*entry) for entry in enumerate(OFFICIAL_CLASSES.split())]
        else:
            entries = unnamed_classes(path, pairs, options)
            entries = [e._replace(name="background") if e.value == 0 else e for e in entries]
        has_objects = (path / "SegmentationObject").is_dir()
        classes = MaskClasses(entries, options.is_stuff if has_objects else lambda _: True, options)
        records = mask_records(pairs, _decode_objects if has_objects else decode_classes)
        for record in records:
            record["segments_info"] = classes
        listed = bool(label_map) or is_official
        return Dataset(str(path), self.name, classes.labels, records, lists_classes=listed)

    def count_oddities(self, record: Record, labels: LabelSpace, truth: Panoptic) -> Counter[str]:
        return count_strays(record)


def _split_lists(folder: Path) -> dict[str, Path]:
    """The files that list the training and the validation images, if there are both."""
    files = files_in(folder / "ImageSets" / "Segmentation", ".txt")
    found = {SPLIT_NAMES[f.stem.lower()]: f for f in files if f.stem.lower() in SPLIT_NAMES}
    return found if len(found) == 2 else {}


def _decode_objects(record: Record, labels: LabelSpace) -> Panoptic:
    """An object is the pixels of one class and one value in SegmentationObject/."""
    class_file, classes = Path(str(record["pan_seg_file_name"])), record["segments_info"]
    root = next(folder for folder in class_file.parents if folder.name == "SegmentationClass")
    object_file = root.with_name("SegmentationObject") / class_file.relative_to(root)
    mask, objects = read_mask(class_file), read_mask(object_file)
    check_same_size(
        {**record, "file_name": str(object_file)}, mask.values.shape, objects.values.shape
    )
    (found, _), ids = classify(mask, classes), count()

    def segment(code: int) -> tuple[int, Meaning] | int:
        value, number = found[code >> 32], code & 0xFFFFFFFF
        if number == VOID_VALUE and objects.palette:
            return VOID
        return classes.segment(record, labels, value, next(ids) if number else None)

    return panoptic_from_codes(mask.values.astype(np.int64) << 32 | objects.values, segment)
