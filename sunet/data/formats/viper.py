"""VIPER (Playing for Benchmarks) as downloaded: a class PNG and an instance PNG for each frame."""

from pathlib import Path

import numpy as np

from sunet.data.records import Dataset, ReadOptions, Record, check_same_size, make_record
from sunet.io.coco_panoptic import read_id_png
from sunet.io.pictures import find_files, open_image
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Meaning, Panoptic
from sunet.structures.standard_labels import VIPER
from sunet.utils.errors import InputError


def read_viper(path: Path, options: ReadOptions) -> Dataset | None:
    """`path` holds img/, cls/ and inst/, or such a folder per split."""
    for folder in (path, path / options.split):
        labelled = (folder / "cls").is_dir() and (folder / "inst").is_dir()
        if labelled or any(folder.glob("img/[0-9][0-9][0-9]/[0-9][0-9][0-9]_[0-9]*")):
            pictures = options.images or folder / "img"
            found = {p.stem: p for p in (find_files(pictures) if pictures.is_dir() else ())}
            # The pictures of all frames may have been downloaded, with labels for every tenth.
            label_of = {p.stem: p for p in find_files(folder / "cls")} if labelled else {}
            records = [
                make_record(
                    found.get(frame, pictures / f"{frame}.jpg"), frame, _decode, label_of.get(frame)
                )
                for frame in label_of or found
            ]
            return Dataset(str(path), "viper", VIPER, records, kind="viper")
    return None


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

    def segment(code: int) -> tuple[int, Meaning] | None:
        category = labels.by_id.get(code >> 16 or code)
        if category is None:
            return None
        if category.isthing and code >> 16:
            return code, Meaning(category)
        return category.id, Meaning(category, iscrowd=category.isthing)

    return Panoptic.from_codes(np.where(instances >> 16, instances, classes), segment)
