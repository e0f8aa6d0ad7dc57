"""From a record to the model's input: boxes, masks and semantic labels from panoptic labels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances

from sunet.data.augmentation import build_augmentations, draw_object
from sunet.data.crops import Crop, Source
from sunet.data.patches import cut_patch, paste
from sunet.data.records import Record, read_record_picture, read_truth
from sunet.data.resizing import is_plain, scaled
from sunet.io.coco_panoptic import ids_to_rgb
from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.structures.masks import SegmentMasks
from sunet.structures.runs import Runs

KEPT_FROM = 2**22  # Pictures of more pixels stay in memory once they are decoded ...
KEPT_BYTES = 2**31  # ... as far as this much holds them, in all loaders of a data set together.


def to_network_image(picture: np.ndarray, image_format: str) -> torch.Tensor:
    """(H, W, 3) RGB -> (3, H, W) uint8, in the network's channel order."""
    pixels = picture[:, :, ::-1] if image_format == "BGR" else picture
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)


class PanopticMapper(DatasetMapper):
    """Maps the records of one data set.

    Every sample has "image", (3, H, W) uint8, and the picture's own "height" and "width". For
    training it has "instances" and (H, W) "sem_seg" too, and for evaluation "truth", a `Panoptic`.
    Where the set's background may be stuff of another set, "background_classes" lists
    "(unlabelled)" and then that stuff. For inference, a picture that needs tiles has no "image",
    but the "picture" itself.

    Args:
        labels: the data set's classes. Without them, only `network_input` works.
        model_labels: the classes to train, if they are not the data set's own.
        keep_picture: add the "picture" as it was read, for test-time augmentation.
        is_plain: says from a picture's height and width whether the augmentations are to resize it.
        largest_side: the longest short side that the augmentations can give, or 0 if unknown.
        room: bytes in which to keep large pictures.
        cut_patch: cuts the patches of `donors`.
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
        is_plain: Callable[[int, int], bool] | None = None,
        largest_side: int = 0,
        room: int = 0,
        cut_patch: Callable[..., Crop | None] = lambda *_: None,
    ) -> None:
        super().__init__(is_train, augmentations=augmentations, image_format=image_format)
        self.labels = labels or LabelSpace([])
        model_labels = model_labels or self.labels
        self.channels: Mapping[int, int] = find_channels(model_labels, self.labels)
        self.num_stuff = len(model_labels.stuff)
        self.background_classes: list[int] = []
        foreign = sorted(set(range(self.num_stuff)) - set(self.channels.values()))
        if foreign and UNLABELLED.id in self.channels:
            self.background_classes = [self.channels[UNLABELLED.id], *foreign]
        self.ignore_value = ignore_value
        self.keep_picture = keep_picture
        self.is_plain, self.largest_side, self.room = is_plain, largest_side, room
        self.cut_patch = cut_patch
        self._kept: dict[str, Source] = {}

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True) -> dict[str, Any]:
        sides, ours = cfg.INPUT.MIN_SIZE_TRAIN, cfg.SUNET.INPUT
        return {
            "is_train": is_train,
            "augmentations": build_augmentations(cfg, is_train),
            "image_format": cfg.INPUT.FORMAT,
            "ignore_value": cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE,
            "keep_picture": cfg.TEST.AUG.ENABLED and not is_train,
            "is_plain": partial(is_plain, cfg),
            "largest_side": 0 if ours.SAME_SCALE or 0 in sides else max(sides),
            "room": KEPT_BYTES // max(cfg.DATALOADER.NUM_WORKERS, 1),
            "cut_patch": partial(cut_patch, cfg=cfg),
        }

    def __call__(self, record: Record, donors: Sequence[tuple[Record, int]] = ()) -> dict[str, Any]:
        """Each of the `donors`, a record and one of its classes, gives the crop a patch."""
        if not self.is_train:
            picture = read_record_picture(record)
            truth = read_truth(record, self.labels, picture)
            return {**record, **self.network_input(picture), "truth": truth}
        source = self._decode(record)
        boxes = draw_object(source.categories, source.boxes)
        augmented = T.AugInput(source.picture, boxes=boxes, sem_seg=source.ranks)
        self.augmentations(augmented)
        crop = source.crop(augmented, source.objects)
        distinct = {donor["file_name"]: donor for donor, _ in donors}
        decoded = {name: self._decode(donor) for name, donor in distinct.items()}
        for donor, category in donors:
            if patch := self.cut_patch(decoded[donor["file_name"]], category, crop.segments.shape):
                crop = paste(crop, patch)
        image = to_network_image(crop.picture, self.image_format)
        return {**record, "image": image, **self._targets(crop)}

    def network_input(self, picture: np.ndarray, scale: float | None = None) -> dict[str, Any]:
        """(H, W, 3) RGB -> the model's input for inference, resized by the config or by `scale`."""
        sample = {"height": picture.shape[0], "width": picture.shape[1]}
        if scale is None and self.is_plain and not self.is_plain(*picture.shape[:2]):
            return sample | {"picture": picture}
        augmented = T.AugInput(picture)
        resizing = T.AugmentationList([scaled(picture, scale)]) if scale else self.augmentations
        resizing(augmented)
        image = to_network_image(augmented.image, self.image_format)
        return sample | {"image": image} | ({"picture": picture} if self.keep_picture else {})

    def _decode(self, record: Record) -> Source:
        """A large picture costs more to decode than to train on, so it is kept if there is room."""
        if kept := self._kept.get(record["file_name"]):
            return kept
        picture = read_record_picture(record)
        truth = read_truth(record, self.labels, picture)
        runs, scale = truth.runs, 1.0
        ranks = ids_to_rgb(runs.paint(np.arange(len(runs.ids), dtype=np.int32)))
        is_large = truth.ids.size > KEPT_FROM
        if is_large and 0 < self.largest_side < min(truth.ids.shape):
            scale = self.largest_side / min(truth.ids.shape)
            shrink = scaled(picture, scale)
            picture, ranks = shrink.apply_image(picture), shrink.apply_segmentation(ranks)
        things = [s for s in truth.segments if s.isthing and not s.iscrowd]
        objects, categories = np.array([(s.id, s.category) for s in things], int).reshape(-1, 2).T
        boxes = np.array([s.box for s in things], np.float32) * scale
        known = truth.channels(self.channels)
        channels = np.array([known.get(id, self.ignore_value) for id in runs.ids.tolist()])
        object_ranks = np.asarray(runs.ids.searchsorted(objects))
        source = Source(picture, ranks, channels, object_ranks, categories, boxes)
        if is_large and (size := picture.nbytes + ranks.nbytes) <= self.room:
            self._kept[record["file_name"]] = source
            self.room -= size
        return source

    def _targets(self, crop: Crop) -> dict[str, Any]:
        runs = Runs(crop.segments)
        channels, visible = crop.channels[runs.ids], crop.is_object[runs.ids]
        instances = Instances(crop.segments.shape)
        instances.gt_boxes = Boxes(torch.from_numpy(runs.boxes[visible]))
        instances.gt_classes = torch.from_numpy(channels[visible] - self.num_stuff)
        instances.gt_masks = SegmentMasks(
            torch.from_numpy(crop.segments), torch.from_numpy(runs.ids[visible])
        )
        return {
            "instances": instances,
            "sem_seg": torch.from_numpy(runs.paint(channels)),
            "background_classes": self.background_classes,
        }
