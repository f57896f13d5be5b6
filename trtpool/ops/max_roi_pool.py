"""MaxRoiPool, Fast R-CNN's pooling.

In layers, a table holds the maxima of windows whose sides are powers of some base. A few overlapping windows of the
largest size that fits then cover any bin.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from trtpool.layers import Size, Tensor
from trtpool.ops.base import Operand, pair, register, require_within
from trtpool.ops.box_bins import Edges, fast_rcnn_edges, fast_rcnn_ranges, filled_bins
from trtpool.ops.boxes import LARGEST_POOLED_SIZE, Boxes, Side, SingleLevelOperator
from trtpool.ops.impl.roi.gather_reduce import AxisTaps, FeatureTable, Tap, get_roi_tap_counts, reduce_taps
from trtpool.tensors import Array

_TABLE_ROOM = 7  # times the input and the output


@register()
@dataclass(frozen=True, kw_only=True)
class MaxRoiPool(SingleLevelOperator):
    pooled_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within("pooled_shape", self.pooled_shape, (1, 2), 1, LARGEST_POOLED_SIZE)

    @property
    def pooled(self) -> tuple[int, int]:
        return pair(self.pooled_shape)

    def onnxruntime_agrees(self, *arrays: Array) -> bool:
        return bool((np.abs(arrays[1].astype(np.float64)) * self.spatial_scale < 2**24).all())  # it rounds to an int

    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        y = np.zeros((len(image), *self.pooled))
        for i, j, *cells in filled_bins(fast_rcnn_ranges(rows, True), fast_rcnn_ranges(columns, True)):
            y[:, i, j] = image[:, cells[0], cells[1]].max((1, 2))
        return y

    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        inputs, outputs = self._room(operands)
        lengths = operands[0].bounds.max[2:]
        base = next(
            base
            for base in itertools.count(2)
            if len(_windows(lengths[0], base)) * len(_windows(lengths[1], base)) * inputs
            <= _TABLE_ROOM * (inputs + outputs)
        )
        heights, widths = (_windows(length, base) for length in lengths)
        levels = [level for rows in _levels(x.transpose(0, 2, 3, 1), 1, heights) for level in _levels(rows, 2, widths)]
        images = x.size(0)
        rows = _reads(fast_rcnn_edges(boxes.rows, True), heights, base, lengths[0], images * len(widths))
        columns = _reads(fast_rcnn_edges(boxes.columns, True), widths, base, lengths[1], images)
        table = FeatureTable.create([x.layers.concatenate(levels, 0)])
        return reduce_taps(table, boxes.image, rows, columns, "MAX", self._get_pass_size(operands))


def _windows(longest: int, base: int) -> list[int]:
    """`base` of the last one cover the longest bin."""
    return [1, *itertools.takewhile(lambda size: size < longest, (base**power for power in itertools.count(1)))]


def _levels(maps: Tensor, axis: int, windows: Sequence[int]) -> list[Tensor]:
    """For each size, the maximum of the window that starts at each cell. One that leaves the map is never read."""
    levels, length = [maps], maps.size(axis)
    for smaller, size in itertools.pairwise(windows):
        shifted = (levels[-1].slice({axis: (shift, length, 1)}, fill=0) for shift in range(smaller, size, smaller))
        levels.append(reduce(Tensor.maximum, shifted, levels[-1]))
    return levels


def _reads(edges: Edges, windows: Sequence[int], base: int, longest: int, maps_apart: Size) -> AxisTaps:
    start, end = edges
    cells = end - start
    level = sum(((cells > size - 1).astype(np.int32) for size in windows[1:]), cells * 0)
    window = start.layers.constant(windows, np.int32).take(level, 0)

    def at(numbers: Tensor) -> Tap:
        return Tap((start + numbers * window).minimum(end - window), cells > 0, map_offset=level * maps_apart)

    return AxisTaps(min(base, longest) if longest > 0 else get_roi_tap_counts(cells), at)
