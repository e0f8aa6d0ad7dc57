"""The keys that choose the network's parts, its losses and its optimiser."""

from detectron2.config import CfgNode


def add_model_keys(node: CfgNode) -> None:
    """Add them to the `SUNET` node."""
    # PB-ResNet: the block in each residual branch ("pixel_relation", "se" or "cbam"), and where.
    node.BLOCK = CfgNode()
    node.BLOCK.TYPE = "pixel_relation"
    node.BLOCK.STAGES = ["res3", "res4"]
    node.BLOCK.GAIN = False  # the pixel relation starts at zero, and learns its strength

    node.EFFICIENTNET = CfgNode()
    node.EFFICIENTNET.NAME = "tf_efficientnet_b5"  # in timm
    node.EFFICIENTNET.STRIPPED = True  # no squeeze-and-excitation, and leaky ReLU for swish
    node.EFFICIENTNET.FROZEN_NORMS = False  # ImageNet's statistics suit only an unstripped one
    # Save memory in the EfficientNet and EfficientPS's semantic head by running them twice.
    node.RECOMPUTE_ACTIVATIONS = False

    # The Convectional Network. Levels, width and norm come from MODEL.FPN.
    node.NECK = CfgNode()
    node.NECK.MERGE = "add"  # how the two pathways meet: "add" or "concat"
    node.NECK.ATTENTION = True  # channel attention after they meet; off, it is a 2-way FPN
    node.NECK.GLOBAL_CONTEXT = False  # UPSNet's image-level term, used on COCO
    # "plain", or EfficientPS's layers with synchronised norm and leaky ReLU, whose 3×3
    # convolutions are "standard" or "separable".
    node.NECK.CONVS = "plain"
    # Further levels: "p6", "p6p7", "none", or "auto" for P6 and P7 in RetinaNet and else P6.
    node.NECK.TOP_BLOCK = "auto"

    # DeformableSemanticHead: the widths of the tower that all levels share.
    node.TOWER = CfgNode()
    node.TOWER.DIMS = [128, 128]
    node.TOWER.DEFORMABLE = True
    node.TOWER.NORM = ""

    node.SEPARABLE_MASK_HEAD = True  # of EfficientPSMaskHead
    # One semantic channel for all things, channel 0, as in Detectron2's Panoptic FPN.
    node.MERGED_THINGS = False

    # Loss = λs·(L_sem + ROI_WEIGHT·L_roi) + λi·L_instance + λp·L_panoptic.
    # λs is Detectron2's MODEL.SEM_SEG_HEAD.LOSS_WEIGHT.
    node.LOSS = CfgNode()
    node.LOSS.INSTANCE_WEIGHT = 1.0  # λi
    node.LOSS.PANOPTIC_WEIGHT = 0.5  # λp
    node.LOSS.ROI_WEIGHT = 0.0
    node.LOSS.HARDEST_FRACTION = 1.0  # L_sem averages this share of the pixels, the worst ones
    node.LOSS.DICE_WEIGHT = 0.0  # of the Dice loss within L_sem, where each class counts alike

    node.SOLVER = CfgNode()
    node.SOLVER.OPTIMIZER = "SGD"  # or "AdamW"
    node.SOLVER.BACKBONE_LR_FACTOR = 1.0  # for the pretrained network under the neck
    node.SOLVER.POLY_POWER = 0.9  # of SOLVER.LR_SCHEDULER_NAME "WarmupPolyLR"
