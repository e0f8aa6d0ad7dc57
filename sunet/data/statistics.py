"""What a data set contains."""

from tqdm import tqdm

from sunet.data.readers.coco_panoptic import listed_segments
from sunet.data.records import Dataset, Record, read_truth
from sunet.system import map_in_threads


def objects_per_image(dataset: Dataset) -> list[list[int]]:
    """The category ids of each image's things, crowds aside. Reads pixels only if it must."""

    def from_json(record: Record) -> list[int]:
        meanings = listed_segments(record, dataset.labels)[0].values()
        return [m.category.id for m in meanings if m.category.isthing and not m.iscrowd]

    def from_pixels(record: Record) -> list[int]:
        segments = read_truth(record, dataset.labels).segments
        return [s.category for s in segments if s.isthing and not s.iscrowd]

    if dataset.layout == "coco_panoptic":
        return [from_json(record) for record in dataset.records]
    objects = map_in_threads(from_pixels, dataset.records)
    return list(tqdm(objects, "Reading labels", len(dataset.records), leave=False, disable=None))
