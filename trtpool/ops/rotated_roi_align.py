"""trtpool::RotatedRoiAlign: the mean of bilinear samples in each bin of a rotated ROI."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtpool.errors import require
from trtpool.layers import Tensor
from trtpool.ops.base import Operand, register, require_between
from trtpool.ops.boxes import LARGEST_COORDINATE, LARGEST_SAMPLE_COUNT, Boxes, Side
from trtpool.ops.impl.roi.gather_reduce import reduce_pairs
from trtpool.ops.impl.roi.multi_level import ScaledMultiLevelOperator, require_finite
from trtpool.ops.impl.roi.sample_grid import SampleGrid, Sampling, divide_by_sample_count
from trtpool.ops.rounding import settled
from trtpool.ops.samples import compute_bilinear, interpolate_bilinear
from trtpool.tensors import Array


@register("trtpool")
@dataclass(frozen=True, kw_only=True)
class RotatedRoiAlign(ScaledMultiLevelOperator):
    """The base class passes an ROI's centre as `Side.low` and its size as `Side.high`."""

    sampling_ratio: int = 0
    aligned: bool = True
    clockwise: bool = False
    min_size: float | None = None

    roi_fields = ("batch", "cx", "cy", "width", "height", "angle")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.spatial_scales, "spatial_scales is empty. Pass 1 / stride for each feature map, such as 0.25.")
        require_between("sampling_ratio", self.sampling_ratio, -1, LARGEST_SAMPLE_COUNT)
        require_finite("min_size", [self.min_size or 0])

    @property
    def sampling(self) -> Sampling:
        return Sampling.from_mode(
            "half_pixel" if self.aligned else "output_half_pixel", self.sampling_ratio, self.min_size
        )

    @property
    def has_variable_tap_count(self) -> bool:
        return self.sampling_ratio <= 0

    def _get_area(self, x1: Any, y1: Any, x2: Any, y2: Any) -> Any:
        return x2 * y2

    def _convert_corners(self, corners: Array, random: np.random.Generator) -> Array:
        starts, ends = corners[:, :2], corners[:, 2:]
        return np.column_stack([(starts + ends) / 2, ends - starts, random.uniform(-np.pi, np.pi, len(corners))])

    def _get_local_axis(self, axis: Side) -> Side:
        """Return the axis in the ROI's own frame, whose origin is its centre."""
        size, min_size = axis.high, self.sampling.min_size
        if min_size is not None:
            size = size.maximum(min_size) if isinstance(size, Tensor) else max(size, np.float32(min_size))
        return replace(axis, low=size * -0.5, high=size * 0.5)

    def _estimate_tap_counts(self, boxes: Boxes) -> Tensor:
        rows, columns = map(self._get_local_axis, (boxes.rows, boxes.columns))
        return super()._estimate_tap_counts(replace(boxes, rows=rows, columns=columns))

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        angle = -extras[0] if self.clockwise else extras[0]
        sin, cos, local_sampling = np.sin(angle), np.cos(angle), Sampling(self.sampling.ratio)
        centre_y, centre_x = (axis.low - np.float32(self.sampling.pixel_offset) for axis in (rows, columns))
        windows = _get_windows(rows.length, columns.length, *map(float, (centre_y, centre_x, sin, cos)))
        (v_positions, row_count), (u_positions, column_count) = (
            local_sampling.compute_positions(self._get_local_axis(axis), window)
            for axis, window in zip((rows, columns), windows, strict=True)
        )
        y = np.zeros((len(image), *self.pooled))
        for i, j in np.ndindex(self.pooled):
            v, u = v_positions[i][:, None], u_positions[j]
            y[:, i, j] = compute_bilinear(image, v * cos - u * sin + centre_y, v * sin + u * cos + centre_x, 1).sum(
                (0, 1)
            )
        return y / max(row_count * column_count, 1)

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        assert boxes.angle is not None
        layers, table, axes = x.layers, boxes.create_table(), (boxes.rows, boxes.columns)
        angle = boxes.angle * -1 if self.clockwise else boxes.angle
        sin, cos = angle.unary("SIN"), angle.unary("COS")
        centre_y, centre_x = (settled(axis.low - self.sampling.pixel_offset) for axis in axes)
        height, width = (layers.tensor(axis.length, np.float32) for axis in axes)
        rows, columns = (SampleGrid(self._get_local_axis(axis), Sampling(self.sampling.ratio)) for axis in axes)
        row_window, column_window = _get_windows(height, width, centre_y, centre_x, sin, cos)
        first_row, row_count = rows.get_sample_range(row_window)
        first_column, column_count = columns.get_sample_range(column_window)

        def get_samples(row_indices: Tensor, column_indices: Tensor, is_active: Tensor | None) -> Tensor:
            assert is_active is not None
            row_indices = row_indices.astype(np.float32) + first_row
            column_indices = column_indices.astype(np.float32) + first_column
            v, u = rows.get_positions(row_indices), columns.get_positions(column_indices)
            y_positions = settled(settled(v * cos) - settled(u * sin)) + centre_y
            x_positions = settled(settled(v * sin) + settled(u * cos)) + centre_x
            is_active = is_active & (row_indices < rows.count) & (column_indices < columns.count)
            y_positions = layers.where(is_active, y_positions, LARGEST_COORDINATE)  # outside any feature map
            return interpolate_bilinear(table, boxes.image, y_positions, x_positions, 1)

        sums = reduce_pairs(get_samples, row_count, column_count, "SUM", self._get_pass_size(operands), boxes.image)
        return divide_by_sample_count(sums, rows, columns)


def _get_windows(height: Any, width: Any, centre_y: Any, centre_x: Any, sin: Any, cos: Any) -> list[tuple[Any, Any]]:
    """Return an interval that contains the feature map along each of the ROI's own axes, for floats or tensors."""
    dy, dx, radius = height * 0.5 - centre_y, width * 0.5 - centre_x, (height + width) * 0.5 + 4
    return [(middle - radius, middle + radius) for middle in (dy * cos + dx * sin, dx * cos - dy * sin)]
