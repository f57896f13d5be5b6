// ROI pooling of a planar input in two passes, for bins that are separable weighted sums. A block takes one ROI and
// TILE channels. The first pass sums the row taps of each column, with neighbouring threads on neighbouring columns, so
// that a warp loads along rows. The second sums the column taps from shared memory.
//
// A slot is a column of the first pass. An ROI that spans at most kSlots columns has one for each. A wider one has one
// for each column tap. If a tap table overflows, the block pools each bin directly instead.
#include "roi.cuh"
#include "roi_tap_tables.cuh"

constexpr int kSlots = BINS_X * MAX_TAPS;
constexpr int kBinsInFlight = ceil_div(7, WIDE);
static_assert(BINS_X <= BLOCK && TILE % WIDE == 0);

extern "C" __global__ void __launch_bounds__(BLOCK, kBlocksAllowing<128>) KERNEL(ROI_PARAMETERS) {
  __shared__ Box shared_box;
  __shared__ TapTables tables;
  __shared__ float row_sums[TILE * BINS_Y * (kSlots | 1)];
  if (boxes == 0) return;
  const int row = blockIdx.x % boxes, first_channel = blockIdx.x / boxes * TILE;
  const int channel_count = DEPTH % TILE ? min(TILE, DEPTH - first_channel) : TILE;
  const FeatureMap x = SELECT_FEATURE_MAP(read_level(rois, row));
  fill_tap_tables(tables, shared_box, rois, third, row, images, x);
  __syncthreads();

  const int plane_size = x.height * x.width;
  const Element* planes = x.data + (max(shared_box.image, 0) * CHANNELS + first_channel) * plane_size;
  Element* results = y + row * kOutputsOfBox + first_channel * kBins;
  // A thread's WIDE channels repeat the last one where the tile ends early.
  const auto clip_channel = [&](int channel) { return DEPTH % WIDE ? min(channel, channel_count - 1) : channel; };
  const auto load_pixel = [&](int channel, int pixel_row, int pixel_column) {
    Pack<WIDE> pack;
#pragma unroll
    for (int w = 0; w < WIDE; ++w) {
      pack.at[w] = load<1>(planes + clip_channel(channel + w) * plane_size + pixel_row * x.width + pixel_column).at[0];
    }
    return pack;
  };

  int first_column = x.width, last_column = -1;
  bool has_overflowed = false;
  for (const TapTable& table : tables.columns) {
    first_column = min(first_column, table.min_index), last_column = max(last_column, table.max_index);
    has_overflowed |= table.has_overflowed();
  }
  for (const TapTable& table : tables.rows) has_overflowed |= table.has_overflowed();
  if (has_overflowed) {
    for (int item = threadIdx.x; item < ceil_div(channel_count, WIDE) * kBins; item += BLOCK) {
      const int channel = item / kBins * WIDE, bin = item % kBins;
      const auto read = [&](int pixel_y, int pixel_x, int) { return load_pixel(channel, pixel_y, pixel_x); };
      const int i = bin / BINS_X, j = bin % BINS_X;
      const Pack<WIDE> pooled = pool_bin<1>(shared_box, third, 0, i, j, x.height, x.width, 0, read);
#pragma unroll
      for (int w = 0; w < WIDE; ++w) store(results + clip_channel(channel + w) * kBins + bin, Pack<1>{pooled.at[w]});
    }
    return;
  }

  const bool is_contiguous = last_column - first_column < kSlots;
  const int slot_count = is_contiguous ? max(last_column - first_column + 1, 0) : kSlots;
  const int pitch = slot_count | 1;  // odd, against bank conflicts in the second pass
  for (int item = threadIdx.x; item < ceil_div(channel_count, WIDE) * slot_count; item += BLOCK) {
    const int channel = item / slot_count * WIDE, slot = item % slot_count;
    if (!is_contiguous && slot % MAX_TAPS >= tables.columns[slot / MAX_TAPS].count) continue;
    const int column = is_contiguous ? first_column + slot : tables.columns[slot / MAX_TAPS].index(slot % MAX_TAPS);
#pragma unroll kBinsInFlight
    for (int i = 0; i < BINS_Y; ++i) {
      const int tap_count = tables.rows[i].count;
      float sums[WIDE] = {};
#pragma unroll
      for (int first_tap = 0; first_tap < MAX_TAPS; first_tap += kTapGroupSize) {
        if (first_tap > 0 && first_tap >= tap_count) break;
        const TapGroup group = tables.rows[i].groups[first_tap / kTapGroupSize];
#pragma unroll
        for (int k = 0; k < kTapGroupSize; ++k) {
          // Selecting rather than branching keeps the loads of several bins in flight.
          const bool is_active = first_tap + k < tap_count;
          const Pack<WIDE> pack = is_active ? load_pixel(channel, group.index[k], column) : Pack<WIDE>{};
          const float weight = is_active ? group.weight[k] : 0.0f;
#pragma unroll
          for (int w = 0; w < WIDE; ++w) sums[w] += weight * static_cast<float>(pack.at[w]);
        }
      }
#pragma unroll
      for (int w = 0; w < WIDE; ++w) row_sums[((channel + w) * BINS_Y + i) * pitch + slot] = sums[w];
    }
  }
  __syncthreads();

  // A thread keeps one bin column, so that its taps stay in registers.
  constexpr int kRowsPerIteration = BLOCK / BINS_X;
  if (threadIdx.x >= kRowsPerIteration * BINS_X) return;
  const int j = threadIdx.x % BINS_X, tap_count = tables.columns[j].count;
  int slots[MAX_TAPS];
  float weights[MAX_TAPS];
#pragma unroll
  for (int tap = 0; tap < MAX_TAPS; ++tap) {
    slots[tap] = is_contiguous && tap < tap_count ? tables.columns[j].index(tap) - first_column : j * MAX_TAPS + tap;
    weights[tap] = tables.columns[j].weight(tap);
  }
  for (int output_row = threadIdx.x / BINS_X; output_row < channel_count * BINS_Y; output_row += kRowsPerIteration) {
    float sum = 0.0f;
#pragma unroll
    for (int tap = 0; tap < MAX_TAPS; ++tap) {
      if (tap < tap_count) sum += weights[tap] * row_sums[output_row * pitch + slots[tap]];
    }
#ifdef EMPTY_VALUE
    if (tap_count == 0 || tables.rows[output_row % BINS_Y].count == 0) sum = tables.columns[j].empty_value;
#endif
    store(results + output_row * BINS_X + j, sum);
  }
}
