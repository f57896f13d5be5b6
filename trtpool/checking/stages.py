"""Comparing a model that selects by score in stages.

Rounding can swap two nearly equal scores. TopK or NMS then selects other elements, and every later value differs. So
the values between stages are compared first, and the reference continues from the network's own. Given the same scores
and boxes, a selection must be the same.
"""

from collections.abc import Collection, Mapping

from onnx import helper

from trtpool.graph.model import Model
from trtpool.ops.base import OPERATORS
from trtpool.ops.boxes import RoiOperator
from trtpool.tensors import Array

_NETWORK_PREFIX = "trtpool::network::"
_SELECTION_INPUT_COUNTS = {("", "TopK"): 1, ("", "NonMaxSuppression"): 2, ("trtpool", "BatchedNMS"): 2}


def list_stage_inputs(model: Model, available: Collection[str]) -> list[str]:
    """Return the values between stages, of those in `available`, or none if the model selects nothing.

    They are what each selection reads, and the feature maps of ROI operators, where a detector's backbone ends.
    """
    selection_inputs, feature_maps = [], []
    for node in model.proto.graph.node:
        key = node.domain, node.op_type
        selection_inputs += node.input[: _SELECTION_INPUT_COUNTS.get(key, 0)]
        if (operator_class := OPERATORS.get(key)) and issubclass(operator_class, RoiOperator):
            feature_maps += [node.input[index] for index in operator_class.get_data_inputs(len(node.input))]
    names = selection_inputs + feature_maps if selection_inputs else []
    return [name for name in dict.fromkeys(names) if name in available]


def split_into_stages(model: Model, network_values: Mapping[str, Array]) -> Model:
    """Make each of `network_values` an output, and let its consumers read the network's value in its place."""
    graph = model.proto.graph
    for node in graph.node:
        node.input[:] = [_NETWORK_PREFIX + name if name in network_values else name for name in node.input]
    output_names = {value.name for value in graph.output}
    for name, array in network_values.items():
        graph.initializer.add(name=_NETWORK_PREFIX + name, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        model.weights[_NETWORK_PREFIX + name] = array
        if name not in output_names:
            graph.output.add(name=name)
    return model
