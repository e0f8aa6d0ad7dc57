"""Writing predictions as a COCO panoptic data set, one image at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from sunet.errors import InputError
from sunet.formats import (
    OPENING,
    ids_to_rgb,
    is_prediction_file,
    replacing,
    segment_to_json,
    write_picture,
)
from sunet.labels import LabelSpace
from sunet.segments import Panoptic


class PanopticWriter:
    """PNGs go into the folder named like the JSON, and annotations straight into the JSON."""

    def __init__(self, file: IO[bytes], png_folder: Path) -> None:
        self.file = file
        self.png_folder = png_folder
        self.images: list[str] = []

    def add(self, panoptic: Panoptic, image_id: int | str, name: str, file_name: str) -> None:
        """Write `name`.png for the picture `file_name`."""
        write_picture(self.png_folder / f"{name}.png", ids_to_rgb(panoptic.ids))
        segments = [segment_to_json(segment) for segment in panoptic.segments]
        annotation = {"image_id": image_id, "file_name": f"{name}.png", "segments_info": segments}
        self.file.write(f"{',' if self.images else ''}\n{json.dumps(annotation)}".encode())
        height, width = panoptic.ids.shape
        image = {"id": image_id, "file_name": file_name, "height": height, "width": width}
        self.images.append(json.dumps(image))


@contextmanager
def panoptic_writer(json_file: Path, labels: LabelSpace) -> Iterator[PanopticWriter]:
    """The JSON appears when the block ends. After Ctrl-C it lists what was done."""
    if json_file.exists() and not is_prediction_file(json_file):
        raise InputError(f"{json_file}: exists and is not our prediction. Write somewhere else")
    interrupted = False
    with replacing(json_file) as file:
        file.write(OPENING)
        writer = PanopticWriter(file, json_file.with_suffix(""))
        try:
            yield writer
        except KeyboardInterrupt:
            interrupted = True
        images, categories = ",\n".join(writer.images), json.dumps(labels.to_json())
        file.write(f'\n], "images": [\n{images}\n], "categories": {categories}}}\n'.encode())
    if interrupted:
        raise KeyboardInterrupt
