// Reading a box and pooling one of its bins, for any geometry. It follows that geometry's header.
//
// Constants: HAS_INDICES, if the images' numbers are a third input rather than the first column of `rois`; CLASSES and
// PARTS, if a third input holds offsets; ROI_COLUMNS, the length of a row of `rois`; THRESHOLDS, optionally, which
// assign an ROI to a level by its area or, with HAS_LEVEL_KEY, by its last column; PITCH and OUTPUT_PITCH, the stride
// between pixels, or 0 in NCHW; WIDE, the output channels that a thread pools together because they have the same
// taps; MAX_OF_SAMPLES, if a maximum is over interpolated samples rather than their weighted corners.
#pragma once
#include "roi_levels.cuh"

#ifndef ROTATED
#define ROTATED 0
#endif

using Coordinate = JOIN(INPUT, LEVELS);
#if HAS_INDICES || CLASSES
using Third = INPUT2;
#define ROI_INPUTS const Coordinate* __restrict__ rois, const Third* __restrict__ third
#else
using Third = float;
#define ROI_INPUTS const Coordinate* __restrict__ rois
constexpr const Third* third = nullptr;
#endif
#define ROI_PARAMETERS \
  FOR_EACH_LEVEL(LEVEL_POINTER) ROI_INPUTS, int images, FOR_EACH_LEVEL(LEVEL_SIZE) int boxes, Element* __restrict__ y

constexpr int kNoImage = -1;
constexpr int kOutputsOfBox = kBins * (OUTPUT_PITCH ? OUTPUT_PITCH : DEPTH);

DEVICE int output_offset(int depth, int bin) { return OUTPUT_PITCH ? bin * OUTPUT_PITCH + depth : depth * kBins + bin; }

// The input channel that an output's bin reads.
DEVICE int channel_of(int depth, int i, int j) {
  return depth * kGroups + i * GROUPS_Y / BINS_Y * GROUPS_X + j * GROUPS_X / BINS_X;
}

// The first bin along an axis that reads this group of channels.
template <Axis kAxis>
DEVICE int first_bin_of(int group) {
  return ceil_div(group * kBinsOf<kAxis>, kGroupsOf<kAxis>);
}

struct alignas(16) Box {
  Side down, across;
  int row, image;  // a box with kNoImage gives zeros
#if ROTATED
  Frame frame;
#endif
};

// Column 0 is the first after the batch index.
DEVICE float read_column(const Coordinate* rois, int row, int column) {
  return read_global(rois + row * ROI_COLUMNS + !HAS_INDICES + column);
}

DEVICE int read_image(const Coordinate* rois, const Third* third, int row, int images) {
#if HAS_INDICES
  const Third image = read_global(third + row);
#else
  const float image = read_column(rois, row, -1);
#endif
  return image > -1 && image < images ? static_cast<int>(image) : kNoImage;
}

// An ROI whose level is out of range gives zeros.
DEVICE int read_level(const Coordinate* rois, int row) {
#ifdef THRESHOLDS
  const auto read = [&](int column) { return Exact(read_column(rois, row, column)); };
  Exact key;
  if constexpr (HAS_LEVEL_KEY) key = read(ROI_COLUMNS - 2);
  else key = ROTATED ? read(2) * read(3) : (read(2) - read(0)) * (read(3) - read(1));
  constexpr float kThresholds[] = {THRESHOLDS};
  int level = -1;
#pragma unroll
  for (int i = 0; i < sizeof kThresholds / sizeof(float); ++i) level += key.value >= kThresholds[i];
  return level;
#else
  return 0;
#endif
}

DEVICE Box read_box(const Coordinate* rois, int row, int image, const FeatureMap& x) {
  constexpr float kLargestCoordinate = 0x1p100f;  // keeps all of the geometry finite
  if (read_level(rois, row) != x.level) image = kNoImage;
  Exact edges[4 + ROTATED];
#pragma unroll
  for (int i = 0; i < 4 + ROTATED; ++i) {
    const float value = read_column(rois, row, i), scale = x.get_scale(i % 2 ? x.height : x.width);
    edges[i] = i < 2 ? scaled_low(value, scale) : i < 4 ? scaled_high(value, scale) : value;
    if (!(fabsf(edges[i].value) < kLargestCoordinate)) image = kNoImage;
  }
  Box box{side_of<kY>(edges[1], edges[3]), side_of<kX>(edges[0], edges[2]), row, image};
#if ROTATED
  box.frame = Frame::create(edges[1], edges[0], edges[4].value);
#endif
  return box;
}

template <Axis kAxis>
DEVICE float read_offset(const Third* offsets, int row, int depth, int i, int j) {
#if CLASSES
  const int plane = (row * CLASSES + depth / (DEPTH / CLASSES)) * 2 + (kAxis == kY);
  return read_global(offsets + (plane * PARTS + i * PARTS / BINS_Y) * PARTS + j * PARTS / BINS_X);
#else
  return 0.0f;
#endif
}

// Adds each pair of a row's tap and a column's. `read(row, column, channel)` gives the WIDE values there.
template <class RowTaps, class ColumnTaps, class Read>
DEVICE void add_tap_pairs(Total (&totals)[WIDE], const RowTaps& rows, const ColumnTaps& columns, Read read) {
  float samples[WIDE] = {};
#pragma unroll
  for (int i = 0; i < sizeof rows.cell / sizeof(int); ++i) {
#pragma unroll
    for (int j = 0; j < sizeof columns.cell / sizeof(int); ++j) {
      const Pack<WIDE> pack = read(rows.cell[i], columns.cell[j], rows.channel + columns.channel);
      const float weight = rows.weight[i] * columns.weight[j];
#pragma unroll
      for (int w = 0; w < WIDE; ++w) {
        if constexpr (MAX_OF_SAMPLES) samples[w] += weight * static_cast<float>(pack.at[w]);
        else totals[w].add(weight * static_cast<float>(pack.at[w]));
      }
    }
  }
  if constexpr (MAX_OF_SAMPLES) {
#pragma unroll
    for (int w = 0; w < WIDE; ++w) totals[w].add(samples[w]);
  }
}

// Adds the taps of two spans.
template <int kLanes, class Rows, class Columns, class Read>
DEVICE void add_taps(Total (&totals)[WIDE], const Rows& rows, const Columns& columns, int lane, Read read) {
  columns.template each<kLanes>(lane, [&](auto across) {
    Total strip[WIDE];  // apart, which keeps a large bin's rounding error small
#pragma unroll
    for (int w = 0; w < WIDE; ++w) strip[w] = Total::start(0);
    rows.template each<1>(0, [&](auto down) { add_tap_pairs(strip, down, across, read); });
#pragma unroll
    for (int w = 0; w < WIDE; ++w) merge(totals[w], strip[w]);
  });
}

// Bin (i, j) of the WIDE output channels from `depth` on, in each of the kLanes lanes that share its columns. If these
// are more than one, the whole warp must take part.
template <int kLanes, class Read>
DEVICE Pack<WIDE> pool_bin(const Box& box, const Third* third, int depth, int i, int j, int height, int width, int lane,
                           Read read) {
  static_assert(kLanes == 1 || !(ROTATED || MAX_OF_SAMPLES), "one lane must take all four corners of a sample");
  Total totals[WIDE];
#pragma unroll
  for (int w = 0; w < WIDE; ++w) totals[w] = Total::start(0);
  float factor = 1.0f;
  bool has_zeros = true;
  if (box.image != kNoImage) {
#if ROTATED
    const Grid rows = box.frame.get_grid<kY>(box.down, i, height, width);
    const Grid columns = box.frame.get_grid<kX>(box.across, j, height, width);
    box.frame.for_each_sample(rows, columns, [&](auto... taps) { add_tap_pairs(totals, taps..., read); });
#else
    const auto rows = span_of<kY>(box.down, i, height, read_offset<kY>(third, box.row, depth, i, j));
    const auto columns = span_of<kX>(box.across, j, width, read_offset<kX>(third, box.row, depth, i, j));
    add_taps<kLanes>(totals, rows, columns, lane, read);
#endif
    if constexpr (MAXIMUM) has_zeros = rows.has_zeros() || columns.has_zeros();
    else factor = __frcp_rn(rows.divisor() * columns.divisor());
#ifdef EMPTY_VALUE
    if (rows.is_empty() || columns.is_empty()) {
      has_zeros = false;
#pragma unroll
      for (int w = 0; w < WIDE; ++w) {
        if (lane == 0) totals[w].value = EMPTY_VALUE;
      }
    }
#endif
  }
  Pack<WIDE> results;
#pragma unroll
  for (int w = 0; w < WIDE; ++w) {
    merge_lanes<kLanes>(totals[w]);
    if (MAXIMUM && has_zeros) totals[w].add(0.0f);
    results.at[w] = static_cast<Element>(totals[w].value * factor);
  }
  return results;
}
