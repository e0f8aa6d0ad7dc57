"""`sunet export`: one ONNX graph from an image of any size to its segments."""

import base64
import io
import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes
from torch import Tensor, nn

from sunet.checkpoint.stored import Description
from sunet.config import ConfigSource, Overrides, as_dict
from sunet.data.records import Record, read_record_picture
from sunet.data.resizing import usual_zoom
from sunet.inference.backends.int8.modules import adapt_modules
from sunet.inference.backends.int8.rewriting import quantize
from sunet.inference.backends.onnx_graph import (
    CANDIDATES,
    METADATA_KEY,
    MORE,
    checksum,
    cut,
    import_onnx_package,
    open_session,
)
from sunet.inference.trained_model import TrainedModel
from sunet.io.files import replacing
from sunet.modeling.meta_arch import PanopticRCNN
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)

OPSET = 19  # the first with DeformConv
CALIBRATION_PICTURES = 16
CALIBRATION_CROP = (512, 1024)  # It bounds the memory, as all of a graph's tensors are kept.

# The graph's outputs, with the axes that vary.
NETWORK_OUTPUTS = {
    "semantic_logits": {1: "padded_height/4", 2: "padded_width/4"},
    "boxes": {0: "detections"},
    "scores": {0: "detections"},
    "classes": {0: "detections"},
    "mask_logits": {0: "detections"},
}
FUSED_OUTPUTS = {
    "ids": {0: "height", 1: "width"},
    "segment_categories": {0: "segments"},
    "segment_scores": {0: "segments"},
}


class _Graph(nn.Module):
    """The model's own forward pass, with its results as a flat list of tensors.

    Attributes:
        outputs, inner: their names. `OnnxNetwork` cuts the graph at the inner ones.
    """

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        assert isinstance(model.network, PanopticRCNN)
        self.network = model.network
        self.numbering = model.numbering
        self.more = model.cfg.SUNET.MORE_OBJECTS != "never"
        # A trace would fix the number of turns of a loop in Python, so users' rules must opt in.
        rule = type(model.fusion)
        self.fuses = vars(rule).get("traceable", rule.__module__.startswith("sunet."))
        self.outputs = NETWORK_OUTPUTS | (FUSED_OUTPUTS if self.fuses else {})
        self.inner = {name: {0: "proposals"} for name in CANDIDATES if model.labels.things}

    def forward(self, image: Tensor, more: Tensor) -> list[Tensor]:
        (observed,) = self.network.observe([image.float()], more)
        chosen: list[Tensor] = []

        def mask_logits(boxes: Boxes, classes: Tensor) -> Tensor:
            # The mask head gets copies, or the tracer would move the cut to a later use.
            chosen.extend([boxes.tensor.clone(), classes.clone()])
            return observed.mask_logits(Boxes(chosen[0].clone()), chosen[1].clone())

        evidence = replace(observed, mask_logits=mask_logits).reported_as(self.numbering)
        semantic, things = evidence.semantic, evidence.things(self.network.fusion, self.more)
        results = [semantic.values, chosen[0], things.scores, chosen[1], things.mask_logits]
        if self.fuses:
            ids, classes, scores, _ = self.network.fusion(semantic, things, semantic.size)
            results += [ids, self.numbering.category_ids(classes), scores]
        return results + [evidence.boxes, evidence.class_logits][: len(self.inner)]


def export_onnx(
    checkpoint: str,
    out: Path,
    config: ConfigSource | None,
    overrides: Overrides,
    calibration: list[Record] | None = None,
) -> None:
    """Write the graph in fp32 or, given the records of some typical pictures, in int8."""
    onnx = import_onnx_package("onnx")
    portable = {"MODEL.DEVICE": "cpu", "SUNET.PRECISION": "fp32", "SUNET.COMPILE": False}
    model = TrainedModel.load(checkpoint, config, as_dict(overrides) | portable)
    module = _Graph(model)
    if not module.fuses:
        logger.warning(
            f"{type(model.fusion).__name__} does not say `traceable = True`, so the graph ends "
            "before the fusion. The file gives segments only through sunet"
        )
    test_image = _noise(230, 420)
    expected = module.network.observe([test_image])[0].semantic.values
    if calibration:
        adapt_modules(module)
    graph = _trace(module)
    _check(graph, test_image, expected)
    if calibration:
        quantize(graph, _calibration_images(model, calibration))

    description = model.description or Description(model.cfg, model.labels)
    content = replace(description, cfg=model.cfg).to_json() | {
        "checksum": checksum(graph),
        "precision": "int8" if calibration else "fp32",
        "parameters": module.network.parameter_count,
        "semantic_stride": module.network.sem_seg_head.common_stride,
        "resize": _resizing_rule(model.cfg),
        "channel_order": model.cfg.INPUT.FORMAT,
    }
    if learned := model.fusion.state_dict():
        tensors = {name: tensor.contiguous() for name, tensor in learned.items()}
        content["fusion"] = base64.b64encode(safetensors.torch.save(tensors)).decode()
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(content)})
    with replacing(out) as file:
        file.write(graph.SerializeToString())


def _resizing_rule(cfg: CfgNode) -> dict[str, float]:
    """A picture is resized by the smallest of the factors that these limits allow."""
    ours, stock = cfg.SUNET.INPUT, cfg.INPUT
    if ours.SCALE:
        return {"scale": ours.SCALE * usual_zoom(cfg)}
    if ours.SAME_SCALE or not stock.MIN_SIZE_TEST:
        limit = {"long_side": ours.MAX_SIDE} if ours.MAX_SIDE else {}
        return {"scale": usual_zoom(cfg) if ours.SAME_SCALE else 1.0} | limit
    return {"short_side": stock.MIN_SIZE_TEST, "long_side": stock.MAX_SIZE_TEST}


def _calibration_images(model: TrainedModel, records: list[Record]) -> Iterator[np.ndarray]:
    """Random crops of the network's input, from pictures that are spread over the records."""
    random = np.random.default_rng(0)
    for index in random.permutation(len(records))[:CALIBRATION_PICTURES]:
        image = model.prepare(read_record_picture(records[index]))["image"].numpy()
        top, left = random.integers(
            np.maximum(np.subtract(image.shape[1:], CALIBRATION_CROP), 0) + 1
        )
        height, width = CALIBRATION_CROP
        yield np.ascontiguousarray(image[:, top : top + height, left : left + width])


def _noise(height: int, width: int) -> Tensor:
    return torch.randint(256, (3, height, width), dtype=torch.uint8, generator=torch.Generator())


def _trace(module: _Graph) -> Any:
    onnx, buffer = import_onnx_package("onnx"), io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The tracer remarks on each of Detectron2's assertions.
        torch.onnx.export(
            module.eval(),
            (_noise(200, 300), torch.tensor(True)),
            buffer,  # type: ignore[arg-type]
            input_names=["image", MORE],
            output_names=[*module.outputs, *module.inner],
            dynamic_axes={"image": {1: "height", 2: "width"}, **module.outputs, **module.inner},
            opset_version=OPSET,
            dynamo=False,  # `torch.export` cannot follow shapes that depend on the data.
        )
    model = onnx.load_from_string(buffer.getvalue())
    graph, count = model.graph, len(module.outputs)
    if len(graph.input) > 1:  # The switch was an input so that the trace keeps it.
        graph.initializer.append(
            onnx.helper.make_tensor(MORE, onnx.TensorProto.BOOL, [], [module.more])
        )
    graph.value_info.extend([*graph.input[1:], *graph.output[count:]])
    del graph.input[1:], graph.output[count:]
    return model


def _check(model: Any, image: Tensor, expected: Tensor) -> None:
    """Refuse a graph in which the trace has fixed something that depends on the picture."""
    session = open_session(cut(model, ["image"], ["semantic_logits"]))
    try:
        (logits,) = session.run(None, {"image": image.numpy()})
    except Exception as error:  # ONNX Runtime's errors share no other base.
        cause = str(error).splitlines()[0][:200]
    else:
        same_shape = logits.shape == expected.shape
        if same_shape and np.abs(logits - expected.numpy()).mean() <= 0.01 * expected.abs().mean():
            return
        cause = "its semantic logits differ from the model's"
    raise InputError(
        f"this model cannot be exported, as its graph is wrong at other picture sizes ({cause}). "
        "Its backbone or its semantic head computes with sizes or values in Python"
    )
