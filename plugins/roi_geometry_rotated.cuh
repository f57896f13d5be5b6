// RotatedRoiAlign. An ROI's coordinates are its centre and its size, and its sample grid is in its own frame.
//
// Constants: CLOCKWISE, and those of roi_sample_grid.cuh.
#pragma once
#include "roi_sample_grid.cuh"

#define ROTATED 1

DEVICE Exact scaled_low(Exact centre, float scale) { return centre * scale - PIXEL_OFFSET; }
DEVICE Exact scaled_high(Exact size, float scale) { return size * scale; }

template <Axis kAxis>
DEVICE Side side_of(Exact, Exact size) {
  size = at_least(size, MIN_SIZE);
  return make_grid_side<kAxis>(size * -0.5f, size);
}

struct Frame {
  Exact centre_y, centre_x, sin, cos;

  // sincosf would need a stack, for angles far beyond any real one.
  static DEVICE Frame create(Exact centre_y, Exact centre_x, float angle) {
    constexpr float kHalfTurnsPerRadian = 0.318309886f;
    float sin, cos;
    sincospif((CLOCKWISE ? -angle : angle) * kHalfTurnsPerRadian, &sin, &cos);
    return {centre_y, centre_x, sin, cos};
  }

  // The samples of a bin along one of the ROI's own axes. Its window contains the feature map.
  template <Axis kAxis>
  DEVICE Grid get_grid(const Side& side, int bin, int height, int width) const {
    const Exact dy = Exact(0.5f * height) - centre_y, dx = Exact(0.5f * width) - centre_x;
    const float middle = (kAxis == kY ? dy * cos + dx * sin : dx * cos - dy * sin).value;
    const float radius = 0.5f * (height + width) + 4.0f;
    Grid grid{side, bin, kAxis == kY ? height : width, middle - radius, middle + radius};
    // Far from the origin, rounding can put any number of samples in the window.
    grid.end = min(grid.end, grid.begin + 4 * static_cast<int>(radius) + 4);
    return grid;
  }

  // Calls visit(row taps, column taps) for each sample that is inside the feature map.
  template <class Visit>
  DEVICE void for_each_sample(const Grid& rows, const Grid& columns, Visit visit) const {
    for (int row = rows.first(); row < rows.last(); ++row) {
      const Exact v = rows.position(row);
#pragma unroll 2
      for (int column = columns.first(); column < columns.last(); ++column) {
        const Exact u = columns.position(column);
        const float y = (v * cos - u * sin + centre_y).value, x = (v * sin + u * cos + centre_x).value;
        if (rows.is_inside(y) && columns.is_inside(x)) {
          visit(get_linear_taps(y, rows.length), get_linear_taps(x, columns.length));
        }
      }
    }
  }
};
