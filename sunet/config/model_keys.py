"""The keys that choose the network's parts, its losses and its optimiser."""

from detectron2.config import CfgNode


def add_model_keys(node: CfgNode) -> None:
    """Add them to the `SUNET` node."""
    # MODEL.BACKBONE.NAME "build_pyramid_backbone" puts this network under the neck of NECK.NAME.
    node.BACKBONE = CfgNode()
    # "timm/NAME", "resnet", "pb_resnet", "efficientnet", or a name in Detectron2's registry.
    node.BACKBONE.NAME = "resnet"
    # The other keys concern plain transformers, such as DINOv2.
    node.BACKBONE.TOKEN_SIZE = 16  # pixels of the input that one token covers along each side
    node.BACKBONE.WINDOW = 24  # the most tokens along a side that attend to each other
    node.BACKBONE.FROZEN_SHARE = 0.0  # of the blocks, counted from the first
    # Strides 4 and 8 come from the first stages of a ResNet-18, which start from these weights.
    node.BACKBONE.DETAIL_WEIGHTS = "timm/resnet18.tv_in1k"
    node.BACKBONE.DETAIL_BLOCKS = False  # put the block of BLOCK.TYPE into that path's "res3"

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

    # The neck's levels, width and norm come from MODEL.FPN.
    node.NECK = CfgNode()
    node.NECK.NAME = "fpn"  # or "convectional"
    node.NECK.PASS_ON = []  # features of the backbone that the heads get too, such as "res4"
    # Further levels: "p6", "p6p7", "none", or "auto" for P6 and P7 in RetinaNet and else P6.
    node.NECK.TOP_BLOCK = "auto"
    # The other keys concern the Convectional Network.
    node.NECK.START_AS_FPN = False  # begin as the FPN within it, and learn the rest
    node.NECK.MERGE = "add"  # how the two pathways meet: "add" or "concat"
    node.NECK.ATTENTION = True  # channel attention after they meet; off, it is a 2-way FPN
    node.NECK.GLOBAL_CONTEXT = False  # UPSNet's image-level term, used on COCO
    # "plain", or EfficientPS's layers with synchronised norm and leaky ReLU, whose 3×3
    # convolutions are "standard" or "separable".
    node.NECK.CONVS = "plain"

    # DeformableSemanticHead: the widths of the tower that all levels share.
    node.TOWER = CfgNode()
    node.TOWER.DIMS = [128, 128]
    node.TOWER.DEFORMABLE = True
    node.TOWER.NORM = ""

    node.FIT_IMAGES = 200  # the most training crops to which DirectSemanticHead is first fitted
    node.DIRECT_WEIGHT = 1.0  # of its direct path in prediction; more favours rare classes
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
    # [part of a parameter's name, factor]. The first that matches goes before BACKBONE_LR_FACTOR.
    node.SOLVER.LR_FACTORS = []
    node.SOLVER.POLY_POWER = 0.9  # of SOLVER.LR_SCHEDULER_NAME "WarmupPolyLR"
