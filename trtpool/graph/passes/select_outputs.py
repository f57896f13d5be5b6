"""Cutting a model at named tensors."""

import difflib
from collections.abc import Iterable

import onnx

from trtpool.errors import TrtpoolError, require
from trtpool.graph.model import ModelSource, read_model
from trtpool.graph.nodes import all_values_read
from trtpool.graph.rewriting import drop_unread


def select_outputs(source: ModelSource, outputs: str | Iterable[str] | None) -> ModelSource:
    """Return the model with these `outputs`, and without the nodes, inputs and weights that they do not need."""
    if outputs is None:
        return source
    model = read_model(source)
    graph = model.proto.graph
    produced = {name for node in graph.node for name in node.output if name}
    arguments = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
    require(
        arguments and all(isinstance(argument, str) for argument in arguments),
        f"outputs is {outputs!r}. Pass a list of tensor names, or None for the model's own outputs.",
    )
    # A comma separates names, unless it is part of one.
    names = [
        name
        for argument in arguments
        for name in ([argument] if argument in produced else map(str.strip, argument.split(",")))
    ]
    for name in names:
        if name not in produced:
            raise TrtpoolError(
                f"outputs has {name!r}, which no node of the main graph produces. {_format_suggestion(graph, name)}"
            )
    declared = {value.name: value for value in graph.output}
    values = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in dict.fromkeys(names)]
    del graph.output[:]
    graph.output.extend(values)

    inputs = list(graph.input)
    del graph.input[:]
    drop_unread(graph)
    used_values = all_values_read(graph)
    graph.input.extend(value for value in inputs if value.name in used_values)
    model.removed_inputs |= {value.name for value in inputs} - used_values
    model.weights = {name: array for name, array in model.weights.items() if name in used_values}
    return model


def _format_suggestion(graph: onnx.GraphProto, name: str) -> str:
    if node := next((node for node in graph.node if node.name == name), None):
        return f"That is a node's name. Use one of its outputs: {list(node.output)}."
    matches = difflib.get_close_matches(name, [output for node in graph.node for output in node.output], 3)
    return f"Did you mean one of {matches}?" if matches else "Use the name of a node's output, as Netron shows it."
