"""The classes of public data sets, known without their files."""

from cityscapesscripts.helpers.labels import labels as cityscapes_labels

from sunet.structures.labels import Category, LabelSpace

CITYSCAPES = LabelSpace(
    Category.named(label.id, label.name, label.hasInstances, label.color)
    for label in cityscapes_labels
    if not label.ignoreInEval
)
VIPER = LabelSpace(
    Category.named(int(id), name, isthing)
    for isthing, classes in {
        False: "2 sky, 3 road, 4 sidewalk, 6 terrain, 7 tree, 8 vegetation, 9 building, "
        "10 infrastructure, 11 fence, 12 billboard, 14 trafficsign, 15 mobilebarrier, 18 trash",
        True: "13 trafficlight, 16 firehydrant, 17 chair, 19 trashcan, 20 person, 23 motorcycle, "
        "24 car, 25 van, 26 bus, 27 truck",
    }.items()
    for id, name in map(str.split, classes.split(", "))
)


def coco_labels() -> LabelSpace:
    from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES  # imports torch

    return LabelSpace.from_json(COCO_CATEGORIES)
