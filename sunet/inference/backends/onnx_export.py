"""`sunet export`: one ONNX graph from an image of any size to its segments."""

import base64
import io
import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from detectron2.structures import Boxes
from torch import Tensor, nn

from sunet.checkpoint.stored import Description
from sunet.config import ConfigSource, Overrides, as_dict
from sunet.inference.backends.onnx_graph import (
    CANDIDATES,
    METADATA_KEY,
    MORE,
    checksum,
    import_onnx_package,
    pyramid_names,
)
from sunet.inference.trained_model import TrainedModel
from sunet.io.files import replacing
from sunet.modeling.meta_arch import PanopticRCNN

OPSET = 19  # the first with DeformConv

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
    """The model's own forward pass, returning also the tensors at which `OnnxNetwork` cuts it."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        assert isinstance(model.network, PanopticRCNN)
        self.network = model.network
        self.numbering = model.numbering
        self.more = model.cfg.SUNET.MORE_OBJECTS != "never"

    def forward(self, image: Tensor, more: Tensor) -> tuple[Tensor, ...]:
        (evidence,) = self.network.observe([image.float()], more)
        inner, chosen = [], []
        features: dict[str, Tensor] = getattr(evidence.mask_logits, "keywords", {}).get(
            "features", {}
        )

        def mask_logits(boxes: Boxes, classes: Tensor) -> Tensor:
            # The mask head gets copies, or the tracer would move each cut to a later use.
            chosen.extend([boxes.tensor.clone(), classes.clone()])
            copies = {name: level.clone() for name, level in features.items()}
            return self.network.mask_logits(Boxes(chosen[0].clone()), chosen[1].clone(), copies)

        if self.numbering.num_things:
            evidence = replace(evidence, mask_logits=mask_logits)
            pyramid = [features[name] for name in self.network.roi_heads.mask_in_features]
            inner = [evidence.boxes, evidence.class_logits, *pyramid]
        evidence = evidence.reported_as(self.numbering)
        things = evidence.things(self.network.fusion, self.more)
        segments = self.network.fusion(evidence.semantic, things, evidence.semantic.size)
        boxes, classes = chosen or (things.pred_boxes.tensor, things.pred_classes)
        return (
            evidence.semantic.values,
            boxes,
            things.scores,
            classes,
            things.mask_logits,
            segments.ids,
            self.numbering.category_ids(segments.classes),
            segments.scores,
            *inner,
        )


def export_onnx(
    checkpoint: str, out: Path, config: ConfigSource | None, overrides: Overrides
) -> None:
    onnx = import_onnx_package("onnx")
    portable = {"MODEL.DEVICE": "cpu", "SUNET.PRECISION": "fp32", "SUNET.COMPILE": False}
    model = TrainedModel.load(checkpoint, config, as_dict(overrides) | portable)
    inner = [*CANDIDATES, *pyramid_names(model.cfg)] if model.labels.things else []
    traced = _Graph(model)
    graph = onnx.load_from_string(_trace(traced, inner))

    # The switch was an input so that the trace keeps it; in the file it is a constant.
    for switch in graph.graph.input[1:]:
        graph.graph.value_info.append(switch)
        graph.graph.initializer.append(
            onnx.helper.make_tensor(MORE, onnx.TensorProto.BOOL, [], [traced.more])
        )
    del graph.graph.input[1:]
    count = len(NETWORK_OUTPUTS | FUSED_OUTPUTS)
    graph.graph.value_info.extend(graph.graph.output[count:])
    del graph.graph.output[count:]

    description = model.description or Description(model.cfg, model.labels)
    content = replace(description, cfg=model.cfg).to_json()
    content["checksum"] = checksum(graph)
    content["parameters"] = model.network.parameter_count
    content["semantic_stride"] = traced.network.sem_seg_head.common_stride
    if learned := model.fusion.state_dict():
        tensors = {name: tensor.contiguous() for name, tensor in learned.items()}
        content["fusion"] = base64.b64encode(safetensors.torch.save(tensors)).decode()
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(content)})
    with replacing(out) as file:
        file.write(graph.SerializeToString())


def _trace(graph: _Graph, inner: list[str]) -> bytes:
    outputs = NETWORK_OUTPUTS | FUSED_OUTPUTS
    axes = {"image": {1: "height", 2: "width"}, **outputs}
    axes |= {name: {0: "proposals"} for name in inner[:2]}
    axes |= {name: {2: f"{name}_height", 3: f"{name}_width"} for name in inner[2:]}
    image = torch.randint(256, (3, 200, 300), dtype=torch.uint8, generator=torch.Generator())
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer remarks on each of Detectron2's assertions
        torch.onnx.export(
            graph.eval(),
            (image, torch.tensor(True)),
            buffer,
            input_names=["image", MORE],
            output_names=[*outputs, *inner],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,  # `torch.export` cannot follow shapes that depend on the data
        )
    return buffer.getvalue()
