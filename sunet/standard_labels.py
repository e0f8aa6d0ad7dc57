"""The classes of public data sets, known without their files."""

from cityscapesscripts.helpers.labels import labels as cityscapes_labels
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from sunet.labels import Category, LabelSpace

CITYSCAPES = LabelSpace(
    Category.named(label.id, label.name, label.hasInstances, label.color)
    for label in cityscapes_labels
    if not label.ignoreInEval
)
COCO = LabelSpace.from_json(COCO_CATEGORIES)
