"""Writing predictions as a COCO panoptic data set, one image at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sunet.io.coco_panoptic import OPENING, ids_to_rgb, is_prediction_file, segment_to_json
from sunet.io.files import read_json, replacing
from sunet.io.pictures import write_picture
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Panoptic
from sunet.utils.errors import InputError


class PanopticWriter:
    """PNGs go into the folder named like the JSON, and annotations straight into the JSON.

    Attributes:
        written: how many images have been added.
    """

    def __init__(self, file: IO[bytes], png_folder: Path) -> None:
        self.written = 0
        self._file = file
        self._png_folder = png_folder
        self._images: dict[str, str] = {}  # JSON text, by image id
        self._pngs: set[str] = set()
        file.write(OPENING)

    def add(self, panoptic: Panoptic, image_id: int | str, name: str, file_name: str) -> None:
        """Write `name`.png for the picture `file_name`."""
        write_picture(self._png_folder / f"{name}.png", ids_to_rgb(panoptic.ids))
        segments = [segment_to_json(segment) for segment in panoptic.segments]
        height, width = panoptic.ids.shape
        self._list(
            {"id": image_id, "file_name": file_name, "height": height, "width": width},
            {"image_id": image_id, "file_name": f"{name}.png", "segments_info": segments},
        )
        self.written += 1

    def finish(self, earlier: dict[str, Any], labels: LabelSpace) -> None:
        """Keep those of an earlier file's images that were not predicted again."""
        for image, annotation in zip(earlier.get("images", ()), earlier.get("annotations", ())):
            if str(image["id"]) not in self._images and annotation["file_name"] not in self._pngs:
                self._list(image, annotation)
        images, categories = ",\n".join(self._images.values()), json.dumps(labels.to_json())
        self._file.write(f'\n], "images": [\n{images}\n], "categories": {categories}}}\n'.encode())

    def _list(self, image: dict[str, Any], annotation: dict[str, Any]) -> None:
        self._file.write(f"{',' if self._images else ''}\n{json.dumps(annotation)}".encode())
        self._images[str(image["id"])] = json.dumps(image)
        self._pngs.add(annotation["file_name"])


@contextmanager
def panoptic_writer(json_file: Path, labels: LabelSpace) -> Iterator[PanopticWriter]:
    """Adds to an earlier prediction. However the block ends, the JSON lists what was done."""
    if json_file.exists() and not is_prediction_file(json_file):
        raise InputError(f"{json_file}: exists and is not our prediction. Write somewhere else")
    earlier = read_json(json_file) if json_file.exists() else {}
    if earlier.get("images") and earlier["categories"] != labels.to_json():
        raise InputError(f"{json_file}: holds a prediction in other classes. Write somewhere else")
    stop = None
    with replacing(json_file) as file:
        writer = PanopticWriter(file, json_file.with_suffix(""))
        try:
            yield writer
        except BaseException as error:
            stop = error
        writer.finish(earlier, labels)
    if stop:
        raise stop
