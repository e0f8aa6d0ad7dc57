"""Predictions on disk, one module for each kind of output."""

from sunet.inference.writers.base import Writer
from sunet.inference.writers.coco import CocoWriter
from sunet.inference.writers.labelme import LabelmeWriter
from sunet.inference.writers.overlay import OverlayWriter
from sunet.inference.writers.panoptic import PanopticWriter
from sunet.inference.writers.table import TableWriter
from sunet.inference.writers.yolo import YoloWriter

WRITERS: dict[str, type[Writer]] = {
    "panoptic": PanopticWriter,
    "overlay": OverlayWriter,
    "labelme": LabelmeWriter,
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "csv": TableWriter,
}
DEFAULT_KINDS = ("panoptic", "overlay")
