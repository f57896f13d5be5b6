"""The ROI nodes of other projects, in layers and in the NumPy reference, against independent implementations."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roi_definitions as definitions
import trtpool
from support import assert_close, convert_for, noise, one_node, onnxruntime_outputs
from trtpool.checking.reference import Reference
from trtpool.graph.model import load_model
from trtpool.inspection.model_report import inspect_model

F = np.float32
BOOLS, SEEDS, BIN_COUNTS, RATIOS = st.integers(0, 1), st.integers(0, 10**6), st.integers(1, 4), st.integers(0, 3)
IMAGE_SIZE = 70, 90


def make_pyramid(level_count, seed, batch_size=2):
    sizes = [[max(size >> level + 2, 1) for size in IMAGE_SIZE] for level in range(level_count)]
    return {f"p{level}": noise(batch_size, 3, *size, seed=seed + level) for level, size in enumerate(sizes)}


def make_rois(seed, count=8, batch_size=2):
    """Of every size. One is reversed, one is empty, and some cross the image's border."""
    random = np.random.default_rng(seed)
    starts, sizes = random.uniform(-0.2, 0.9, (count, 2)) * IMAGE_SIZE[::-1], 2 ** random.uniform(0, 6.5, (count, 2))
    sizes[:2] *= [[-1, 1], [0, 1]]
    return np.column_stack([random.integers(0, batch_size, count), starts, starts + sizes]).astype(F)


def make_rotated_rois(seed):
    rois = make_rois(seed)
    angles = np.random.default_rng(seed).uniform(-7, 7, len(rois))
    return np.column_stack([rois[:, 0], (rois[:, 1:3] + rois[:, 3:]) / 2, rois[:, 3:] - rois[:, 1:3], angles]).astype(F)


def assert_node_computes(run, expected, qualified_name, feeds, constants=(), **attributes):
    """In layers and in `check`'s reference. A sample's position is rounded to float32, hence the floor."""
    domain, op_type = qualified_name.split("::")
    model = one_node(op_type, feeds, constants=constants, domain=domain, opset=11, **attributes)
    model.graph.output[0].type.tensor_type.elem_type = 1
    feeds = {name: array for name, array in feeds.items() if name not in constants}
    (outputs,) = run(convert_for(model, feeds), feeds, build=False)
    for actual in outputs["y"], Reference(load_model(model))(feeds)["y"]:
        assert_close(actual, np.asarray(expected, F), floor=1)


@settings(max_examples=20)
@given(SEEDS, BIN_COUNTS, BIN_COUNTS, RATIOS, BOOLS, st.sampled_from(["avg", "max"]))
def test_mmcv_roi_align(run, seed, height, width, ratio, aligned, mode):
    x, rois = make_pyramid(1, seed)["p0"], make_rois(seed)
    expected = [definitions.pool_aligned_roi(x, roi, 0.25, (height, width), ratio, aligned, mode) for roi in rois]
    attributes = {"output_height": height, "output_width": width, "sampling_ratio": ratio, "aligned": aligned}
    feeds = {"x": x, "rois": rois}
    assert_node_computes(run, expected, "mmcv::MMCVRoiAlign", feeds, spatial_scale=0.25, mode=mode, **attributes)
    if mode == "avg":
        attributes = {"pooled_h": height, "pooled_w": width, "sampling_ratio": ratio, "aligned": aligned}
        assert_node_computes(run, expected, "org.pytorch._caffe2::RoIAlign", feeds, spatial_scale=0.25, **attributes)


@settings(max_examples=20)
@given(SEEDS, st.integers(1, 4), BIN_COUNTS, RATIOS, BOOLS, BOOLS, st.sampled_from([-1.0, 1.0, 1.5, 0.25]))
def test_mmdeploy_multi_level_roi_align(run, seed, level_count, size, ratio, aligned, pool_mode, factor):
    feature_maps, rois, expected = make_pyramid(level_count, seed), make_rois(seed), []
    for batch_index, *corners in rois.astype(np.float64):
        starts, ends = np.reshape(corners, (2, 2))
        level = definitions.get_mmdeploy_level(np.prod(ends - starts), 6, level_count)
        if factor not in (-1, 1):
            centres, radii = (starts + ends) / 2, (ends - starts + 1) * factor / 2 - 0.5
            starts, ends = centres - radii, centres + radii
        arguments = 0.25 / 2**level, (size, 2), ratio, aligned, ["max", "avg"][pool_mode], 1 - aligned
        expected.append(
            definitions.pool_aligned_roi(feature_maps[f"p{level}"], [batch_index, *starts, *ends], *arguments)
        )
    assert_node_computes(
        run, expected, "mmdeploy::MMCVMultiLevelRoiAlign", {"rois": rois, **feature_maps}, output_height=size,
        output_width=2, pool_mode=pool_mode, sampling_ratio=ratio, roi_scale_factor=factor, finest_scale=6,
        featmap_strides=[4.0, 8.0, 16.0, 32.0], aligned=aligned,
    )  # fmt: skip


@settings(max_examples=15)
@given(SEEDS, BIN_COUNTS, BIN_COUNTS, RATIOS, BOOLS, BOOLS, st.sampled_from(["mmcv", "mmdeploy"]))
def test_rotated_roi_align(run, seed, height, width, ratio, aligned, clockwise, domain):
    x, rois = make_pyramid(1, seed)["p0"], make_rotated_rois(seed)
    arguments = 0.25, (height, width), ratio, aligned, clockwise, -math.inf if aligned else 1
    assert_node_computes(
        run, [definitions.pool_rotated_roi(x, roi, *arguments) for roi in rois], f"{domain}::MMCVRoIAlignRotated",
        {"x": x, "rois": rois}, output_height=height, output_width=width, spatial_scale=0.25, sampling_ratio=ratio,
        aligned=aligned, clockwise=clockwise,
    )  # fmt: skip


@settings(max_examples=15)
@given(SEEDS, st.integers(1, 4), BIN_COUNTS, RATIOS, BOOLS, BOOLS, st.sampled_from([-1.0, 1.0, 1.5]))
def test_mmdeploy_multi_level_rotated_roi_align(run, seed, level_count, size, ratio, aligned, clockwise, factor):
    feature_maps, rois, expected = make_pyramid(level_count, seed), make_rotated_rois(seed), []
    for roi in rois:
        level = definitions.get_mmdeploy_level(roi[3] * roi[4], 6, level_count)
        scaled = roi * [1, 1, 1, abs(factor), abs(factor), 1]
        arguments = 0.25 / 2**level, (2, size), ratio, aligned, clockwise, 1
        expected.append(definitions.pool_rotated_roi(feature_maps[f"p{level}"], scaled, *arguments))
    assert_node_computes(
        run, expected, "mmdeploy::MMCVMultiLevelRotatedRoiAlign", {"rois": rois, **feature_maps}, output_height=2,
        output_width=size, clockwise=clockwise, sampling_ratio=ratio, roi_scale_factor=factor, finest_scale=6,
        featmap_strides=[4.0, 8.0, 16.0, 32.0][:level_count], aligned=aligned,
    )  # fmt: skip


@settings(max_examples=15)
@given(SEEDS, BIN_COUNTS, BIN_COUNTS, st.sampled_from([0.25, 0.3, 0.001]))
def test_prroi_pool(run, seed, height, width, scale):
    x, rois = make_pyramid(1, seed)["p0"], make_rois(seed)
    expected = [definitions.pool_precise_roi(x, roi, scale, (height, width)) for roi in rois]
    attributes = {"pooled_height": height, "pooled_width": width, "spatial_scale": scale}
    assert_node_computes(run, expected, "mmcv::PrRoIPool", {"x": x, "rois": rois}, **attributes)


@settings(max_examples=30)
@given(
    SEEDS,
    st.fixed_dictionaries(
        {
            **dict.fromkeys(["roi_coords_absolute", "roi_coords_swap", "roi_coords_plusone"], BOOLS),
            "roi_coords_transform": st.integers(0, 2),
            "legacy": st.sampled_from([0, 0, 0, 1]),
            "pooled_size": st.integers(2, 3),
            "sampling_ratio": RATIOS,
        }
    ),
)
def test_tensorrt_pyramid_roi_align(run, seed, attributes):
    attributes = attributes | {"image_size": IMAGE_SIZE, "fpn_scale": 16}
    feature_maps, boxes = make_pyramid(4, seed), make_rois(seed, 12)[:, 1:].reshape(2, 6, 4)
    if attributes["legacy"] or not attributes["roi_coords_absolute"]:
        boxes = boxes / F(80)
    expected = [
        [definitions.pool_pyramid_roi(list(feature_maps.values()), index, box, attributes) for box in image_boxes]
        for index, image_boxes in enumerate(boxes)
    ]
    feeds = {"rois": boxes, **feature_maps}
    assert_node_computes(run, expected, "::PyramidROIAlign_TRT", feeds, plugin_version="1", **attributes)


@settings(max_examples=8)
@given(SEEDS, BIN_COUNTS)
def test_tensorrt_multi_level_crop_and_resize(run, seed, size):
    """1,020 is no multiple of the strides, so samples fall beyond the last pixel."""
    feature_maps = {f"p{level}": noise(2, 2, 1020 >> level + 2, 1020 >> level + 2, seed=level) for level in range(5)}
    random, expected = np.random.default_rng(seed), []
    sizes = 2 ** random.uniform(4, 9.99, (12, 1)) * [1, 1]
    sizes[:2] = [[112, 112], [112, 113]]
    starts = np.floor(random.random((12, 2)) * (1020 - sizes))
    boxes = np.vstack([np.hstack([starts, starts + sizes]), [[1010, 0, 1020, 1020], [0, 0, 1020, 1020]]]).astype(F)
    for index, box in enumerate(boxes.astype(np.float64)):
        level = sum(np.prod(box[2:] - box[:2]) > 112**2 * 4**level for level in range(4))
        image, box = feature_maps[f"p{level}"][index // 7], box / 2 ** (level + 2)
        read = lambda y, x, image=image: definitions.read_clamped(image, y, x)  # noqa: E731
        expected.append(definitions.pool_samples(read, 2, box[:2], box[2:] - box[:2], (size, size), 1))
    feeds, expected = {"rois": boxes.reshape(2, 7, 4), **feature_maps}, np.reshape(expected, (2, 7, 2, size, size))
    attributes = {"pooled_size": size, "image_size": [3, 1020, 1020]}
    assert_node_computes(run, expected, "::MultilevelCropAndResize_TRT", feeds, **attributes)


@settings(max_examples=10)
@given(SEEDS, st.integers(1, 4), BIN_COUNTS, RATIOS, BOOLS)
def test_openvino_roi_feature_extractor(run, seed, level_count, size, ratio, aligned):
    feature_maps, rois = make_pyramid(level_count, seed, batch_size=1), make_rois(seed, batch_size=1) * F(8)
    expected = np.zeros((len(rois), 3, size, size))
    for row, roi in enumerate(rois):
        if (area := (roi[3] - roi[1]) * (roi[4] - roi[2])) > 0:
            level = min(max(math.floor(math.log2(math.sqrt(area) / 224 + 1e-6) + 2), 0), level_count - 1)
            arguments = 1 / 32 / 2**level, (size, size), ratio, aligned, "avg", 1
            expected[row] = definitions.pool_aligned_roi(feature_maps[f"p{level}"], roi, *arguments)
    assert_node_computes(
        run, expected, "org.openvinotoolkit::ExperimentalDetectronROIFeatureExtractor",
        {"rois": rois[:, 1:], **feature_maps}, output_size=size, sampling_ratio=ratio, aligned=aligned,
        pyramid_scales=[32, 64, 128, 256],
    )  # fmt: skip


@settings(max_examples=10)
@given(SEEDS, BIN_COUNTS, RATIOS, BOOLS, BOOLS, st.sampled_from(["TRT", "trt", ""]))
def test_tensorrt_roi_align(run, seed, size, ratio, mode, half_pixel, domain):
    rois = make_rois(seed)[2:]
    feeds = {"x": make_pyramid(1, seed)["p0"], "rois": rois[:, 1:], "batch": rois[:, 0].astype(np.int64)}
    attributes = {"output_height": size, "output_width": 2, "sampling_ratio": ratio, "spatial_scale": 0.25}
    modes = {
        "mode": ["max", "avg"][mode],
        "coordinate_transformation_mode": ["output_half_pixel", "half_pixel"][half_pixel],
    }
    expected = onnxruntime_outputs(one_node("RoiAlign", feeds, opset=16, **attributes, **modes), feeds)["y"]
    feeds["batch"] = feeds["batch"].astype(np.int32)
    modes = {"mode": mode, "coordinate_transformation_mode": half_pixel}
    assert_node_computes(run, expected, f"{domain}::ROIAlign_TRT", feeds, plugin_namespace="", **attributes, **modes)


@settings(max_examples=20)
@given(
    SEEDS, st.integers(1, 8), st.integers(1, 8), st.sampled_from(["bilinear", "nearest"]), st.sampled_from([0, -3.5])
)
def test_crop_and_resize(run, seed, height, width, mode, extrapolation_value):
    boxes = np.vstack([make_rois(seed, 6)[:, 1:] / 80, [[0, 0, 1, 1], [1, 0.3, 0.1, 1]]]).astype(F)
    x, size = make_pyramid(1, seed)["p0"], np.int32([height, width])
    feeds = {"x": x, "rois": boxes, "batch": np.repeat(np.int32([0, 1]), 4), "size": size}
    attributes = {"mode": mode, "extrapolation_value": float(extrapolation_value)}
    expected = onnxruntime_outputs(one_node("CropAndResize", feeds, domain="com.microsoft", **attributes), feeds)["y"]
    assert_node_computes(run, expected, "com.microsoft::CropAndResize", feeds, ["size"], **attributes)
    if mode == "bilinear" and not extrapolation_value:
        feeds, expected = {"x": x, "rois": boxes.reshape(2, 4, 4)}, expected.reshape(2, 4, 3, height, width)
        assert_node_computes(run, expected, "::CropAndResizeDynamic", feeds, crop_height=height, crop_width=width)


@pytest.mark.parametrize("dtype", [F, np.float16])
def test_batched_boxes_with_a_dynamic_batch_and_roi_count(run, dtype):
    feeds = [
        {name: x.astype(dtype) for name, x in make_pyramid(4, 0, batch_size).items()}
        | {"rois": make_rois(0)[: batch_size * count, 1:].reshape(batch_size, count, 4).astype(dtype)}
        for batch_size, count in ((1, 0), (2, 0), (2, 4))
    ]
    feeds = [{"rois": arrays.pop("rois"), **arrays} for arrays in feeds]
    model = one_node("PyramidROIAlign_TRT", feeds[0], dynamic=True, opset=11, pooled_size=2, image_size=IMAGE_SIZE)
    for arrays, outputs in zip(feeds, run(convert_for(model, *feeds), *feeds), strict=True):
        assert outputs["y"].shape == (*arrays["rois"].shape[:2], 3, 2, 2)
        assert_close(outputs["y"], Reference(load_model(model))(arrays)["y"])


ROIS = make_rois(0)
X = make_pyramid(1, 0)["p0"]


def test_inspect_reports_a_custom_node_with_the_name_of_an_operator():
    feeds = {"x": X, "rois": ROIS[:, 1:], "batch": np.zeros(8, np.int32), "size": np.int32([2, 3])}
    report = inspect_model(one_node("CropAndResize", feeds, domain="com.microsoft", constants=["size"]), False, None)
    assert [(node.name, node.output_shape.opt) for node in report.pooling] == [("pool", (8, 3, 2, 3))]


@pytest.mark.parametrize(
    ("qualified_name", "feeds", "attributes", "message"),
    [
        ("mmcv::MMCVRoiAlign", {"x": X, "rois": ROIS}, {}, "mode is required"),
        ("mmcv::MMCVRoiAlign", {"x": X, "rois": ROIS}, {"mode": "avg", "alined": 1}, "Did you mean 'aligned'"),
        ("mmcv::MMCVRoiAlign", {"x": X, "rois": ROIS[:, 1:]}, {"mode": "avg"}, r"one row of \(batch, x1"),
        ("mmcv::MMCVRoiAlign", {"x": X}, {"mode": "avg"}, "Give it 2"),
        ("mmcv::MMCVRoiAlign", {"x": X, "rois": ROIS}, {"mode": "avg", "spatial_scale": 0.0}, "spatial_scale is 0"),
        ("::CropAndResize", {"x": X, "rois": ROIS}, {"crop_height": 2000, "crop_width": 2}, "crop_height is 2000"),
        ("::CropAndResize", {"x": X, "rois": ROIS[:, 1:]}, {"crop_height": 2, "crop_width": 2}, r"\[N, R, 4\]"),
        ("mmdeploy::MMCVMultiLevelRoiAlign", {"rois": noise(8, 6), "x": X}, {"featmap_strides": [4.0]}, "6 columns"),
        ("mmcv::MMCVCornerPool", {"x": X}, {"mode": 4}, "mode is 4"),
        (
            "mmdeploy::MMCVMultiLevelRoiAlign",
            {"rois": ROIS, "a": X, "b": X},
            {"featmap_strides": [4.0]},
            "2 feature maps",
        ),
        (
            "mmdeploy::MMCVMultiLevelRoiAlign",
            {"rois": ROIS, "a": X, "b": X[:, :2]},
            {"featmap_strides": [4.0, 8.0]},
            "same batch size and channel count",
        ),
        ("::CropAndResizeDynamic", {"x": X, "rois": ROIS[None]}, {"crop_height": 2, "crop_width": 2}, "eshape|volume"),
        (
            "com.microsoft::CropAndResize",
            {"x": X, "rois": ROIS[:, 1:], "batch": np.zeros(8, np.int32), "size": np.int32([2, 2])},
            {},
            "not a constant",
        ),
    ],
)
def test_invalid_node_raises(qualified_name, feeds, attributes, message):
    domain, op_type = qualified_name.split("::")
    with pytest.raises(trtpool.TrtpoolError, match=f"^node 'pool' \\({op_type}\\).*({message})"):
        trtpool.convert(one_node(op_type, feeds, domain=domain, **attributes))
