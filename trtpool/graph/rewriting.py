"""Replacing nodes, in the main graph and in If and Loop bodies."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

from trtpool.graph.model import Model
from trtpool.graph.nodes import all_values_read, replace_nodes, subgraphs, values_read
from trtpool.ops.base import OPERATORS, Operator
from trtpool.tensors import Array

# Their output holds values of their first input, and so has its type.
SELECTING_OPS = frozenset({
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GlobalMaxPool", "Identity", "MaxPool", "Reshape", "Slice",
    "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip
_QUANTIZED_POOLS = ("QLinearAveragePool", "QLinearGlobalAveragePool")


def keeps_type(node: onnx.NodeProto) -> bool:
    """Whether its output has the type of its first input, even if that is 8-bit."""
    return node.op_type in {"": SELECTING_OPS, "com.microsoft": _QUANTIZED_POOLS}.get(node.domain, ())


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def optional_input(node: onnx.NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def constant_tensor(node: onnx.NodeProto) -> TensorProto | None:
    """The value of a Constant node, unless it is sparse or text."""
    for form, value in attributes(node).items():
        if form == "value":
            return value
        if form.startswith(("value_int", "value_float")):
            return numpy_helper.from_array(np.array(value, np.int64 if form.startswith("value_int") else np.float32))
    return None


def with_inputs(node: onnx.NodeProto, inputs: Mapping[int, str]) -> onnx.NodeProto:
    """A copy that reads these values instead."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for index, name in inputs.items():
        copy.input[index] = name
    return copy


class Scope:
    """What can be told of the values made so far without running shape inference, which would copy the weights."""

    def __init__(self, model: Model, graph: onnx.GraphProto, outer: "Scope | None") -> None:
        self._model = model
        self.opset = model.opset
        self._constants: ChainMap[str, TensorProto] = outer._constants.new_child() if outer else ChainMap()
        self.types: ChainMap[str, int] = outer.types.new_child() if outer else ChainMap()
        self.types.update({value.name: value.type.tensor_type.elem_type for value in graph.input})
        for weights in graph.initializer:
            self._add_constant(weights.name, weights)

    def constant(self, name: str) -> Array | None:
        return self._model.read(self._constants[name]) if name in self._constants else None

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def quantized_type(self, node: onnx.NodeProto) -> int | None:
        """The integer side of a QuantizeLinear or DequantizeLinear."""
        if zero_point := optional_input(node, 2):
            return self.types.get(zero_point)
        if node.op_type == "QuantizeLinear":
            return attributes(node).get("output_dtype") or TensorProto.UINT8
        return self.types.get(optional_input(node, 0))

    def note(self, node: onnx.NodeProto) -> None:
        if (node.domain and not keeps_type(node)) or not node.output:
            return
        first, output = optional_input(node, 0), node.output[0]
        if node.op_type == "Constant":
            if value := constant_tensor(node):
                self._add_constant(output, value)
        elif node.op_type == "Identity" and first in self._constants:
            self._add_constant(output, self._constants[first])
        elif node.op_type == "Cast":
            self.types[output] = attributes(node).get("to", 0)
        elif node.op_type == "QuantizeLinear":
            self.types[output] = self.quantized_type(node) or 0
        elif keeps_type(node) and first in self.types:
            self.types.update(dict.fromkeys(node.output if node.op_type == "Split" else [output], self.types[first]))

    def _add_constant(self, name: str, value: TensorProto) -> None:
        if value.data_type != TensorProto.STRING:
            self._constants[name] = value
        self.types[name] = value.data_type


class Replacement:
    """The nodes that take one node's place. While there are none, the node stays."""

    def __init__(self, model: Model, original: onnx.NodeProto) -> None:
        self._model = model
        self._original = original
        self.nodes: list[onnx.NodeProto] = []

    @property
    def label(self) -> str:
        return self._model.label(self._original.name, self._original.op_type)

    def add(self, op_type: str, *inputs: str, output: str = "", **settings: Any) -> str:
        name = f"trtpool::{len(self._model.origins)}"
        self._model.origins[name] = self.label
        self.nodes.append(helper.make_node(op_type, inputs, [output or name], name, **settings))
        return output or name

    def add_pooling(self, name: str, domain: str, op_type: str, *inputs: str, **settings: Any) -> str:
        """A node that the reports list, and so call by the `name` of one of the user's."""
        output = self.add(op_type, *inputs, domain=domain, **settings)
        self.nodes[-1].name = name
        return output

    def add_operator(self, name: str, operator: Operator, *inputs: str) -> list[str]:
        """`add_pooling` for an operator. Returns all of its outputs."""
        domain, op_type = next(key for key, operator_class in OPERATORS.items() if operator_class is type(operator))
        settings = {field: value for field, value in vars(operator).items() if value not in (None, ())}
        output = self.add_pooling(name, domain, op_type, *inputs, **settings)
        self.nodes[-1].output.extend(f"{output}:{index}" for index in range(1, len(operator.output_dtypes)))
        return list(self.nodes[-1].output)

    def add_arithmetic(self, op_type: str, name: str, operand: ArrayLike) -> str:
        """A binary node whose second operand is a float32 constant."""
        return self.add(op_type, name, self.constant(operand, np.float32))

    def gather(self, name: str, indices: ArrayLike, axis: int) -> str:
        return self.add("Gather", name, self.constant(indices, np.int64), axis=axis)

    def finish(self) -> None:
        """Make the last node's result the original's."""
        self.nodes[-1].output[0] = self._original.output[0]

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def cast(self, name: str, scope: Scope, to: int) -> str:
        """A constant is converted here, because TensorRT takes an 8-bit one only into a DequantizeLinear."""
        known = scope.constant(name)
        return (
            self.add("Cast", name, to=to)
            if known is None
            else self.constant(known, helper.tensor_dtype_to_np_dtype(to))
        )

    def ones_after(self, shape: str, axes: int) -> str:
        """A 1 for each axis of `shape` but the first `axes`."""
        count = self.add("Sub", self.add("Shape", shape), self.constant([axes], np.int64))
        count = self.add("Max", count, self.constant([0], np.int64))
        return self.add("ConstantOfShape", count, value=numpy_helper.from_array(np.ones(1, np.int64)))


Rule = Callable[[onnx.NodeProto, Scope, Replacement], None]


def rewrite(model: Model, *rules: Rule) -> bool:
    """Offer every node, in order, to rules that each concern other nodes. True if any was replaced."""
    return _visit(model, rules, model.proto.graph, None)


def leading_to(values: Iterable[str], graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    needed, nodes = set(values), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(values_read(node))
            nodes.append(node)
    return nodes[::-1]


def drop_unread(graph: onnx.GraphProto) -> None:
    """Remove the nodes and weights that no output needs."""
    kept = leading_to([value.name for value in graph.output], graph)
    if len(kept) < len(graph.node):
        replace_nodes(graph, kept)
    for body in (body for node in graph.node for body in subgraphs(node)):
        drop_unread(body)
    # An input that lost its weights would have to be fed.
    needed = all_values_read(graph) | {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def _visit(model: Model, rules: Sequence[Rule], graph: onnx.GraphProto, outer: Scope | None) -> bool:
    scope, nodes, changed, body_changed = Scope(model, graph, outer), [], False, False
    for node in graph.node:
        for body in subgraphs(node):
            body_changed |= _visit(model, rules, body, scope)
        replacement = Replacement(model, node)
        for rule in rules:
            rule(node, scope, replacement)
        changed |= bool(replacement.nodes)
        for kept in replacement.nodes or [node]:
            scope.note(kept)
            nodes.append(kept)
    if changed:
        replace_nodes(graph, nodes)
        del graph.value_info[:]  # it may now be wrong, and the parser infers its own
    return changed or body_changed
