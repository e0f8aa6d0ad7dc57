"""COCO panoptic on disk: id maps as PNGs, segments as JSON."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sunet.io.drafts import DESCRIPTION
from sunet.io.pictures import open_image
from sunet.structures.segments import Segment
from sunet.utils.errors import InputError

# How our prediction files begin. Any other JSON at the same path may be someone's labels.
OPENING = f'{{"info": {{"description": "{DESCRIPTION}"'
LONGEST_SIDE = {".jpg": 65_500, ".png": 1_000_000}


def is_prediction_file(path: Path, opening: str = OPENING) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(opening)) == opening.encode()


def prediction_folders(json_file: Path) -> tuple[Path, Path]:
    """Where the label PNGs and the overlays of a prediction file lie."""
    return json_file.with_suffix(""), json_file.with_name("overlays")


def ids_to_rgb(ids: np.ndarray) -> np.ndarray:
    """(H, W) ids -> (H, W, 3) uint8, with id = R + 256·G + 65536·B."""
    octets = np.ascontiguousarray(ids, dtype="<i4").view(np.uint8).reshape(*ids.shape, 4)
    return cv2.cvtColor(octets, cv2.COLOR_RGBA2RGB)


def encode_id_png(ids: np.ndarray) -> bytes:
    """(H, W) ids -> a PNG file's content."""
    octets = np.ascontiguousarray(ids, dtype="<i4").view(np.uint8).reshape(*ids.shape, 4)
    return encode_bgr(cv2.cvtColor(octets, cv2.COLOR_RGBA2BGR), ".png")


def encode_bgr(bgr: np.ndarray, suffix: str) -> bytes:
    """(H, W, 3) uint8 -> the content of a picture file."""
    if max(bgr.shape) > LONGEST_SIDE[suffix]:
        raise InputError(f"a {suffix} file holds at most {LONGEST_SIDE[suffix]:,} pixels in a row")
    return cv2.imencode(suffix, bgr)[1].tobytes()


def rgb_to_ids(rgb: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 -> (H, W) int32."""
    ids = cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA).view("<i4")[..., 0]
    ids &= 0xFFFFFF
    return ids


def read_id_png(path: str | Path) -> np.ndarray:
    """(H, W) int32 ids. PNG optimisers may have turned the colours into a palette."""
    with open_image(path) as image:
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        pixels = np.frombuffer(rgb.tobytes("raw", "RGBX"), dtype="<i4")
        return (pixels & 0xFFFFFF).reshape(image.height, image.width)


def segment_to_json(segment: Segment) -> dict[str, Any]:
    x0, y0, x1, y1 = segment.box
    entry: dict[str, Any] = {
        "id": segment.id,
        "category_id": segment.category,
        "iscrowd": int(segment.iscrowd),
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "area": segment.area,
    }
    return entry if segment.score is None else {**entry, "score": segment.score}
