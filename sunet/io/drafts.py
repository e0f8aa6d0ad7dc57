"""The marks by which a model's own output is told from labels that a person has been over."""

import hashlib
import json
from typing import Any

DESCRIPTION = "Predicted by sunet"
UNCHECKED = "model-labelled"  # labelme shows this flag as a tick box.


def as_draft(content: dict[str, Any]) -> dict[str, Any]:
    """The content of a labelme file, marked as a model's own."""
    return {**content, "flags": {UNCHECKED: True}, "sunet_draft": _digest(content["shapes"])}


def is_draft(content: dict[str, Any]) -> bool:
    """Whether a labelme file is still the model's own: no shape has changed, nor has its flag."""
    try:
        return content["flags"][UNCHECKED] and content["sunet_draft"] == _digest(content["shapes"])
    except (KeyError, TypeError, ValueError):  # The file is not as we wrote it.
        return False


def _digest(shapes: list[dict[str, Any]]) -> str:
    """Of what the shapes mean. Saving in labelme adds keys, and turns integers into floats."""
    meanings = [
        [shape["label"], shape["group_id"], [[float(x), float(y)] for x, y in shape["points"]]]
        for shape in shapes
    ]
    return hashlib.sha256(json.dumps(meanings).encode()).hexdigest()[:16]
