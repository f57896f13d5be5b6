"""What `inspect` says of each pooling node."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import onnx

from trtpool.graph.model import Model
from trtpool.graph.nodes import all_nodes
from trtpool.graph.passes.custom_nodes import find_custom_node
from trtpool.inspection.parser_alone import Verdict, ask_parser, output_shape
from trtpool.network import Network
from trtpool.ops.attributes import is_registered, read_operator
from trtpool.ops.base import ALIASES
from trtpool.tensors import Bounds
from trtpool.walker.stand_ins import is_ours
from trtpool.walker.walk import PoolingNode


@dataclass(frozen=True)
class PoolingReport:
    """The last four are None for a node that could not be converted."""

    name: str
    op_type: str
    attributes: dict[str, Any]
    input_shape: Bounds | None = None
    output_shape: Bounds | None = None  # also None where an input of the model gives it
    becomes: str | None = None
    parser_alone: Verdict | None = None  # also None where it was translated or recognised in other nodes


def describe_pooling(model: Model, network: Network | None, whole: bool) -> list[PoolingReport]:
    """In the model's order. Its nodes' names must be unique. Unless `whole`, the network is of only a part of it."""
    converted = {each.name: each for each in network.pooling} if network else {}
    verdicts: dict[str, Verdict] = {}
    reports = []
    for node in all_nodes(model.proto.graph.node):
        if network and (pooling := converted.pop(node.name, None)):
            verdict = None
            if _stands_alone(node, pooling, model.opset):
                key = repr((node.op_type, pooling.operator, pooling.operands, len(node.output)))
                verdicts[key] = verdict = verdicts.get(key) or ask_parser(
                    network.runtime, model, node, pooling.operator, pooling.operands
                )
            reports.append(_converted(pooling, verdict))
        elif (is_ours(node) or find_custom_node(node)) and not whole:
            reports.append(PoolingReport(node.name, node.op_type, {each.name: _value(each) for each in node.attribute}))
    return reports + [_converted(pooling, None) for pooling in converted.values()]


def _stands_alone(node: onnx.NodeProto, pooling: PoolingNode, opset: int) -> bool:
    """Whether the node is the whole of it, rather than one of several that were recognised or merged."""
    if (node.domain, node.op_type) in ALIASES:
        return True
    return is_registered(node) and node.op_type == pooling.op_type and read_operator(node, opset) == pooling.operator


def _converted(pooling: PoolingNode, verdict: Verdict | None) -> PoolingReport:
    operator, operands = pooling.operator, pooling.operands
    attributes = {name: value for name, value in dataclasses.asdict(operator).items() if value != ()}
    shapes = [output_shape(operator, operands, each) for each in zip(*(x.bounds for x in operands), strict=True)]
    output = Bounds(*filter(None, shapes)) if all(shapes) else None
    return PoolingReport(pooling.name, pooling.op_type, attributes, operands[0].bounds, output, pooling.form, verdict)


def _value(attribute: onnx.AttributeProto) -> Any:
    value = None if attribute.ref_attr_name else onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
