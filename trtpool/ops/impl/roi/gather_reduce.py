"""Reducing many gathered pixels for each bin, in passes of a few taps so that no tensor grows large."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from trtpool.layers import Size, Tensor

_MAX_UNROLLED_PASSES = 8
_MAX_PASS_SIZE = 64
_VARIABLE_PASS_SIZE = 8  # for a data-dependent tap count: most ROIs are small, and a wider pass would be mostly padding


class Tap(NamedTuple):
    """One axis of a gathered pixel."""

    pixel: Tensor  # its int32 index along the axis
    is_valid: Tensor  # a pixel is 0 unless it is valid on both axes
    weight: Tensor | None = None
    map_offset: Tensor | None = None  # added to the bin's feature map index


@dataclass(frozen=True)
class AxisTaps:
    """A bin gathers every pair of one of its row taps and one of its column taps."""

    count: Size  # at least 1. A tensor is int32 [R, 1, 1], with one count for each ROI
    get_tap: Callable[[Tensor], Tap]  # takes tap indices below `count`, along a new first axis


@dataclass(frozen=True)
class FeatureTable:
    """The pixels of all feature maps as the rows of one matrix, followed by a row of zeros."""

    pixels: Tensor
    zero_row: Size
    # These have one value for each ROI if there are several pyramid levels.
    first_row: Size
    height: Size
    width: Size

    @classmethod
    def create(cls, feature_maps: Sequence[Tensor], level: Tensor | None = None) -> "FeatureTable":
        """`feature_maps` has one [M, H, W, D] tensor for each pyramid level, and `level` is each ROI's."""
        counts, heights, widths, channels = zip(*(x.sizes for x in feature_maps), strict=True)
        row_counts = [count * height * width for count, height, width in zip(counts, heights, widths, strict=True)]
        *first_rows, zero_row = itertools.accumulate(row_counts, initial=0)
        matrices = [x.reshape(row_count, channels[0]) for x, row_count in zip(feature_maps, row_counts, strict=True)]
        zeros = matrices[0].layers.full(channels[0], 0, matrices[0].dtype).unsqueeze(0)
        pixels = zeros.layers.concatenate([*matrices, zeros], 0)
        return cls(pixels, zero_row, *(select_by_level(values, level) for values in (first_rows, heights, widths)))

    def gather(self, map_index: Tensor, row: Tap, column: Tap) -> Tensor:
        """Return the channels of each pixel, along a new last axis. Weighted values are float32."""
        map_index = sum((tap.map_offset for tap in (row, column) if tap.map_offset is not None), map_index)
        indices = (map_index * self.height + row.pixel) * self.width + column.pixel + self.first_row
        values = self.pixels.take(indices.layers.where(row.is_valid & column.is_valid, indices, self.zero_row), 0)
        if row.weight is None or column.weight is None:
            return values
        weights = row.weight * column.weight
        return values.astype(np.float32) * weights.unsqueeze(weights.rank)


def select_by_level(values: Sequence[Size], level: Tensor | None) -> Size:
    """Return each ROI's entry of `values`, or the only entry if `level` is None."""
    return values[0] if level is None else level.layers.vector(values, np.int32).take(level, 0)


def get_roi_tap_counts(bin_tap_counts: Tensor) -> Tensor:
    """Return the maximum over each ROI's bins, as `AxisTaps.count`."""
    return bin_tap_counts.reduce("MAX", (1, 2)).maximum(1).astype(np.int32)


def reduce_taps(
    table: FeatureTable, map_index: Tensor, rows: AxisTaps, columns: AxisTaps, reduction: str, pass_size: int
) -> Tensor:
    """Return the SUM or MAX of each bin's weighted pixels.

    `map_index` is each bin's feature map. It and the taps broadcast to a shape S of its rank; the result is [*S, D].
    """
    if isinstance(rows.count, int) and isinstance(columns.count, int) and rows.count * columns.count > pass_size:
        rows, columns = _precompute_taps(rows, map_index), _precompute_taps(columns, map_index)

    def gather_pixels(row_indices: Tensor, column_indices: Tensor, is_active: Tensor | None) -> Tensor:
        row = rows.get_tap(row_indices)
        row = row if is_active is None else row._replace(is_valid=row.is_valid & is_active)
        return table.gather(map_index, row, columns.get_tap(column_indices))

    return reduce_pairs(gather_pixels, rows.count, columns.count, reduction, pass_size, map_index)


def reduce_pairs(
    get_values: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    row_count: Size,
    column_count: Size,
    reduction: str,
    pass_size: int,
    map_index: Tensor,
) -> Tensor:
    """Return the SUM or MAX of `get_values(row_indices, column_indices, is_active)` over all pairs of indices.

    The pairs of a pass lie along a new axis before those of `map_index`. A pass is padded with the last pair, which
    leaves a maximum unchanged. For a sum, `get_values` must return 0 where `is_active` is false.
    """
    pair_count = row_count * column_count
    pass_count: Size
    if isinstance(pair_count, int):
        pass_count = math.ceil(pair_count / min(pass_size, _MAX_PASS_SIZE))
        pass_size = math.ceil(pair_count / pass_count)
    else:
        pass_size = _VARIABLE_PASS_SIZE
        pass_count = (pair_count.reduce("MAX", range(pair_count.rank)).maximum(1) + (pass_size - 1)) // pass_size

    def reduce_pass(indices: Tensor) -> Tensor:
        clipped = indices.minimum(pair_count - 1)
        row_indices = clipped // column_count
        is_active = indices < pair_count if reduction == "SUM" else None
        values = get_values(row_indices, clipped - row_indices * column_count, is_active)
        return values.reduce(reduction, [0], keep_dims=False)

    first_indices = _create_indices(pass_size, map_index)
    combine = Tensor.__add__ if reduction == "SUM" else Tensor.maximum
    if isinstance(pass_count, int) and pass_count <= _MAX_UNROLLED_PASSES:
        return reduce(combine, (reduce_pass(first_indices + index * pass_size) for index in range(pass_count)))
    return map_index.layers.loop(
        [reduce_pass(first_indices), first_indices + pass_size],
        pass_count - 1,
        lambda result, indices: [combine(result, reduce_pass(indices)), indices + pass_size],
    )[0]


def _create_indices(count: int, map_index: Tensor) -> Tensor:
    return map_index.layers.constant(np.arange(count).reshape(-1, *[1] * map_index.rank), np.int32)


def _precompute_taps(taps: AxisTaps, map_index: Tensor) -> AxisTaps:
    """Return the same taps, computed once and looked up in each pass."""
    if not isinstance(taps.count, int) or taps.count > _MAX_PASS_SIZE:
        return taps
    all_taps = taps.get_tap(_create_indices(taps.count, map_index))

    def get_tap(indices: Tensor) -> Tap:
        flat_indices = indices.reshape(-1)
        fields: list[Any] = [
            field.take(flat_indices, 0) if field is not None and field.rank > map_index.rank else field
            for field in all_taps
        ]
        return Tap(*fields)

    return AxisTaps(taps.count, get_tap)
