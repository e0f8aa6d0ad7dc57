"""Our config keys, all under `SUNET`."""

from detectron2.config import CfgNode

from sunet.config.data_keys import add_data_keys
from sunet.config.inference_keys import add_inference_keys
from sunet.config.model_keys import add_model_keys


def add_sunet_config(cfg: CfgNode) -> None:
    """Add the `SUNET` node to a Detectron2 config. No other key changes."""
    if "SUNET" in cfg:
        return
    cfg.SUNET = node = CfgNode()
    add_model_keys(node)
    add_inference_keys(node)
    add_data_keys(node)

    node.INPUT = CfgNode()
    node.INPUT.MAX_SIDE = 0  # Larger pictures are scaled down before all else; 0 is no limit.
    node.INPUT.MOST_ZOOM = 1.5  # Training may enlarge pictures of small objects this much.
    # Every picture is resized by the factor that the typical one is, and not to one short side.
    node.INPUT.SAME_SCALE = False
    # Training notes here the [height, width] of its typical picture, and of its largest one.
    node.INPUT.TRAINED_ON = []
    node.INPUT.OUTLINES = 0.0  # It also notes the length of its labels' outlines, per pixel.
    # The factor that makes a new picture as sharp as those of training: 1 for a wider view, and
    # 0.25 for a picture four times as sharp. At 0 it is found out for each picture.
    node.INPUT.SCALE = 0.0
    node.INPUT.TILE = 1024  # What is too large for the network is cut into tiles of this side.
    node.INPUT.SCALE_RANGE = []  # [low, high]: scale at random, then crop to the size before.
    node.INPUT.OBJECT_CROPS = 0.0  # This share of the crops is placed on an object.
    node.INPUT.PATCHES = 0  # Up to so many objects of the set are pasted into each crop.
    node.INPUT.AUGMENTATIONS = []  # These follow the crop: "turns", "color", or your own.
    node.INPUT.TTA_SCALES = [0.75, 1.0, 1.25, 1.5]  # They apply if TEST.AUG.MIN_SIZES is empty.

    # The share of each training set to validate on, if DATASETS.TEST is empty. None stands for a
    # tenth in `sunet train`, and for nothing in train_net.py.
    node.DATA.HOLDOUT = None
    node.DATA.REPEAT = 1.0  # An epoch draws each image this often.
    # [set, KEY, VALUE] for the input, repeat and fusion keys of one data set, which is given by its
    # name or as coco, cityscapes, kitti, vistas, viper or wilddash.
    node.DATA.PER_SET = [["vistas", "SUNET.INPUT.MAX_SIDE", 1920]]

    # Training chooses these keys from its data and weights. Setting a key takes it off this list.
    node.AUTO = ["SUNET.BLOCK.GAIN"]
    node.KEEP_CHECKPOINTS = 5  # This many periodic checkpoints stay on disk; 0 keeps all.
    node.NEEDS_WEIGHTS = ""  # It says what MODEL.WEIGHTS must be, in a recipe with no default.
    node.WRITERS = []  # These entries of WRITER_REGISTRY get the losses and scores too.
