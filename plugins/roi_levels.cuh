// The feature maps of an ROI kernel, one for each pyramid level.
//
// Constants: LEVELS, up to 10. The factor from ROI coordinates to pixels is the level's entry of SCALES, plus
// SCALE_PER_PIXEL times the length of the axis.
#pragma once
#include "common.cuh"

#define FOR_LEVELS_1(F) F(0)
#define FOR_LEVELS_2(F) FOR_LEVELS_1(F) F(1)
#define FOR_LEVELS_3(F) FOR_LEVELS_2(F) F(2)
#define FOR_LEVELS_4(F) FOR_LEVELS_3(F) F(3)
#define FOR_LEVELS_5(F) FOR_LEVELS_4(F) F(4)
#define FOR_LEVELS_6(F) FOR_LEVELS_5(F) F(5)
#define FOR_LEVELS_7(F) FOR_LEVELS_6(F) F(6)
#define FOR_LEVELS_8(F) FOR_LEVELS_7(F) F(7)
#define FOR_LEVELS_9(F) FOR_LEVELS_8(F) F(8)
#define FOR_LEVELS_10(F) FOR_LEVELS_9(F) F(9)
#define JOIN_EXPANDED(a, b) a##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define FOR_EACH_LEVEL JOIN(FOR_LEVELS_, LEVELS)

// A plugin's parameters are single pointers and ints, so each level has its own.
#define LEVEL_POINTER(level) const Element* __restrict__ x##level,
#define LEVEL_SIZE(level) int height##level, int width##level,
#define LEVEL_ENTRY(level) {x##level, height##level, width##level, level},
#define SELECT_FEATURE_MAP(level) select_feature_map(level, {FOR_EACH_LEVEL(LEVEL_ENTRY)})

struct FeatureMap {
  const Element* data;
  int height, width, level;

  DEVICE float get_scale(int length) const {
    constexpr float kScales[] = {SCALES};
    float scale = kScales[0];
#pragma unroll
    for (int i = 1; i < LEVELS; ++i) scale = level == i ? kScales[i] : scale;
    return SCALE_PER_PIXEL ? scale + length : scale;
  }
};

// The first one if `level` is out of range. Indexing the array would move it to local memory.
DEVICE FeatureMap select_feature_map(int level, const FeatureMap (&feature_maps)[LEVELS]) {
  FeatureMap selected = feature_maps[0];
#pragma unroll
  for (int i = 1; i < LEVELS; ++i) {
    if (level == i) selected = feature_maps[i];
  }
  return selected;
}
