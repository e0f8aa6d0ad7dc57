"""COCO instances: one JSON of run-length masks, beside a copy of the pictures."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from pycocotools import mask as rle

from sunet.inference.writers.base import Entries, Labelled, Writer, json_lines
from sunet.io.drafts import DESCRIPTION
from sunet.structures.segments import Segment


class CocoWriter(Writer):
    """A stuff class is one annotation of each picture, and the categories say which is which."""

    folder, listing = "images", "instances.json"
    second_listing = "annotations/instances_default.json"  # Datumaro looks nowhere else.
    opening = f'{{"licenses": [], "info": {{"description": "{DESCRIPTION}"'

    def files(self, item: Labelled) -> dict[str, bytes]:
        name, picture = item.copy
        return {f"images/{name}": picture}

    def remember(self, item: Labelled) -> dict[str, Any]:
        size = item.panoptic.ids.shape
        masks = [_run_lengths(segment, size) for segment in item.panoptic.segments]
        return {"copy": item.copy[0], "masks": masks}

    def list_all(self, entries: Entries) -> Iterator[str]:
        images = {e["name"]: {**e["image"], "file_name": e["copy"]} for e in entries()}
        if not all(isinstance(image["id"], int) for image in images.values()):
            for id, image in enumerate(images.values(), 1):
                image["id"] = id
        shift = int(0 in self.labels.by_id)  # To Datumaro, category 0 means "no label".
        categories = [{**c, "id": c["id"] + shift} for c in self.labels.to_json()]
        annotations = (
            segment
            | {"image_id": image["id"], "category_id": segment["category_id"] + shift}
            | {"segmentation": {"size": [image["height"], image["width"]], "counts": mask}}
            for entry in entries()
            if (image := images.get(entry["name"], {}))  # Others were finished in the meantime.
            for segment, mask in zip(entry["segments"], entry["masks"])
        )
        yield f'{self.opening}, "model": {json.dumps(self.model)}}}, "annotations": '
        yield from json_lines({**a, "id": id} for id, a in enumerate(annotations, 1))
        yield ', "images": '
        yield from json_lines(images.values())
        yield f', "categories": {json.dumps(categories)}}}\n'


def _run_lengths(segment: Segment, size: tuple[int, ...]) -> str:
    """COCO's code, which runs down the columns. It is built from the segment's box alone."""
    edges = np.diff(segment.mask_in_box.T, axis=1, prepend=False, append=False)
    columns, rows = np.nonzero(edges)
    changes = (columns + segment.box[0]) * size[0] + rows + segment.box[1]
    # A run that goes on from the foot of one column to the head of the next is not a change.
    positions, uses = np.unique(changes, return_counts=True)
    counts = np.trim_zeros(np.diff(positions[uses == 1], prepend=0, append=size[0] * size[1]), "b")
    return rle.frPyObjects({"size": list(size), "counts": counts.tolist()}, *size)[
        "counts"
    ].decode()
