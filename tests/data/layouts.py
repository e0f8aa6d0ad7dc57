"""Small label files, written by hand. Every picture is 64×48."""

import json

import numpy as np
from PIL import Image

from tests.support import save_picture


def put(path, content):
    """Write text, JSON, a PIL image or an array."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = Image.fromarray(content)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def areas(panoptic):
    return sorted((segment.name, segment.area) for segment in panoptic.segments)


def rectangle(x0, y0, x1, y1):
    return [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]


# A car in two pieces and another whole, listed before the road that they stand on.
LAYOUT = [
    ("car", 1, (4, 24, 12, 32)),
    ("car", 1, (16, 24, 24, 32)),
    ("car", 2, (40, 24, 50, 34)),
    ("road", 3, (0, 20, 30, 48)),
    ("road", 4, (34, 20, 64, 48)),
]


def write_labelme(folder, shapes=None, name="a", **fields):
    save_picture(folder / f"{name}.jpg")
    shapes = shapes or [
        {"label": label, "group_id": group, "points": rectangle(x0, y0, x1 - 1, y1 - 1)}
        for label, group, (x0, y0, x1, y1) in LAYOUT
    ]
    content = {
        "shapes": shapes,
        "imagePath": f"{name}.jpg",
        "imageHeight": 48,
        "imageWidth": 64,
        **fields,
    }
    (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_instances(folder, annotations=None, **fields):
    save_picture(folder / "a.jpg")
    groups = {
        (label, g): [np.ravel(rectangle(*box)).tolist() for _, own, box in LAYOUT if own == g]
        for label, g, _ in LAYOUT
    }
    annotations = annotations or [
        {"category_id": 1 + (label == "road"), "segmentation": s}
        for (label, _), s in groups.items()
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": "road"}],
        "annotations": [{"id": id, "image_id": 1, **a} for id, a in enumerate(annotations)],
    }
    (folder / "labels.json").write_text(json.dumps(content | fields))
    return folder / "labels.json"
