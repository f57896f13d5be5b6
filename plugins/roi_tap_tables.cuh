// The taps of one ROI's bins, computed once in shared memory, for geometries whose bins are separable weighted sums.
// Samples that share a pixel share one tap. It follows roi.cuh.
//
// Constants: MAX_TAPS, the capacity of a table, a multiple of kTapGroupSize; TAPS_CAN_OVERFLOW, if a bin can have more.
#pragma once

constexpr int kTapGroupSize = 4;  // taps whose indices one load from shared memory takes

struct alignas(16) TapGroup {
  int index[kTapGroupSize];
  float weight[kTapGroupSize];
};

// One bin along one axis.
struct alignas(16) TapTable {
  TapGroup groups[MAX_TAPS / kTapGroupSize];
  int count, min_index, max_index;
  float empty_value;  // the result of a bin without taps

  DEVICE int& index(int tap) { return groups[tap / kTapGroupSize].index[tap % kTapGroupSize]; }
  DEVICE float& weight(int tap) { return groups[tap / kTapGroupSize].weight[tap % kTapGroupSize]; }
  DEVICE bool has_overflowed() const { return TAPS_CAN_OVERFLOW && count > MAX_TAPS; }
};

struct TapTables {
  TapTable rows[BINS_Y], columns[BINS_X];
};

template <Axis kAxis>
DEVICE void fill_tap_table(TapTable& table, const Box& box, int bin, int length) {
  int count = 0, min_index = length, max_index = -1;
  table.empty_value = 0.0f;
  if (box.image != kNoImage) {
#ifdef EMPTY_VALUE
    table.empty_value = EMPTY_VALUE;
#endif
    const auto span = span_of<kAxis>(kAxis == kY ? box.down : box.across, bin, length, 0.0f);
    const float factor = __frcp_rn(span.divisor());
    span.template each<1>(0, [&](auto taps) {
#pragma unroll
      for (int i = 0; i < sizeof taps.cell / sizeof(int) && count <= MAX_TAPS; ++i) {
        const int index = taps.cell[i];
        min_index = min(min_index, index), max_index = max(max_index, index);
        if (count > 0 && table.index(count - 1) == index) table.weight(count - 1) += taps.weight[i] * factor;
        else if (count > 1 && table.index(count - 2) == index) table.weight(count - 2) += taps.weight[i] * factor;
        else if (count++ < MAX_TAPS) table.index(count - 1) = index, table.weight(count - 1) = taps.weight[i] * factor;
      }
    });
  }
  table.count = count, table.min_index = min_index, table.max_index = max_index;
}

// Fills `tables` and `shared_box`. A barrier must follow. The two axes take different warps, so that they run at once.
DEVICE void fill_tap_tables(TapTables& tables, Box& shared_box, const Coordinate* rois, const Third* third, int row,
                            int images, const FeatureMap& x) {
  static_assert(BLOCK >= 2 * kWarp);
  if (threadIdx.x >= 2 * kWarp) return;
  const Box box = read_box(rois, row, read_image(rois, third, row, images), x);
  if (threadIdx.x == 0) shared_box = box;
  if (threadIdx.x < kWarp) {
    for (int i = threadIdx.x; i < BINS_Y; i += kWarp) fill_tap_table<kY>(tables.rows[i], box, i, x.height);
  } else {
    for (int j = threadIdx.x - kWarp; j < BINS_X; j += kWarp) fill_tap_table<kX>(tables.columns[j], box, j, x.width);
  }
}

// One bin of WIDE channels, from tables that have not overflowed. `read` is as for pool_bin.
template <class Read>
DEVICE Pack<WIDE> pool_bin_from_tables(TapTable& rows, TapTable& columns, Read read) {
  const int row_count = rows.count, column_count = columns.count;
  float sums[WIDE];
#pragma unroll
  for (int w = 0; w < WIDE; ++w) sums[w] = row_count > 0 && column_count > 0 ? 0.0f : rows.empty_value;
  for (int first_tap = 0; first_tap < min(column_count, MAX_TAPS); first_tap += kTapGroupSize) {
    const TapGroup group = columns.groups[first_tap / kTapGroupSize];
#pragma unroll 1
    for (int row_tap = 0; row_tap < row_count; ++row_tap) {
      const int row = rows.index(row_tap);
      Pack<WIDE> packs[kTapGroupSize];  // all loads start before the first is used
#pragma unroll
      for (int i = 0; i < kTapGroupSize; ++i) {
        if (first_tap + i < column_count) packs[i] = read(row, group.index[i], 0);
      }
#pragma unroll
      for (int i = 0; i < kTapGroupSize; ++i) {
        if (first_tap + i >= column_count) break;
        const float weight = rows.weight(row_tap) * group.weight[i];
#pragma unroll
        for (int w = 0; w < WIDE; ++w) sums[w] += weight * static_cast<float>(packs[i].at[w]);
      }
    }
  }
  Pack<WIDE> results;
#pragma unroll
  for (int w = 0; w < WIDE; ++w) results.at[w] = static_cast<Element>(sums[w]);
  return results;
}
