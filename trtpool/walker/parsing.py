"""Running NVIDIA's parser, and putting its errors in the user's terms."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from google.protobuf.message import EncodeError

from trtpool.errors import TrtpoolError
from trtpool.graph.model import Model
from trtpool.graph.nodes import all_nodes, fed_inputs
from trtpool.profile import network_inputs
from trtpool.runtime import Runtime, tidy
from trtpool.walker.parser_traps import parser_traps

DATA_DEPENDENT = (
    "its output's size depends on the data, which TensorRT-RTX cannot build without a GPU. "
    "Build on a GPU with trtpool's [tensorrt] extra, or cut the model before this node with --outputs."
)
_NO_SUCH_OPERATOR = "TensorRT has no such operator"
_DATA_DEPENDENT_OPS = ("NonZero", "NonMaxSuppression")


@dataclass(frozen=True)
class Parsed:
    owners: tuple[Any, ...]  # of the weights, which the network only borrows
    unsupported: list[str]  # nodes that fail wherever they stand
    failures: list[str]  # these may only follow from an earlier problem
    data_dependent: Sequence[str] = ()  # labels of the nodes that TensorRT-RTX has no layer for


def parse(model: Model, runtime: Runtime, definition: Any) -> Parsed:
    """Fill the network."""
    if traps := parser_traps(model):
        return Parsed((), traps, [])
    for output in model.proto.graph.output:
        # The parser insists on a type, but keeps the one that it infers. Only an int32 must be declared as such.
        output.type.tensor_type.elem_type = output.type.tensor_type.elem_type or onnx.TensorProto.INT32
    parser = runtime.trt.OnnxParser(definition, runtime.logger)
    runtime.log.clear()
    runtime.log.node_being_parsed = ""
    path = os.fsencode(model.path) if model.path else None  # a str would have to be UTF-8
    detached = [tensor for tensor in model.proto.graph.initializer if tensor.name in model.weights]
    lent = {tensor.name: model.weights[tensor.name] for tensor in detached}
    if hasattr(parser, "load_initializer"):  # older parsers can only copy the weights
        succeeded = (
            parser.load_model_proto(_serialize(model), path)
            and all(parser.load_initializer(name, data.ctypes.data, data.nbytes) for name, data in lent.items())
            and parser.parse_model_proto()
        )
    else:
        for tensor in detached:
            tensor.raw_data = lent[tensor.name].tobytes()
        succeeded = parser.parse(_serialize(model), path)

    data_dependent = [
        model.label(node.name, node.op_type)
        for node in all_nodes(model.proto.graph.node)
        if node.op_type in _DATA_DEPENDENT_OPS and runtime.is_rtx
    ]
    unsupported: list[str] = []
    failures: list[str] = []
    for error in map(parser.get_error, range(parser.num_errors)):
        label = _culprit(error, model, runtime)
        if "isInFlight" in error.desc() and not runtime.builds_data_dependent_shapes:  # a Range or TopK sized by data
            failures.append(f"{label}: {DATA_DEPENDENT}")
        elif label not in data_dependent:
            (unsupported if error.func().startswith("check") else failures).append(
                f"{label}: {_explain(error, parser)}"
            )
    if not (succeeded or unsupported or failures or data_dependent):
        failures.append(f"NVIDIA's parser refused the model: {runtime.log.first_error}")
    if succeeded:
        _restore_input_names(model.proto.graph, definition)
    return Parsed((parser, lent), unsupported, failures, data_dependent)


def _restore_input_names(graph: onnx.GraphProto, definition: Any) -> None:
    """The parser renames an input that goes straight into a Loop."""
    names, outputs = [value.name for value in fed_inputs(graph)], {value.name for value in graph.output}
    for tensor, name in zip(network_inputs(definition), names, strict=True):
        if name not in outputs:
            tensor.name = name


def _serialize(model: Model) -> bytes:
    try:
        return model.proto.SerializeToString()
    except EncodeError as error:
        raise TrtpoolError("the model is over 2 GB. Save it with external data, and pass its path.") from error


def _culprit(error: Any, model: Model, runtime: Runtime) -> str:
    if error.node_operator():
        return model.label(error.node_name(), error.node_operator())
    # Errors from the parser's helpers name no node, but its log does.
    if last := re.fullmatch(r"(.*) \[(.*)\]", runtime.log.node_being_parsed.strip(), re.DOTALL):
        return model.label(*last.groups())
    return "the model"


def _explain(error: Any, parser: Any) -> str:
    cause = refusal_cause(error, parser)
    if cause == _NO_SUCH_OPERATOR:
        return f"{cause}. Express it with supported operators, or export the model without it."
    return f"NVIDIA's parser refused it: {cause}. Change that in the model and export it again."


def refusal_cause(error: Any, parser: Any) -> str:
    operator, description = error.node_operator(), error.desc()
    if operator and not parser.supports_operator(operator) and re.search(r"^false$|Plugin not found", description):
        return _NO_SUCH_OPERATOR
    lines = [line for line in description.splitlines() if line.strip() and not line.startswith("Invalid Node")]
    if not lines:
        return "it gave no reason, which mostly means a missing input or attribute"
    # Most have the form "Assertion failed: <C++ condition>: <sentence>", of which the sentence is the useful part.
    return re.sub(r'^.*(?:Assertion failed: .*?: (?=[A-Z])|&& ")', "", tidy(lines[0])).rstrip('".!')
