"""What is known of the main graph's values before it runs: who makes and reads each, its type, shape and contents.

A value is worked out when it is first asked for, so a model pays only for the questions that its nodes raise. ONNX's
inference of a whole graph would not do: it mis-sizes `ceil_mode` pools, stops at trtpool's, and folds no arithmetic.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtpool.errors import TrtpoolError
from trtpool.graph.folding import COMPUTING, MOVING, RESHAPING_OPS
from trtpool.graph.model import Model
from trtpool.graph.nodes import subgraphs, values_read
from trtpool.graph.rewriting import attributes, constant_tensor
from trtpool.ops.attributes import is_registered, node_inputs, read_operator
from trtpool.ops.base import OPERATORS, Operator, WithIndices
from trtpool.tensors import Array, DType, Shape

_MOST_FOLDED_VALUES = 2**22
_FOLDING_BUDGET = 2**24  # values in all, beyond which only sizes are folded
_MOST_WEIGHTS_READ = 2**14
_MOST_SIZES = 64  # in an input that gives a node sizes, axes or scales
# A size that is not fixed is a number far below any real one. Two such numbers are equal only if the sizes must be.
_FIRST_SYMBOL = -(2**62)
_SYMBOLS = 2**32
# Whatever a malformed node raises here, the parser or the operator reports later in better words.
MALFORMED = (
    ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, TrtpoolError,
    onnx.checker.ValidationError, onnx.defs.SchemaError, onnx.shape_inference.InferenceError,
)  # fmt: skip


@dataclass(frozen=True)
class _Fact:
    element_type: int = TensorProto.UNDEFINED
    shape: Shape | None = None
    value: Array | None = None  # may hold symbols, if it is part of a shape

    @cached_property
    def has_symbols(self) -> bool:
        if self.value is None or self.value.dtype != np.int64:
            return False
        return bool(((self.value >= _FIRST_SYMBOL) & (self.value < _FIRST_SYMBOL + _SYMBOLS)).any())


class Facts:
    """Of the graph as it is now. `sizes` holds inputs' shapes, with -1 for a size that stays as it is declared."""

    def __init__(self, model: Model, sizes: Mapping[str, Sequence[int]]) -> None:
        self.model, self._sizes = model, sizes
        graph = model.proto.graph
        self.nodes = list(graph.node)
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {value.name: value.type for value in graph.input}
        self._outputs = {value.name for value in graph.output}
        self._known: dict[str, _Fact] = {}
        self._symbols = itertools.count(_FIRST_SYMBOL)
        self._budget = _FOLDING_BUDGET

    def producer(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """The node that makes this value, if it is one of these standard operators and has an input."""
        node = self._producers.get(name)
        return node if node and node.op_type in op_types and not node.domain and node.input else None

    def sole_producer(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """The same, if the value's contents are read just once."""
        return self.producer(name, *op_types) if len(self.readers(name)) == 1 else None

    def readers(self, name: str) -> list[onnx.NodeProto]:
        """Once for each read of its contents. A blank node stands for the graph's output."""
        return self._readers.get(name, []) + [onnx.NodeProto()] * (name in self._outputs)

    def dtype(self, name: str) -> DType | None:
        code = self._fact(name).element_type
        return helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None

    def shape(self, name: str) -> Shape | None:
        """A size that is not fixed is negative, and equals only those that it must."""
        return self._fact(name).shape

    def value(self, name: str) -> Array | None:
        """Its contents, if constants and fixed sizes decide them."""
        fact = self._fact(name)
        return None if fact.has_symbols else fact.value

    def number(self, name: str) -> float | None:
        """Its contents, if they are known and all the same."""
        value = self.value(name)
        return float(value.flat[0]) if value is not None and value.size and (value == value.flat[0]).all() else None

    def setting(self, node: onnx.NodeProto, attribute: str, index: int, default: Any = None) -> Any:
        """What is an attribute in older opsets and an input in newer ones. None if that input is not known."""
        if index >= len(node.input) or not node.input[index]:
            return attributes(node).get(attribute, default)
        value = self.value(node.input[index])
        return None if value is None else value.tolist()

    def operator(self, node: onnx.NodeProto) -> Operator | None:
        """That of a well-formed pooling node."""
        with suppress(TrtpoolError):
            return read_operator(node, self.model.opset, self.value) if is_registered(node) else None
        return None

    @cached_property
    def _readers(self) -> dict[str, list[onnx.NodeProto]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in () if node.op_type == "Shape" else values_read(node):
                readers[name].append(node)
        return readers

    def _fact(self, name: str) -> _Fact:
        pending = [name]  # not recursion: graphs are deeper than Python's stack
        while pending:
            current = pending.pop()
            if current in self._known:
                continue
            node = self._producers.get(current)
            needed = [each for each in values_read(node) if each not in self._known] if node else []
            if needed:
                pending += [current, *needed]
                continue
            self._known[current] = _Fact()
            with suppress(*MALFORMED), np.errstate(all="ignore"):
                self._known.update(self._of_node(node) if node else {current: self._of_given(current)})
        return self._known[name]

    def _of_given(self, name: str) -> _Fact:
        if name in self._weights:
            return self._of_constant(self._weights[name])
        declared = self._of_type(self._inputs[name], name)
        given = self._sizes.get(name)
        if given is None or declared.shape is None or len(given) != len(declared.shape):
            return declared
        return replace(
            declared, shape=tuple(b if a < 0 <= b else a for a, b in zip(declared.shape, given, strict=True))
        )

    def _of_constant(self, tensor: TensorProto) -> _Fact:
        is_index = tensor.data_type in (TensorProto.INT64, TensorProto.BOOL)
        most = _MOST_FOLDED_VALUES if is_index else _MOST_WEIGHTS_READ
        wanted = tensor.data_type != TensorProto.STRING and math.prod(tensor.dims) <= most
        return _Fact(tensor.data_type, tuple(tensor.dims), self.model.read(tensor) if wanted else None)

    def _of_type(self, declared: onnx.TypeProto, input_name: str = "") -> _Fact:
        def size(dim: onnx.TensorShapeProto.Dimension) -> int:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                return dim.dim_value
            # Inputs' sizes of one name are not taken to be equal, since the profile may part them.
            return next(self._symbols) if input_name or not dim.dim_param.startswith("-") else int(dim.dim_param)

        tensor = declared.tensor_type
        return _Fact(tensor.elem_type, tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None)

    def _of_node(self, node: onnx.NodeProto) -> dict[str, _Fact]:
        if is_registered(node):
            return self._of_pooling(node)
        if node.domain:
            return {}
        if node.op_type == "Constant":
            tensor = constant_tensor(node)
            return {node.output[0]: self._of_constant(tensor)} if tensor else {}
        facts = self._inferred(node)
        if len(facts) == 1 and not subgraphs(node):
            facts = {name: self._folded(node, self._sized(node, fact)) for name, fact in facts.items()}
        return facts

    def _of_pooling(self, node: onnx.NodeProto) -> dict[str, _Fact]:
        inputs = [self._known.get(name, _Fact()) for name in node_inputs(node)]
        operator_class = OPERATORS.get((node.domain, node.op_type), WithIndices)  # PyTorch's aliases may have indices
        types = [
            inputs[dtype].element_type if isinstance(dtype, int) else helper.np_dtype_to_tensor_dtype(dtype)
            for dtype in operator_class.output_dtypes
        ]
        shapes: list[Shape] = []
        with suppress(*MALFORMED):
            operator = read_operator(node, self.model.opset, self.value)
            given = [each.value if i in operator.size_inputs else each.shape for i, each in enumerate(inputs)]
            # NaN carries an unfixed size through the operator's arithmetic, and one that it passes on stays itself.
            unfixed: dict[int, float] = defaultdict(lambda: float("nan"))
            output_shapes = operator.get_output_shapes(
                *(None if each is None else [unfixed[n] if n < 0 else int(n) for n in each] for each in given)
            )
            symbols = defaultdict(lambda: next(self._symbols), {id(nan): symbol for symbol, nan in unfixed.items()})
            shapes = [tuple(symbols[id(n)] if math.isnan(n) else int(n) for n in dims) for dims in output_shapes]
        return dict(zip(node.output, itertools.starmap(_Fact, itertools.zip_longest(types, shapes)), strict=False))

    def _inferred(self, node: onnx.NodeProto) -> dict[str, _Fact]:
        types, contents = {}, {}
        for name in values_read(node):
            fact = self._known[name]
            dims = fact.shape and [size if size >= 0 else str(size) for size in fact.shape]
            types[name] = helper.make_tensor_type_proto(fact.element_type, dims)
            if fact.value is not None and fact.value.size <= _MOST_SIZES and not fact.has_symbols:
                contents[name] = numpy_helper.from_array(fact.value)
        schema = onnx.defs.get_schema(node.op_type, self.model.opset)
        outputs = onnx.shape_inference.infer_node_outputs(
            schema, node, types, contents, opset_imports=list(self.model.proto.opset_import)
        )
        return {name: self._of_type(declared) for name, declared in outputs.items() if name}

    def _sized(self, node: onnx.NodeProto, fact: _Fact) -> _Fact:
        """The output's shape where an input gives it in part, which ONNX's inference cannot use."""
        index = {"ConstantOfShape": 0, "Reshape": 1, "Resize": 3}.get(node.op_type, len(node.input))
        sizes = self._known.get(node.input[index], _Fact()) if index < len(node.input) else _Fact()
        if sizes.value is None or not sizes.has_symbols or fact.shape is None or len(fact.shape) != sizes.value.size:
            return fact
        if attributes(node).get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
            return fact
        given = sizes.value.tolist()
        return replace(fact, shape=tuple(a if b in (0, -1) else b for a, b in zip(fact.shape, given, strict=True)))

    def _folded(self, node: onnx.NodeProto, fact: _Fact) -> _Fact:
        inputs = [self._known[name] if name else None for name in node.input]
        if node.op_type == "Shape" and inputs[0] and inputs[0].shape is not None:
            span = slice(attributes(node).get("start"), attributes(node).get("end"))
            return replace(fact, value=np.array(inputs[0].shape[span], np.int64))
        given = list(filter(None, inputs[: 1 if node.op_type == "CastLike" else None]))
        fold = MOVING.get(node.op_type) or COMPUTING.get(node.op_type)
        if not fold or any(each.value is None for each in given):
            return fact
        if fact.shape is None or min(fact.shape, default=0) < 0:
            return fact
        if math.prod(fact.shape) > max(min(self._budget, _MOST_FOLDED_VALUES), _MOST_SIZES):
            return fact
        self._budget -= math.prod(fact.shape)
        moved = len(given) if node.op_type == "Concat" else int(node.op_type in MOVING)
        if any(each.has_symbols for each in given[moved:]):
            return fact
        with suppress(*MALFORMED):
            result = np.asarray(fold(*(each and each.value for each in inputs), **attributes(node)))
            result = result.astype(helper.tensor_dtype_to_np_dtype(fact.element_type), copy=False)
            shaped: Any = np.reshape if node.op_type in RESHAPING_OPS else np.broadcast_to
            return replace(fact, value=shaped(result, fact.shape))
        return fact
