"""RoiAlign's regular grid of samples in each bin: the NumPy definition, and its lowering."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trtpool.layers import Size, Tensor, clip
from trtpool.ops.boxes import Boxes, Side
from trtpool.ops.impl.roi.gather_reduce import AxisTaps, Tap, get_roi_tap_counts, reduce_taps
from trtpool.ops.rounding import divided, settled
from trtpool.ops.samples import Samples, Taps, compute_bin_sums, lerp_taps
from trtpool.tensors import FLOAT_MAX, Array

# Adaptive samples are over half a pixel apart, so at most four lie within one pixel of a pixel's centre. One more on
# either side allows for rounding.
_SAMPLES_PER_PIXEL = 6


@dataclass(frozen=True)
class Sampling:
    """Sample `u` of bin `i` lies at `low - pixel_offset + i * step + (u + sample_offset) * step / count`."""

    ratio: int  # the sample count, or 0 for ceil(step)
    pixel_offset: float = 0.0
    sample_offset: float = 0.5
    min_size: float | None = None
    margin: float = 1.0  # a sample that is further outside the pixel centres is 0

    @classmethod
    def from_mode(cls, mode: str, ratio: int, min_size: float | None = None, margin: float = 1.0) -> "Sampling":
        """`mode` is a coordinate_transformation_mode. It sets `min_size` as in ONNX, unless that is passed."""
        is_half_pixel = mode == "half_pixel"
        min_size = 1.0 if min_size is None and not is_half_pixel else min_size
        return cls(max(ratio, 0), 0.5 * is_half_pixel, 0.5 * (mode != "asymmetric"), min_size, margin)

    def compute_positions(self, axis: Side, window: tuple[float, float]) -> tuple[list[Array], float]:
        """Return each bin's sample positions and the sample count. Adaptive samples outside `window` may be omitted."""
        start, end = (edge - np.float32(self.pixel_offset) for edge in (axis.low, axis.high))
        size = end - start if self.min_size is None else max(end - start, np.float32(self.min_size))
        step = size / np.float32(axis.count)
        count = np.float32(self.ratio) if self.ratio else np.ceil(step)
        positions = []
        for origin in axis.bins * step + start:
            first_index, index_count = 0, max(int(count), 0)
            if not self.ratio and count > 1:  # an ROI may be vastly larger than the feature map
                first_index = max(math.floor((window[0] - origin) / (step / count)) - 2, 0)
                index_count = min(index_count - first_index, 2 * math.ceil(window[1] - window[0]) + 6)
            indices = np.float32(first_index) + np.arange(max(index_count, 0), dtype=np.float32)
            positions.append(origin + (indices + np.float32(self.sample_offset)) * step / count)
        return positions, float(count)

    def compute_taps(self, axis: Side) -> tuple[list[Taps], float]:
        """Return each bin's taps and the sample count."""
        positions, count = self.compute_positions(axis, (-1, axis.length))
        return [lerp_taps(bin_positions, axis.length, self.margin) for bin_positions in positions], count

    def compute_means(self, image: Array, rows: Side, columns: Side) -> Array:
        """Return the mean of each bin's samples, [C, PH, PW]."""
        (row_taps, row_count), (column_taps, column_count) = self.compute_taps(rows), self.compute_taps(columns)
        return compute_bin_sums(image, row_taps, column_taps) / max(row_count * column_count, 1)

    def lower_means(self, boxes: Boxes, pass_size: int) -> Tensor:
        """`compute_means` in layers, [R, PH, PW, C]."""
        rows, columns = SampleGrid(boxes.rows, self), SampleGrid(boxes.columns, self)
        taps = rows.get_sum_taps(), columns.get_sum_taps()
        return divide_by_sample_count(
            reduce_taps(boxes.create_table(), boxes.image, *taps, "SUM", pass_size), rows, columns
        )


class SampleGrid:
    """The samples of all ROIs along one axis, in layers. Sample indices are float32."""

    def __init__(self, axis: Side, sampling: Sampling) -> None:
        offset = sampling.pixel_offset
        start, end = (settled(edge - offset) if offset else edge for edge in (axis.low, axis.high))
        size = end - start if sampling.min_size is None else (end - start).maximum(sampling.min_size)
        self._sampling, self._length = sampling, axis.length
        self._step = divided(size, axis.count)
        self._origin = settled(self._step * axis.bins) + start
        self.count: Any = sampling.ratio or self._step.unary("CEIL")  # below 1 for an empty or reversed ROI
        self.divisor: Any = clip(self.count, 1, FLOAT_MAX)
        self._samples = Samples(self.get_positions, axis.length, sampling.margin)

    def get_positions(self, indices: Tensor) -> Tensor:
        return self._origin + divided(settled((indices + self._sampling.sample_offset) * self._step), self.divisor)

    def get_sample_range(self, window: tuple[Tensor | float, Size] | None = None) -> tuple[Tensor | int, Size]:
        """Return each bin's first sample to visit, and how many to visit for each ROI.

        Adaptive samples outside `window`, by default the feature map, are skipped. One on either side is kept, and
        represents them in a maximum.
        """
        if self._sampling.ratio:
            return 0, self._sampling.ratio
        start, end = (self._origin.layers.tensor(edge, np.float32) for edge in window or (-2, self._length + 2))
        first_index = self._find_sample_before(start)
        counts = (self._find_sample_before(end) + 1 - first_index).minimum(2 * (end - start) + 4)
        return first_index, get_roi_tap_counts(counts)

    def get_corner_taps(self) -> AxisTaps:
        """Two taps for each sample, for a maximum: the last sample is repeated as padding."""
        if self._sampling.ratio:
            return self._samples.reads(self._sampling.ratio)
        first_index, sample_count = self.get_sample_range()

        def get_tap(indices: Tensor) -> Tap:
            sample_indices = ((indices // 2).astype(np.float32) + first_index).minimum(self.divisor - 1)
            tap = self._samples.read(sample_indices, indices - indices // 2 * 2)
            return tap._replace(is_valid=tap.is_valid & (self.count > 0))

        return AxisTaps(sample_count * 2, get_tap)

    def get_sum_taps(self) -> AxisTaps:
        """The taps of a sum. Adaptive samples cover a range of pixels, so each of those is gathered only once."""
        if self._sampling.ratio:
            return self._samples.reads(self._sampling.ratio)
        layers = self._origin.layers
        last_pixel = layers.tensor(self._length - 1, np.float32)
        first, last = self.get_positions(layers.constant(0, np.float32)), self.get_positions(self.divisor - 1)
        overlaps = (self.count > 0) & ~((last < -1) | (first > last_pixel + 1))
        start = first.clip(0, last_pixel).unary("FLOOR")
        end = layers.where(overlaps, (last.clip(0, last_pixel).unary("FLOOR") + 1).minimum(last_pixel) + 1, start)

        def get_tap(indices: Tensor) -> Tap:
            pixels = start + indices
            nearby = self._find_sample_before(pixels - 1) + np.arange(_SAMPLES_PER_PIXEL).reshape(-1, 1, 1, 1, 1)
            positions, is_valid = self._samples.located(nearby)
            weights = layers.where(is_valid & (nearby < self.count), (1 - abs(positions - pixels)).maximum(0), 0)
            return Tap(pixels.astype(np.int32), pixels < end, weights.reduce("SUM", [0], keep_dims=False))

        return AxisTaps(get_roi_tap_counts(end - start), get_tap)

    @cached_property
    def _spacing(self) -> Tensor:
        return (self._step / self.divisor).maximum(0.5)  # a smaller one belongs to a single sample

    def _find_sample_before(self, position: Tensor) -> Tensor:
        """Return the index of the last sample before `position`, or 0 if there is none."""
        index = (position - self._origin) / self._spacing - self._sampling.sample_offset
        return index.unary("FLOOR").minimum(self.count - 1).maximum(0)


def divide_by_sample_count(sums: Tensor, rows: SampleGrid, columns: SampleGrid) -> Tensor:
    count = rows.divisor * columns.divisor
    return sums / (count.unsqueeze(3) if isinstance(count, Tensor) else count)
