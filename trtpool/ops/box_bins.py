"""Bins of whole cells, for the ROI operators that do not interpolate."""

from collections.abc import Iterator

import numpy as np

from trtpool.layers import Tensor
from trtpool.ops.boxes import SMALLEST_BOX, Side
from trtpool.ops.impl.roi.gather_reduce import AxisTaps, Tap, get_roi_tap_counts
from trtpool.ops.rounding import divided, round_half_away, rounded, settled
from trtpool.tensors import Array

Ranges = tuple[Array, Array]
Edges = tuple[Tensor, Tensor]  # the same half-open ranges in layers, as int32


def rfcn_ranges(side: Side) -> Ranges:
    step = max(side.high - side.low, np.float32(SMALLEST_BOX)) / np.float32(side.count)
    low, high = np.floor(side.bins * step + side.low), np.ceil((side.bins + 1) * step + side.low)
    return low.clip(0, side.length), high.clip(0, side.length)


def rfcn_edges(side: Side) -> Edges:
    step = divided((side.high - side.low).maximum(SMALLEST_BOX), side.count)
    low, high = (settled(step * bins) + side.low for bins in (side.bins, side.bins + 1))
    return _cells(low.unary("FLOOR"), high.unary("CEIL"), side.length)


def fast_rcnn_ranges(side: Side, with_far_cell: bool) -> Ranges:
    """torchvision's PSROIPool leaves out a box's far cell, and also the map's."""
    start, end = round_half_away(side.low), round_half_away(side.high)
    step = max(end - start + np.float32(with_far_cell), np.float32(1)) / np.float32(side.count)
    low, high = start + np.floor(side.bins * step), start + np.ceil((side.bins + 1) * step)
    return low.clip(0, side.length - 1 + with_far_cell), high.clip(0, side.length - 1 + with_far_cell)


def fast_rcnn_edges(side: Side, with_far_cell: bool) -> Edges:
    start = rounded(side.low)
    step = divided((settled(rounded(side.high) - start) + int(with_far_cell)).maximum(1), side.count)
    low, high = start + (step * side.bins).unary("FLOOR"), start + (step * (side.bins + 1)).unary("CEIL")
    return _cells(low, high, side.length if with_far_cell else side.length - 1)


def _cells(low: Tensor, high: Tensor, limit: Tensor | int) -> Edges:
    return low.clip(0, limit).astype(np.int32), high.clip(0, limit).astype(np.int32)


def get_range_taps(edges: Edges) -> AxisTaps:
    """One tap for each pixel of a bin."""
    start, end = edges

    def get_tap(indices: Tensor) -> Tap:
        return Tap(start + indices, start + indices < end, start.layers.constant(1, np.float32))

    return AxisTaps(get_roi_tap_counts(end - start), get_tap)


def filled_bins(rows: Ranges, columns: Ranges) -> Iterator[tuple[int, int, slice, slice]]:
    """The row and column of each bin that is not empty, and its cells."""
    for i, (top, bottom) in enumerate(zip(*rows, strict=True)):
        for j, (left, right) in enumerate(zip(*columns, strict=True)):
            if top < bottom and left < right:
                yield i, j, slice(int(top), int(bottom)), slice(int(left), int(right))
