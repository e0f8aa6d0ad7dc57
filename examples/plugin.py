"""Five parts of one's own: a label reader, an augmentation, a head, a fusion rule and a writer.

Importing this module registers them, and plugin.yaml chooses the last four:

    sunet train DATA --import examples/plugin.py --config examples/plugin.yaml --out output/mine
"""

import json
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode, configurable
from detectron2.data import transforms as T
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from detectron2.utils.events import EventWriter, get_event_storage
from torch import nn

import sunet
from sunet.data.formats import Format, register_format
from sunet.data.records import Dataset, make_record, panoptic_from_codes
from sunet.modeling.fusion import PanopticHead
from sunet.modeling.heads.semantic import SemanticHead
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.segments import Meaning

SOIL, PLANT = Category.named(1, "soil", isthing=False), Category.named(2, "plant", isthing=True)


@sunet.extend_config
def add_plant_config(cfg):
    cfg.PLANTS = CfgNode({"SMALLEST_BOX": 4.0})


def decode_plants(record, labels):
    """In an (H, W) array, 0 is soil, and each other number is one plant."""
    codes = np.load(record["pan_seg_file_name"])
    return panoptic_from_codes(codes, lambda code: (code + 1, Meaning(PLANT if code else SOIL)))


@register_format
class PlantArrays(Format):
    name = "plant_arrays"
    expects = "NAME.png beside NAME.npy"

    def detect(self, path, options):
        return path.is_dir() and any(path.glob("*.npy"))

    def read(self, path, options):
        records = [
            make_record(file.with_suffix(".png"), file.stem, decode_plants, file)
            for file in sorted(path.glob("*.npy"))
        ]
        return Dataset(str(path), self.name, LabelSpace([SOIL, PLANT]), records)


@sunet.AUGMENTATION_REGISTRY.register()
def dusk(cfg):
    return T.RandomBrightness(0.4, 1.0)


@SEM_SEG_HEADS_REGISTRY.register()
class OneLayerHead(SemanticHead):
    """Classifies the finest level of the pyramid."""

    @configurable
    def __init__(self, input_shape, *, num_classes, **arguments):
        super().__init__(input_shape, **arguments)
        self.predictor = nn.Conv2d(input_shape[self.in_features[0]].channels, num_classes, 1)

    def layers(self, features):
        return self.predictor(features[self.in_features[0]])


@sunet.FUSION_REGISTRY.register()
class WithoutSpecks(PanopticHead):
    """UPSNet's rule, without the detections whose box is tiny."""

    @configurable
    def __init__(self, *, smallest_box, **arguments):
        super().__init__(**arguments)
        self.smallest_box = smallest_box

    @classmethod
    def from_config(cls, cfg):
        return {**super().from_config(cfg), "smallest_box": cfg.PLANTS.SMALLEST_BOX}

    def select(self, boxes, scores, size):
        things = super().select(boxes, scores, size)
        return things[things.pred_boxes.nonempty(self.smallest_box)]


@sunet.WRITER_REGISTRY.register()
class LatestFigures(EventWriter):
    """Keeps the newest losses and scores in one file. For MLflow, call `log_metrics` instead."""

    def __init__(self, cfg):
        self.file = Path(cfg.OUTPUT_DIR) / "latest.json"

    def write(self):
        latest = get_event_storage().latest()
        self.file.write_text(json.dumps({name: value for name, (value, _) in latest.items()}))
