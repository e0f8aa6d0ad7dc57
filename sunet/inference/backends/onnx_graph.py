"""The names of an exported graph's tensors, and cutting the graph between them."""

import hashlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

from detectron2.config import CfgNode

from sunet.utils.errors import InputError

METADATA_KEY = "sunet"
# Inner tensors: the box head's outputs, and the constant that lets a crowd have more proposals.
CANDIDATES = ("candidate_boxes", "class_logits")
MORE = "more_objects"


def import_onnx_package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            "ONNX needs two more packages: pip install onnx 'onnxruntime>=1.25'"
        ) from None


def pyramid_names(cfg: CfgNode) -> list[str]:
    """The inner tensors that the mask head reads."""
    return [f"pyramid_{name}" for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]


def checksum(model: Any) -> str:
    """A hash of a model's weights. ONNX has none of its own, so zeroed bytes would load."""
    digest = hashlib.sha256()
    for tensor in model.graph.initializer:
        digest.update(tensor.raw_data)
    return digest.hexdigest()


def cut(model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    """The part of a model between these tensors. ONNX's `Extractor` loses what loops read."""
    graph, helper = model.graph, import_onnx_package("onnx").helper
    nodes, needed = [], set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output).difference(inputs):
            nodes.append(node)
            needed.update(_reads(node))
    described = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    part = helper.make_graph(
        nodes[::-1],
        graph.name,
        [described[name] for name in inputs],
        [described[name] for name in outputs],
        [tensor for tensor in graph.initializer if tensor.name in needed - set(inputs)],
    )
    return helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)


def _reads(node: Any) -> Iterator[str]:
    """A node's inputs, and those of the nodes in its branches or its loop."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
