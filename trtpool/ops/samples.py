"""Bilinear samples along one axis: the definition, and the reads that it takes in layers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from trtpool.layers import Size, Tensor
from trtpool.ops.impl.roi.gather_reduce import AxisTaps, FeatureTable, Tap
from trtpool.tensors import Array

Taps = tuple[Array, Array]  # cells, and their weights


def is_inside(positions: Array, length: int, margin: float) -> Array:
    """Whether each is at most `margin` outside the cells' centres."""
    return (positions >= -margin) & (positions <= length - 1 + margin)


def lerp_taps(positions: Array, length: int, margin: float) -> Taps:
    """The lower cell of each position that is inside, and then the upper ones."""
    inside = positions[is_inside(positions, length, margin)].clip(0, length - 1)
    below = np.floor(inside)
    cells = np.concatenate([below, np.minimum(below + 1, length - 1)]).astype(np.int64)
    return cells, np.concatenate([1 - (inside - below), inside - below]).astype(np.float64)


def weighted_sum(planes: Array, rows: Taps, columns: Taps) -> Array:
    """[D] from [D, H, W]."""

    def merged(cells: Array, weights: Array) -> Taps:
        distinct, which = np.unique(cells, return_inverse=True)
        return distinct, np.bincount(which, weights, len(distinct))

    (row_cells, row_weights), (column_cells, column_weights) = merged(*rows), merged(*columns)
    values = np.moveaxis(planes, 0, 2)[row_cells[:, None], column_cells]
    return np.tensordot(np.outer(row_weights, column_weights), values)


def compute_bin_sums(image: Array, row_taps: Sequence[Taps], column_taps: Sequence[Taps]) -> Array:
    """Return `weighted_sum` for every bin, [C, PH, PW]."""
    return np.array([[weighted_sum(image, row, column) for column in column_taps] for row in row_taps]).transpose(
        2, 0, 1
    )


def compute_bilinear(image: Array, y: Array, x: Array, margin: float) -> Array:
    """Return the channels of `image`, [C, H, W], at each position (y, x) along a new last axis, or 0 outside it."""
    y, x = np.broadcast_arrays(y, x)
    _, height, width = image.shape
    is_valid = is_inside(y, height, margin) & is_inside(x, width, margin)
    (rows, row_weights), (columns, column_weights) = (
        (array.reshape(2, -1) for array in lerp_taps(positions[is_valid], length, margin))
        for positions, length in ((y, height), (x, width))
    )
    corners = np.moveaxis(image, 0, 2)[rows[:, None], columns] * (row_weights[:, None] * column_weights)[..., None]
    values = np.zeros((*y.shape, len(image)))
    values[is_valid] = corners.sum((0, 1))
    return values


@dataclass(frozen=True)
class Samples:
    """The samples of each bin along one axis, in layers. Their numbers are float32."""

    position: Callable[[Tensor], Tensor]  # of the sample with a number
    length: Size  # of the map
    margin: float  # as in `is_inside`

    def located(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Each position, clipped to the cells' centres, and whether it counts."""
        return clip_positions(self.position(numbers), self.length, self.margin)

    def read(self, numbers: Tensor, upper: Tensor) -> Tap:
        """Of each sample's lower cell, or its upper one where `upper`, an int32, is 1."""
        return get_linear_tap(*self.located(numbers), self.length, upper)

    def reads(self, count: int, maps_apart: int = 0) -> AxisTaps:
        """Of `count` samples. Each reads a map that is `maps_apart` after the one before."""

        def at(numbers: Tensor) -> Tap:
            samples = numbers // 2
            read = self.read(samples.astype(np.float32), numbers - samples * 2)
            return read._replace(map_offset=samples * maps_apart) if maps_apart else read

        return AxisTaps(2 * count, at)


def clip_positions(positions: Tensor, length: Size, margin: float) -> tuple[Tensor, Tensor]:
    """Return the positions clipped to the pixel centres, and whether each is valid by `is_inside`."""
    layers = positions.layers
    last = layers.tensor(length - 1, np.float32)
    is_valid = positions.clip(-margin, last + margin).equals(positions)  # false for NaN
    return layers.where(is_valid, positions, 0).clip(0, last), is_valid


def get_linear_tap(positions: Tensor, is_valid: Tensor, length: Size, upper: Tensor | int) -> Tap:
    """Return the pixel below each clipped position, or the one above it where `upper` is 1."""
    floor = positions.unary("FLOOR")
    fraction = positions - floor
    if isinstance(upper, int):
        weight = fraction if upper else 1 - fraction
    else:
        weight = positions.layers.where(upper > 0, fraction, 1 - fraction)
    return Tap((floor.astype(np.int32) + upper).minimum(length - 1), is_valid, weight)


def interpolate_bilinear(table: FeatureTable, map_index: Tensor, y: Tensor, x: Tensor, margin: float) -> Tensor:
    """Return the float32 channels at each position (y, x), or 0 if it is more than `margin` outside the feature map."""
    row_taps, column_taps = (
        [get_linear_tap(*clipped, length, upper) for upper in (0, 1)]
        for positions, length in ((y, table.height), (x, table.width))
        for clipped in [clip_positions(positions, length, margin)]
    )
    return reduce(operator.add, (table.gather(map_index, row, column) for row in row_taps for column in column_taps))
