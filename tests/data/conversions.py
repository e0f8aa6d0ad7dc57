"""Writers of the formats that users bring, from decoded labels."""

import base64
import io
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from tests.support import save_ids

DATUMARO_HEADER = {"licenses": [{"name": "", "id": 0, "url": ""}]}


def base64_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()


def outlines(mask, zoom=1):
    """Outer contours, as (n, 2) points; traced at `zoom` times the size to follow pixel edges."""
    large = cv2.resize(
        mask.astype(np.uint8), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST
    )
    contours = cv2.findContours(large, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [(c[:, 0] + 0.5 * (zoom > 1)) / zoom for c in contours if len(c) > 2]


def to_labelme(dataset, truths, folder, as_masks):
    folder.mkdir(parents=True)
    for record, truth in zip(dataset.records, truths):
        picture, shapes = Path(shutil.copy(record["file_name"], folder)), []
        for s in sorted(truth.segments, key=lambda s: -s.area):
            x0, y0, x1, y1 = s.box
            mask, shape = truth.ids == s.id, {"label": s.name, "group_id": s.id}
            if as_masks:
                points = [[x0, y0], [x1 - 1, y1 - 1]]
                shapes.append(
                    shape
                    | {
                        "shape_type": "mask",
                        "points": points,
                        "mask": base64_png(mask[y0:y1, x0:x1]),
                    }
                )
            else:
                shapes += [
                    shape | {"shape_type": "polygon", "points": c.tolist()} for c in outlines(mask)
                ]
        size = {"imageHeight": record["height"], "imageWidth": record["width"]}
        content = {"shapes": shapes, "imagePath": picture.name, "imageData": None, **size}
        picture.with_suffix(".json").write_text(json.dumps(content))
    return folder


def to_coco(dataset, truths, folder, form):
    """`form` is "panoptic", "cvat" (panoptic as CVAT lays it out), "rle" or "polygons"."""
    name = "panoptic_default" if form in ("panoptic", "cvat") else "instances_default"
    pictures = folder / "images" / "default"
    pictures.mkdir(parents=True)
    (folder / "annotations").mkdir()
    isthing = {"panoptic": lambda c: {"isthing": int(c.isthing)}, "cvat": lambda c: {"isthing": 0}}
    categories = [
        {"id": c.id, "name": c.name} | isthing.get(form, lambda c: {})(c)
        for c in dataset.labels.categories
    ]
    content = {"categories": categories, "images": [], "annotations": []}
    for record, truth in zip(dataset.records, truths):
        id, picture = record["image_id"], Path(shutil.copy(record["file_name"], pictures))
        content["images"].append(
            {
                "id": id,
                "file_name": picture.name,
                "height": record["height"],
                "width": record["width"],
            }
        )
        entries = [
            {"id": s.id, "category_id": s.category, "iscrowd": int(s.iscrowd), "area": s.area}
            for s in truth.segments
        ]
        if form in isthing:
            save_ids(folder / "annotations" / name / f"{picture.stem}.png", truth.ids)
            content["annotations"].append(
                {"image_id": id, "file_name": f"{picture.stem}.png", "segments_info": entries}
            )
            continue
        for entry in entries:
            mask = truth.ids == entry["id"]
            code = (
                rle.encode(np.asfortranarray(mask))
                if form == "rle"
                else [c.ravel().tolist() for c in outlines(mask, 4)]
            )
            content["annotations"].append(entry | {"image_id": id, "segmentation": code})
    path = folder / "annotations" / f"{name}.json"
    path.write_text(
        json.dumps(content | (DATUMARO_HEADER if form == "cvat" else {}), default=bytes.decode)
    )
    return path
