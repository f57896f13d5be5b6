// The baseline of the sector counts: one thread for each output, in the order of memory, as frameworks usually do it.
#include "roi.cuh"

extern "C" __global__ void KERNEL(ROI_PARAMETERS) {
  const int output = blockIdx.x * BLOCK + threadIdx.x, row = output / kOutputsOfBox, within = output % kOutputsOfBox;
  if (row >= boxes) return;
  const int depth = OUTPUT_PITCH ? within % DEPTH : within / kBins;
  const int bin = OUTPUT_PITCH ? within / DEPTH : within % kBins;
  const FeatureMap x = SELECT_FEATURE_MAP(read_level(rois, row));
  const int height = x.height, width = x.width;
  const int i = bin / BINS_X, j = bin % BINS_X, cells = height * width;
  const Box box = read_box(rois, row, read_image(rois, third, row, images), x);
  const Element* image = x.data + box.image * (PITCH ? PITCH : CHANNELS) * cells;
  store(y + output, pool_bin<1>(box, third, depth, i, j, height, width, 0, [&](int row, int column, int further) {
          const int channel = channel_of(depth, i, j) + further, cell = row * width + column;
          return load<1>(image + (PITCH ? cell * PITCH + channel : channel * cells + cell));
        }));
}
