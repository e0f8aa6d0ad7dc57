"""Instance masks, as StarDist and Cellpose take them: each value is one object, and 0 is none."""

from functools import partial
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from sunet.data.formats.masks import MaskFolderFormat, mask_records, read_mask, sample_values
from sunet.data.records import Dataset, ReadOptions, Record, panoptic_from_codes
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.segments import VOID, Meaning, Panoptic

OBJECT = Category.named(1, "object", isthing=True)


class InstanceMasks(MaskFolderFormat):
    name = "instance_masks"
    expects = "images/ and masks/, in which each value is one object"

    def detect(self, path: Path, options: ReadOptions) -> bool:
        """The folders look like those of class masks, so the user or the model must tell."""
        trained_on_such = options.known is not None and options.known == LabelSpace([OBJECT])
        if options.format != self.name and not trained_on_such:
            return False
        return self.has_masks(path, options) or any(path.glob("*_masks.*"))

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        pairs = self.pairs(path, options)
        # The masks do not name their class, so it is the model's if that has but one.
        things = options.known.things if options.known else ()
        labels = LabelSpace(things if len(things) == 1 else [OBJECT], background=True)
        is_binary = len(set().union(*sample_values(pairs, 50)) - {0}) == 1
        notes = ("The masks have one value, so each connected region is an object",) * is_binary
        records = mask_records(pairs, partial(_decode, is_binary))
        return Dataset(str(path), self.name, labels, records, notes=notes, lists_classes=False)


def _decode(is_binary: bool, record: Record, labels: LabelSpace) -> Panoptic:
    """Negative values are void, as in StarDist."""
    values = read_mask(str(record["pan_seg_file_name"])).values
    if is_binary and not (values[values != 0] != values.max()).any():
        values = cv2.connectedComponents((values > 0).astype(np.uint8))[1]
    ids = count(1)

    def segment(value: int) -> tuple[int, Meaning] | int:
        if value <= 0:
            return VOID if value else record["unlabelled"]
        return next(ids), Meaning(labels.things[0])

    return panoptic_from_codes(values, segment)
