"""trtpool::DeformablePSROIPool, as in MXNet and OpenVINO: each bin is moved by a learned offset."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtpool.errors import require
from trtpool.layers import Size, Tensor
from trtpool.ops.base import Operand, register, require_between, require_type
from trtpool.ops.boxes import (
    LARGEST_POOLED_SIZE,
    LARGEST_SAMPLE_COUNT,
    SMALLEST_BOX,
    Boxes,
    Side,
    group_of_each_bin,
    grouped_maps,
)
from trtpool.ops.impl.roi.gather_reduce import FeatureTable, reduce_taps
from trtpool.ops.psroi_pool import PositionSensitive
from trtpool.ops.rounding import divided, is_finite, settled
from trtpool.ops.samples import Samples, Taps, lerp_taps, weighted_sum
from trtpool.tensors import FLOATS, Array, format_shape

_MARGIN = 0.5


@register("trtpool")
@dataclass(frozen=True, kw_only=True)
class DeformablePSROIPool(PositionSensitive):
    part_size: int = 0
    sample_per_part: int = 1
    spatial_bins_y: int = 0
    spatial_bins_x: int = 0
    trans_std: float = 0.0
    no_trans: bool = False

    input_counts = (2, 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_square()
        require_between("part_size", self.part_size, 0, LARGEST_POOLED_SIZE)
        require_between("sample_per_part", self.sample_per_part, 1, LARGEST_SAMPLE_COUNT)
        require_between("spatial_bins_y", self.spatial_bins_y, 0, LARGEST_SAMPLE_COUNT)
        require_between("spatial_bins_x", self.spatial_bins_x, 0, LARGEST_SAMPLE_COUNT)
        require(math.isfinite(self.trans_std), f"trans_std is {self.trans_std}. Use a finite factor, such as 0.1.")

    @property
    def rounds_corners(self) -> bool:
        return True

    @property
    def parts(self) -> int:
        return self.part_size or self.pooled[0]

    @property
    def samples(self) -> tuple[int, int]:
        return self.spatial_bins_y or self.sample_per_part, self.spatial_bins_x or self.sample_per_part

    def validate(self, *operands: Operand) -> None:
        super().validate(*operands)
        for offsets in () if self.no_trans else operands[2:]:
            require_type("offsets", offsets, FLOATS)
            for shape, (count, _) in zip(offsets.bounds, operands[1].bounds, strict=True):
                require(
                    len(shape) == 4
                    and (shape[0] == count or -1 in (shape[0], count))
                    and (shape[1] < 0 or (shape[1] > 0 and shape[1] % 2 == 0 and 2 * self.output_dim % shape[1] == 0))
                    and set(shape[2:]) <= {self.parts, -1},
                    f"offsets has the shape {format_shape(shape)}. Give it as boxes x 2K x {self.parts} x "
                    f"{self.parts}, where K divides output_dim ({self.output_dim}).",
                )

    def reference(self, *arrays: Array) -> Array:
        return super().reference(*arrays[: 2 if self.no_trans else 3])

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        offsets = extras[0].astype(np.float32) if extras else np.zeros((2, self.parts, self.parts), np.float32)
        offsets = offsets.reshape(-1, 2, self.parts**2)[..., group_of_each_bin(self.pooled, (self.parts, self.parts))]
        group = group_of_each_bin(self.pooled, self.groups)

        def taps(side: Side, number: int, offset: np.float32, count: int) -> Taps:
            start = side.low - np.float32(0.5)
            size = max((side.high - np.float32(0.5)) - start, np.float32(SMALLEST_BOX))
            step = size / np.float32(side.count)
            corner = (side.bins[number] * step + start) + (offset * np.float32(self.trans_std)) * size
            positions = corner + np.arange(count, dtype=np.float32) * (step / np.float32(count))
            return lerp_taps(positions, side.length, _MARGIN)

        y = np.zeros((len(offsets), self.output_dim // len(offsets), *self.pooled))
        for k, i, j in np.ndindex(len(offsets), *self.pooled):
            planes = np.split(image[group[i, j] :: self.group_size**2], len(offsets))[k]
            down = taps(rows, i, offsets[k, 1, i, j], self.samples[0])
            across = taps(columns, j, offsets[k, 0, i, j], self.samples[1])
            y[k, :, i, j] = weighted_sum(planes, down, across) / max(down[0].size * across[0].size // 4, 1)
        return y.reshape(self.output_dim, *self.pooled)

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        layers, count, groups = x.layers, boxes.image.size(0), self.group_size**2
        classes: Size = 1
        shifts: Sequence[Tensor | None] = (None, None)
        if extras and not self.no_trans:
            classes = extras[0].size(1) // 2
            offsets = extras[0].astype(np.float32).reshape(count, classes, 2, self.parts**2).transpose(2, 1, 0, 3)
            offsets = offsets.take(group_of_each_bin(self.pooled, (self.parts, self.parts)), 3)
            shifts = [offsets.take(axis, 0) for axis in (1, 0)]  # each [K, R, P, P]
        rows, columns = map(self._samples_along, (boxes.rows, boxes.columns), shifts, self.samples)
        index = (boxes.image * classes + layers.iota(classes).unsqueeze(1, 2, 3)) * groups
        sums = reduce_taps(
            FeatureTable.create([grouped_maps(x, groups, classes)]),
            index + group_of_each_bin(self.pooled, self.groups),
            rows.reads(self.samples[0]),
            columns.reads(self.samples[1]),
            "SUM",
            self._get_pass_size(operands),
        )

        def valid(samples: Samples, count: int) -> Tensor:
            numbers = layers.constant(np.arange(count).reshape(-1, 1, 1, 1, 1), np.float32)
            return samples.located(numbers)[1].astype(np.float32).reduce("SUM", [0], keep_dims=False)

        means = sums / (valid(rows, self.samples[0]) * valid(columns, self.samples[1])).maximum(1).unsqueeze(4)
        return means.transpose(1, 2, 3, 0, 4).reshape(count, *self.pooled, self.output_dim)

    def _samples_along(self, side: Side, offsets: Tensor | None, count: int) -> Samples:
        start = settled(side.low - 0.5)
        size = (settled(side.high - 0.5) - start).maximum(SMALLEST_BOX)
        step = divided(size, side.count)
        corner, spacing = settled(step * side.bins) + start, divided(step, count)
        if offsets is not None:
            shift = settled(offsets * self.trans_std) * size
            corner = corner + offsets.layers.where(is_finite(offsets), settled(shift), math.inf)
        return Samples(lambda numbers: corner + settled(numbers * spacing), side.length, _MARGIN)
