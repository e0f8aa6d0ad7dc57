"""Small models and hand-made data sets for the tests."""

import json
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from sunet.data.catalog import open_dataset
from sunet.data.records import ReadOptions, read_truth
from sunet.structures.masks import SegmentMasks

ROOT = Path(__file__).parent.parent

SMALL_INPUT = {
    "SEED": 0,
    "MODEL.WEIGHTS": "",
    "MODEL.DEVICE": "cpu",
    "DATALOADER.NUM_WORKERS": 0,
    "INPUT.MIN_SIZE_TRAIN": (64, 64),
    "INPUT.MIN_SIZE_TEST": 64,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 30,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 30,
    "TEST.DETECTIONS_PER_IMAGE": 8,
    "SOLVER.IMS_PER_BATCH": 1,
}
TINY = SMALL_INPUT | {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 16,
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
    "SUNET.TOWER.DIMS": [16, 16],
    "SUNET.EFFICIENTNET.NAME": "tf_efficientnet_b0",
}


def pairs(settings):
    """[KEY, VALUE, ...], as train_net.py and `get_config` take them."""
    return [str(item) for pair in settings.items() for item in pair]


def flags(settings):
    return [str(item) for key, value in settings.items() for item in ("--set", key, value)]


def training_sample(height=64, width=96, objects=2, num_stuff=11, label=0):
    """Stuff of class `label` with `objects` squares of thing class 0 on it."""
    ids = torch.zeros(height, width, dtype=torch.int32)
    boxes = [[4 + 30 * n, 8, 28 + 30 * n, 40] for n in range(objects)]
    for id, (x0, y0, x1, y1) in enumerate(boxes, 1):
        ids[y0:y1, x0:x1] = id
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(torch.tensor(boxes).view(-1, 4)),
        gt_classes=torch.zeros(objects, dtype=torch.int64),
        gt_masks=SegmentMasks(ids, torch.arange(1, objects + 1, dtype=torch.int32)),
    )
    image = torch.randint(256, (3, height, width), dtype=torch.uint8)
    return {
        "image": image,
        "instances": instances,
        "sem_seg": torch.where(ids > 0, num_stuff, label),
    }


def save_ids(path, ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.dstack([ids % 256, ids // 256 % 256, ids // 65536]).astype(np.uint8)).save(
        path
    )


def load_ids(path):
    return np.asarray(Image.open(path).convert("RGB")).astype(np.int64) @ [1, 256, 65536]


def save_picture(path, height=48, width=64, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def street_ids():
    """Sky (id 1) over road (2), with two cars (300, 70000) and a void corner."""
    ids = np.ones((48, 64), dtype=np.int64)
    ids[20:] = 2
    ids[15:30, 5:25], ids[25:40, 35:60], ids[44:, :6] = 300, 70000, 0
    return ids


def write_panoptic(folder, count=3, edit=None):
    """A COCO panoptic set laid out as COCO is. `edit` may change the JSON's content in place."""
    content = {
        "categories": [
            {"id": 3, "name": "car", "isthing": 1},
            {"id": 7, "name": "road", "isthing": 0},
            {"id": 9, "name": "sky", "isthing": 0},
        ],
        "images": [],
        "annotations": [],
    }
    for n in range(count):
        save_picture(folder / "set" / f"{n}.jpg", seed=n)
        save_ids(folder / "annotations" / "panoptic_set" / f"{n}.png", street_ids())
        segments = [
            {"id": id, "category_id": c} for id, c in {1: 9, 2: 7, 300: 3, 70000: 3}.items()
        ]
        content["images"].append({"id": n, "file_name": f"{n}.jpg", "height": 48, "width": 64})
        content["annotations"].append(
            {"image_id": n, "file_name": f"{n}.png", "segments_info": segments}
        )
    if edit:
        edit(content)
    path = folder / "annotations" / "panoptic_set.json"
    path.write_text(json.dumps(content))
    return path


def read_all(path, **options):
    """A data set, and the `Panoptic` of each of its labelled images."""
    dataset = open_dataset(str(path), ReadOptions(**options))
    assert not dataset.problems
    return dataset, [
        read_truth(r, dataset.labels) for r in dataset.records if r["pan_seg_file_name"]
    ]


def described(panoptic):
    """The segments without their ids, which formats number differently."""
    return sorted((s.name, s.isthing, s.iscrowd, s.area, s.box) for s in panoptic.segments)


def official_pq(truth_json, prediction_json, scratch):
    from cityscapesscripts.evaluation.evalPanopticSemanticLabeling import evaluatePanoptic

    files = [str(p) for path in (truth_json, prediction_json) for p in (path, path.with_suffix(""))]
    return evaluatePanoptic(*files, str(scratch / "official.json"))
