// PSROIPool in the mode "bilinear": each part of a box is resampled to the whole output from its own channels, so a bin
// has one sample in each part.
//
// Constants: PARTS_Y and PARTS_X of a box.
#pragma once
#include "boxes.cuh"

template <Axis kAxis> constexpr int kPartsOf = kAxis == kY ? PARTS_Y : PARTS_X;

DEVICE Exact scaled_low(Exact low, float scale) { return low * scale; }
DEVICE Exact scaled_high(Exact high, float scale) { return scaled_low(high, scale); }

template <Axis kAxis>
DEVICE Side side_of(Exact start, Exact end) {
  return {start, over<kPartsOf<kAxis>>(end - start), 0};
}

template <Axis kAxis>
struct Grid : Samples<Grid<kAxis>> {
  Side side;
  int bin;

  DEVICE Exact position(int part) const {
    const Exact a = side.start + side.step * part, b = side.start + side.step * (part + 1), reach = this->length - 1;
    if constexpr (kBinsOf<kAxis> == 1) return Exact(0.5f) * (a + b) * reach;
    else return over<kBinsOf<kAxis> - 1>((b - a) * reach) * bin + a * reach;
  }

  DEVICE int last() const { return kPartsOf<kAxis>; }
  DEVICE bool is_inside(float t) const { return t >= 0.0f && t <= this->length - 1; }
  DEVICE int channel(int part) const { return part * (kAxis == kY ? PARTS_X * DEPTH : DEPTH); }
  DEVICE float divisor() const { return kPartsOf<kAxis>; }
};

template <Axis kAxis>
DEVICE Grid<kAxis> span_of(const Side& side, int bin, int length, float) {
  return {{length}, side, bin};
}
