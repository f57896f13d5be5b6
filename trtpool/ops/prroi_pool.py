"""mmcv::PrRoIPool: the exact mean of the bilinearly interpolated feature map over each bin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtpool.layers import Tensor
from trtpool.ops.base import Operand, register, require_between
from trtpool.ops.boxes import LARGEST_POOLED_SIZE, Boxes, Side, SingleLevelOperator
from trtpool.ops.impl.roi.gather_reduce import AxisTaps, Tap, get_roi_tap_counts, reduce_taps
from trtpool.ops.rounding import divided, settled
from trtpool.ops.samples import Taps, compute_bin_sums
from trtpool.tensors import Array


@register("mmcv")
@dataclass(frozen=True, kw_only=True)
class PrRoIPool(SingleLevelOperator):
    pooled_height: int
    pooled_width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("pooled_height", self.pooled_height, 1, LARGEST_POOLED_SIZE)
        require_between("pooled_width", self.pooled_width, 1, LARGEST_POOLED_SIZE)

    @property
    def pooled(self) -> tuple[int, int]:
        return self.pooled_height, self.pooled_width

    @property
    def has_variable_tap_count(self) -> bool:
        return True

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        return compute_bin_sums(image, _compute_taps(rows), _compute_taps(columns))

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        rows, columns = _lower_taps(boxes.rows), _lower_taps(boxes.columns)
        return reduce_taps(boxes.create_table(), boxes.image, rows, columns, "SUM", self._get_pass_size(operands))


def _integrate_hat(start: Any, end: Any) -> Any:
    """Return the integral of max(1 - |t|, 0) from `start` to `end`, for arrays or tensors.

    Each half is a trapezoid. A difference of antiderivatives would cancel in a narrow bin.
    """
    (a, b), (c, d) = ((start.clip(*half), end.clip(*half)) for half in ((-1, 0), (0, 1)))
    return (b - a) * ((a + b) * 0.5 + 1) + (d - c) * (1 - (c + d) * 0.5)


def _compute_taps(axis: Side) -> list[Taps]:
    step = max(axis.high - axis.low, np.float32(0)) / np.float32(axis.count)
    starts, taps = axis.bins * step + axis.low, []
    for start, end in zip(starts.tolist(), (starts + step).tolist(), strict=True):
        pixels = np.arange(axis.length)
        pixels = pixels[(pixels > start - 1) & (pixels < end + 1) & (start < end)]
        taps.append((pixels, _integrate_hat(start - pixels, end - pixels) / (end - start)))
    return taps


def _lower_taps(axis: Side) -> AxisTaps:
    layers, step = axis.low.layers, divided((axis.high - axis.low).maximum(0), axis.count)
    start = settled(step * axis.bins) + axis.low
    end = settled(start + step)
    first_pixel = start.unary("FLOOR").clip(0, axis.length)
    pixel_count = layers.where(start < end, (end.unary("CEIL") + 1).clip(0, axis.length) - first_pixel, 0)
    size = layers.where(start < end, end - start, 1)

    def get_tap(indices: Tensor) -> Tap:
        pixels = first_pixel + indices
        return Tap(pixels.astype(np.int32), pixel_count > indices, _integrate_hat(start - pixels, end - pixels) / size)

    return AxisTaps(get_roi_tap_counts(pixel_count), get_tap)
