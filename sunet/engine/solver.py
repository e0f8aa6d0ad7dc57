"""Optimisers and schedules, on Detectron2's solver package."""

from typing import Any

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from detectron2.solver.build import maybe_add_gradient_clipping, reduce_param_groups
from fvcore.common.param_scheduler import PolynomialDecayParamScheduler
from torch import nn

from sunet.utils.errors import InputError


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """SGD or AdamW over Detectron2's parameter groups, with the rate factors of `SUNET.SOLVER`.

    `SOLVER.CLIP_GRADIENTS.CLIP_TYPE` may also be "full_model", to clip the norm of all gradients.
    """
    settings, clip = cfg.SOLVER, cfg.SOLVER.CLIP_GRADIENTS
    groups = solver.get_default_optimizer_params(
        model,
        base_lr=settings.BASE_LR,
        weight_decay_norm=settings.WEIGHT_DECAY_NORM,
        bias_lr_factor=settings.BIAS_LR_FACTOR,
        weight_decay_bias=settings.WEIGHT_DECAY_BIAS,
    )
    factors = {parameter: _rate_factor(cfg, name) for name, parameter in model.named_parameters()}
    groups = reduce_param_groups(
        [
            {**group, "params": [parameter], "lr": group["lr"] * factors[parameter]}
            for group in groups
            for parameter in group["params"]
        ]
    )

    arguments: dict[str, Any] = {"lr": settings.BASE_LR, "weight_decay": settings.WEIGHT_DECAY}
    kind: Any
    if cfg.SUNET.SOLVER.OPTIMIZER == "SGD":
        kind = torch.optim.SGD
        arguments |= {"momentum": settings.MOMENTUM, "nesterov": settings.NESTEROV}
    elif cfg.SUNET.SOLVER.OPTIMIZER == "AdamW":
        kind = torch.optim.AdamW
    else:
        raise InputError(
            f"SUNET.SOLVER.OPTIMIZER is {cfg.SUNET.SOLVER.OPTIMIZER!r}; use SGD or AdamW"
        )
    if not (clip.ENABLED and clip.CLIP_TYPE == "full_model"):
        return maybe_add_gradient_clipping(cfg, kind)(groups, fused=True, **arguments)

    def clip_all(*_: Any) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), clip.CLIP_VALUE, clip.NORM_TYPE)

    optimizer = kind(groups, fused=True, **arguments)
    optimizer.register_step_pre_hook(clip_all)
    return optimizer


def _rate_factor(cfg: CfgNode, name: str) -> float:
    ours = cfg.SUNET.SOLVER
    for entry in [*ours.LR_FACTORS, ["backbone.bottom_up.", ours.BACKBONE_LR_FACTOR]]:
        match entry:
            case [str(part), int(factor) | float(factor)]:
                if part in name:
                    return factor
            case _:
                raise InputError(f"SUNET.SOLVER.LR_FACTORS: {entry} is not [name part, factor]")
    return 1.0


def build_lr_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
    """Detectron2's schedules, and "WarmupPolyLR"."""
    settings = cfg.SOLVER
    if settings.LR_SCHEDULER_NAME != "WarmupPolyLR":
        return solver.build_lr_scheduler(cfg, optimizer)
    decay = PolynomialDecayParamScheduler(base_value=1.0, power=cfg.SUNET.SOLVER.POLY_POWER)
    warmup_length = min(settings.WARMUP_ITERS / settings.MAX_ITER, 0.999)
    schedule = solver.WarmupParamScheduler(
        decay, settings.WARMUP_FACTOR, warmup_length, settings.WARMUP_METHOD
    )
    return solver.LRMultiplier(optimizer, schedule, settings.MAX_ITER)
