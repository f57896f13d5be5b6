// RoiAlign's regular grid of samples along one axis of a bin.
//
// Constants: SAMPLES on each axis of a bin, or 0 for one to a pixel; PIXEL_OFFSET, SAMPLE_OFFSET, MIN_SIZE and MARGIN,
// as in the Python class Sampling; EMPTY_IS_NAN, if a bin with no samples divides by their count all the same.
#pragma once
#include "boxes.cuh"

template <Axis kAxis>
DEVICE Side make_grid_side(Exact start, Exact size) {
  const Exact step = over<kBinsOf<kAxis>>(size);
  return {start, step, ceilf(step.value)};
}

struct Grid : Samples<Grid> {
  static constexpr int kMaxUnsearchedSamples = 16;  // beyond this it pays to search for the samples in the window
  static constexpr float kMaxSamples = 1 << 30;
  Exact start, step, count;
  int begin, end;

  // Adaptive samples outside the window may be skipped.
  DEVICE Grid(const Side& side, int bin, int length, float window_start, float window_end)
      : Samples{length}, start(side.step * bin + side.start), step(side.step), count(SAMPLES ? SAMPLES : side.extra) {
    begin = 0;
    end = fminf(fmaxf(count.value, 0.0f), kMaxSamples);
    if (SAMPLES == 0 && end > kMaxUnsearchedSamples) {
      begin = find_first([=](float t) { return t >= window_start; });
      end = find_first([=](float t) { return t > window_end; });
    }
  }

  // Positions never fall as u rises, rounded or not, so a bisection is exact.
  template <class Predicate>
  DEVICE int find_first(Predicate predicate) const {
    int low = begin, high = end;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (predicate(position(middle).value)) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  DEVICE Exact position(int u) const {
    const Exact distance = (Exact(u) + SAMPLE_OFFSET) * step;
    return start + (SAMPLES ? over<(SAMPLES ? SAMPLES : 1)>(distance) : distance / count);
  }

  DEVICE int first() const { return SAMPLES ? 0 : begin; }
  DEVICE int last() const { return SAMPLES ? SAMPLES : end; }
  DEVICE bool is_inside(float t) const { return t >= -MARGIN && t <= length - 1 + MARGIN; }
  DEVICE float divisor() const { return EMPTY_IS_NAN ? count.value : fmaxf(count.value, 1.0f); }
  DEVICE bool is_empty() const { return count.value < 1.0f; }
  DEVICE bool has_zeros() const { return count_inside() < fmaxf(count.value, 1.0f); }
};
