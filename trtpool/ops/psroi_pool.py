"""trtpool::PSROIPool, R-FCN's position-sensitive pooling, in the forms of Caffe, torchvision and OpenVINO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trtpool.errors import require
from trtpool.layers import Tensor
from trtpool.ops import box_bins
from trtpool.ops.base import Operand, pair, register, require_between, require_within
from trtpool.ops.boxes import (
    LARGEST_POOLED_SIZE,
    LARGEST_SAMPLE_COUNT,
    Boxes,
    Side,
    SingleLevelOperator,
    group_of_each_bin,
    grouped_maps,
)
from trtpool.ops.impl.roi.gather_reduce import FeatureTable, reduce_taps
from trtpool.ops.rounding import divided, settled
from trtpool.ops.samples import Samples, is_inside, lerp_taps
from trtpool.tensors import Array


@dataclass(frozen=True, kw_only=True)
class PositionSensitive(SingleLevelOperator):
    """Each bin reads its own group of channels."""

    output_dim: int
    group_size: int = 1
    pooled_size: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("output_dim", self.output_dim, 1, 2**31 - 1)
        require_between("group_size", self.group_size, 1, LARGEST_POOLED_SIZE)
        require_within("pooled_size", self.pooled_size, (0, 1, 2), 1, LARGEST_POOLED_SIZE)

    @property
    def pooled(self) -> tuple[int, int]:
        return pair(self.pooled_size or (self.group_size,))

    @property
    def groups(self) -> tuple[int, int]:
        """The rows and columns of the grid of channel groups."""
        return self.group_size, self.group_size

    def _require_square(self) -> None:
        require(len(set(self.pooled)) == 1, f"pooled_size is {list(self.pooled)}. Give one size, or two equal ones.")

    def depth(self, channels: Any) -> Any:
        return self.output_dim

    def _check_channels(self, channels: int) -> str | None:
        rows, columns = self.groups
        needed = self.depth(channels) * rows * columns
        if channels == needed:
            return None
        return f"output_dim x {rows} x {columns} groups = {needed} channels. Correct those attributes, or the layout."


@register("trtpool")
@dataclass(frozen=True, kw_only=True)
class PSROIPool(PositionSensitive):
    mode: Literal["average", "bilinear", "torchvision"] = "average"
    spatial_bins_y: int = 1  # these two have an effect only in the mode "bilinear"
    spatial_bins_x: int = 1
    layout: Literal["NCHW", "NHWC"] = "NCHW"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode != "torchvision":
            self._require_square()
        if self.mode == "bilinear":
            require_between("spatial_bins_y", self.spatial_bins_y, 1, LARGEST_SAMPLE_COUNT)
            require_between("spatial_bins_x", self.spatial_bins_x, 1, LARGEST_SAMPLE_COUNT)

    @property
    def channels_last(self) -> bool:
        return self.layout == "NHWC"

    @property
    def rounds_corners(self) -> bool:
        return self.mode == "average"

    @property
    def has_variable_tap_count(self) -> bool:
        return self.mode != "bilinear"

    @property
    def groups(self) -> tuple[int, int]:
        if self.mode == "bilinear":
            return self.spatial_bins_y, self.spatial_bins_x
        return self.pooled if self.mode == "torchvision" else super().groups

    def _extent(self, width: int, height: int) -> tuple[int, int]:
        return (1, 1) if self.mode == "bilinear" else (width, height)

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        groups, depth = math.prod(self.groups), self.depth(len(image))
        y = np.zeros((depth, *self.pooled))
        if self.mode == "bilinear":
            row_taps, column_taps = _part_taps(rows, self.spatial_bins_y), _part_taps(columns, self.spatial_bins_x)
            for part, (u, v) in enumerate(np.ndindex(self.groups)):
                (i, *down), (j, *across) = row_taps[u], column_taps[v]
                corners = image[part * depth :][:depth, down[0][:, None], across[0]] * np.outer(down[1], across[1])
                y[:, i[:, None], j] += corners.reshape(depth, 2, len(i), 2, len(j)).sum((1, 3))
            return y / groups
        ranges = [
            box_bins.rfcn_ranges(side) if self.rounds_corners else box_bins.fast_rcnn_ranges(side, False)
            for side in (rows, columns)
        ]
        group = group_of_each_bin(self.pooled, self.groups)
        for row, column, *cells in box_bins.filled_bins(*ranges):
            y[:, row, column] = image[group[row, column] :: groups, cells[0], cells[1]].mean((1, 2))
        return y

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        groups, pass_size = math.prod(self.groups), self._get_pass_size(operands)
        if self.mode == "bilinear":
            rows = _part_samples(boxes.rows, self.spatial_bins_y).reads(self.spatial_bins_y, self.spatial_bins_x)
            columns = _part_samples(boxes.columns, self.spatial_bins_x).reads(self.spatial_bins_x, 1)
            table = FeatureTable.create([grouped_maps(x, 1, classes=groups)])  # here the output channel varies fastest
            return reduce_taps(table, boxes.image * groups, rows, columns, "SUM", pass_size) / groups
        edges = [
            box_bins.rfcn_edges(side) if self.rounds_corners else box_bins.fast_rcnn_edges(side, False)
            for side in (boxes.rows, boxes.columns)
        ]
        index = boxes.image * groups + group_of_each_bin(self.pooled, self.groups)
        table, (rows, columns) = FeatureTable.create([grouped_maps(x, groups)]), map(box_bins.get_range_taps, edges)
        heights, widths = ((end - start).maximum(1).astype(np.float32) for start, end in edges)
        return reduce_taps(table, index, rows, columns, "SUM", pass_size) / (heights * widths).unsqueeze(3)


def _part_taps(side: Side, parts: int) -> list[tuple[Array, Array, Array]]:
    """For each part of the box: the bins whose sample is inside the map, and their cells and weights."""
    marks = side.low + np.arange(parts + 1, dtype=np.float32) * ((side.high - side.low) / np.float32(parts))
    low, high, last = marks[:-1, None], marks[1:, None], np.float32(side.length - 1)
    if side.count > 1:
        positions = side.bins * ((high - low) * last / np.float32(side.count - 1)) + low * last
    else:
        positions = np.float32(0.5) * (low + high) * last
    return [(np.flatnonzero(is_inside(part, side.length, 0)), *lerp_taps(part, side.length, 0)) for part in positions]


def _part_samples(side: Side, parts: int) -> Samples:
    step = divided(side.high - side.low, parts)

    def position(part: Tensor) -> Tensor:
        low, high = (side.low + settled(mark * step) for mark in (part, part + 1))
        last = side.length - 1
        if side.count == 1:
            return settled((low + high) * 0.5 * last)
        return settled(divided(settled((high - low) * last), side.count - 1) * side.bins) + settled(low * last)

    return Samples(position, side.length, 0)
