"""What a graph's values are for, which decides how much precision they need."""

import math
from collections import Counter
from collections.abc import Sequence

import onnx

from trtpool.graph.facts import Facts
from trtpool.graph.nodes import all_nodes, subgraphs, values_read
from trtpool.graph.rewriting import optional_input
from trtpool.ops.base import OPERATORS

PRODUCT_OPS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
ARITHMETIC_OPS = frozenset({"Add", "Div", "Mul", "Sub", "Sum"})
_ALL_DATA = PRODUCT_OPS | ARITHMETIC_OPS | {"BatchNormalization", "Clip", "Concat", "Max", "Min", "PRelu", "Pow"}
# Their results are of the order of their inputs' roots, or smaller.
_SHRINKING_OPS = frozenset({
    "BatchNormalization", "Cos", "Erf", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "Log",
    "LpNormalization", "Pow", "RMSNormalization", "Reciprocal", "Shape", "Sigmoid", "Sin", "Softmax", "Sqrt", "Tanh",
})  # fmt: skip
_LONG_SUM = 64  # terms
_ROUNDING_OPS = ("Ceil", "Floor", "Round")
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def data_inputs(node: onnx.NodeProto) -> list[int]:
    """Those that share the result's type, as against boxes, indices, sizes and conditions."""
    if operator_class := OPERATORS.get((node.domain, node.op_type)):
        return list(operator_class.get_data_inputs(len(node.input)))
    places = {"Pad": (0, 2), "Where": (1, 2)}.get(
        node.op_type, range(len(node.input) if node.op_type in _ALL_DATA else 1)
    )
    return [index for index in places if optional_input(node, index)]


class Roles:
    def __init__(self, facts: Facts) -> None:
        self.large: set[str] = set()  # powers and long sums, and what is made of them before it is scaled down
        self.dequantized: set[str] = set()
        self.features: set[str] = set()  # they go on into a convolution or a matrix product
        self.coordinates: set[str] = set()  # they become boxes, sampling positions, indices or sizes
        nodes = list(all_nodes(facts.nodes))
        for node in nodes:
            shrinks = node.op_type in _SHRINKING_OPS or (
                node.op_type == "Div" and self.large.issuperset(node.input[1:])
            )
            coordinate_inputs = _get_coordinate_inputs(node)
            operands = [name for index, name in enumerate(node.input) if index not in coordinate_inputs]
            if _grows(node, facts) or (not shrinks and self.large.intersection(operands)):
                self.large.update(node.output)
            if node.op_type == "DequantizeLinear" or (
                node.op_type in ("Reshape", "Transpose") and self.dequantized.intersection(node.input[:1])
            ):
                self.dequantized.update(node.output)
        for node in reversed(nodes):
            self._trace_back(node)

    def _trace_back(self, node: onnx.NodeProto) -> None:
        if node.op_type in ("Shape", "Size"):
            return
        data = values_read(node) if subgraphs(node) else [node.input[index] for index in data_inputs(node)]
        if node.op_type in PRODUCT_OPS:
            self.features.update(() if self.coordinates.intersection(node.output) else data)
            return
        if self.features.intersection(node.output):
            self.features.update(data)
        to_integers = node.op_type == "Cast" and any(a.name == "to" and a.i in _INTEGERS for a in node.attribute)
        if to_integers or node.op_type in _ROUNDING_OPS or self.coordinates.intersection(node.output):
            self.coordinates.update(data)
        self.coordinates.update(optional_input(node, index) for index in _get_coordinate_inputs(node))


def _get_coordinate_inputs(node: onnx.NodeProto) -> Sequence[int]:
    if operator_class := OPERATORS.get((node.domain, node.op_type)):
        return operator_class.get_coordinate_inputs(len(node.input))
    if node.op_type == "GridSample" or "ROI" in node.op_type.upper():  # an alias, or a user's plugin
        return (1,)
    return (0,) if node.op_type == "NonMaxSuppression" else ()


def _grows(node: onnx.NodeProto, facts: Facts) -> bool:
    if node.op_type == "Pow":
        exponent = facts.value(optional_input(node, 1))
        return exponent is None or bool((exponent > 1).any())
    if node.op_type in ("ReduceL1", "ReduceSum") and node.input and node.output:
        before, after = facts.shape(node.input[0]), facts.shape(node.output[0])
        summed = list((Counter(before) - Counter(after)).elements())
        return before is None or min(summed, default=1) < 0 or math.prod(summed) >= _LONG_SUM
    is_square = node.op_type == "Mul" and len(set(node.input)) == 1
    return is_square or node.op_type in ("CumSum", "Exp", "ReduceSumSquare")
