"""RoiAlign and trtpool::PSROIAlign: evenly spaced bilinear samples in each bin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trtpool.errors import require
from trtpool.layers import Tensor
from trtpool.ops.base import Operand, pair, register, require_between, require_type, require_within
from trtpool.ops.boxes import LARGEST_POOLED_SIZE, LARGEST_SAMPLE_COUNT, Boxes, Side, SingleLevelOperator, grouped_maps
from trtpool.ops.impl.roi.gather_reduce import FeatureTable, reduce_taps
from trtpool.ops.impl.roi.sample_grid import SampleGrid, Sampling
from trtpool.ops.samples import weighted_sum
from trtpool.tensors import DTYPES, Array, Shape, format_shape


@register()
@dataclass(frozen=True, kw_only=True)
class RoiAlign(SingleLevelOperator):
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    mode: Literal["avg", "max"] = "avg"
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"

    input_counts = (3,)
    has_batch_input = True

    @classmethod
    def defaults_at(cls, opset: int) -> dict[str, Any]:
        return {"coordinate_transformation_mode": "output_half_pixel"} if opset < 16 else {}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("output_height", self.output_height, 1, LARGEST_POOLED_SIZE)
        require_between("output_width", self.output_width, 1, LARGEST_POOLED_SIZE)
        require_between("sampling_ratio", self.sampling_ratio, -1, LARGEST_SAMPLE_COUNT)

    @property
    def pooled(self) -> tuple[int, int]:
        return self.output_height, self.output_width

    @property
    def sampling(self) -> Sampling:
        return Sampling.from_mode(self.coordinate_transformation_mode, self.sampling_ratio)

    @property
    def has_variable_tap_count(self) -> bool:
        return self.sampling_ratio <= 0

    def validate(self, *operands: Operand) -> None:
        super().validate(*operands)
        _, rois, batches = operands
        require_type("batch_indices", batches, (DTYPES["INT64"], DTYPES["INT32"]))
        for boxes, shape in zip(rois.bounds, batches.bounds, strict=True):
            require(
                len(shape) == 1 and (shape[0] == boxes[0] or -1 in (shape[0], boxes[0])),
                f"batch_indices is {format_shape(shape)} and rois is {format_shape(boxes)}. Give one for each box.",
            )

    def sample_input(self, index: int, shapes: Sequence[Shape], random: np.random.Generator) -> Array | None:
        return (
            random.integers(0, shapes[0][0], shapes[2]) if index == 2 else super().sample_input(index, shapes, random)
        )

    def onnxruntime_agrees(self, *arrays: Array) -> bool:
        # It gives no zeros for a row that is not usable, and takes as long over a box as the box is large.
        x, rois, _ = arrays
        return bool((np.abs(rois.astype(np.float64)) * self.spatial_scale < 8 * max(x.shape[2:])).all())

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        if self.mode == "avg":
            return self.sampling.compute_means(image, rows, columns)
        (row_taps, ny), (column_taps, nx) = map(self.sampling.compute_taps, (rows, columns))
        y = np.zeros((len(image), *self.pooled))
        for i, j in np.ndindex(self.pooled):
            (row_cells, row_weights), (column_cells, column_weights) = row_taps[i], column_taps[j]
            if row_cells.size and column_cells.size:
                corners = image[:, row_cells[:, None], column_cells] * np.outer(row_weights, column_weights)
                some_outside = (row_cells.size, column_cells.size) != (2 * ny, 2 * nx)
                y[:, i, j] = corners.max((1, 2), initial=0 if some_outside else -np.inf)
        return y

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        if self.mode == "avg":
            return self.sampling.lower_means(boxes, self._get_pass_size(operands))
        rows, columns = (SampleGrid(axis, self.sampling).get_corner_taps() for axis in (boxes.rows, boxes.columns))
        return reduce_taps(boxes.create_table(), boxes.image, rows, columns, "MAX", self._get_pass_size(operands))


@register("trtpool")
@dataclass(frozen=True, kw_only=True)
class PSROIAlign(SingleLevelOperator):
    pooled_size: tuple[int, ...]
    sampling_ratio: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within("pooled_size", self.pooled_size, (1, 2), 1, LARGEST_POOLED_SIZE)
        require_between("sampling_ratio", max(self.sampling_ratio, -1), -1, LARGEST_SAMPLE_COUNT)

    @property
    def pooled(self) -> tuple[int, int]:
        return pair(self.pooled_size)

    @property
    def sampling(self) -> Sampling:
        return Sampling.from_mode("half_pixel", self.sampling_ratio)

    @property
    def has_variable_tap_count(self) -> bool:
        return self.sampling_ratio <= 0

    def depth(self, channels: Any) -> Any:
        return channels // math.prod(self.pooled)

    def _check_channels(self, channels: int) -> str | None:
        bins = math.prod(self.pooled)
        return f"a multiple of {bins} channels, one for each bin. Correct pooled_size." if channels % bins else None

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        (row_taps, ny), (column_taps, nx) = map(self.sampling.compute_taps, (rows, columns))
        bins = math.prod(self.pooled)
        sums = [
            weighted_sum(image[number::bins], row_taps[i], column_taps[j])
            for number, (i, j) in enumerate(np.ndindex(self.pooled))
        ]
        return np.stack(sums, 1).reshape(-1, *self.pooled) / (ny * nx)

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        rows, columns = (SampleGrid(axis, self.sampling) for axis in (boxes.rows, boxes.columns))
        bins = math.prod(self.pooled)
        index = boxes.image * bins + np.arange(bins).reshape(self.pooled)
        table, taps = FeatureTable.create([grouped_maps(x, bins)]), (rows.get_sum_taps(), columns.get_sum_taps())
        sums = reduce_taps(table, index, *taps, "SUM", self._get_pass_size(operands))
        count = rows.count * columns.count
        return sums / (count.unsqueeze(3) if isinstance(count, Tensor) else count)
