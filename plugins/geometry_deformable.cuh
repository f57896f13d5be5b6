// DeformablePSROIPool: each bin is moved by its offset, and averages those of its samples that are inside the map.
//
// Constants: SAMPLES_Y and SAMPLES_X in a bin; TRANS_STD.
#pragma once
#include "boxes.cuh"

DEVICE Exact scaled_low(Exact low, float scale) { return Exact(roundf(low.value)) * scale - 0.5f; }
DEVICE Exact scaled_high(Exact high, float scale) { return (Exact(roundf(high.value)) + 1) * scale - 0.5f; }

template <Axis kAxis>
DEVICE Side side_of(Exact start, Exact end) {
  const Exact size = at_least(end - start, 0.1f);
  return {start, over<kBinsOf<kAxis>>(size), size};
}

template <int kSamples>
struct Grid : Samples<Grid<kSamples>> {
  Exact start, spacing;

  DEVICE int last() const { return kSamples; }
  DEVICE Exact position(int u) const { return start + spacing * u; }
  DEVICE bool is_inside(float t) const { return t >= -0.5f && t <= (Exact(this->length) - 0.5f).value; }
  DEVICE float divisor() const { return max(this->count_inside(), 1); }
};

template <Axis kAxis, int kSamples = kAxis == kY ? SAMPLES_Y : SAMPLES_X>
DEVICE Grid<kSamples> span_of(const Side& side, int bin, int length, Exact offset) {
  return {{length}, (side.step * bin + side.start) + (offset * TRANS_STD) * side.extra, over<kSamples>(side.step)};
}
