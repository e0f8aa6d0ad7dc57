"""Label formats: one module for each, which detects, lists and reads it."""

from sunet.data.formats.base import FORMATS, Format, register_format
from sunet.data.formats.cityscapes import Cityscapes
from sunet.data.formats.class_masks import ClassMasks
from sunet.data.formats.coco_instances import CocoInstances
from sunet.data.formats.coco_panoptic import CocoPanoptic
from sunet.data.formats.instance_masks import InstanceMasks
from sunet.data.formats.kitti import Kitti
from sunet.data.formats.label_studio import LabelStudio
from sunet.data.formats.labelme import Labelme
from sunet.data.formats.supervisely import Supervisely
from sunet.data.formats.viper import Viper
from sunet.data.formats.voc import PascalVoc
from sunet.data.formats.yolo import Yolo

__all__ = ["FORMATS", "Format", "register_format"]

# The order in which they are tried. Those that are surest of their own files come first.
_BUILT_IN: list[type[Format]] = [
    Cityscapes,
    Kitti,
    Viper,
    Supervisely,
    LabelStudio,
    CocoPanoptic,
    CocoInstances,
    PascalVoc,
    Yolo,
    Labelme,
    InstanceMasks,
    ClassMasks,
]
for _format in reversed(_BUILT_IN):
    register_format(_format)
