"""Nodes that NVIDIA's parser takes but gets wrong, in spellings that it gets right."""

import numpy as np
import onnx

from trtpool.graph.nodes import replace_nodes
from trtpool.graph.rewriting import Replacement, Rule, Scope, attributes, optional_input

_SWAPPED = [1, 0, 2]  # the batch axis and the one before it


def _clip(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
    """In bfloat16, it gives a wrong value to a bound that is left out."""
    low, high = optional_input(node, 1), optional_input(node, 2)
    if not (low and high) and scope.types.get(low or high) == onnx.TensorProto.BFLOAT16:
        new.add("Max" if low else "Min", node.input[0], low or high)
        new.finish()


def _trilu(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
    """It takes the lower triangle by default."""
    if "upper" not in attributes(node):
        new.add("Trilu", *node.input, upper=1)
        new.finish()


def _group_normalization(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
    """With one group, it normalises each channel by itself."""
    settings = attributes(node)
    if settings.get("num_groups") != 1 or len(node.input) != 3:
        return
    x, scale, bias = node.input
    shape = new.add("Shape", x)
    one, zero = (new.add("CastLike", new.constant([value], np.float32), x) for value in (1, 0))
    rows = new.add("Reshape", x, new.constant([0, 1, -1], np.int64))
    normal = new.add("InstanceNormalization", rows, one, zero, epsilon=settings.get("epsilon", 1e-5))
    column = new.add("Concat", new.constant([-1], np.int64), new.ones_after(shape, 2), axis=0)
    scaled = new.add("Mul", new.add("Reshape", normal, shape), new.add("Reshape", scale, column))
    new.add("Add", scaled, new.add("Reshape", bias, column))
    new.finish()


def _recurrent(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
    """It ignores the layout that has the batch first."""
    settings = attributes(node)
    if not settings.pop("layout", 0):
        return
    inputs = [  # X, initial_h and initial_c
        new.add("Transpose", name, perm=_SWAPPED) if name and index in (0, 5, 6) else name
        for index, name in enumerate(node.input)
    ]
    name = new.add(node.op_type, *inputs, **settings)
    results = [f"{name}:{index}" for index in range(len(node.output))]
    new.nodes[-1].output[:] = results
    for index, (result, output) in enumerate(zip(results, node.output, strict=True)):
        if output:
            new.add("Transpose", result, perm=_SWAPPED if index else [2, 0, 1, 3], output=output)


def _space_to_depth(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
    """It ignores the mode that keeps each channel's blocks together."""
    settings = attributes(node)
    if settings.get("mode") != b"CRD" or not isinstance(size := settings.get("blocksize"), int):
        return
    blocks_first = new.add("SpaceToDepth", *node.input, blocksize=size)
    shape = new.add("Shape", blocks_first)
    lengths = new.add("Gather", shape, new.constant([2, 3], np.int64))
    apart = new.add("Concat", new.constant([0, min(size, 2**31) ** 2, -1], np.int64), lengths, axis=0)
    moved = new.add("Transpose", new.add("Reshape", blocks_first, apart), perm=[0, 2, 1, 3, 4])
    new.add("Reshape", moved, shape)
    new.finish()


def _hamming_window(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
    """It keeps the coefficients of the opsets before 29."""
    if scope.opset < 29:
        return
    settings = attributes(node)
    alpha, beta = settings.pop("alpha", 0.54), settings.pop("beta", 0.46)
    hann = new.add("HannWindow", *node.input, **settings)
    gain, floor = (new.add("CastLike", new.constant(value, np.float32), hann) for value in (2 * beta, alpha - beta))
    new.add("Add", new.add("Mul", hann, gain), floor)
    new.finish()


def _loop(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
    """It makes the iteration number a scalar even if the body declares a vector, and then crashes on a Slice by it."""
    body = attributes(node).get("body")
    if not (body and body.input and len(body.input[0].type.tensor_type.shape.dim) == 1):
        return
    counter = body.input[0]
    vector_name, counter.name = counter.name, f"{counter.name} (scalar)"
    del counter.type.tensor_type.shape.dim[:]
    new.add("Reshape", counter.name, new.constant([1], np.int64), output=vector_name)
    replace_nodes(body, [*new.nodes, *body.node])
    new.nodes[:] = [node]


MENDED_OPS: dict[str, Rule] = {
    "Clip": _clip,
    "GroupNormalization": _group_normalization,
    "HammingWindow": _hamming_window,
    "Loop": _loop,
    "SpaceToDepth": _space_to_depth,
    "Trilu": _trilu,
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
}


def mend_parser_faults(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
    if not node.domain and node.output and node.op_type in MENDED_OPS:
        MENDED_OPS[node.op_type](node, scope, new)
