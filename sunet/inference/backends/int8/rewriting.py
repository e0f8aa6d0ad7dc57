"""Rewriting an exported graph for ONNX Runtime's integer kernels, node by node."""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from sunet.inference.backends.int8.byte_graph import ByteGraph
from sunet.inference.backends.int8.calibration import Code, Statistics, calibrate, round_weights
from sunet.inference.backends.int8.modules import MICROSOFT
from sunet.inference.backends.int8.plan import JOINING, MOVING, Plan, settings_of

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]  # where a transposition puts the channels


def quantize(model: Any, images: Iterable[np.ndarray]) -> None:
    """Rewrite the model in place, with ranges measured on these (3, H, W) uint8 images."""
    plan = Plan(model.graph)
    rewriter = _Rewriter(plan, calibrate(model, plan.to_measure(), images))
    for node in plan.nodes:
        rewriter.rewrite(node)
    rewriter.new.replace_in(model)


class _Rewriter:
    """A node whose input was never measured, such as an unused mask head, stays in floats."""

    def __init__(self, plan: Plan, statistics: dict[str, Statistics]) -> None:
        self.plan, self.statistics, self.new = plan, statistics, ByteGraph()

    def rewrite(self, node: Any) -> None:
        plan, new = self.plan, self.new
        kind, source, result = node.op_type, next(iter(node.input), ""), node.output[0]
        in_bytes, goes_on = source in new.computed, result in plan.wanted
        measured = source in self.statistics
        if result in new.absorbed:
            return
        if measured and plan.is_conv(node) and (goes_on or not plan.is_linear(node)):
            self._conv(node)
        elif measured and plan.is_linear(node) and (in_bytes or plan.is_wide(node)):
            self._linear(node)
        elif measured and goes_on and kind == "MaxPool":
            self._pool(node)
        elif plan.is_sampling(node) and node.input[1] in new.computed:
            self._sample(node)
        elif goes_on and kind in JOINING and self._can_join(node):
            self._join(node)
        elif in_bytes and (kind in MOVING or (goes_on and kind == "Resize")):
            operand, _, zero = new.operand(source)
            others = [node.input[1], zero] if kind == "Pad" else node.input[1:]
            new.produce(kind, [operand, *others], result, new.codes[source], **settings_of(node))
        elif in_bytes and kind == "Relu" and new.codes[source].zero == 0:
            new.produce("Identity", new.operand(source)[:1], result, new.codes[source])
        else:
            new.nodes.append(node)

    def _conv(self, node: Any) -> None:
        new, result, weights = self.new, node.output[0], self.plan.weights(node)
        source, name, factors = self._smoothed(node, weights)
        inputs, code = self._operand(source), self._result_code(result)
        rounded, scales, bias = self._rounded(node, weights, factors)
        whole_bias = (bias / (scales * new.codes[source].scale)).round().clip(-(2**30), 2**30)
        inputs += [new.constant(f"{name}_i8", rounded), new.constant(f"{name}_scales", scales)]
        inputs += [new.constant("zero_i8", np.int8(0)), *new.code(result, code)]
        inputs += [new.constant(f"{result}_bias", whole_bias.astype(np.int32))]
        new.produce("QLinearConv", inputs, result, code, **settings_of(node))

    def _linear(self, node: Any) -> None:
        """Integer products with a result in floats."""
        new, weights = self.new, self.plan.weights(node)
        weights = weights.T if node.op_type == "MatMul" else weights
        source, name, factors = self._smoothed(node, weights)
        rounded, scales, bias = self._rounded(node, weights, factors)
        result, gain, shift = self.plan.affine_tail(node, len(weights))
        rounded, scales = rounded.reshape(len(rounded), -1), (gain * scales).astype(np.float32)
        bias, (rows, scale, zero) = (gain * bias + shift).astype(np.float32), new.operand(source)
        if node.op_type == "Conv":
            rows = new.emit("Transpose", [rows], f"{result}_rows", perm=TO_LAST)
            results = [f"{result}_product"]
        else:
            results = self.plan.equal_parts(result)
        new.absorbed.update([result, *results])
        parts = zip(
            results, *(np.split(values, len(results)) for values in (rounded, scales, bias))
        )
        for n, (part, matrix, own_scales, own_bias) in enumerate(parts):
            inputs = [rows, new.constant(f"{name}_i8_{n}", matrix.T), scale]
            inputs += [new.constant(f"{part}_scales", own_scales), zero, ""]
            inputs += [new.constant(f"{part}_bias", own_bias)]
            new.emit("MatMulIntegerToFloat", inputs, part, domain=MICROSOFT)
        if node.op_type == "Conv":
            new.emit("Transpose", results, result, perm=TO_FIRST)

    def _smoothed(self, node: Any, weights: np.ndarray) -> tuple[str, str, Any]:
        """Scale the channels of a linear layer's input, if that is yet to be rounded.

        Returns the names of the input and of the weights to use, and the channels' factors.
        """
        new, (source, name) = self.new, node.input[:2]
        if source in new.computed or not self.plan.is_linear(node):
            return source, name, 1
        seen = self._seen_by(node)
        factors = seen.smoothing(weights.reshape(len(weights), -1))
        shaped = factors.reshape(weights.shape[1:])
        by = new.constant(f"{name}_factors", shaped)
        source = new.emit("Mul", [source, by], f"{node.output[0]}_smoothed")
        new.convert(source, Code.covering(*seen.extent(factors)))
        return source, f"{name}_smoothed", shaped

    def _rounded(self, node: Any, weights: np.ndarray, factors: Any) -> tuple[np.ndarray, ...]:
        """Integer weights, their scales, and a bias that makes up for the rounding's mean error."""
        rounded, scales = round_weights(weights / factors)
        errors = (rounded.T * scales).T * factors - weights
        errors = errors.reshape(*errors.shape[:2], -1).sum(axis=2)
        means = np.mean(self._seen_by(node).means, axis=0)
        drift = errors @ means if errors.shape[1] == len(means) else np.zeros_like(scales)
        bias = self.plan.constants[node.input[2]] if len(node.input) > 2 else 0
        return rounded, scales, bias - drift

    def _seen_by(self, node: Any) -> Statistics:
        """Of a layer's input. One that runs several times has one set of rounded weights."""
        runs = self.plan.readers[node.input[1]] if self.plan.is_linear(node) else [node]
        sources = [run.input[0] for run in runs]
        return reduce(add, (self.statistics[name] for name in sources if name in self.statistics))

    def _pool(self, node: Any) -> None:
        """ONNX Runtime pools bytes quickly only if their channels are last."""
        new, source, result, settings = self.new, node.input[0], node.output[0], settings_of(node)
        rows = new.emit("Transpose", self._operand(source)[:1], f"{result}_in", perm=TO_LAST)
        rows = new.emit("NhwcMaxPool", [rows], f"{result}_out", domain=MICROSOFT, **settings)
        new.produce("Transpose", [rows], result, new.codes[source], perm=TO_FIRST)

    def _sample(self, node: Any) -> None:
        """One piece of `WeightedRows`. All pieces share the code of their concatenation."""
        new, (weights, rows), result = self.new, node.input, node.output[0]
        whole = self.statistics.get(self.plan.readers[result][0].output[0])
        low, high = whole.extent() if whole else (0, 0)
        # A few boxes may be all that was measured, so the table's own range is covered too.
        scale, zero = new.codes[rows]
        code = Code.covering(min(low, -zero * scale), max(high, (255 - zero) * scale))
        new.convert(weights, Code.covering(0, 1))
        inputs = [*new.operand(weights), *new.operand(rows), *new.code(result, code)]
        new.produce("QLinearMatMul", inputs, result, code)

    def _can_join(self, node: Any) -> bool:
        known = self.new.computed, self.statistics, self.plan.constants
        all_known = all(any(name in names for names in known) for name in node.input)
        some_bytes = not self.new.computed.isdisjoint(node.input)
        return all_known and some_bytes and node.output[0] in self.statistics

    def _join(self, node: Any) -> None:
        new, kind, result, settings = self.new, node.op_type, node.output[0], settings_of(node)
        operands = [part for name in node.input for part in self._operand(name)]
        if kind == "Concat" and len({new.codes[name] for name in node.input}) == 1:
            new.produce(kind, operands[::3], result, new.codes[node.input[0]], **settings)
            return
        code = self._result_code(result)
        own = new.code(result, code)
        inputs = own + operands if kind == "Concat" else operands + own
        new.produce(f"QLinear{kind}", inputs, result, code, domain=MICROSOFT, **settings)

    def _result_code(self, name: str) -> Code:
        """Before a ReLU no negative value is needed, and leaving them out does the ReLU's work."""
        low, high = self.statistics[name].extent()
        rectified = all(reader.op_type == "Relu" for reader in self.plan.readers[name])
        return Code.covering(0 if rectified else low, high)

    def _operand(self, name: str) -> list[str]:
        """As `ByteGraph.operand`, for a tensor that may so far exist only in floats."""
        if name not in self.new.codes:
            values = self.plan.constants.get(name)
            low, high = (
                self.statistics[name].extent() if values is None else (values.min(), values.max())
            )
            self.new.convert(name, Code.covering(float(low), float(high)))
        return self.new.operand(name)
