"""Before parsing, each pooling node gives way to ordinary nodes with its output's shape and type.

TensorRT's shape inference then runs through the whole model. Identity nodes mark where the real layers belong.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from trtpool.errors import TrtpoolError, require
from trtpool.graph.model import Model
from trtpool.graph.nodes import all_values_read
from trtpool.graph.rewriting import Replacement, Scope, rewrite
from trtpool.graph.uint8 import is_carried
from trtpool.ops.attributes import count_used_outputs, is_registered, node_inputs, read_operator
from trtpool.ops.base import ALIASES, OPERATORS, Operator
from trtpool.tensors import Array

_STANDARD_NAMES = {name for domain, name in OPERATORS if not domain}


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    marker: str  # blank for an 8-bit constant, which TensorRT takes only into a DequantizeLinear
    value: Array | None  # of a constant
    is_uint8: bool  # though carried as a float


@dataclass(frozen=True, eq=False)
class Site:
    """A pooling node, and the names of the markers around its stand-in."""

    name: str
    label: str
    operator: Operator
    inputs: Sequence[Input]
    output_markers: Sequence[str]


def is_ours(node: onnx.NodeProto) -> bool:
    # The parser ignores domains, so it would take another domain's MaxPool for ONNX's.
    return node.domain == "trtpool" or node.op_type in _STANDARD_NAMES or is_registered(node)


def insert_stand_ins(model: Model) -> tuple[list[Site], list[str]]:
    """The pooling nodes, and the problems of those that cannot be converted."""
    sites, problems = [], []
    read = all_values_read(model.proto.graph)
    functions = {(function.domain, function.name) for function in model.proto.functions}
    version = next((opset.version for opset in model.proto.opset_import if opset.domain == "trtpool"), 1)

    def rule(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
        if not is_ours(node) or (node.domain, node.op_type) in functions:
            return
        try:
            require(is_registered(node), _unknown_operator(node))
            require(node.domain != "trtpool" or version == 1, f"it needs trtpool opset {version}. Upgrade trtpool.")
            operator = read_operator(node, model.opset, scope.constant)
            output_count = count_used_outputs(node, read)
            require(
                output_count <= len(operator.output_dtypes),
                f"its {'second output' if output_count == 2 else f'output {output_count - 1}'} is used, and cannot be "
                "converted. Export the model without it.",
            )
            sites.append(_stand_in(node, operator, output_count, scope, new))
        except TrtpoolError as error:
            problems.append(f"{new.label}: {error}")
            for output in filter(None, node.output):  # lets the parser go on to list what else is wrong
                new.add("Identity", new.constant(0, np.float32), output=output)

    rewrite(model, rule)
    return sites, problems


def _unknown_operator(node: onnx.NodeProto) -> str:
    known = sorted(name for domain, name in (*OPERATORS, *ALIASES) if domain == node.domain)
    fix = f"That domain has {', '.join(known)}." if known else "Use ONNX's own operator, whose domain is empty."
    return f"there is no such operator in the domain {node.domain!r}. {fix}"


def _stand_in(node: onnx.NodeProto, operator: Operator, output_count: int, scope: Scope, new: Replacement) -> Site:
    inputs = []
    for index, name in enumerate(node_inputs(node)):
        value = scope.constant(name) if name else operator.default_inputs[index]
        unmarked = not name or (index > 0 and value is not None and value.itemsize == 1)
        inputs.append(Input(name, "" if unmarked else new.add("Identity", name), value, is_carried(name)))
    output_shapes = operator.get_output_shapes(
        *(_Shape(new, each.marker, index in operator.size_inputs) for index, each in enumerate(inputs))
    )
    markers = []
    for dtype, dims, output in zip(operator.output_dtypes, output_shapes, node.output[:output_count], strict=False):
        shape = new.add("Concat", *(_Size.name_of(new, size) for size in dims), axis=0)
        if isinstance(dtype, int):
            zero = new.add("CastLike", new.constant(0, np.float32), inputs[dtype].marker)
        else:
            zero = new.constant(0, dtype)
        new.add("Identity", new.add("Expand", zero, shape), output=output)
        markers.append(new.nodes[-1].name)
    return Site(node.name, new.label, operator, inputs, markers)


def _arithmetic(op_type: str, neutral: int) -> Any:
    def method(self: "_Size", other: "_Size | int") -> "_Size":
        if other == neutral:
            return self
        return _Size(self.new, self.new.add(op_type, self.name, _Size.name_of(self.new, other)))

    return method


@dataclass(frozen=True)
class _Size:
    """A size, whose arithmetic adds nodes."""

    new: Replacement
    name: str

    __add__, __sub__ = _arithmetic("Add", 0), _arithmetic("Sub", 0)
    __mul__, __floordiv__ = _arithmetic("Mul", 1), _arithmetic("Div", 1)

    @staticmethod
    def name_of(new: Replacement, size: "_Size | int") -> str:
        return size.name if isinstance(size, _Size) else new.constant([size], np.int64)


@dataclass(frozen=True)
class _Shape:
    """A tensor's shape, whose rank is not known yet."""

    new: Replacement
    tensor: str
    holds_sizes: bool  # the tensor is itself the shape

    @cached_property
    def _name(self) -> str:
        return self.tensor if self.holds_sizes else self.new.add("Shape", self.tensor)

    def __getitem__(self, axis: int) -> _Size:
        return _Size(self.new, self.new.add("Gather", self._name, self.new.constant([axis], np.int64)))

    def get_dims(self) -> _Size:
        return _Size(self.new, self._name)

    def ones_after(self, axes: int) -> _Size:
        return _Size(self.new, self.new.ones_after(self._name, axes))
