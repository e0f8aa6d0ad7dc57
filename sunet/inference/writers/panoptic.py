"""COCO panoptic: a PNG of segment ids for each picture, and one JSON."""

import json
from collections.abc import Iterator

from sunet.inference.writers.base import Entries, Labelled, Writer, json_lines
from sunet.io.coco_panoptic import OPENING


class PanopticWriter(Writer):
    folder, listing, opening = "panoptic", "panoptic.json", OPENING

    def files(self, item: Labelled) -> dict[str, bytes]:
        return {f"panoptic/{item.name}.png": item.id_png}

    def list_all(self, entries: Entries) -> Iterator[str]:
        images = []

        def annotations() -> Iterator[dict]:
            for entry in entries():
                images.append(image := entry["image"])
                png, segments = f"{entry['name']}.png", entry["segments"]
                yield {"image_id": image["id"], "file_name": png, "segments_info": segments}

        yield f'{OPENING}, "model": {json.dumps(self.model)}}}, "annotations": '
        yield from json_lines(annotations())
        yield ', "images": '
        yield from json_lines(images)
        yield f', "categories": {json.dumps(self.labels.to_json())}}}\n'
