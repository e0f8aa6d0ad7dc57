"""Which nodes of a graph can run in 8 bits.

Convolutions and wide linear layers multiply integers. What lies between two convolutions stays in
bytes, so that a pyramid is never converted. Stems, depthwise convolutions, norms, attention, a
transformer's residual stream, all logits and boxes, and the fusion stay in floats.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from sunet.inference.backends.int8.modules import SCOPE
from sunet.inference.backends.onnx_graph import import_onnx_package, reads

# Operators that only move the values of their first input, so that bytes keep their code.
MOVING = ("Reshape", "Flatten", "Transpose", "Slice", "Gather", "Pad", "Identity")
JOINING = ("Add", "Mul", "Concat")
# Operators that work on bytes too, though with rounding, or only in some cases.
PASSING = ("Resize", "Relu", "MaxPool")
# A layer whose input and output are floats repays its conversions from this many weights.
WIDE = 100_000


def settings_of(node: Any) -> dict[str, Any]:
    value = import_onnx_package("onnx").helper.get_attribute_value
    return {attribute.name: value(attribute) for attribute in node.attribute}


class Plan:
    """The roles of a graph's nodes.

    Attributes:
        constants: the weights, by name.
        readers: the nodes that read each tensor.
        wanted: the tensors that reach an integer kernel through operators that work on bytes.
    """

    def __init__(self, graph: Any) -> None:
        to_array = import_onnx_package("onnx").numpy_helper.to_array
        self.nodes = list(graph.node)
        self.constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
        self.readers = defaultdict(list)
        aliases: dict[str, str] = {}  # The exporter gives a weight another name for each use.
        for node in self.nodes:
            node.input[:] = [aliases.get(name, name) for name in node.input]
            if node.op_type == "Identity" and node.input[0] in self.constants:
                aliases[node.output[0]] = node.input[0]
            for name in reads(node):
                self.readers[name].append(node)
        self.wanted: set[str] = set()
        for node in reversed(self.nodes):
            if self.is_sampling(node):
                self.wanted.add(node.input[1])
            elif self.is_conv(node) or (self.is_linear(node) and self.is_wide(node)):
                self.wanted.add(node.input[0])
            elif node.output[0] in self.wanted and node.op_type in (*MOVING, *PASSING, *JOINING):
                self.wanted.update(node.input if node.op_type in JOINING else node.input[:1])

    def weights(self, node: Any) -> np.ndarray:
        return self.constants.get(node.input[1], np.empty(0))

    def is_conv(self, node: Any) -> bool:
        """Neither a stem nor a depthwise convolution, whose kernels have few input channels."""
        return node.op_type == "Conv" and self.weights(node).shape[1:2] >= (8,)

    def is_linear(self, node: Any) -> bool:
        """A product with one matrix of weights, as a plain 1×1 convolution is too."""
        if self.is_conv(node):
            settings = settings_of(node)
            sizes = *settings["strides"], settings["group"], *self.weights(node).shape[2:]
            return max(sizes) == 1 and not any(settings["pads"])
        is_gemm = node.op_type == "Gemm" and settings_of(node).get("transB")
        return bool(is_gemm or node.op_type == "MatMul") and self.weights(node).ndim == 2

    def is_wide(self, node: Any) -> bool:
        return self.weights(node).size >= WIDE and "predictor" not in node.name

    def is_sampling(self, node: Any) -> bool:
        return node.op_type == "MatMul" and SCOPE in node.name

    def to_measure(self) -> list[str]:
        """The tensors that may need a code of their own."""
        names: list[str] = []
        reached: set[str] = set()  # by the results of integer kernels
        for node in self.nodes:
            kind, source, result = node.op_type, next(iter(node.input), ""), node.output[0]
            if self.is_conv(node) or kind == "MaxPool":
                names += [source, result]
            elif self.is_linear(node):
                names.append(source)
                continue
            elif kind in JOINING and result in self.wanted and reached & set(node.input):
                names += [*node.input, result]
            elif not self.is_sampling(node) and not (
                source in reached and kind in MOVING + PASSING
            ):
                continue
            reached.add(result)
        return [name for name in dict.fromkeys(names) if name not in self.constants]

    def affine_tail(self, node: Any, channels: int) -> tuple[str, np.ndarray, np.ndarray]:
        """The last tensor that is `gain` · the node's result + `shift`, with those (channels,).

        The nodes in between are a linear layer's bias and a transformer's layer scale.
        """
        result, gain, shift = node.output[0], np.ones(channels), np.zeros(channels)
        while node.op_type != "Conv" and len(self.readers[result]) == 1:
            (step,) = self.readers[result]
            values = [self.constants[name] for name in step.input if name in self.constants]
            if step.op_type not in ("Add", "Mul") or not values or values[0].shape != (channels,):
                break
            if step.op_type == "Add":
                shift = shift + values[0]
            else:
                gain, shift = gain * values[0], shift * values[0]
            result = step.output[0]
        return result, gain, shift

    def equal_parts(self, tensor: str) -> list[str]:
        """Query, key and value, if the tensor is only split into those, and else the tensor."""
        split, *others = self.readers[tensor] or [None]
        if split is None or others or split.op_type != "Split":
            return [tensor]
        feeds_attention = self.readers[split.output[0]][0].op_type == "MultiHeadAttention"
        return list(split.output) if feeds_attention else [tensor]
