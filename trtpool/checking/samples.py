"""Seeded inputs that suit a model."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from trtpool.graph.nodes import all_nodes
from trtpool.graph.rewriting import SELECTING_OPS
from trtpool.network import Network
from trtpool.tensors import Array, Shape, TensorSpec, is_float, limits

_BOX = 4


def sample_inputs(network: Network, graph: onnx.GraphProto, which: str, seed: int) -> dict[str, Array]:
    """Inputs at the profile's min, opt or max shapes: noise, but for those that a pooling node gives a meaning."""
    random = np.random.default_rng(seed)
    feeds = {spec.name: _noise(spec, getattr(spec.bounds, which), random) for spec in network.inputs}
    producers = {name: node for node in all_nodes(graph.node) for name in node.output}
    for node in network.pooling:
        shapes = [tuple(max(size, 1) for size in getattr(operand.bounds, which)) for operand in node.operands]
        for index, value in enumerate(node.inputs):
            sample = node.operator.sample_input(index, shapes, random)
            if sample is not None:
                for name in filter(feeds.__contains__, _sources(value, producers)):
                    feeds[name] = _fitted(sample, feeds[name])
    return feeds


def _noise(spec: TensorSpec, sizes: Shape, random: np.random.Generator) -> Array:
    if spec.holds_sizes:
        return np.array(sizes, spec.dtype).reshape(spec.shape)
    if is_float(spec.dtype):
        return np.asarray(random.standard_normal(sizes, np.float32), spec.dtype)
    # 8-bit integers are pixels. Wider ones tend to be indices or masks, and 0 and 1 are safe as either.
    low, high = limits(spec.dtype) if spec.dtype in (np.int8, np.uint8) else (0, 1)
    return np.asarray(random.integers(int(low), int(high), sizes, endpoint=True), spec.dtype)


def _sources(value: str, producers: Mapping[str, onnx.NodeProto]) -> Iterator[str]:
    """The value, and those that it is only a rearrangement of."""
    pending, seen = [value], set()
    while pending:
        name = pending.pop()
        if name not in seen:
            seen.add(name)
            yield name
            node = producers.get(name)
            if node and (node.op_type in SELECTING_OPS or node.op_type == "Cast"):
                pending += node.input if node.op_type == "Concat" else node.input[:1]


def _fitted(sample: Array, noise: Array) -> Array:
    """The sample in the input's shape. A model may take boxes and their image numbers together or apart."""
    if sample.ndim == 2 and sample.shape[1] > _BOX:
        column_count = noise.shape[-1] if is_float(noise.dtype) and noise.ndim > 1 else 0
        if column_count == _BOX:
            sample = sample[:, 1 : _BOX + 1]
        else:  # without a level key, which the graph computes itself
            sample = sample[:, :column_count] if _BOX < column_count <= sample.shape[1] else sample[:, 0]
    return np.resize(sample, noise.shape).astype(noise.dtype)
