"""The names of an exported graph's tensors, cutting the graph between them, and running it."""

import hashlib
import importlib
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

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


def open_session(model: Any, device: str = "cpu") -> Any:
    """ONNX Runtime on as many threads as torch has. It takes the CPU if it cannot use `device`."""
    # Its official builds send usage data by default. The variable counts only before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_onnx_package("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Torch runs next.
    options.enable_mem_pattern = False  # It would plan its memory anew for each picture size.
    options.log_severity_level = 3
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.startswith("cuda") and "CUDAExecutionProvider" in runtime.get_available_providers():
        index = torch.device(device).index
        if index is None:  # Each process of a run has chosen its own.
            index = torch.cuda.current_device() if torch.cuda.is_available() else 0
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": index}))
    return runtime.InferenceSession(model.SerializeToString(), options, providers)


def checksum(model: Any) -> str:
    """A hash of a model's weights. ONNX has none of its own, so zeroed bytes would load."""
    digest = hashlib.sha256()
    for tensor in model.graph.initializer:
        digest.update(tensor.raw_data)
    return digest.hexdigest()


def cut(
    model: Any, inputs: Sequence[str], outputs: Sequence[str], known: Sequence[Any] = ()
) -> Any:
    """The part of a model between these tensors. ONNX's `Extractor` loses what loops read.

    Args:
        known: the types of those inputs that the model does not describe.
    """
    graph, onnx = model.graph, import_onnx_package("onnx")
    nodes, needed = _needed_for(graph, outputs, inputs)
    described = {
        value.name: value for value in (*graph.value_info, *graph.input, *graph.output, *known)
    }
    part = onnx.helper.make_graph(
        nodes,
        graph.name,
        [described[name] for name in inputs],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in graph.initializer if tensor.name in needed],
    )
    return onnx.helper.make_model(
        part, opset_imports=model.opset_import, ir_version=model.ir_version
    )


def other_inputs(graph: Any, inputs: Sequence[str], output: str) -> list[str]:
    """What else the step from `inputs` to `output` reads, of the tensors that the image gives."""
    from_image, from_inputs = {"image"}, set(inputs)
    found: dict[str, None] = {}
    for node in _needed_for(graph, [output], inputs)[0]:
        read = list(reads(node))
        if from_inputs.intersection(read):
            from_inputs.update(node.output)
            found |= dict.fromkeys(name for name in read if name in from_image)
        elif from_image.intersection(read):
            from_image.update(node.output)
    return list(found)


def remove_unused(graph: Any) -> None:
    """Drop the nodes and the weights that no output needs."""
    nodes, needed = _needed_for(graph, [value.name for value in graph.output])
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    del graph.node[:], graph.initializer[:]
    graph.node.extend(nodes)
    graph.initializer.extend(weights)


def reads(node: Any) -> Iterator[str]:
    """A node's inputs, and those of the nodes in its branches or its loop."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def _needed_for(
    graph: Any, outputs: Sequence[str], given: Collection[str] = ()
) -> tuple[list[Any], set[str]]:
    """The nodes, in order, and the tensors that compute `outputs` from the `given` ones."""
    nodes, needed = [], set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output).difference(given):
            nodes.append(node)
            needed.update(reads(node))
    return nodes[::-1], needed.difference(given)
