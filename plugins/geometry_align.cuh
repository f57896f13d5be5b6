// A regular grid of samples in each bin: RoiAlign, MultiLevelRoiAlign and PSROIAlign.
//
// Constants: those of roi_sample_grid.cuh.
#pragma once
#include "roi_sample_grid.cuh"

DEVICE Exact scaled_low(Exact low, float scale) { return low * scale - PIXEL_OFFSET; }
DEVICE Exact scaled_high(Exact high, float scale) { return scaled_low(high, scale); }

template <Axis kAxis>
DEVICE Side side_of(Exact start, Exact end) {
  return make_grid_side<kAxis>(start, at_least(end - start, MIN_SIZE));
}

template <Axis kAxis>
DEVICE Grid span_of(const Side& side, int bin, int length, float) {
  return {side, bin, length, -1.0f, static_cast<float>(length)};
}
