// ROI pooling straight from global memory, for a map of any size. A block takes one box and TILE output channels. The
// boxes come before the tiles, so blocks that run together find each other's channels in L2.
//
// Where a thread's channels are neighbours in memory (PACKED), it loads them at once, and its neighbours the next ones.
// Otherwise LANES threads share the columns of a bin, so that a warp reads along a row of the map. BUFFERED results
// wait in shared memory, and leave it in order. With MAX_TAPS, the block first computes its bins' taps as tables.
#include "roi.cuh"
#if MAX_TAPS
#include "roi_tap_tables.cuh"
#endif

constexpr int kPacks = TILE / WIDE, kItems = kPacks * kBins * LANES;

extern "C" __global__ void __launch_bounds__(BLOCK, kBlocksAllowing<128>)
    KERNEL(ROI_PARAMETERS) {
  __shared__ Box shared_box;
  __shared__ uint4 buffer_words[BUFFERED ? ceil_div(TILE * kBins, kVector) : 1];
  Element* buffer = reinterpret_cast<Element*>(buffer_words);
  if (boxes == 0) return;
  const int row = blockIdx.x % boxes, first_depth = blockIdx.x / boxes * TILE;
  const FeatureMap x = SELECT_FEATURE_MAP(read_level(rois, row));
  const int height = x.height, width = x.width;
#if MAX_TAPS
  __shared__ TapTables tables;
  fill_tap_tables(tables, shared_box, rois, third, row, images, x);
#else
  if (threadIdx.x == 0) shared_box = read_box(rois, row, read_image(rois, third, row, images), x);
#endif
  __syncthreads();

  const int cell_stride = PITCH ? PITCH : 1, channel_stride = PITCH ? 1 : height * width;
  const Element* image = x.data + max(shared_box.image, 0) * (PITCH ? PITCH : CHANNELS) * height * width;
  Element* results = y + row * kOutputsOfBox;
  const int lane = threadIdx.x % LANES;
  for (int item = threadIdx.x; item < ceil_div(kItems, kWarp) * kWarp; item += BLOCK) {
    const int team = item / LANES;
    const int bin = PACKED ? team / kPacks : team % kBins, i = bin / BINS_X, j = bin % BINS_X;
    const int depth = first_depth + (PACKED ? team % kPacks : team / kBins) * WIDE;
    const bool is_active = item < kItems && depth < DEPTH;
    const int first_channel = channel_of(depth, i, j);
    const auto read = [&](int row, int column, int further) {
      const int offset = (first_channel + further) * channel_stride + (row * width + column) * cell_stride;
      Pack<WIDE> pack;
      if constexpr (PACKED) {
        pack = load<WIDE>(image + offset);
      } else {
#pragma unroll
        for (int w = 0; w < WIDE; ++w) {
          const int apart = DEPTH % WIDE ? min(w, DEPTH - 1 - depth) : w;
          pack.at[w] = load<1>(image + offset + apart * kGroups * channel_stride).at[0];
        }
      }
      return pack;
    };
#if MAX_TAPS
    if (!is_active) continue;
    Pack<WIDE> pooled = tables.rows[i].has_overflowed() || tables.columns[j].has_overflowed()
                            ? pool_bin<1>(shared_box, third, depth, i, j, height, width, 0, read)
                            : pool_bin_from_tables(tables.rows[i], tables.columns[j], read);
#else
    Box box = shared_box;
    if (!is_active) box.image = kNoImage;  // but stays, for its warp's shuffles
    Pack<WIDE> pooled = pool_bin<LANES>(box, third, depth, i, j, height, width, lane, read);
    if (!is_active) continue;
#endif

    if constexpr (PACKED && OUTPUT_PITCH > 0) {
#pragma unroll
      for (int w = 0; w < WIDE; ++w) {
        if (DEPTH % WIDE && depth + w >= DEPTH) pooled.at[w] = static_cast<Element>(0.0f);  // TensorRT pads with zeros
      }
      store(results + output_offset(depth, bin), pooled);
    } else {
#pragma unroll
      for (int w = 0; w < WIDE; ++w) {
        if (w % LANES != lane || (DEPTH % WIDE && depth + w >= DEPTH)) continue;
        if constexpr (BUFFERED) buffer[(depth - first_depth + w) * kBins + bin] = pooled.at[w];
        else store(results + output_offset(depth + w, bin), Pack<1>{pooled.at[w]});
      }
    }
  }
  if constexpr (BUFFERED) {
    __syncthreads();
    const int count = min(TILE, DEPTH - first_depth) * kBins;
    constexpr int kStoreWidth = DEPTH % WIDE == 0 && WIDE <= kVector ? WIDE : 1;
    for (int i = threadIdx.x * kStoreWidth; i < count; i += BLOCK * kStoreWidth) {
      store(results + first_depth * kBins + i, load<kStoreWidth, kShared>(buffer + i));
    }
  }
}
