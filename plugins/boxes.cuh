// What every ROI operator's geometry is made of. Along each axis a box has a Side, and each of its bins has a span:
// weighted taps into the map. A bin's result is the sum or the maximum over all pairs of a row's tap and a column's.
//
// Constants: CHANNELS of the input and DEPTH of the output; BINS_Y, BINS_X, GROUPS_Y and GROUPS_X.
#pragma once
#include "totals.cuh"

// A float32 that is rounded after each operation. A fused multiply-add could move an edge by a whole cell.
struct Exact {
  float value;

  Exact() = default;
  DEVICE Exact(float value) : value(value) {}
};
DEVICE Exact operator+(Exact a, Exact b) { return __fadd_rn(a.value, b.value); }
DEVICE Exact operator-(Exact a, Exact b) { return __fsub_rn(a.value, b.value); }
DEVICE Exact operator*(Exact a, Exact b) { return __fmul_rn(a.value, b.value); }
DEVICE Exact operator/(Exact a, Exact b) { return __fdiv_rn(a.value, b.value); }

template <int kDivisor>
DEVICE Exact over(Exact a) {
  return (kDivisor & (kDivisor - 1)) == 0 ? a * (1.0f / kDivisor) : a / kDivisor;
}

DEVICE Exact at_least(Exact a, float least) { return fmaxf(a.value, least); }

enum Axis { kY, kX };
template <Axis kAxis> constexpr int kBinsOf = kAxis == kY ? BINS_Y : BINS_X;
template <Axis kAxis> constexpr int kGroupsOf = kAxis == kY ? GROUPS_Y : GROUPS_X;
constexpr int kBins = BINS_Y * BINS_X, kGroups = GROUPS_Y * GROUPS_X;

// `extra` is the operator's own.
struct Side {
  Exact start, step, extra;
};

template <int kCount>
struct Taps {
  int cell[kCount];
  float weight[kCount];
  int channel;  // added to the bin's own
};

// Every span has these members:
//   each<kLanes>(lane, visit)  calls visit(Taps) for this lane's share of the taps
//   divisor()                  its factor in what a sum is divided by
//   has_zeros()                whether a maximum must take in 0
//   is_empty()                 if EMPTY_VALUE is defined, whether the bin takes that value

// The whole cells from floor(low) up to ceil(high), within 0 and `limit`.
struct Cells {
  int begin, end;

  DEVICE Cells(Exact low, Exact high, int limit)
      : begin(clip(floorf(low.value), limit)), end(clip(ceilf(high.value), limit)) {}

  static DEVICE int clip(float edge, int limit) { return min(max(__float2int_rz(edge), 0), limit); }  // it saturates

  template <int kLanes, class Visit>
  DEVICE void each(int lane, Visit visit) const {
#pragma unroll 1  // bins are mostly a few cells long
    for (int cell = begin + lane; cell < end; cell += kLanes) visit(Taps<1>{{cell}, {1.0f}, 0});
  }

  DEVICE float divisor() const { return max(end - begin, 1); }
  DEVICE bool is_empty() const { return end <= begin; }
  DEVICE bool has_zeros() const { return is_empty(); }
};

// The two pixels around `position`, which is first clipped to the pixel centres.
DEVICE Taps<2> get_linear_taps(float position, int length, int channel = 0) {
  const float t = fminf(fmaxf(position, 0.0f), length - 1), fraction = t - floorf(t);
  const int low = min(static_cast<int>(t), length - 1);
  return {{low, min(low + 1, length - 1)}, {1.0f - fraction, fraction}, channel};
}

// Bilinear samples, of which those outside the map count as zero. Grid derives from this, and gives:
//   first(), last()  the range of samples to try
//   position(u)      where sample u lies
//   is_inside(t)     whether a sample there counts
//   channel(u)       optionally, what sample u adds to the channel
template <class Grid>
struct Samples {
  int length;

  DEVICE int first() const { return 0; }
  DEVICE int channel(int) const { return 0; }
  DEVICE bool has_zeros() const { return false; }

  // A lane alone takes both taps of each sample. In a team each takes one, so that neighbours read neighbouring cells.
  template <int kLanes, class Visit>
  DEVICE void each(int lane, Visit visit) const {
    const Grid& grid = static_cast<const Grid&>(*this);
#pragma unroll 2
    for (int next = grid.first(); next < grid.last(); next += ceil_div(kLanes, 2)) {
      const int u = next + lane / 2;
      const float position = grid.position(u).value;
      if (u >= grid.last() || !grid.is_inside(position)) continue;
      const Taps<2> taps = get_linear_taps(position, length, grid.channel(u));
      if constexpr (kLanes == 1) {
        visit(taps);
      } else {
        const bool is_upper = lane % 2;
        const int index = is_upper ? taps.cell[1] : taps.cell[0];
        visit(Taps<1>{{index}, {is_upper ? taps.weight[1] : taps.weight[0]}, taps.channel});
      }
    }
  }

  DEVICE int count_inside() const {
    const Grid& grid = static_cast<const Grid&>(*this);
    int count = 0;
    for (int u = grid.first(); u < grid.last(); ++u) count += grid.is_inside(grid.position(u).value);
    return count;
  }
};

// Each operator's header then defines:
//   scaled_low(low, scale), scaled_high   a box's edges on the map
//   side_of<kAxis>(start, end)            the Side between them
//   span_of<kAxis>(side, bin, length, o)  a bin's span, given the offset of a deformable bin
