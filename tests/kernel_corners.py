"""Cases that reach the kernels' corners. What they expect is the operator's reference, which is tested elsewhere."""

import numpy as np

from kernel_cases import BAD_ROWS, CASES, EDGE_ROWS, Case, boxes, with_value
from support import noise, one_node
from trtpool.ops.attributes import read_operator
from trtpool.ops.base import OPERATORS

F, H = np.float32, np.float16


def case(op_type, *arrays, floor=0.1, **attributes):
    feeds = {f"input{index}": np.asarray(array, getattr(array, "dtype", F)) for index, array in enumerate(arrays)}
    domain = next(domain for domain, name in OPERATORS if name == op_type)
    model = one_node(op_type, feeds, domain=domain, **attributes)
    with np.errstate(invalid="ignore"):
        return Case(model, feeds, read_operator(model.graph.node[0]).reference(*feeds.values()), floor)


def roi_align(x, rois, size, **attributes):
    rois = np.asarray(rois, getattr(rois, "dtype", F)).reshape(-1, 5)
    images = np.nan_to_num(rois[:, 0].astype(np.float64), nan=2**32).astype(np.int64)  # which is 0 as an int32
    return case("RoiAlign", x, rois[:, 1:], images, output_height=size[0], output_width=size[1], **attributes)


def with_bad_rows(count, size, *more):
    return np.vstack([boxes(count, 2, size), BAD_ROWS, *more]).astype(F)


# Their samples outside the map are too many to visit.
VAST_ROWS = [[0, 0, 0, 3e6, 5], [1, -4000, -3, 5000, 8], [1, 1, 2, 1e25, 1e25], [0, 0, 0, 2e30, 4], [0, 2, -900, 6, 7]]
# Of no size, reversed, and with samples on the last positions that count.
THIN_ROWS = [[0, 3, 3, 3, 3], [0, 5, 1, 4.5, 6], [1, 8, 8, 0, 0], [0, -1, -1, 1, 1], [1, 8, 6, 11, 9]]
ALIGN_ROWS = with_bad_rows(6, 9, VAST_ROWS, THIN_ROWS)
UNIT_ROWS = np.vstack([with_bad_rows(8, 8) / [1, 8, 8, 8, 8], [0, 0, 0, 1, 1]]).astype(F)
OFFSETS = with_value(with_value(noise(19, 4, 2, 2) * 2, (1, 0), np.nan), (2, 3), np.inf)
TOO_LARGE_TO_STAGE = noise(1, 4, 111, 113) + 100


def make_pyramid(channels, dtype=F, level_count=3):
    return [
        noise(2, channels, 1 + (40 >> level), 1 + (70 >> level), dtype=dtype, seed=level)
        for level in range(level_count)
    ]


def make_rotated(rois):
    """The same ROIs as (batch, cx, cy, width, height, angle)."""
    with np.errstate(invalid="ignore"):
        centres, sizes = (rois[:, 1:3] + rois[:, 3:]) / 2, rois[:, 3:] - rois[:, 1:3]
    return np.column_stack([rois[:, 0], centres, sizes, with_value(noise(len(rois)) * 2, 3, np.inf)]).astype(F)


# On every level, on a threshold, and wider than the two-pass kernel's slots and than a tap table.
PYRAMID_ROWS = with_bad_rows(
    9, 70, THIN_ROWS, [[0, 2, 3, 18, 19], [1, 0, 0, 70, 3], [0, 1, 0, 3, 40], [1, 9, 9, 12, 13]]
)
PYRAMID = {"spatial_scales": [1.0, 0.5, 0.25], "level_thresholds": [0.0, 256.0, 1024.0]}
BINS = {"output_height": 2, "output_width": 3}

CORNERS = {
    "gem_half_learned_p": case("GeM", noise(2, 11, 9, 8, dtype=H) * 9e3, p=2.85, floor=0),
    "gem_half_below_a_small_eps": case("GeM", -np.abs(noise(1, 3, 4, 4, dtype=H)), p=9.0, eps=1e-5, floor=0),
    "gem_nan": case("GeM", with_value(noise(3, 5, 16, 8), (1, 2, 3, 3), np.nan), floor=0),
    "gem_no_images": case("GeM", noise(0, 4, 3, 3)),
    "average_uneven": case("AdaptiveAvgPool", noise(2, 6, 17, 13), output_size=[6, 3]),
    "average_half_3d": case("AdaptiveAvgPool", noise(1, 9, 5, 7, 6, dtype=H) + 3e4, output_size=[2, 3, 4]),
    "average_1d_upwards": case("AdaptiveAvgPool", noise(3, 700, 5), output_size=[8]),
    "average_to_one": case("AdaptiveAvgPool", noise(2, 8, 33, 31), output_size=[1, 1]),
    "average_wide_teams": case("AdaptiveAvgPool", noise(1, 3, 65, 65), output_size=[2, 2]),
    "average_too_large_to_stage": case("AdaptiveAvgPool", TOO_LARGE_TO_STAGE, output_size=[3, 2]),
    "max_nan_and_infinities": case(
        "AdaptiveMaxPool", with_value(with_value(noise(2, 4, 9, 11) - 9, 0, -np.inf), (1, 1, 4, 5), np.nan),
        output_size=[4, 2],
    ),
    "max_half_to_one": case("AdaptiveMaxPool", noise(2, 3, 21, 19, dtype=H) - 9, output_size=[1, 1]),
    "max_roi_bad_rows": case(
        "MaxRoiPool", with_value(noise(2, 6, 9, 11) - 9, (0, 1, 2, 2), np.nan), with_bad_rows(300, 22),
        pooled_shape=[3, 2], spatial_scale=0.5,
    ),
    "max_roi_half": case("MaxRoiPool", noise(2, 75, 8, 9, dtype=H), boxes(5, 2, 9).astype(H), pooled_shape=[7, 7]),
    "max_roi_float32_edges": case("MaxRoiPool", noise(1, 1, 130, 3), EDGE_ROWS, pooled_shape=[7, 1]),
    "align_adaptive": roi_align(noise(2, 5, 8, 10) + 3, ALIGN_ROWS, (2, 3)),
    "align_adaptive_max": roi_align(noise(2, 4, 8, 10) - 1, np.delete(ALIGN_ROWS, 14, 0), (2, 3), mode="max"),
    "align_half": roi_align(
        noise(2, 75, 8, 10, dtype=H), ALIGN_ROWS * F([1, 4, 4, 4, 4]), (7, 7), sampling_ratio=2, spatial_scale=0.25
    ),
    "align_unshifted_max": roi_align(
        noise(2, 2, 8, 10) - 9, ALIGN_ROWS, (2, 2), sampling_ratio=3, mode="max",
        coordinate_transformation_mode="output_half_pixel",
    ),
    "align_too_large_to_stage_or_buffer": roi_align(TOO_LARGE_TO_STAGE, boxes(2, 1, 111), (33, 35), sampling_ratio=1),
    "align_no_boxes": roi_align(noise(2, 5, 8, 10), [], (2, 3)),
    "multi_level": case(
        "MultiLevelRoiAlign", *make_pyramid(5), PYRAMID_ROWS, sampling_ratio=2, **BINS, **PYRAMID,
        coordinate_transformation_mode="output_half_pixel",
    ),
    "multi_level_half": case(
        "MultiLevelRoiAlign", *make_pyramid(72, H), PYRAMID_ROWS[::2], output_height=7, output_width=7,
        sampling_ratio=2, **PYRAMID,
    ),
    "multi_level_adaptive_with_level_keys": case(
        "MultiLevelRoiAlign", *make_pyramid(3, level_count=10),
        np.column_stack([PYRAMID_ROWS / [1, 70, 70, 70, 70], np.r_[-1:12, np.nan, [0] * 15]]).astype(F),
        level_thresholds=np.arange(11.0).tolist(), coordinate_transformation_mode="asymmetric", min_size=0.0, **BINS,
    ),
    "multi_level_border": case(
        "MultiLevelRoiAlign", *make_pyramid(4), PYRAMID_ROWS, sampling_ratio=3, padding_mode="border", **BINS, **PYRAMID
    ),
    "multi_level_half_max": case(
        "MultiLevelRoiAlign", noise(2, 4, 8, 10, dtype=H) - 1, np.delete(ALIGN_ROWS, 14, 0), mode="max",
        spatial_scales=[1.0], **BINS,
    ),
    "rotated_adaptive": case(
        "RotatedRoiAlign", *make_pyramid(4), make_rotated(np.delete(PYRAMID_ROWS, 17, 0)), clockwise=1, **BINS,
        **PYRAMID,
    ),
    "rotated_half": case(
        "RotatedRoiAlign", noise(2, 11, 8, 10, dtype=H), make_rotated(with_bad_rows(9, 9, THIN_ROWS)), aligned=0,
        sampling_ratio=2, spatial_scales=[1.0], **BINS,
    ),
    "crop": case(
        "CropAndResize", noise(2, 5, 7, 9), UNIT_ROWS, extrapolation_value=-2.5, output_height=7, output_width=4
    ),
    "crop_half_nearest": case(
        "CropAndResize", noise(2, 9, 9, 5, dtype=H), UNIT_ROWS, mode="nearest", output_height=5, output_width=1
    ),
    "crop_too_many_bins_for_tables": case(
        "CropAndResize", TOO_LARGE_TO_STAGE, UNIT_ROWS[:4], extrapolation_value=3.0, output_height=2, output_width=65
    ),
    "precise": case(
        "PrRoIPool", noise(2, 5, 41, 70) + 3, np.vstack([PYRAMID_ROWS, VAST_ROWS], dtype=F), pooled_height=2,
        pooled_width=3,
    ),
    "ps_align_adaptive": case("PSROIAlign", noise(2, 18, 8, 10) + 3, ALIGN_ROWS, pooled_size=[2, 3]),
    "ps_align_half": case("PSROIAlign", noise(2, 27, 8, 10, dtype=H), ALIGN_ROWS, pooled_size=[3], sampling_ratio=2),
    "torchvision_bad_rows": case(
        "PSROIPool", noise(2, 12, 9, 8), with_bad_rows(9, 9), mode="torchvision", output_dim=2, pooled_size=[2, 3]
    ),
    "torchvision_half_channels_last": case(
        "PSROIPool", noise(1, 9, 8, 16, dtype=H), boxes(600, 1, 9), mode="torchvision", output_dim=4, group_size=2,
        layout="NHWC",
    ),
    "bilinear": case(
        "PSROIPool", noise(2, 24, 7, 9), UNIT_ROWS, mode="bilinear", output_dim=4, group_size=4, spatial_bins_y=2,
        spatial_bins_x=3,
    ),
    "bilinear_half_one_bin": case(
        "PSROIPool", noise(2, 12, 7, 9, dtype=H), UNIT_ROWS, mode="bilinear", output_dim=3, spatial_bins_y=2,
        spatial_bins_x=2,
    ),
    "bilinear_channels_last": case(
        "PSROIPool", noise(2, 7, 9, 12), UNIT_ROWS, mode="bilinear", output_dim=6, group_size=3, spatial_bins_x=2,
        layout="NHWC",
    ),
    "deformable": case(
        "DeformablePSROIPool", noise(2, 16, 9, 8), with_bad_rows(8, 9), OFFSETS, output_dim=4, group_size=2,
        pooled_size=[3], part_size=2, sample_per_part=3, spatial_bins_x=2, trans_std=0.1,
    ),
    "deformable_half_one_group": case(
        "DeformablePSROIPool", noise(2, 12, 9, 8, dtype=H), with_bad_rows(8, 9), OFFSETS.astype(H), output_dim=12,
        pooled_size=[2], sample_per_part=4, trans_std=0.1,
    ),
    "deformable_offsets_ignored": case(
        "DeformablePSROIPool", noise(2, 4, 9, 8), with_bad_rows(8, 9), OFFSETS, output_dim=1, group_size=2,
        trans_std=0.1, no_trans=1,
    ),
}  # fmt: skip

ALL_CASES = CASES | CORNERS
# Between them they use every source file, input type and format, for the tests that compile for a GPU.
SAMPLE = [
    "gem_defaults", "gem_half_p_input", "average_half_3d", "psroi_half", "max_roi_bad_rows", "align_half",
    "ps_align_adaptive", "bilinear", "deformable", "multi_level_half", "rotated_half", "crop", "precise",
]  # fmt: skip
