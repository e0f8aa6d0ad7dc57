"""labelme: a JSON of polygons beside a copy of each picture, to be corrected and trained on."""

import json
from pathlib import PurePosixPath

import numpy as np

from sunet.inference.writers.base import Labelled, Writer
from sunet.io.drafts import as_draft
from sunet.structures.outlines import trace_polygons


class LabelmeWriter(Writer):
    """Stuff comes first and runs on under the things in it, as a person would draw it."""

    folder, editable = "labelme", True

    def files(self, item: Labelled) -> dict[str, bytes]:
        segments = item.panoptic.segments
        things = item.panoptic.paint({s.id: s.isthing for s in segments}, False, np.bool_)
        shapes = [
            {
                "label": self.labels.unique_name(self.labels.by_id[segment.category]),
                "points": (polygon + segment.box[:2]).tolist(),
                "group_id": segment.id,
                "description": "" if segment.score is None else f"score {segment.score:.2f}",
                "shape_type": "polygon",
                "flags": {"stuff": not segment.isthing},
                "mask": None,
            }
            for segment in sorted(segments, key=lambda s: (s.isthing, -s.area))
            for polygon in trace_polygons(
                segment.mask_in_box,
                simplify=True,
                hidden=None if segment.isthing else things[segment.window],
            )
        ]
        picture_name, picture = item.copy
        content = {
            "version": "5.5.0",
            "shapes": shapes,
            "imagePath": PurePosixPath(picture_name).name,
            "imageData": None,
            "imageHeight": things.shape[0],
            "imageWidth": things.shape[1],
            "confidence": item.panoptic.confidence,
        }
        return {
            f"labelme/{picture_name}": picture,
            f"labelme/{item.name}.json": json.dumps(as_draft(content)).encode(),
        }
