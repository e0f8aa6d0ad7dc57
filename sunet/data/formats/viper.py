"""VIPER (Playing for Benchmarks) as downloaded: a class PNG and an instance PNG for each frame."""

from pathlib import Path

import numpy as np

from sunet.data.formats.base import Format
from sunet.data.formats.pairing import label_files_in, pair_files
from sunet.data.records import (
    Dataset,
    ReadOptions,
    Record,
    check_same_size,
    make_record,
    panoptic_from_codes,
)
from sunet.io.coco_panoptic import read_id_png
from sunet.io.pictures import open_image
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Meaning, Panoptic
from sunet.structures.standard_labels import VIPER
from sunet.utils.errors import InputError


class Viper(Format):
    name = "viper"
    expects = "img/, cls/ and inst/"

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return _is_labelled(path) or any(path.glob("img/[0-9][0-9][0-9]/[0-9][0-9][0-9]_[0-9]*"))

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        label_files = label_files_in(path / "cls", {".png"}) if _is_labelled(path) else {}
        # The pictures of all frames may have been downloaded, with labels for every tenth.
        pairs = pair_files(label_files, options.images or path / "img", with_unlabelled=False)
        records = [make_record(p.picture, p.picture.stem, _decode, p.label_file) for p in pairs]
        return Dataset(str(path), self.name, VIPER, records, kind="viper")


def _is_labelled(folder: Path) -> bool:
    return (folder / "cls").is_dir() and (folder / "inst").is_dir()


def _decode(record: Record, labels: LabelSpace) -> Panoptic:
    """cls: the palette index is the class. inst: R is the class or 0, 256·G + B the instance."""
    class_file = Path(str(record["pan_seg_file_name"]))
    split = next(folder for folder in class_file.parents if folder.name == "cls").parent
    instance_file = split / "inst" / class_file.relative_to(split / "cls")
    with open_image(class_file) as image:
        if image.mode not in ("P", "L"):
            raise InputError(f"expected a palette PNG, not {image.mode}. Restore the original")
        classes = np.asarray(image).astype(np.int32)
    # Read as R + 256·G + 65536·B, so with the bytes reversed it is class·65536 + instance.
    instances = read_id_png(instance_file).byteswap().view(np.uint32) >> 8
    check_same_size({**record, "file_name": str(instance_file)}, classes.shape, instances.shape)

    def segment(code: int) -> tuple[int, Meaning] | int:
        category = labels.by_id.get(code >> 16 or code)
        if category is None:
            return record["unlabelled"]
        if category.isthing and code >> 16:
            return code, Meaning(category)
        return category.id, Meaning(category, iscrowd=category.isthing)

    return panoptic_from_codes(np.where(instances >> 16, instances, classes), segment)
