// CropAndResize: one sample in each bin, from one corner of the ROI to the other.
//
// Constants: NEAREST, and ROUNDS_HALF_UP for it; EMPTY_VALUE, the result outside the feature map.
#pragma once
#include "boxes.cuh"

DEVICE Exact scaled_low(Exact low, float scale) { return low * scale; }
DEVICE Exact scaled_high(Exact high, float scale) { return high * scale; }

// `extra` is the position of the last bin, exact so that rounding cannot move it outside the feature map.
template <Axis kAxis>
DEVICE Side side_of(Exact start, Exact end) {
  if constexpr (kBinsOf<kAxis> == 1) return {start, 0, (start + end) * 0.5f};
  else return {start, over<kBinsOf<kAxis> - 1>(end - start), end};
}

struct SingleSample : Samples<SingleSample> {
  Exact value;

  DEVICE Exact position(int) const { return value; }
  DEVICE int last() const { return 1; }
  DEVICE bool is_inside(float t) const { return t >= 0.0f && t <= length - 1; }
  DEVICE bool is_empty() const { return !is_inside(value.value); }
  DEVICE float divisor() const { return 1.0f; }
};

template <Axis kAxis>
DEVICE auto span_of(const Side& side, int bin, int length, float) {
  const SingleSample sample{{length}, bin < kBinsOf<kAxis> - 1 ? side.step * bin + side.start : side.extra};
  if constexpr (NEAREST) {
    const float floor = floorf(sample.value.value), fraction = sample.value.value - floor;
    const float pixel = sample.is_empty() ? -1.0f : floor + (ROUNDS_HALF_UP ? fraction >= 0.5f : fraction > 0.5f);
    return Cells(pixel, pixel + 1.0f, length);
  } else {
    return sample;
  }
}
