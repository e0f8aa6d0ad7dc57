"""Image in, segments out: `Predictor` beside Detectron2's `DefaultPredictor`; and fusion alone."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from detectron2.modeling.meta_arch.panoptic_fpn import combine_semantic_and_instance_outputs
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import sunet
from benchmarks.harness import (
    Setup,
    flops_per_second,
    format_seconds,
    isolated,
    median_seconds,
    megabytes,
    now,
    peak_megabytes,
    seconds,
    show,
)
from benchmarks.load import STUFF, THINGS, Imposed, Load
from benchmarks.peer import peer_config, prepare_peer
from sunet.checkpoint.loading import warm_start
from sunet.checkpoint.stored import Description
from sunet.checkpoint.weights import read_weights
from sunet.modeling.fusion import FUSION_REGISTRY
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.numbering import Numbering
from sunet.structures.standard_labels import CITYSCAPES
from sunet.utils.devices import default_device
from sunet.utils.system import keep_freed_memory

SIZES = [(1024, 2048), (375, 1242), (600, 777)]  # nothing was tuned on the last
COUNTS = [100]
SUNET, EFFICIENTPS = "sunet_R50_cityscapes", "efficientps_B1_rvc"
OURS: dict[str, tuple[str, list[Any], bool]] = {  # config, overrides, reuse_memory
    "SUNet": (SUNET, [], True),
    "SUNet, default allocator": (SUNET, [], False),
    "SUNet, compiled": (SUNET, ["SUNET.COMPILE", True], True),
    "SUNet, fp32": (SUNET, ["SUNET.PRECISION", "fp32"], True),
    "EfficientPS-B1": (EFFICIENTPS, [], True),
}


def run(setup: Setup) -> None:
    sides = [side for side in ("peer", "tuned peer", *OURS) if side in setup.only or not setup.only]
    results = {side: isolated(_time_side, side, setup) for side in sides}

    def cell(side: str, case: tuple) -> str:
        own = results[side][case]["total"]
        peers = [results[peer][case]["total"] for peer in ("peer", "tuned peer") if peer in results]
        return (
            f"{format_seconds(own)} ({', '.join(f'{peer / own:.1f}×' for peer in peers)})"
            if side in OURS
            else format_seconds(own)
        )

    for count in COUNTS:
        rows = [
            {"": side} | {f"{h}×{w}": cell(side, ((h, w), count)) for h, w in SIZES}
            for side in sides
        ]
        show(
            f"Seconds with {count} detections (and speed against the peer, the tuned peer)",
            rows,
        )
    rows = [
        {"": side}
        | {
            name: f"{value:.0f}" if name == "peak MB" else format_seconds(value)
            for name, value in results[side][SIZES[0], 100].items()
        }
        for side in sides
    ]
    show("Seconds per stage at 1024×2048 with 100 detections", rows)


def _time_side(side: str, setup: Setup) -> dict[tuple, dict[str, float]]:
    predict, model, precision = (
        _ours(side, setup.scratch) if side in OURS else peer_predictor(side == "tuned peer")
    )
    imposed, stages = Imposed(model), _time_stages(model)
    results: dict[tuple, dict[str, float]] = {}
    for size in SIZES:
        for count in COUNTS:
            imposed.load = load = Load(setup.data, size, count, default_device())
            if count == COUNTS[0]:
                predict(load.picture)
            calls = []
            for _ in range(setup.repeats):
                stages.clear()
                total = seconds(lambda load=load: predict(load.picture))
                calls.append(
                    {**stages, "fusion, rest": total - sum(stages.values()), "total": total}
                )
            results[size, count] = {
                name: statistics.median(c[name] for c in calls) for name in calls[0]
            }
    imposed.load = load = Load(setup.data, SIZES[0], 100, default_device())
    results[SIZES[0], 100]["peak MB"] = peak_megabytes()
    if side in ("tuned peer", "SUNet", "SUNet, fp32", "EfficientPS-B1"):
        with FlopCounterMode(display=False) as counter:
            predict(load.picture)
        results[SIZES[0], 100]["floor"] = counter.get_total_flops() / flops_per_second(precision)
    return results


def _ours(side: str, scratch: Path) -> tuple[Callable, Any, str]:
    config, overrides, reuse_memory = OURS[side]
    cfg = sunet.get_config(
        config,
        [
            "SUNET.MORE_OBJECTS",
            "never",
            "INPUT.MIN_SIZE_TEST",
            0,
            "MODEL.ROI_HEADS.NUM_CLASSES",
            8,
            "MODEL.SEM_SEG_HEAD.NUM_CLASSES",
            19,
        ],
    )
    if not (checkpoint := scratch / f"{config}.pth").exists():
        model = build_model(cfg)
        warm_start(model, read_weights(cfg.MODEL.WEIGHTS))
        for name, parameter in model.named_parameters():
            if name.endswith("offset.bias"):  # so that taps move, as trained ones do
                torch.nn.init.normal_(parameter, std=2)
        torch.save(
            Description(cfg, CITYSCAPES).to_json() | {"model": model.state_dict()}, checkpoint
        )
    predictor = sunet.Predictor(checkpoint, overrides, reuse_memory=reuse_memory)
    return predictor, predictor.model.network, predictor.model.network.precision


def peer_predictor(tuned: bool) -> tuple[Callable, Any, str]:
    cfg = peer_config()
    cfg.INPUT.MIN_SIZE_TEST = 0
    predictor = DefaultPredictor(cfg)
    context = prepare_peer(predictor.model, tuned)
    return context(predictor), predictor.model, "bf16" if context._enabled else "fp32"


def _time_stages(model: Any) -> dict[str, float]:
    """Wrap the model's parts so that each call adds its seconds to the returned dict."""
    stages: dict[str, float] = defaultdict(float)

    def timed(name: str, method: Callable) -> Callable:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start, result = now(), method(*arguments, **keywords)
            stages[name] += now() - start
            return result

        return call

    heads = model.roi_heads
    for name, module, method in [
        ("backbone, neck", model.backbone, "forward"),
        ("semantic", model.sem_seg_head, "layers"),
        ("RPN", model.proposal_generator, "forward"),
        ("RoIAlign", heads.box_pooler, "forward"),
        ("RoIAlign", heads.mask_pooler, "forward"),
        ("box, mask", heads.box_head, "forward"),
        ("box, mask", heads.mask_head, "layers"),
    ]:
        setattr(module, method, timed(name, getattr(module, method)))
    return stages


def run_fusion(setup: Setup) -> None:
    rules = ["Detectron2's paste and merge", "PanopticHead", "AdaptiveFusion", "HeuristicMerge"]
    results = {rule: isolated(_time_fusion, rule, setup) for rule in rules}
    rows = [
        {
            "": rule,
            "100 instances, ms": f"{1000 * full:.0f}",
            "speed": f"{results[rules[0]][0] / full:.1f}×",
        }
        | {"boxes of half the side, ms": f"{1000 * small:.0f}", "peak MB": f"{memory:.0f}"}
        for rule, (full, small, memory) in results.items()
    ]
    show("Fusion at 1024×2048, from logits at stride 4 and 28×28 masks", rows)


def _time_fusion(rule: str, setup: Setup) -> tuple[float, float, float]:
    size, ours = SIZES[0], rule in FUSION_REGISTRY
    load = Load(setup.data, size, 100, default_device())
    masks, scores = load.mask.expand(100, 28, 28), load.class_logits[:100].softmax(1).amax(1)
    logits = load.semantic_logits(19 if ours else 12)
    fusion = FUSION_REGISTRY.get(rule)(sunet.get_config(SUNET)) if ours else None
    if ours:
        keep_freed_memory()

    def fuse(shrink: float) -> None:
        boxes = load.proposals[:100].clone()
        boxes[:, 2:] = boxes[:, :2] + shrink * (boxes[:, 2:] - boxes[:, :2])
        things = Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=load.classes)
        if fusion:
            things.mask_logits = masks
            fusion(SemanticLogits(logits[0], 4, size, Numbering(STUFF, THINGS)), things, size)
        else:
            things.pred_masks = masks.sigmoid()[:, None]
            labels = F.interpolate(logits, scale_factor=4, mode="bilinear")[0].argmax(dim=0)
            combine_semantic_and_instance_outputs(
                detector_postprocess(things, *size), labels, 0.5, 2048, 0.5
            )

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    full, small = (
        median_seconds(lambda s=shrink: fuse(s), 3 * setup.repeats) for shrink in (1, 0.5)
    )
    return full, small, megabytes() - before
