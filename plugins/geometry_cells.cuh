// Bins of whole cells: PSROIPool in the modes "average" and "torchvision", and MaxRoiPool.
//
// Constants: ROUNDS_FIRST, for the mode "average", which rounds a corner before it scales it. The other two differ by
// FAR_EDGE, which is 1 if a box includes its far corner's cell, and 0 if the map's last cell is never read.
#pragma once
#include "boxes.cuh"

DEVICE Exact scaled_low(Exact low, float scale) {
  return ROUNDS_FIRST ? Exact(roundf(low.value)) * scale : roundf((low * scale).value);
}

DEVICE Exact scaled_high(Exact high, float scale) {
  return ROUNDS_FIRST ? (Exact(roundf(high.value)) + 1) * scale : scaled_low(high, scale);
}

template <Axis kAxis>
DEVICE Side side_of(Exact start, Exact end) {
  const Exact size = ROUNDS_FIRST ? at_least(end - start, 0.1f) : at_least(end - start + FAR_EDGE, 1);
  return {start, over<kBinsOf<kAxis>>(size), 0};
}

template <Axis kAxis>
DEVICE Cells span_of(const Side& side, int bin, int length, float) {
  const Exact low = side.step * bin, high = side.step * (bin + 1);
  if (ROUNDS_FIRST) return {low + side.start, high + side.start, length};
  return {side.start + floorf(low.value), side.start + ceilf(high.value), length - 1 + FAR_EDGE};
}
