// ROI pooling from shared memory. A block copies PLANES neighbouring channels of one image there, so the input is read
// once and in order, and then pools them for every box of its slice, one of SLICES. It works out ROUND boxes at a time,
// each once. Neighbouring threads take the same box, so their loops are about as long and their stores adjacent.
#include "roi.cuh"

constexpr int kBlocksOfImage = ceil_div(CHANNELS, PLANES);
constexpr int kPacks = PLANES / WIDE;
// A channel serves at most this many bins along each axis.
constexpr int kSlotsY = ceil_div(BINS_Y, GROUPS_Y), kSlotsX = ceil_div(BINS_X, GROUPS_X), kSlots = kSlotsY * kSlotsX;
// Whether a cell's channels lie side by side in the copy.
constexpr bool kInterleaved = PITCH > 0 || WIDE > 1;
// In NCHW a cell takes one load for each plane, and more than 16 of those at a time would spill.
constexpr int kCellsInFlight = PITCH == 0 && PLANES > 4 ? ceil_div(16, PLANES) : kLoadsInFlight;

DEVICE const Element* stage(const Element* first, int planes, int cells) {
  Element* copy = static_cast<Element*>(launch_shared());
  if constexpr (!kInterleaved) {
    return stage_run(first, planes * cells);
  } else if constexpr (PITCH % PLANES != 0) {
    const int plane = min(static_cast<int>(threadIdx.x % PLANES), planes - 1);
#pragma unroll 8
    for (int cell = threadIdx.x / PLANES; cell < cells; cell += BLOCK / PLANES) {
      copy[cell * PLANES + threadIdx.x % PLANES] = load<1>(first + cell * PITCH + plane).at[0];
    }
  } else {
#pragma unroll kCellsInFlight
    for (int cell = threadIdx.x; cell < cells; cell += BLOCK) {
      Pack<PLANES> pack;
      if constexpr (PITCH > 0) {
        pack = load<PLANES>(first + cell * PITCH);
      } else {
#pragma unroll
        for (int w = 0; w < PLANES; ++w) pack.at[w] = load<1>(first + min(w, planes - 1) * cells + cell).at[0];
      }
      store<kShared>(copy + cell * PLANES, pack);
    }
  }
  return copy;
}

extern "C" __global__ void __launch_bounds__(BLOCK, kBlocksAllowing<64>)
    KERNEL(ROI_PARAMETERS) {
  const FeatureMap x = SELECT_FEATURE_MAP(0);
  const int height = x.height, width = x.width;
  __shared__ Box chosen[ROUND];
  __shared__ int chosen_count;
  const int first_channel = blockIdx.x % kBlocksOfImage * PLANES, planes = min(PLANES, CHANNELS - first_channel);
  const int slice = blockIdx.x / kBlocksOfImage % SLICES, image = blockIdx.x / kBlocksOfImage / SLICES;
  const int first_row = slice * ceil_div(boxes, SLICES), last_row = min(first_row + ceil_div(boxes, SLICES), boxes);
  if (first_row >= last_row) return;
  const int cells = height * width;
  const Element* first = x.data + image * (PITCH ? PITCH : CHANNELS) * cells + first_channel * (PITCH ? 1 : cells);
  const Element* copy = stage(first, planes, cells);

  const int plane = threadIdx.x % kPacks * WIDE, channel = first_channel + plane;
  const int depth = channel / kGroups, group_y = channel / GROUPS_X % GROUPS_Y, group_x = channel % GROUPS_X;
  const Element* own = copy + plane * (kInterleaved ? 1 : cells);
  const auto read = [&](int row, int column, int) {
    return load<WIDE, kShared>(own + (row * width + column) * (kInterleaved ? PLANES : 1));
  };

  for (int round = first_row; round < last_row; round += ROUND) {
    if (threadIdx.x == 0) chosen_count = 0;
    __syncthreads();
    const int row = round + threadIdx.x;
    if (threadIdx.x < ROUND && row < last_row) {
      // The first image's blocks also write the zeros of rows that name no image.
      const int named = read_image(rois, third, row, images);
      if (max(named, 0) == image) chosen[atomicAdd(&chosen_count, 1)] = read_box(rois, row, named, x);
    }
    __syncthreads();

    const unsigned items = plane < planes ? chosen_count * kSlots : 0;
    for (unsigned item = threadIdx.x / kPacks; item < items; item += BLOCK / kPacks) {
      const int slot = item % kSlots;
      const int i = first_bin_of<kY>(group_y) + slot / kSlotsX, j = first_bin_of<kX>(group_x) + slot % kSlotsX;
      if (i >= first_bin_of<kY>(group_y + 1) || j >= first_bin_of<kX>(group_x + 1)) continue;
      const Box box = chosen[item / kSlots];
      const Pack<WIDE> pooled = pool_bin<1>(box, third, depth, i, j, height, width, 0, read);
      Element* results = y + box.row * kOutputsOfBox;
#pragma unroll
      for (int w = 0; w < WIDE; ++w) {
        if (plane + w < planes) store(results + output_offset(depth + w, i * BINS_X + j), Pack<1>{pooled.at[w]});
      }
    }
    __syncthreads();
  }
}
