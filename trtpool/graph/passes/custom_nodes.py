"""Translating other projects' custom nodes into trtpool's operators, with standard nodes around them.

The added standard nodes are valid from opset 11, because `check` runs them in ONNX Runtime at the model's opset.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, get_origin

import onnx
from onnx import TensorProto

from trtpool.errors import ConversionError, TrtpoolError, require
from trtpool.graph.facts import Facts
from trtpool.graph.model import Model
from trtpool.graph.nodes import all_nodes, all_values_read
from trtpool.graph.rewriting import Replacement, Scope, rewrite
from trtpool.ops.attributes import count_used_outputs, format_input_counts, make_operator, read_attributes
from trtpool.tensors import Array, Shape

ANY_DOMAIN = "*"  # NVIDIA's parser finds a plugin by its name alone, so exporters write any domain
_IGNORED_ATTRIBUTES = ("plugin_version", "plugin_namespace")


@dataclass(frozen=True)
class NodeContext:
    """The node being translated, and where its replacement goes."""

    name: str
    inputs: Sequence[str]
    builder: Replacement
    get_constant: Callable[[str], Array | None]
    get_shape: Callable[[str], Shape | None]  # None if unknown. A dynamic size is negative


@dataclass(frozen=True, kw_only=True)
class CustomNode(ABC):
    """Its fields are the node's attributes, with the defaults of the project that defines it."""

    input_counts: ClassVar[Collection[int]] = (2,)

    @abstractmethod
    def translate(self, context: NodeContext) -> Sequence[str]:
        """Add the replacement, and return the value of each of the node's outputs."""


CUSTOM_NODES: dict[tuple[str, str], type[CustomNode]] = {}


def register_custom_node[Class: type[CustomNode]](*qualified_names: str) -> Callable[[Class], Class]:
    """Register the class under each `domain::op_type`."""

    def register(node_class: Class) -> Class:
        for qualified_name in qualified_names:
            domain, _, op_type = qualified_name.partition("::")
            CUSTOM_NODES[domain, op_type] = node_class
        return node_class

    return register


def find_custom_node(node: onnx.NodeProto) -> type[CustomNode] | None:
    return CUSTOM_NODES.get((node.domain, node.op_type)) or CUSTOM_NODES.get((ANY_DOMAIN, node.op_type))


def translate_custom_nodes(model: Model) -> None:
    if not any(map(find_custom_node, all_nodes(model.proto.graph.node))):
        return
    facts, used_values, problems = Facts(model, {}), all_values_read(model.proto.graph), []
    # The plugins' indices are int32, but PyTorch's exporter declares them as int64.
    declared_values = *model.proto.graph.value_info, *model.proto.graph.output
    int64_values = {value.name for value in declared_values if value.type.tensor_type.elem_type == TensorProto.INT64}

    def translate_node(node: onnx.NodeProto, scope: Scope, builder: Replacement) -> None:
        def get_constant(name: str) -> Array | None:
            return scope.constant(name) if scope.is_constant(name) else facts.value(name)

        if node_class := find_custom_node(node):
            try:
                values = _read_node(node, node_class).translate(
                    NodeContext(node.name, node.input, builder, get_constant, facts.shape)
                )
                require(
                    count_used_outputs(node, used_values) <= len(values),
                    f"its outputs are {list(node.output)}. Give it at most {len(values)}.",
                )
            except TrtpoolError as error:
                problems.append(f"{builder.label}: {error}")
                return
            model.origins[node.name] = builder.label  # errors name the operator that the user's file has
            for value, output in zip(values, node.output, strict=False):
                if output in int64_values:
                    builder.add("Cast", value, to=TensorProto.INT64, output=output)
                elif output in used_values:
                    builder.add("Identity", value, output=output)

    rewrite(model, translate_node)
    if problems:
        raise ConversionError(problems)


def _read_node(node: onnx.NodeProto, node_class: type[CustomNode]) -> CustomNode:
    require(
        len(node.input) in node_class.input_counts and all(node.input),
        f"its inputs are {list(node.input)}. Give it {format_input_counts(node_class.input_counts)}.",
    )
    list_fields = {field.name for field in dataclasses.fields(node_class) if get_origin(field.type) is tuple}
    attributes: dict[str, Any] = {
        # A plugin's field is an array, so some exporters write a scalar as a list of one.
        name: value[0] if isinstance(value, list) and len(value) == 1 and name not in list_fields else value
        for name, value in read_attributes(node).items()
        if name not in _IGNORED_ATTRIBUTES
    }
    return make_operator(node_class, attributes)
