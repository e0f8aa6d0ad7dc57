"""A model that reads its segments off the colours, and pictures for it."""

import json
from contextlib import closing
from types import SimpleNamespace

import cv2
import numpy as np

from sunet.data.records import ReadOptions
from sunet.inference.batch import predict_files
from sunet.inference.writers import WRITERS
from sunet.io.video import VideoWriter
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.segments import Meaning, Panoptic
from tests.support import load_ids

LABELS = LabelSpace([Category.named(0, "=1+1", True), Category.named(4, "grass", False)])
ALL = tuple(WRITERS)


class ColorModel:
    """Green is grass, and each red piece is an object, but the last two are pieces of one."""

    labels, batch_size = LABELS, 1

    def __init__(self, weights="a"):
        self.identity = {"weights": weights}

    def prepare(self, picture, video):
        return picture

    def segment(self, pictures):
        return list(map(self._segment, pictures))

    def _segment(self, picture):
        pieces, ids = cv2.connectedComponents((picture[..., 0] > 128).astype(np.uint8))
        ids = np.where(picture[..., 1] > 128, pieces, ids.clip(max=max(pieces - 2, 1)))
        meanings = {
            id: Meaning(LABELS.things[0], score=0.75) for id in np.unique(ids).tolist() if id
        }
        meanings |= {pieces: Meaning(LABELS.stuff[0])} if pieces in meanings else {}
        return Panoptic(ids.astype(np.int32), meanings, confidence=round(picture.mean() / 255, 3))


def predict(inputs, out, save=ALL, model=None):
    predictor = SimpleNamespace(model=model or ColorModel(), labels=LABELS)
    return predict_files(predictor, [str(inputs)], out, ReadOptions(known=LABELS), save)


def lawn(shift=0):
    """On grass: a ring, an object in two pieces, and a black patch."""
    picture = np.full((61, 121, 3), (0, 255, 0), np.uint8)
    cv2.circle(picture, (25 + shift, 26), 15, (255, 0, 0), 10)
    picture[35:55, 70:85] = picture[35:55, 95:110] = 255, 0, 0
    picture[5:20, 80:100] = 0
    return picture


def write_video(path, frames):
    with closing(VideoWriter(path, 10)) as video:
        for shift in range(frames):
            video.add(lawn(shift))
    return path


def listed(out):
    """The names in panoptic.json, after checking that the PNGs agree with it."""
    annotations = json.loads((out / "panoptic.json").read_text())["annotations"]
    for annotation in annotations:
        ids = load_ids(out / "panoptic" / annotation["file_name"])
        boxes = {id: cv2.boundingRect(np.uint8(ids == id)) for id in np.unique(ids) if id}
        assert boxes == {s["id"]: tuple(s["bbox"]) for s in annotation["segments_info"]}
    return [annotation["image_id"] for annotation in annotations]
