"""From a record to the model's input: boxes, masks and semantic labels from panoptic labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances

from sunet.data.augmentation import build_augmentations, draw_object
from sunet.data.records import Record, read_record_picture, read_truth
from sunet.io.coco_panoptic import ids_to_rgb, rgb_to_ids
from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import LabelSpace
from sunet.structures.masks import SegmentMasks
from sunet.structures.runs import Runs
from sunet.structures.segments import Panoptic


def to_network_image(picture: np.ndarray, image_format: str) -> torch.Tensor:
    """(H, W, 3) RGB -> (3, H, W) uint8, in the network's channel order."""
    pixels = picture[:, :, ::-1] if image_format == "BGR" else picture
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)


class PanopticMapper(DatasetMapper):
    """Maps the records of one data set.

    Every sample has "image", (3, H, W) uint8, and the picture's own "height" and "width". For
    training it has "instances" and (H, W) "sem_seg" too, and for evaluation "truth", a `Panoptic`.

    Args:
        labels: the data set's classes. Without them, only `network_input` works.
        model_labels: the classes to train, if they are not the data set's own.
        keep_picture: add the "picture" as it was read, for test-time augmentation.
    """

    @configurable
    def __init__(
        self,
        is_train: bool,
        *,
        augmentations: list[T.Augmentation],
        image_format: str,
        labels: LabelSpace | None = None,
        model_labels: LabelSpace | None = None,
        ignore_value: int = -1,
        keep_picture: bool = False,
    ) -> None:
        super().__init__(is_train, augmentations=augmentations, image_format=image_format)
        self.labels = labels or LabelSpace([])
        model_labels = model_labels or self.labels
        self.channels: Mapping[int, int] = find_channels(model_labels, self.labels)
        self.num_stuff = len(model_labels.stuff)
        self.ignore_value = ignore_value
        self.keep_picture = keep_picture

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True) -> dict[str, Any]:
        return {
            "is_train": is_train,
            "augmentations": build_augmentations(cfg, is_train),
            "image_format": cfg.INPUT.FORMAT,
            "ignore_value": cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE,
            "keep_picture": cfg.TEST.AUG.ENABLED and not is_train,
        }

    def __call__(self, record: Record) -> dict[str, Any]:
        picture = read_record_picture(record)
        truth = read_truth(record, self.labels, picture)
        if not self.is_train:
            return {**record, **self.network_input(picture), "truth": truth}
        # All targets come from one transformed id map, so they cannot drift apart.
        # Detectron2 transforms pictures best, so each id travels as the colour of its rank.
        runs = truth.runs
        ranks = ids_to_rgb(runs.paint(np.arange(len(runs.ids), dtype=np.int32)))
        augmented = T.AugInput(picture, boxes=draw_object(truth), sem_seg=ranks)
        self.augmentations(augmented)
        image = to_network_image(augmented.image, self.image_format)
        ids = runs.ids[rgb_to_ids(np.ascontiguousarray(augmented.sem_seg))]
        return {**record, "image": image, **self._targets(truth, ids)}

    def network_input(self, picture: np.ndarray) -> dict[str, Any]:
        """(H, W, 3) RGB -> the model's input for inference."""
        augmented = T.AugInput(picture)
        self.augmentations(augmented)
        image = to_network_image(augmented.image, self.image_format)
        sample = {"image": image, "height": picture.shape[0], "width": picture.shape[1]}
        return sample | ({"picture": picture} if self.keep_picture else {})

    def _targets(self, truth: Panoptic, ids: np.ndarray) -> dict[str, Any]:
        """From the labels and their transformed (H, W) ids."""
        runs, channel_of = Runs(ids), truth.channels(self.channels)
        channels = np.array([channel_of.get(id, self.ignore_value) for id in runs.ids.tolist()])
        visible = np.isin(runs.ids, [s.id for s in truth.segments if s.isthing and not s.iscrowd])
        instances = Instances(ids.shape)
        instances.gt_boxes = Boxes(torch.from_numpy(runs.boxes[visible]))
        instances.gt_classes = torch.from_numpy(channels[visible] - self.num_stuff)
        instances.gt_masks = SegmentMasks(
            torch.from_numpy(ids), torch.from_numpy(runs.ids[visible])
        )
        return {"instances": instances, "sem_seg": torch.from_numpy(runs.paint(channels))}
