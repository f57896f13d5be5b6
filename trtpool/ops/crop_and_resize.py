"""trtpool::CropAndResize: TensorFlow's resampling of each ROI, from corner to corner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trtpool.layers import Tensor
from trtpool.ops.base import Operand, register
from trtpool.ops.boxes import Boxes, Side
from trtpool.ops.impl.roi.gather_reduce import Tap
from trtpool.ops.impl.roi.multi_level import MultiLevelOperator, require_finite
from trtpool.ops.rounding import divided, settled
from trtpool.ops.samples import clip_positions, compute_bilinear, interpolate_bilinear, is_inside
from trtpool.tensors import Array


@register("trtpool")
@dataclass(frozen=True, kw_only=True)
class CropAndResize(MultiLevelOperator):
    """ROI coordinates are 0 at the centre of the first pixel and 1 at that of the last."""

    mode: Literal["bilinear", "nearest"] = "bilinear"
    nearest_mode: Literal["round_prefer_ceil", "round_prefer_floor"] = "round_prefer_ceil"
    extrapolation_value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_finite("extrapolation_value", [self.extrapolation_value])

    def get_scale(self, level: int, length: Any) -> Any:
        return length - 1

    def _rounds_up(self, fraction: Any) -> Any:
        return fraction > 0.5 if self.nearest_mode == "round_prefer_floor" else ~(fraction < 0.5)

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        y, x = _compute_positions(rows)[:, None], _compute_positions(columns)
        is_valid = is_inside(y, rows.length, 0) & is_inside(x, columns.length, 0)
        if self.mode == "bilinear":
            values = np.moveaxis(compute_bilinear(image, y, x, 0), 2, 0)
        else:
            y, x = y.clip(0, rows.length - 1), x.clip(0, columns.length - 1)
            row_indices, column_indices = (t.astype(np.int64) + self._rounds_up(t % 1) for t in (y, x))
            values = image[:, row_indices, column_indices]
        return np.where(is_valid, values, np.float32(self.extrapolation_value))

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        table, y_positions, x_positions = boxes.create_table(), *map(_lower_positions, (boxes.rows, boxes.columns))
        row = self._get_nearest_tap(*clip_positions(y_positions, boxes.rows.length, 0))
        column = self._get_nearest_tap(*clip_positions(x_positions, boxes.columns.length, 0))
        if self.mode == "bilinear":
            values = interpolate_bilinear(table, boxes.image, y_positions, x_positions, 0)
        else:
            values = table.gather(boxes.image, row, column)
        return x.layers.where((row.is_valid & column.is_valid).unsqueeze(3), values, self.extrapolation_value)

    def _get_nearest_tap(self, positions: Tensor, is_valid: Tensor) -> Tap:
        floor = positions.unary("FLOOR")
        return Tap(floor.astype(np.int32) + self._rounds_up(positions - floor), is_valid)


def _compute_positions(axis: Side) -> Array:
    """The last position is exactly `high`, so that rounding cannot move it outside the feature map."""
    if axis.count == 1:
        return np.array([(axis.low + axis.high) * np.float32(0.5)])
    step = (axis.high - axis.low) / np.float32(axis.count - 1)
    return np.where(axis.bins < axis.count - 1, axis.bins * step + axis.low, axis.high)


def _lower_positions(axis: Side) -> Tensor:
    if axis.count == 1:
        return (axis.low + axis.high) * 0.5
    layers, step = axis.low.layers, divided(axis.high - axis.low, axis.count - 1)
    is_inner = layers.constant(axis.bins < axis.count - 1, np.bool_)
    return layers.where(is_inner, settled(step * axis.bins) + axis.low, axis.high)
