"""Array-style arithmetic that adds stock layers to an INetworkDefinition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trtpool.errors import TrtpoolError
from trtpool.runtime import Runtime
from trtpool.tensors import DTYPES, FLOATS, Array, DType, Shape

_MAX_CONDITIONAL_DEPTH = 32


class Layers:
    """Adds layers to a network, and keeps the weights that TensorRT only borrows."""

    def __init__(self, runtime: Runtime, definition: Any) -> None:
        self.runtime = runtime
        self.trt = runtime.trt
        self.definition = definition
        self._weights: list[Array] = []

    def add(self, kind: str, *arguments: Any, inputs: Mapping[int, Tensor] | None = None, **settings: Any) -> Tensor:
        """Call `add_<kind>`, set the layer's fields and further inputs, and return its first output."""
        self.runtime.log.clear()
        native = [argument.native if isinstance(argument, Tensor) else argument for argument in arguments]
        layer = getattr(self.definition, f"add_{kind}")(*native)
        if layer is None:
            raise TrtpoolError(f"TensorRT refused a {kind} layer: {self.runtime.log.first_error}")
        for field, value in settings.items():
            setattr(layer, field, value)
        for index, tensor in (inputs or {}).items():
            layer.set_input(index, tensor.native)
        return Tensor(self, layer.get_output(0))

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> Tensor:
        dtype = np.dtype(dtype)
        stored = DTYPES["FLOAT"] if dtype in FLOATS else dtype  # TensorRT takes no bfloat16 arrays
        array = np.array(value, stored, order="C")
        self._weights.append(array)
        return self.add("constant", array.shape, self.trt.Weights(array)).astype(dtype)

    def weight(self, array: Array) -> Tensor:
        """A node's constant input. TensorRT takes 8-bit constants only into a DequantizeLinear, so those are floats."""
        return self.constant(array, np.float16 if array.itemsize == 1 else array.dtype)

    def tensor(self, value: Tensor | ArrayLike, dtype: DTypeLike, rank: int = 0) -> Tensor:
        """`value` as a tensor of this type, with leading unit axes up to this rank."""
        if isinstance(value, Tensor):
            return value.astype(dtype).unsqueeze(*range(rank - value.rank))
        return self.constant(np.array(value, ndmin=rank), dtype)

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return self.add("concatenation", [tensor.native for tensor in tensors], axis=axis)

    def vector(self, values: Sequence[Tensor | float], dtype: DTypeLike = np.int64) -> Tensor:
        if not any(isinstance(value, Tensor) for value in values):
            return self.constant(np.array(values), dtype)
        return self.concatenate([self.tensor(value, dtype, 1) for value in values], 0)

    def arange(self, count: Size) -> Tensor | Array:
        """0 to `count` - 1. It is an array where `count` is static and small, so that NumPy folds what follows."""
        return np.arange(count, dtype=np.int64) if isinstance(count, int) and count <= 2**16 else self.iota(count)

    def iota(self, count: Size) -> Tensor:
        """The same as a layer, which takes no room in the engine."""
        inputs = {0: self.tensor(count, np.int64, 1), 1: self.constant(0, np.int64), 2: self.constant([1], np.int64)}
        return self.add("fill", (1,), self.trt.FillOperation.LINSPACE, self.trt.int64, inputs=inputs)

    def where(self, condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
        values = [value for value in (chosen, otherwise) if isinstance(value, Tensor)]
        rank = max(tensor.rank for tensor in (condition, *values))
        options = [self.tensor(value, values[0].dtype, rank) for value in (chosen, otherwise)]
        return self.add("select", self.tensor(condition, np.bool_, rank), *options)

    def full(self, count: Size, value: float, dtype: DTypeLike) -> Tensor:
        return self.constant([value], dtype).slice({0: (0, count, 0)})

    def loop(
        self,
        states: Sequence[Tensor],
        until: Size | Callable[..., Tensor],
        step: Callable[..., Sequence[Tensor]],
        output_indices: Sequence[int] = (0,),
    ) -> list[Tensor]:
        """Repeat `step`, `until` times or until that function of the states is true. Return the selected states.

        Select only states that are used: inside an If, TensorRT fails on a loop output that nothing reads.
        """
        loop = self.definition.add_loop()
        recurrences = [loop.add_recurrence(state.native) for state in states]
        current = [Tensor(self, layer.get_output(0)) for layer in recurrences]
        if callable(until):
            loop.add_trip_limit((~until(*current)).reshape().native, self.trt.TripLimit.WHILE)
        else:
            loop.add_trip_limit(self.tensor(until, np.int32).reshape().native, self.trt.TripLimit.COUNT)
        for layer, following in zip(recurrences, step(*current), strict=True):
            layer.set_input(1, following.native)
        outputs = [loop.add_loop_output(current[i].native, self.trt.LoopOutput.LAST_VALUE) for i in output_indices]
        return [Tensor(self, layer.get_output(0)) for layer in outputs]

    def is_in_conditional(self, tensors: Iterable[Tensor]) -> bool:
        """Whether a layer that reads these tensors belongs to a branch of an If."""
        producers = {layer.get_output(i): layer for layer in self.definition for i in range(layer.num_outputs)}
        # `depth` counts the Ifs that the search has entered through their outputs.
        pending, visited = [(tensor.native, 0) for tensor in tensors], set()
        while pending:
            tensor, depth = entry = pending.pop()
            if entry in visited or (layer := producers.get(tensor)) is None:
                continue
            visited.add(entry)
            depth += {"CONDITIONAL_OUTPUT": 1, "CONDITIONAL_INPUT": -1}.get(layer.type.name, 0)
            if depth < 0:
                return True
            # The cap ends a search around a Loop that contains an If with no inputs.
            pending += [(layer.get_input(i), min(depth, _MAX_CONDITIONAL_DEPTH)) for i in range(layer.num_inputs)]
        return False

    def map_slices(self, sequence: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to each slice along the first axis of `sequence`, in a loop, and stack the results."""
        loop, trip_count = self.definition.add_loop(), self.tensor(sequence.size(0), np.int32).reshape().native
        loop.add_trip_limit(trip_count, self.trt.TripLimit.COUNT)
        result = function(Tensor(self, loop.add_iterator(sequence.native).get_output(0)))
        output = loop.add_loop_output(result.native, self.trt.LoopOutput.CONCATENATE)
        output.set_input(1, trip_count)
        return Tensor(self, output.get_output(0))


def _elementwise(operation: str, reflected: bool = False) -> Any:
    def method(self: Tensor, other: Tensor | ArrayLike) -> Tensor:
        rank = max(self.rank, other.rank if isinstance(other, Tensor) else np.ndim(other))
        operands = [self.layers.tensor(value, self.dtype, rank) for value in (self, other)]
        code = getattr(self.layers.trt.ElementWiseOperation, operation)
        return self.layers.add("elementwise", *(operands[::-1] if reflected else operands), code)

    return method


class Tensor:
    """An ITensor. Operators broadcast as NumPy's do, and the other operand takes this one's type."""

    __array_ufunc__ = None  # makes `array + tensor` call __radd__

    def __init__(self, layers: Layers, native: Any) -> None:
        self.layers = layers
        self.native = native

    __add__ = __radd__ = _elementwise("SUM")
    __mul__ = __rmul__ = _elementwise("PROD")
    __sub__, __rsub__ = _elementwise("SUB"), _elementwise("SUB", reflected=True)
    __truediv__, __rtruediv__ = _elementwise("DIV"), _elementwise("DIV", reflected=True)
    __floordiv__ = _elementwise("FLOOR_DIV")
    __pow__ = _elementwise("POW")
    __lt__, __gt__, equals = _elementwise("LESS"), _elementwise("GREATER"), _elementwise("EQUAL")
    __and__, __or__ = _elementwise("AND"), _elementwise("OR")
    maximum, minimum = _elementwise("MAX"), _elementwise("MIN")

    def __bool__(self) -> bool:
        raise TypeError("a tensor's value is not known while the network is being made")

    def __abs__(self) -> Tensor:
        return self.unary("ABS")

    def __invert__(self) -> Tensor:
        return self.unary("NOT")

    @cached_property
    def shape(self) -> Shape:
        try:
            return tuple(self.native.shape)
        except RuntimeError as error:
            raise TrtpoolError(f"TensorRT refused a layer: {self.layers.runtime.log.first_error}") from error

    @cached_property
    def dtype(self) -> DType:
        return DTYPES[self.native.dtype.name]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> Size:
        """An int where it is static, and otherwise a one-element shape tensor."""
        if self.shape[axis] >= 0:
            return self.shape[axis]
        return self.layers.add("shape", self).take([axis % self.rank], 0)

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def astype(self, dtype: DTypeLike) -> Tensor:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else self.layers.add("cast", self, self.layers.runtime.data_type(dtype))

    def unary(self, operation: str) -> Tensor:
        return self.layers.add("unary", self, getattr(self.layers.trt.UnaryOperation, operation))

    def clip(self, low: Tensor | ArrayLike, high: Tensor | ArrayLike) -> Tensor:
        return self.maximum(low).minimum(high)

    def reduce(self, operation: str, axes: Iterable[int], keep_dims: bool = True) -> Tensor:
        code = getattr(self.layers.trt.ReduceOperation, operation)
        return self.layers.add("reduce", self, code, sum(1 << axis for axis in axes), keep_dims)

    def any(self, axes: Iterable[int], keep_dims: bool = True) -> Tensor:
        """Logical OR along `axes`. TensorRT does not reduce bool tensors."""
        return self.astype(np.int32).reduce("MAX", axes, keep_dims) > 0

    def cumsum(self, axis: int) -> Tensor:
        operation = self.layers.trt.CumulativeOperation.SUM
        return self.layers.add("cumulative", self, self.layers.constant(axis, np.int32), operation, False, False)

    def take(self, indices: Tensor | ArrayLike, axis: int) -> Tensor:
        return self.layers.add("gather", self, self.layers.tensor(indices, np.int32), axis)

    def take_along_axis(self, indices: Tensor, axis: int) -> Tensor:
        return self.layers.add("gather_v2", self, indices, self.layers.trt.GatherMode.ELEMENT, axis=axis)

    def put(self, indices: Tensor, values: Tensor, axis: int = 0) -> Tensor:
        """A copy with `values` at `indices` along `axis`. Of several values for one index, any may stay."""
        return self.layers.add("scatter", self, indices, values, self.layers.trt.ScatterMode.ELEMENT, axis=axis)

    def top_k(self, count: int, axis: int) -> tuple[Tensor, Tensor]:
        """The `count` largest values along `axis`, in descending order, and their int32 indices."""
        layers = self.layers
        values = layers.add("topk", self, layers.trt.TopKOperation.MAX, count, 1 << axis, layers.trt.int32)
        layer = layers.definition.get_layer(layers.definition.num_layers - 1)
        return values, Tensor(layers, layer.get_output(1))

    def reshape(self, *sizes: Size) -> Tensor:
        if all(isinstance(size, int) for size in sizes):
            return self.layers.add("shuffle", self, reshape_dims=sizes, zero_is_placeholder=False)
        return self.layers.add("shuffle", self, inputs={1: self.layers.vector(sizes)}, zero_is_placeholder=False)

    def transpose(self, *order: int) -> Tensor:
        return self.layers.add("shuffle", self, first_transpose=order)

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.layers.add("unsqueeze", self, self.layers.constant(axes, np.int64)) if axes else self

    def squeeze(self, *axes: int) -> Tensor:
        return self.layers.add("squeeze", self, self.layers.constant(axes, np.int64))

    def slice(self, ranges: Mapping[int, tuple[Size, Size, int]], fill: float | None = None) -> Tensor:
        """`ranges` gives some axes a (start, count, stride). With `fill`, they may reach outside the tensor."""
        layers = self.layers
        columns = zip(*(ranges.get(axis) or (0, self.size(axis), 1) for axis in range(self.rank)), strict=True)
        fields, inputs = [], {}
        for index, column in enumerate(columns, start=1):
            static = all(isinstance(size, int) for size in column)
            fields.append(column if static else (0,) * self.rank)
            if not static:
                inputs[index] = layers.vector(column)
        if fill is None:
            return layers.add("slice", self, *fields, inputs=inputs)
        inputs[4] = layers.constant(fill, self.dtype)
        return layers.add("slice", self, *fields, inputs=inputs, mode=layers.trt.SampleMode.FILL)


Size = int | Tensor


def clip(value: Any, low: float, high: float) -> Any:
    """Clip a tensor, an array or an int."""
    return min(max(value, low), high) if isinstance(value, int) else value.clip(low, high)
