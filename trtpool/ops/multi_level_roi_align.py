"""trtpool::MultiLevelRoiAlign: RoiAlign on the pyramid level that each ROI is assigned to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trtpool.errors import require
from trtpool.layers import Tensor
from trtpool.ops.base import Operand, register, require_between
from trtpool.ops.boxes import LARGEST_SAMPLE_COUNT, Boxes, Side
from trtpool.ops.impl.roi.gather_reduce import reduce_pairs
from trtpool.ops.impl.roi.multi_level import ScaledMultiLevelOperator, require_finite
from trtpool.ops.impl.roi.sample_grid import SampleGrid, Sampling
from trtpool.ops.samples import compute_bilinear, interpolate_bilinear
from trtpool.tensors import FLOAT_MAX, Array, limits


@register("trtpool")
@dataclass(frozen=True, kw_only=True)
class MultiLevelRoiAlign(ScaledMultiLevelOperator):
    sampling_ratio: int = 0
    mode: Literal["avg", "max"] = "avg"
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel", "asymmetric"] = "half_pixel"
    min_size: float | None = None
    padding_mode: Literal["zeros", "border"] = "zeros"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("sampling_ratio", self.sampling_ratio, -1, LARGEST_SAMPLE_COUNT)
        require_finite("min_size", [self.min_size or 0])
        require(
            self.padding_mode == "zeros" or self.sampling_ratio > 0,
            f"padding_mode is 'border' and sampling_ratio is {self.sampling_ratio}. Set sampling_ratio to 1 or more.",
        )

    @property
    def sampling(self) -> Sampling:
        margin = 1.0 if self.padding_mode == "zeros" else FLOAT_MAX
        return Sampling.from_mode(self.coordinate_transformation_mode, self.sampling_ratio, self.min_size, margin)

    @property
    def has_variable_tap_count(self) -> bool:
        return self.sampling_ratio <= 0

    def reference(self, *arrays: Array) -> Array:
        if self.mode == "avg":
            return super().reference(*arrays)
        y = super().reference(arrays[0].astype(np.float32), *arrays[1:])
        return np.where(y == -FLOAT_MAX, limits(arrays[0].dtype)[0], y).astype(arrays[0].dtype)

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        sampling = self.sampling
        if self.mode == "avg":
            return sampling.compute_means(image, rows, columns)
        (y_positions, row_count), (x_positions, column_count) = (
            sampling.compute_positions(axis, (-1, axis.length)) for axis in (rows, columns)
        )
        y = np.full((len(image), *self.pooled), -FLOAT_MAX)
        for i, j in np.ndindex(self.pooled) if min(row_count, column_count) > 0 else ():
            samples = compute_bilinear(image, y_positions[i][:, None], x_positions[j], sampling.margin)
            has_omitted_samples = samples.shape[:2] != (row_count, column_count)
            y[:, i, j] = samples.max((0, 1), initial=0 if has_omitted_samples else -np.inf)
        return y

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        sampling, pass_size = self.sampling, self._get_pass_size(operands)
        if self.mode == "avg":
            return sampling.lower_means(boxes, pass_size)
        table, rows, columns = (
            boxes.create_table(),
            SampleGrid(boxes.rows, sampling),
            SampleGrid(boxes.columns, sampling),
        )
        (first_row, row_count), (first_column, column_count) = rows.get_sample_range(), columns.get_sample_range()

        def get_samples(row_indices: Tensor, column_indices: Tensor, is_active: Tensor | None) -> Tensor:
            y_positions, x_positions = (
                grid.get_positions((indices.astype(np.float32) + first_index).minimum(grid.divisor - 1))
                for grid, indices, first_index in (
                    (rows, row_indices, first_row),
                    (columns, column_indices, first_column),
                )
            )
            return interpolate_bilinear(table, boxes.image, y_positions, x_positions, sampling.margin)

        y = reduce_pairs(get_samples, row_count, column_count, "MAX", pass_size, boxes.image)
        if sampling.ratio:
            return y
        return x.layers.where(((rows.count > 0) & (columns.count > 0)).unsqueeze(3), y, limits(x.dtype)[0])
