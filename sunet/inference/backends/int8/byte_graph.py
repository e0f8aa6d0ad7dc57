"""A graph under construction, whose tensors may exist both in floats and in bytes."""

from typing import Any

import numpy as np

from sunet.inference.backends.int8.calibration import Code
from sunet.inference.backends.int8.modules import MICROSOFT
from sunet.inference.backends.onnx_graph import import_onnx_package, remove_unused


class ByteGraph:
    """Every tensor keeps its name in floats, and has `_u8` added in bytes.

    Attributes:
        codes: of the tensors that exist in bytes.
        computed: those of them that an integer kernel gives.
        absorbed: tensors whose own node is no longer needed, as an earlier one gives them.
    """

    def __init__(self) -> None:
        self.onnx = import_onnx_package("onnx")
        self.nodes: list[Any] = []
        self.codes: dict[str, Code] = {}
        self.computed: set[str] = set()
        self.absorbed: set[str] = set()
        self._constants: dict[str, np.ndarray] = {}

    def emit(self, kind: str, inputs: list[str], result: str, **settings: Any) -> str:
        node = self.onnx.helper.make_node(kind, inputs, [result], f"{result}_node", **settings)
        self.nodes.append(node)
        return result

    def constant(self, name: str, values: Any) -> str:
        self._constants[name] = np.asarray(values)
        return name

    def code(self, name: str, code: Code) -> list[str]:
        """The names of the constants that hold a tensor's scale and zero."""
        scale = self.constant(f"{name}_scale", np.float32(code.scale))
        return [scale, self.constant(f"{name}_zero", np.uint8(code.zero))]

    def operand(self, name: str) -> list[str]:
        """The names of a tensor's bytes, scale and zero, as integer kernels take them."""
        return [f"{name}_u8", *self.code(name, self.codes[name])]

    def convert(self, name: str, code: Code) -> None:
        """Round a tensor of floats to bytes."""
        self.codes[name] = code
        self.emit("QuantizeLinear", [name, *self.code(name, code)], f"{name}_u8")

    def produce(self, kind: str, inputs: list[str], name: str, code: Code, **settings: Any) -> None:
        """Compute a tensor in bytes. Its floats are dropped at the end if nothing reads them."""
        self.codes[name] = code
        self.computed.add(name)
        self.emit(kind, inputs, f"{name}_u8", **settings)
        self.emit("DequantizeLinear", self.operand(name), name)

    def replace_in(self, model: Any) -> None:
        """Put these nodes in the place of the model's own."""
        from_array = self.onnx.numpy_helper.from_array
        del model.graph.node[:]
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(from_array(v, name) for name, v in self._constants.items())
        if all(opset.domain != MICROSOFT for opset in model.opset_import):
            model.opset_import.append(self.onnx.helper.make_opsetid(MICROSOFT, 1))
        remove_unused(model.graph)
