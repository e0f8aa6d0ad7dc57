"""`sunet export`: one ONNX graph from an image of any size to semantic logits and detections."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from detectron2.structures import Boxes
from torch import Tensor, nn

from sunet.checkpoint.weights import describe_model
from sunet.config import as_overrides
from sunet.inference.backends.onnx_network import METADATA_KEY, import_onnx_package, pyramid_names
from sunet.inference.backends.torch_network import TorchNetwork
from sunet.inference.trained_model import TrainedModel
from sunet.io.files import replacing
from sunet.modeling.heads.instance import mask_logits, score_proposals
from sunet.utils.errors import InputError

OPSET = 19  # the first with DeformConv

# The graph's outputs, with the axes that vary.
OUTPUTS = {
    "semantic_logits": {1: "padded_height/4", 2: "padded_width/4"},
    "boxes": {0: "detections"},
    "scores": {0: "detections"},
    "classes": {0: "detections"},
    "mask_logits": {0: "detections"},
}


class _Graph(nn.Module):
    def __init__(self, network: TorchNetwork) -> None:
        super().__init__()
        self.model = network.model

    def forward(self, image: Tensor, score_threshold: Tensor) -> tuple[Tensor, ...]:
        """The outputs, then the inner tensors at which `OnnxNetwork` cuts the graph in two."""
        model = self.model
        images = model.preprocess_image([{"image": image.float()}])
        features, semantic = model.dense_outputs(images)
        (proposals,), _ = model.proposal_generator(images, features)
        boxes, class_logits = score_proposals(model.roi_heads, features, proposals)
        model.fusion.score_threshold = score_threshold
        things = model.fusion.select(boxes, class_logits.softmax(dim=1), proposals.image_size)
        chosen, classes = things.pred_boxes.tensor, things.pred_classes
        pyramid = {name: features[name] for name in model.roi_heads.mask_in_features}
        # On copies, or the tracer would move the cut to the last cast of each tensor.
        copies = {name: level.clone() for name, level in pyramid.items()}
        masks = mask_logits(model.roi_heads, copies, [Boxes(chosen.clone())], classes.clone())
        return (
            semantic[0],
            chosen,
            things.scores,
            classes,
            masks,
            boxes,
            class_logits,
            *pyramid.values(),
        )


def export_onnx(checkpoint: str, out: Path, config: str | None, overrides: list[Any]) -> None:
    if out.suffix.lower() != ".onnx" or Path(checkpoint).suffix.lower() == ".onnx":
        raise InputError(f"{out}: export reads a checkpoint and writes a file that ends in .onnx")
    onnx = import_onnx_package("onnx")
    # Detectron2's own RPN, because it can be traced.
    portable = {
        "MODEL.DEVICE": "cpu",
        "SUNET.PRECISION": "fp32",
        "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    }
    model = TrainedModel.load(checkpoint, config, [*overrides, *as_overrides(portable)])
    assert isinstance(model.network, TorchNetwork)
    inner = ["candidate_boxes", "class_logits", *pyramid_names(model.cfg)]
    graph = onnx.load_from_string(_trace(_Graph(model.network), inner))

    # The threshold was an input so that the trace would meet detections; now it gets its value.
    threshold = model.cfg.MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH
    constant = onnx.helper.make_tensor("score_threshold", onnx.TensorProto.FLOAT, [], [threshold])
    graph.graph.initializer.append(constant)
    del graph.graph.input[1:]
    graph.graph.value_info.extend(graph.graph.output[len(OUTPUTS) :])
    del graph.graph.output[len(OUTPUTS) :]

    content = describe_model(model.cfg, model.labels)
    content["parameters"] = model.network.parameter_count
    content["semantic_stride"] = model.network.model.sem_seg_head.common_stride
    # A file that is handed on should not tell where its training data lay.
    paths = (
        "DATASETS.",
        "SUNET.DATA.IMAGES",
        "SUNET.DATA.VAL_IMAGES",
        "OUTPUT_DIR",
        "MODEL.WEIGHTS",
    )
    content["config"] = {k: v for k, v in content["config"].items() if not k.startswith(paths)}
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(content)})
    with replacing(out) as file:
        file.write(graph.SerializeToString())


def _trace(graph: _Graph, inner: list[str]) -> bytes:
    axes = {"image": {1: "height", 2: "width"}, **OUTPUTS}
    axes |= {name: {0: "proposals"} for name in inner[:2]}
    axes |= {name: {2: f"{name}_height", 3: f"{name}_width"} for name in inner[2:]}
    image = torch.randint(256, (3, 200, 300), dtype=torch.uint8, generator=torch.Generator())
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer remarks on each of Detectron2's assertions
        torch.onnx.export(
            graph.eval(),
            (image, torch.tensor(-1.0)),
            buffer,
            input_names=["image", "score_threshold"],
            output_names=[*OUTPUTS, *inner],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,  # `torch.export` cannot follow shapes that depend on the data
        )
    return buffer.getvalue()
