"""The ROI nodes of mmcv, mmdeploy, TensorRT's plugins, ONNX Runtime, OpenVINO and Caffe2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx import TensorProto

from trtpool.errors import require
from trtpool.graph.passes.custom_nodes import CustomNode, NodeContext, register_custom_node
from trtpool.graph.rewriting import Replacement
from trtpool.ops.base import require_between, require_within
from trtpool.ops.boxes import LARGEST_POOLED_SIZE, require_spatial_scale
from trtpool.ops.crop_and_resize import CropAndResize
from trtpool.ops.multi_level_roi_align import MultiLevelRoiAlign
from trtpool.ops.roi_align import RoiAlign
from trtpool.ops.rotated_roi_align import RotatedRoiAlign
from trtpool.tensors import FLOAT_MAX, FLOAT_TINY, get_next_float32

_SWAPPED_CORNERS = [1, 0, 3, 2]
_MAX_INT32 = 2**31 - 1
_OUTPUT_SIZE_ATTRIBUTES = ("pooled_size", "pooled_h", "pooled_w", "crop_height", "crop_width", "output_size")


@dataclass(frozen=True, kw_only=True)
class _RoiNode(CustomNode):
    def __post_init__(self) -> None:
        """Validate the attributes that the operator's own errors would call by other names."""
        for name, value in vars(self).items():
            if name in _OUTPUT_SIZE_ATTRIBUTES:
                require_between(name, value, 1, LARGEST_POOLED_SIZE)
            elif name == "spatial_scale":
                require_spatial_scale(value)


def add_indexed_rois(builder: Replacement, boxes: str, batch_indices: str) -> str:
    """Return `rois` for TensorFlow's `boxes`, [R, 4] as (y1, x1, y2, x2), and `batch_indices`, [R]."""
    batch_column = builder.add("Flatten", _cast_to_float(builder, batch_indices), axis=1)
    return builder.add("Concat", batch_column, _swap_corners(builder, _cast_to_float(builder, boxes)), axis=1)


def _cast_to_float(builder: Replacement, value: str) -> str:
    return builder.add("Cast", value, to=TensorProto.FLOAT)


def _swap_corners(builder: Replacement, boxes: str) -> str:
    """The Mul fails for a row of more than 4 columns, which the Gather alone would accept."""
    return builder.gather(builder.add_arithmetic("Mul", boxes, [1] * 4), _SWAPPED_CORNERS, -1)


def _require_columns(context: NodeContext, rois: str, fields: Sequence[str]) -> None:
    """Reject a longer row, whose last column trtpool's operator would read as the level key."""
    shape = context.get_shape(rois) or (-1,)
    require(
        shape[-1] <= len(fields), f"rois has {shape[-1]} columns. Give one row of ({', '.join(fields)}) for each box."
    )


def _get_mode(aligned: bool) -> Literal["half_pixel", "output_half_pixel"]:
    return "half_pixel" if aligned else "output_half_pixel"


def _get_log_thresholds(first: float, finest_scale: float, level_count: int, eps: float = 1e-6) -> tuple[float, ...]:
    """Return `level_thresholds` for the rule floor(log2(sqrt(area) / finest_scale + eps))."""
    return first, *((finest_scale * (2**level - eps)) ** 2 for level in range(1, level_count))


def _get_scales(name: str, strides: Sequence[float], level_count: int) -> tuple[float, ...]:
    require(
        len(strides) >= level_count and all(stride > 0 for stride in strides),
        f"{name} is {list(strides)}. Give a positive stride for each of the {level_count} feature maps.",
    )
    return tuple(1 / stride for stride in strides[:level_count])


@register_custom_node("*::MMCVRoiAlign")
@dataclass(frozen=True, kw_only=True)
class MmcvRoiAlign(_RoiNode):
    mode: Literal["avg", "max"]
    output_height: int = 7
    output_width: int = 7
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    aligned: bool = True

    def translate(self, context: NodeContext) -> Sequence[str]:
        _require_columns(context, context.inputs[1], MultiLevelRoiAlign.roi_fields)
        operator = MultiLevelRoiAlign(
            output_height=self.output_height,
            output_width=self.output_width,
            spatial_scales=(self.spatial_scale,),
            sampling_ratio=self.sampling_ratio,
            mode=self.mode,
            coordinate_transformation_mode=_get_mode(self.aligned),
        )
        return context.builder.add_operator(context.name, operator, *context.inputs)


@register_custom_node("*::MMCVRoIAlignRotated")
@dataclass(frozen=True, kw_only=True)
class MmcvRotatedRoiAlign(_RoiNode):
    output_height: int
    output_width: int
    spatial_scale: float
    sampling_ratio: int
    aligned: bool
    clockwise: bool

    def translate(self, context: NodeContext) -> Sequence[str]:
        _require_columns(context, context.inputs[1], RotatedRoiAlign.roi_fields)
        attributes = {name: value for name, value in vars(self).items() if name != "spatial_scale"}
        operator = RotatedRoiAlign(spatial_scales=(self.spatial_scale,), **attributes)
        return context.builder.add_operator(context.name, operator, *context.inputs)


@dataclass(frozen=True, kw_only=True)
class _MmdeployPyramid(_RoiNode):
    featmap_strides: tuple[float, ...]
    output_height: int = 7
    output_width: int = 7
    sampling_ratio: int = 2
    roi_scale_factor: float = -1.0
    finest_scale: int = 56
    aligned: bool = False

    input_counts = MultiLevelRoiAlign.input_counts

    @property
    def _rescales_rois(self) -> bool:
        return self.roi_scale_factor > 0 and self.roi_scale_factor != 1

    def _get_attributes(self, level_count: int) -> dict[str, Any]:
        require_between("finest_scale", self.finest_scale, 1, _MAX_INT32)
        return {
            "output_height": self.output_height,
            "output_width": self.output_width,
            "sampling_ratio": self.sampling_ratio,
            "spatial_scales": _get_scales("featmap_strides", self.featmap_strides, level_count),
            "level_thresholds": _get_log_thresholds(-FLOAT_MAX, self.finest_scale, level_count),
        }


def _multiply_columns(builder: Replacement, sizes: str) -> str:
    return builder.add("Mul", builder.gather(sizes, [0], -1), builder.gather(sizes, [1], -1))


@register_custom_node("*::MMCVMultiLevelRoiAlign")
@dataclass(frozen=True, kw_only=True)
class MmdeployMultiLevelRoiAlign(_MmdeployPyramid):
    pool_mode: bool = False  # 0 is the maximum

    def translate(self, context: NodeContext) -> Sequence[str]:
        builder, (rois, *feature_maps) = context.builder, context.inputs
        _require_columns(context, rois, MultiLevelRoiAlign.roi_fields)
        if self._rescales_rois:  # the level follows from the original area
            rois = _cast_to_float(builder, rois)
            starts, ends = builder.gather(rois, [1, 2], 1), builder.gather(rois, [3, 4], 1)
            sizes = builder.add("Sub", ends, starts)
            centres = builder.add_arithmetic("Mul", builder.add("Add", starts, ends), 0.5)
            radii = builder.add_arithmetic("Mul", builder.add_arithmetic("Add", sizes, 1), self.roi_scale_factor / 2)
            radii = builder.add_arithmetic("Sub", radii, 0.5)
            corners = builder.add("Sub", centres, radii), builder.add("Add", centres, radii)
            rois = builder.add(
                "Concat", builder.gather(rois, [0], 1), *corners, _multiply_columns(builder, sizes), axis=1
            )
        operator = MultiLevelRoiAlign(
            **self._get_attributes(len(feature_maps)),
            mode="avg" if self.pool_mode else "max",
            coordinate_transformation_mode=_get_mode(self.aligned),
            min_size=0.0 if self.aligned else 1.0,
        )
        return builder.add_operator(context.name, operator, *feature_maps, rois)


@register_custom_node("*::MMCVMultiLevelRotatedRoiAlign")
@dataclass(frozen=True, kw_only=True)
class MmdeployMultiLevelRotatedRoiAlign(_MmdeployPyramid):
    clockwise: bool = False

    def translate(self, context: NodeContext) -> Sequence[str]:
        builder, (rois, *feature_maps) = context.builder, context.inputs
        _require_columns(context, rois, RotatedRoiAlign.roi_fields)
        if self._rescales_rois:
            rois, factor = _cast_to_float(builder, rois), self.roi_scale_factor
            areas = _multiply_columns(builder, builder.gather(rois, [3, 4], 1))
            rois = builder.add(
                "Concat", builder.add_arithmetic("Mul", rois, [1, 1, 1, factor, factor, 1]), areas, axis=1
            )
        attributes = self._get_attributes(len(feature_maps))
        operator = RotatedRoiAlign(**attributes, aligned=self.aligned, clockwise=self.clockwise, min_size=1.0)
        return builder.add_operator(context.name, operator, *feature_maps, rois)


@register_custom_node("*::ROIAlign_TRT")
@dataclass(frozen=True, kw_only=True)
class TensorRtRoiAlign(_RoiNode):
    output_height: int = 1
    output_width: int = 1
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    mode: bool = True  # 0 is the maximum
    coordinate_transformation_mode: bool = True

    input_counts = (3,)

    def translate(self, context: NodeContext) -> Sequence[str]:
        modes: dict[str, Any] = {
            "mode": "avg" if self.mode else "max",
            "coordinate_transformation_mode": _get_mode(self.coordinate_transformation_mode),
        }
        return context.builder.add_operator(context.name, RoiAlign(**vars(self) | modes), *context.inputs)


def _read_batched_boxes(context: NodeContext, boxes: str) -> str:
    """Return float32 [N, R, 4]. TensorRT's plugins also take trailing unit axes."""
    builder, shape = context.builder, context.get_shape(boxes)
    if shape is not None:
        require(len(shape) > 2, f"the boxes have rank {len(shape)}. Give them the shape [N, R, 4].")
    return builder.add("Reshape", _cast_to_float(builder, boxes), builder.constant([0, 0, 4], np.int64))


def _pool_batched_boxes(
    context: NodeContext, operator: MultiLevelRoiAlign | CropAndResize, feature_maps: Sequence[str], *columns: str
) -> Sequence[str]:
    """Pool ROIs whose `columns` are [N, R, ...], and return [N, R, C, PH, PW]."""
    builder = context.builder
    column_shape = builder.add("Shape", builder.gather(columns[0], [0], 2))
    zero, one = builder.constant(0, np.int64), builder.constant(1, np.int64)
    batch_indices = _cast_to_float(builder, builder.add("Range", zero, builder.gather(column_shape, 0, 0), one))
    batch_indices = builder.add("Reshape", batch_indices, builder.constant([-1, 1, 1], np.int64))
    rois = builder.add("Concat", builder.add("Expand", batch_indices, column_shape), *columns, axis=2)
    (y,) = builder.add_operator(context.name, operator, *feature_maps, builder.add("Flatten", rois, axis=2))
    # -1 rather than R, since Reshape would read an R of 0 as "copy this axis".
    leading_dims = builder.gather(column_shape, [0], 0), builder.constant([-1], np.int64)
    shape = builder.add("Concat", *leading_dims, builder.gather(builder.add("Shape", y), [1, 2, 3], 0), axis=0)
    return [builder.add("Reshape", y, shape)]


def _get_strict_thresholds(first_area: float, level_count: int) -> tuple[float, ...]:
    """Return `level_thresholds` where the level counts the areas `first_area * 4^k` that an ROI strictly exceeds."""
    return -FLOAT_MAX, *(get_next_float32(first_area * 4**level, math.inf) for level in range(level_count - 1))


@register_custom_node("*::PyramidROIAlign_TRT")
@dataclass(frozen=True, kw_only=True)
class TensorRtPyramidRoiAlign(_RoiNode):
    pooled_size: int = 7
    image_size: tuple[int, ...] = (1024, 1024)
    fpn_scale: int = 224
    sampling_ratio: int = 0
    roi_coords_absolute: bool = True
    roi_coords_swap: bool = False
    roi_coords_plusone: bool = False
    roi_coords_transform: int = 2
    legacy: bool = False

    input_counts = (5,)

    def translate(self, context: NodeContext) -> Sequence[str]:
        require_within("image_size", self.image_size, (2,), 1, _MAX_INT32)
        require_between("fpn_scale", self.fpn_scale, 1, _MAX_INT32)
        require_between("roi_coords_transform", self.roi_coords_transform, 0, 2)
        require_between("pooled_size", self.pooled_size, 1 + self.legacy, LARGEST_POOLED_SIZE)
        builder, (boxes, *feature_maps) = context.builder, context.inputs
        boxes, image_size = _read_batched_boxes(context, boxes), np.array(self.image_size[::-1], np.float32)
        if self.roi_coords_swap or self.legacy:
            boxes = _swap_corners(builder, boxes)
        if self.roi_coords_absolute and not self.legacy:
            boxes = builder.add_arithmetic("Div", boxes, np.tile(image_size, 2))
        boxes = builder.add_arithmetic("Min", builder.add_arithmetic("Max", boxes, 0), 1)
        corners = builder.gather(boxes, [0, 1], 2), builder.gather(boxes, [2, 3], 2)
        starts, ends = builder.add("Min", *corners), builder.add("Max", *corners)
        sizes = builder.add("Sub", ends, starts)
        if self.roi_coords_plusone and not self.legacy:
            sizes = builder.add_arithmetic("Add", sizes, 1 / image_size)
        areas = _multiply_columns(builder, sizes)
        return _pool_batched_boxes(context, self._create_operator(), feature_maps, starts, ends, areas)

    def _create_operator(self) -> MultiLevelRoiAlign | CropAndResize:
        size = self.pooled_size
        if self.legacy:  # the plugin ignores image_size here, and uses its compiled-in 1024x1024
            thresholds = _get_strict_thresholds(224**2 / 8 / 1024**2, 4)
            return CropAndResize(output_height=size, output_width=size, level_thresholds=thresholds)
        scale = np.sqrt(np.float32(self.fpn_scale) ** 2 / np.float32(math.prod(self.image_size)))
        return MultiLevelRoiAlign(
            output_height=size,
            output_width=size,
            level_thresholds=_get_strict_thresholds(float(scale * scale / 4), 4),
            sampling_ratio=self.sampling_ratio,
            coordinate_transformation_mode=(
                _get_mode(self.roi_coords_transform == 2) if self.roi_coords_transform else "asymmetric"
            ),
            min_size=2.0**-60,  # an empty ROI still has one sample
        )


@register_custom_node("*::MultilevelCropAndResize_TRT")
@dataclass(frozen=True, kw_only=True)
class TensorRtMultiLevelCropAndResize(_RoiNode):
    pooled_size: int
    image_size: tuple[int, ...] = ()  # the plugin uses it only to leave some outputs unwritten

    input_counts = (6,)

    def translate(self, context: NodeContext) -> Sequence[str]:
        builder, (boxes, *feature_maps) = context.builder, context.inputs
        operator = MultiLevelRoiAlign(
            output_height=self.pooled_size,
            output_width=self.pooled_size,
            spatial_scales=tuple(0.25 / 2**level for level in range(5)),
            level_thresholds=_get_strict_thresholds(112**2, 5),
            sampling_ratio=1,
            coordinate_transformation_mode="output_half_pixel",
            min_size=0.0,
            padding_mode="border",
        )
        boxes = _swap_corners(builder, _read_batched_boxes(context, boxes))
        return _pool_batched_boxes(context, operator, feature_maps, boxes)


@register_custom_node("*::CropAndResizeDynamic", "::CropAndResize")
@dataclass(frozen=True, kw_only=True)
class TensorRtCropAndResize(_RoiNode):
    crop_height: int
    crop_width: int

    def translate(self, context: NodeContext) -> Sequence[str]:
        builder, (x, boxes) = context.builder, context.inputs
        operator = CropAndResize(output_height=self.crop_height, output_width=self.crop_width)
        return _pool_batched_boxes(context, operator, [x], _swap_corners(builder, _read_batched_boxes(context, boxes)))


@register_custom_node("com.microsoft::CropAndResize")
@dataclass(frozen=True, kw_only=True)
class OnnxRuntimeCropAndResize(_RoiNode):
    mode: Literal["bilinear", "nearest"] = "bilinear"
    extrapolation_value: float = 0.0

    input_counts = (4,)

    def translate(self, context: NodeContext) -> Sequence[str]:
        builder, (x, boxes, batch_indices, crop_size) = context.builder, context.inputs
        size = context.get_constant(crop_size)
        require(
            size is not None and size.shape == (2,) and size.dtype.kind == "i",
            f"crop_size, {crop_size!r}, is not a constant pair of integers. Export the model with a fixed crop size.",
        )
        assert size is not None
        operator = CropAndResize(output_height=int(size[0]), output_width=int(size[1]), **vars(self))
        return builder.add_operator(context.name, operator, x, add_indexed_rois(builder, boxes, batch_indices))


@register_custom_node("org.openvinotoolkit::ExperimentalDetectronROIFeatureExtractor")
@dataclass(frozen=True, kw_only=True)
class OpenVinoRoiFeatureExtractor(_RoiNode):
    output_size: int = 7
    sampling_ratio: int = 2
    aligned: bool = False
    pyramid_scales: tuple[int, ...] = (4, 8, 16, 32, 64)

    input_counts = MultiLevelRoiAlign.input_counts

    def translate(self, context: NodeContext) -> Sequence[str]:
        builder, (boxes, *feature_maps) = context.builder, context.inputs
        operator = MultiLevelRoiAlign(
            output_height=self.output_size,
            output_width=self.output_size,
            spatial_scales=_get_scales("pyramid_scales", self.pyramid_scales, len(feature_maps)),
            level_thresholds=_get_log_thresholds(FLOAT_TINY, 56, len(feature_maps), eps=4e-6),
            sampling_ratio=self.sampling_ratio,
            coordinate_transformation_mode=_get_mode(self.aligned),
            min_size=1.0,
        )
        _require_columns(context, boxes, MultiLevelRoiAlign.roi_fields[1:])
        rois = builder.add("Pad", _cast_to_float(builder, boxes), builder.constant([0, 1, 0, 0], np.int64))
        return [*builder.add_operator(context.name, operator, *feature_maps, rois), boxes]


@register_custom_node("org.pytorch._caffe2::RoIAlign")
@dataclass(frozen=True, kw_only=True)
class Caffe2RoiAlign(_RoiNode):
    pooled_h: int = 1
    pooled_w: int = 1
    spatial_scale: float = 1.0
    sampling_ratio: int = -1
    aligned: bool = False
    order: Literal["NCHW"] = "NCHW"

    def translate(self, context: NodeContext) -> Sequence[str]:
        return MmcvRoiAlign(
            mode="avg",
            output_height=self.pooled_h,
            output_width=self.pooled_w,
            spatial_scale=self.spatial_scale,
            sampling_ratio=self.sampling_ratio,
            aligned=self.aligned,
        ).translate(context)
