"""The report's pictures of one image: its truth, its prediction, and where the two differ."""

import base64

import cv2
import numpy as np

from sunet.data.records import Record, read_record_picture, read_truth
from sunet.evaluation.pq import Outcome
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import BACKGROUND, VOID, Panoptic
from sunet.utils.errors import InputError
from sunet.visualization.overlay import draw_overlay

SIDE_LIMITS = 640, 1280  # the longer side of a panel, in pixels
ERROR_COLORS = {  # Later ones are drawn over earlier ones.
    "lost part of a match": (255, 200, 0),
    "spill of a match": (0, 210, 170),
    "missed segment": (230, 40, 40),
    "false positive": (40, 110, 255),
    "missed and false": (200, 60, 220),
    "not scored": (0, 0, 0),
}


def shrink_for_panel(panoptic: Panoptic, labels: LabelSpace) -> Panoptic:
    """No larger than a panel shows it, so that it can be kept in memory."""
    shape = panoptic.ids.shape
    return panoptic.resized(_panel_size(shape), labels) if max(shape) > SIDE_LIMITS[1] else panoptic


def draw_panels(
    record: Record, labels: LabelSpace, outcomes: list[Outcome], prediction: Panoptic
) -> dict[str, str]:
    """Image, truth, prediction and errors, each a base64 JPEG."""
    truth = read_truth(record, labels)
    size = _panel_size(truth.ids.shape)
    try:
        picture = cv2.resize(read_record_picture(record), size[::-1], interpolation=cv2.INTER_AREA)
    except InputError:  # Scoring needs no pictures, so they may be absent.
        picture = np.full((*size, 3), 128, np.uint8)
    truth, prediction = truth.resized(size, labels), prediction.resized(size, labels)
    panels = {
        "image": picture,
        "truth": draw_overlay(picture, truth, labels),
        "prediction": draw_overlay(picture, prediction, labels),
        "errors": draw_errors(picture, truth, prediction, outcomes),
    }
    quality = [cv2.IMWRITE_JPEG_QUALITY, 80]
    return {
        name: base64.b64encode(cv2.imencode(".jpg", rgb[..., ::-1], quality)[1].data).decode()
        for name, rgb in panels.items()
    }


def draw_errors(
    picture: np.ndarray, truth: Panoptic, prediction: Panoptic, outcomes: list[Outcome]
) -> np.ndarray:
    """(H, W, 3) RGB: the picture in grey, with `ERROR_COLORS` wherever PQ is lost."""
    missed = truth.paint({o.segment: True for o in outcomes if o.kind == "fn"}, False, bool)
    false = prediction.paint({o.segment: True for o in outcomes if o.kind == "fp"}, False, bool)
    partners = {o.segment: o.match for o in outcomes if o.kind == "tp"}
    partner = truth.paint(partners, BACKGROUND, np.int32)
    matched = prediction.paint(dict.fromkeys(partners.values(), True), False, bool)
    differs = partner != prediction.ids
    regions = {
        "lost part of a match": differs & (partner != BACKGROUND),
        "spill of a match": differs & (partner == BACKGROUND) & matched,
        "missed segment": missed,
        "false positive": false,
        "missed and false": missed & false,
        "not scored": truth.ids == VOID,
    }
    grey = np.repeat(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None] // 2 + 48, 3, axis=2)
    canvas = grey.copy()
    for name, color in ERROR_COLORS.items():
        canvas[regions[name]] = grey[regions[name]] // 4 + np.array(color) * 3 // 4
    return canvas


def _panel_size(shape: tuple[int, ...]) -> tuple[int, int]:
    scale = float(np.clip(max(shape), *SIDE_LIMITS)) / max(shape)
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)
