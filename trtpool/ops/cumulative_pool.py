"""trtpool::CumulativePool: the running maximum or minimum along an axis, as in corner pooling and cummax."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trtpool.errors import require
from trtpool.layers import Tensor
from trtpool.ops.base import Operand, WithIndices, register, require_type
from trtpool.tensors import FLOATS, Array


@register("trtpool")
@dataclass(frozen=True, kw_only=True)
class CumulativePool(WithIndices):
    """NaN wins over every number. Of equal values, the index is that of the first one scanned."""

    axis: int
    mode: Literal["max", "min"] = "max"
    reverse: bool = False
    select_last_index: bool = False

    def output_shape(self, *shapes: Any) -> Sequence[Any]:
        # A placeholder's rank is known only once it has been parsed.
        return shapes[0] if isinstance(shapes[0], Sequence) else [shapes[0].get_dims()]

    def validate(self, *operands: Operand) -> None:
        (x,) = operands
        require_type("the input", x, FLOATS)
        require(
            -x.rank <= self.axis < x.rank,
            f"axis is {self.axis}, and the input has rank {x.rank}. Use {-x.rank} to {x.rank - 1}.",
        )

    def _is_better(self, a: Any, b: Any) -> Any:
        """Whether `a` is strictly better than `b`, for arrays or tensors."""
        a_is_nan, b_is_nan = (x.unary("ISNAN") if isinstance(x, Tensor) else np.isnan(x) for x in (a, b))
        return (a > b if self.mode == "max" else a < b) | (a_is_nan & ~b_is_nan)

    def _keeps_earlier(self, earlier: Any, later: Any) -> Any:
        return self._is_better(earlier, later) if self.select_last_index else ~self._is_better(later, earlier)

    def reference(self, *arrays: Array) -> Array:
        return np.take_along_axis(arrays[0], self.reference_indices(arrays[0]), self.axis)

    def reference_indices(self, x: Array) -> Array:
        values = np.moveaxis(x, self.axis, 0).astype(np.float32)
        indices = np.ones(values.shape, np.int64).cumsum(0) - 1
        order = range(len(values))[:: -1 if self.reverse else 1]
        for earlier, later in itertools.pairwise(order):
            keeps_earlier = self._keeps_earlier(values[earlier], values[later])
            for array in values, indices:
                array[later] = np.where(keeps_earlier, array[earlier], array[later])
        return np.moveaxis(indices, 0, self.axis)

    def lower(self, tensors: Sequence[Tensor], operands: Sequence[Operand]) -> Tensor:
        return self._lower_scan(tensors)

    def lower_indices(self, x: Tensor) -> Tensor:
        axis = self.axis % x.rank
        positions = x.layers.iota(x.size(axis)).astype(np.int32).unsqueeze(*(i for i in range(x.rank) if i != axis))
        indices = positions.slice({i: (0, x.size(i), int(i == axis)) for i in range(x.rank)})
        return self._lower_scan([x, indices]).astype(np.int64)

    def _lower_scan(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the scanned values, or their indices if passed. A loop doubles the window in each iteration."""
        layers, axis = tensors[0].layers, self.axis % tensors[0].rank
        length = layers.tensor(tensors[0].size(axis), np.int64, 1)
        positions = layers.iota(length)

        def double_window(window: Tensor, *scanned: Tensor) -> Sequence[Tensor]:
            # Clipping repeats the edge, which is inside the window anyway.
            indices = (positions + window if self.reverse else positions - window).clip(0, length - 1)
            earlier = [tensor.take(indices, axis) for tensor in scanned]
            keeps_earlier = self._keeps_earlier(earlier[0], scanned[0])
            return [window * 2, *(layers.where(keeps_earlier, *pair) for pair in zip(earlier, scanned, strict=True))]

        # TensorRT unrolls a loop with a constant trip count into one kernel, which reads the whole window for each
        # output. It does not unroll a while loop.
        states = [layers.constant([1], np.int64), *tensors]
        return layers.loop(states, lambda window, *_: ~(window < length), double_window, [len(tensors)])[0]
