// PrRoIPool: a pixel's weight is the mean of its interpolation kernel, max(1 - |t|, 0), over the bin.
#pragma once
#include "boxes.cuh"

DEVICE Exact scaled_low(Exact low, float scale) { return low * scale; }
DEVICE Exact scaled_high(Exact high, float scale) { return high * scale; }

template <Axis kAxis>
DEVICE Side side_of(Exact start, Exact end) {
  return {start, over<kBinsOf<kAxis>>(at_least(end - start, 0)), 0};
}

// The kernel's integral over the part of [start, end] that is in [0, 1].
DEVICE float integrate_half_kernel(float start, float end) {
  const float a = fminf(fmaxf(start, 0.0f), 1.0f), b = fminf(fmaxf(end, 0.0f), 1.0f);
  return (b - a) * (1.0f - (a + b) * 0.5f);
}

struct Interval {
  float start, end;
  Cells pixels;

  template <int kLanes, class Visit>
  DEVICE void each(int lane, Visit visit) const {
    if (!(start < end)) return;
    pixels.each<kLanes>(lane, [&](Taps<1> tap) {
      const float a = start - tap.cell[0], b = end - tap.cell[0];
      tap.weight[0] = __fdiv_rn(integrate_half_kernel(a, b) + integrate_half_kernel(-b, -a), end - start);
      visit(tap);
    });
  }

  DEVICE float divisor() const { return 1.0f; }
  DEVICE bool has_zeros() const { return false; }
};

template <Axis kAxis>
DEVICE Interval span_of(const Side& side, int bin, int length, float) {
  const Exact start = side.step * bin + side.start, end = start + side.step;
  return {start.value, end.value, Cells(start, ceilf(end.value) + 1.0f, length)};
}
