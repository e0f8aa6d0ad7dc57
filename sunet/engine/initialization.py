"""The network as it is before a run's first step."""

import logging
import math
from contextlib import closing
from itertools import islice

import torch
from detectron2.config import CfgNode
from detectron2.layers import CNNBlockBase, FrozenBatchNorm2d
from torch import nn

from sunet.checkpoint.loading import load_exactly, warm_start
from sunet.checkpoint.timm_weights import for_timm_backbone
from sunet.config import get_config
from sunet.data.loaders import train_batches
from sunet.engine.inheritance import inherit
from sunet.engine.plan import Plan
from sunet.modeling.backbones.pb_resnet import last_conv
from sunet.modeling.build import build_network
from sunet.modeling.heads.direct import DirectSemanticHead, fit_classifiers
from sunet.modeling.meta_arch import PanopticRCNN

logger = logging.getLogger(__name__)

DIRECT = "sem_seg_head.direct.weight"


def initial_network(plan: Plan, cfg: CfgNode) -> PanopticRCNN:
    """`cfg` is the plan's, scaled to the number of processes."""
    torch.manual_seed(cfg.SEED)
    # The key means fp16 in Detectron2. That is for this run, and is not stored with the model.
    in_fp16 = cfg.SOLVER.AMP.ENABLED and cfg.SUNET.PRECISION == "auto" and cfg.MODEL.DEVICE != "cpu"
    network = build_network(get_config(cfg, {"SUNET.PRECISION": "fp16"} if in_fp16 else {}))
    if plan.weights is None:
        _steady_random_backbone(network)
    elif plan.resumes:
        load_exactly(network, plan.weights)
        logger.info(f"Resuming from {plan.weights.source}")
    else:
        weights, new = inherit(plan, plan.weights)
        warm_start(network, for_timm_backbone(weights, network, cfg))
        _fit_direct_path(network, plan, cfg, new if DIRECT in weights.tensors else None)
    return network


def _fit_direct_path(
    network: PanopticRCNN, plan: Plan, cfg: CfgNode, new: list[int] | None
) -> None:
    """Fit the `new` classes, or all if that is None, on the crops that the run will start with."""
    solver = cfg.SOLVER
    steps = min(math.ceil(cfg.SUNET.FIT_IMAGES / max(solver.IMS_PER_BATCH, 1)), solver.MAX_ITER)
    if not isinstance(network.sem_seg_head, DirectSemanticHead) or new == [] or steps < 1:
        return
    logger.info(f"Fitting the classifier to {steps * solver.IMS_PER_BATCH} crops")
    with closing(train_batches(cfg, plan.data.train, plan.data.labels)) as batches:
        fit_classifiers(network, islice(batches, steps), new)


def _steady_random_backbone(network: nn.Module) -> None:
    """Frozen norms do not normalise random weights. Damp each residual branch, or it diverges."""
    norms = [
        getattr(last_conv(block), "norm", None)
        for block in network.modules()
        if isinstance(block, CNNBlockBase) and hasattr(block, "shortcut")
    ]
    if frozen := [norm for norm in norms if isinstance(norm, FrozenBatchNorm2d)]:
        logger.warning(
            "MODEL.WEIGHTS is empty, so the backbone is random while its norms are frozen, and it "
            'will learn poorly. Give pretrained weights, or set MODEL.RESNETS.NORM "BN" and '
            "MODEL.BACKBONE.FREEZE_AT 0"
        )
        for norm in frozen:
            norm.weight.fill_(0.1)
