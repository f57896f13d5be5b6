"""What the operators that pool regions of interest share. A row of `rois` is (batch, x1, y1, x2, y2)."""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trtpool.errors import require
from trtpool.layers import Size, Tensor
from trtpool.ops.base import Operand, Operator, require_rank, require_type
from trtpool.ops.impl.roi.chunking import pool_in_chunks
from trtpool.ops.impl.roi.gather_reduce import FeatureTable, select_by_level
from trtpool.ops.rounding import is_finite, round_half_away, rounded, settled
from trtpool.tensors import FLOATS, Array, Shape, format_shape

LARGEST_POOLED_SIZE = 1024
LARGEST_SAMPLE_COUNT = 1024  # along one axis of a bin
LARGEST_COORDINATE = 2.0**100  # keeps all of the geometry finite
SMALLEST_BOX = 0.1  # in R-FCN's operators


@dataclass(frozen=True)
class Side:
    """Boxes along one axis, scaled to the map. In layers all of it broadcasts to [R, PH, PW]."""

    low: Any  # float32, as is `high`
    high: Any
    length: Any  # of the map. With several pyramid levels it is an int32 tensor [R, 1, 1]
    bins: Array  # their numbers, as float32

    @property
    def count(self) -> int:
        return self.bins.size


@dataclass(frozen=True)
class Boxes:
    image: Tensor  # int32 [R, 1, 1]
    rows: Side
    columns: Side
    feature_maps: Sequence[Tensor]  # NCHW, one for each pyramid level
    level: Tensor | None  # int32 [R, 1, 1], if there are several
    angle: Tensor | None  # float32 [R, 1, 1], of rotated ROIs

    def create_table(self) -> FeatureTable:
        return FeatureTable.create([x.transpose(0, 2, 3, 1) for x in self.feature_maps], self.level)


@dataclass(frozen=True, kw_only=True)
class RoiOperator(Operator):
    """A row gives zeros if its batch is out of range, or a scaled coordinate is NaN or beyond LARGEST_COORDINATE."""

    input_counts: ClassVar[Collection[int]] = (2,)
    roi_fields: ClassVar[Sequence[str]] = ("batch", "x1", "y1", "x2", "y2")
    has_batch_input: ClassVar[bool] = False  # the batch indices follow `rois` as an input, and are not its first column

    @classmethod
    def get_level_count(cls, input_count: int) -> int:
        """The number of feature maps, which is also the index of the input `rois`."""
        return 1

    @classmethod
    def get_data_inputs(cls, input_count: int) -> Sequence[int]:
        return range(cls.get_level_count(input_count))

    @classmethod
    def get_coordinate_inputs(cls, input_count: int) -> Sequence[int]:
        return (cls.get_level_count(input_count),)

    @abstractmethod
    def get_scale(self, level: int, length: Any) -> Any:
        """The factor from ROI coordinates to pixels, along an axis of `length` pixels of this level's feature map."""

    @property
    @abstractmethod
    def pooled(self) -> tuple[int, int]:
        """The output's height and width."""

    @abstractmethod
    def _pool_box(self, image: Array, rows: Side, columns: Side, *extras: Array) -> Array:
        """The definition for one box: [D, PH, PW] from [C, H, W]. `extras` are its rows of any further inputs."""

    @abstractmethod
    def _pool_boxes(self, x: Tensor, boxes: Boxes, operands: Sequence[Operand], *extras: Tensor) -> Tensor:
        """The layers: [R, PH, PW, D] from [N, C, H, W]."""

    @property
    def channels_last(self) -> bool:
        return False

    @property
    def rounds_corners(self) -> bool:
        """Whether corners are whole pixels of the image, the far one included in the box, as in R-FCN."""
        return False

    @property
    def has_variable_tap_count(self) -> bool:
        """Whether the lowering gathers more pixels for a larger ROI."""
        return False

    @property
    def thresholds(self) -> tuple[float, ...]:
        """The least key of each pyramid level, if ROIs are assigned to levels."""
        return ()

    def depth(self, channels: Any) -> Any:
        """The output's channels, given the input's."""
        return channels

    def _check_channels(self, channels: int) -> str | None:
        """What the input's channels should be, if not these."""
        return None

    def nchw(self, shape: Any) -> tuple[Any, ...]:
        return tuple(shape[axis] for axis in ((0, 3, 1, 2) if self.channels_last else range(4)))

    def output_shape(self, *shapes: Any) -> Sequence[Any]:
        count, depth = (
            shapes[self.get_level_count(len(shapes))][0],
            self.depth(shapes[0][3 if self.channels_last else 1]),
        )
        return (count, *self.pooled, depth) if self.channels_last else (count, depth, *self.pooled)

    def validate(self, *operands: Operand) -> None:
        level_count = self.get_level_count(len(operands))
        layout = "NHWC" if self.channels_last else "NCHW"
        for x in operands[:level_count]:
            require_type("the input", x, FLOATS)
            require_rank(x, layout)
            for shape in x.bounds:
                require(0 not in shape, f"the input {format_shape(shape)} is empty. Use a larger input (or min shape).")
                channels = self.nchw(shape)[1]
                if channels > 0 and (needed := self._check_channels(channels)):
                    require(False, f"the {layout} input {format_shape(shape)} needs {needed}")
        require_type("rois", operands[level_count], FLOATS)
        fields = self.roi_fields[self.has_batch_input :]
        for shape in operands[level_count].bounds:
            require(
                len(shape) == 2 and shape[1] in self._get_column_counts(),
                f"rois has the shape {format_shape(shape)}. Give one row of ({', '.join(fields)}) for each box.",
            )

    def _get_column_counts(self) -> Collection[int]:
        """The valid lengths of a row of `rois`. -1 is a dynamic one."""
        return len(self.roi_fields) - self.has_batch_input, -1

    def sample_input(self, index: int, shapes: Sequence[Shape], random: np.random.Generator) -> Array | None:
        """Boxes as a detector gives them: of all sizes, and some of them over the image's edge."""
        if index != self.get_level_count(len(shapes)):
            return None
        images, _, height, width = self.nchw(shapes[0])
        count = shapes[index][0]
        corners = np.sort(random.uniform(-0.05, 1.05, (count, 2, 2)), axis=1) * self._extent(width, height)
        corners /= [self.get_scale(0, length) or 1 for length in (width, height)]
        boxes = np.column_stack([random.integers(0, max(images, 1), count), corners.reshape(count, 4)])
        return boxes[:, self.has_batch_input :]

    def _extent(self, width: int, height: int) -> tuple[int, int]:
        """The scaled coordinates of the map's far corner."""
        return width, height

    def _compute_levels(self, rois: Array, level_count: int) -> Array:
        """The pyramid level of each ROI. One that is out of range makes the ROI invalid."""
        return np.zeros(len(rois), np.int64)

    def _lower_levels(self, rois: Tensor, level_count: int) -> Tensor | None:
        """`_compute_levels` as int32 [R, 1], or None if all are 0."""
        return None

    def reference(self, *arrays: Array) -> Array:
        level_count = self.get_level_count(len(arrays))
        rois, *extras = arrays[level_count:]
        rois = np.column_stack([extras.pop(0), rois] if self.has_batch_input else [rois]).astype(np.float32)
        # Channels go innermost, where NumPy gathers them quickly.
        feature_maps = [
            np.moveaxis((x if self.channels_last else np.moveaxis(x, 1, 3)).astype(np.float64, order="C"), 3, 1)
            for x in arrays[:level_count]
        ]
        batch_size, channels = feature_maps[0].shape[:2]
        y = np.zeros((len(rois), self.depth(channels), *self.pooled))
        bins = [np.arange(count, dtype=np.float32) for count in self.pooled]
        with np.errstate(all="ignore"):
            levels = self._compute_levels(rois, level_count)
            for row in np.flatnonzero(
                (rois[:, 0] > -1) & (rois[:, 0] < batch_size) & np.isin(levels, range(level_count))
            ):
                image = feature_maps[levels[row]][int(rois[row, 0])]
                corners, angle = rois[row, 1:5], rois[row, 5 : len(self.roi_fields)]
                if self.rounds_corners:
                    corners = round_half_away(corners) + np.array([0, 0, 1, 1], np.float32)
                _, height, width = image.shape
                scales = np.array([self.get_scale(levels[row], length) for length in (width, height) * 2], np.float32)
                left, top, right, bottom = corners = corners * scales
                if (np.abs([*corners, *angle]) < LARGEST_COORDINATE).all():
                    sides = Side(top, bottom, height, bins[0]), Side(left, right, width, bins[1])
                    y[row] = self._pool_box(image, *sides, *angle, *(extra[row] for extra in extras))
            return (np.moveaxis(y, 1, 3) if self.channels_last else y).astype(arrays[0].dtype)

    def lower(self, tensors: Sequence[Tensor], operands: Sequence[Operand]) -> Tensor:
        layers, level_count = tensors[0].layers, self.get_level_count(len(tensors))
        feature_maps = [x.transpose(0, 3, 1, 2) if self.channels_last else x for x in tensors[:level_count]]
        rois, extras = tensors[level_count].astype(np.float32), list(tensors[level_count + 1 :])
        if self.has_batch_input:
            rois = layers.concatenate([extras.pop(0).astype(np.float32).unsqueeze(1), rois], 1)

        def pool_rois(rois: Tensor) -> Tensor:
            boxes, is_valid = self._lower_boxes(feature_maps, rois)
            y = self._pool_boxes(feature_maps[0], boxes, operands, *extras).astype(tensors[0].dtype)
            y = layers.where(is_valid.unsqueeze(2, 3), y, 0)
            return y if self.channels_last else y.transpose(0, 3, 1, 2)

        # Inside an If, TensorRT cannot build a nested loop that reads the feature maps.
        if not self.has_variable_tap_count or layers.is_in_conditional(tensors):
            return pool_rois(rois)
        channels = self.nchw(operands[0].bounds.opt)[1]
        roi_volume = math.prod(self.pooled) * (self.depth(channels) if channels > 0 else 256)
        tap_counts = self._estimate_tap_counts(self._lower_boxes(feature_maps, rois)[0])
        return pool_in_chunks(rois, tap_counts, pool_rois, roi_volume, operands[level_count].bounds.max[0])

    def _lower_boxes(self, feature_maps: Sequence[Tensor], rois: Tensor) -> tuple[Boxes, Tensor]:
        """Return the ROIs in pixels of their feature maps, and whether each is valid, [R, 1]. Invalid ones are zero."""
        layers, level_count = rois.layers, len(feature_maps)
        batch_index, coordinates = rois.take([0], 1), rois.take(range(1, len(self.roi_fields)), 1)
        is_valid = is_finite(coordinates) & (batch_index > -1) & (batch_index < feature_maps[0].size(0))
        level = self._lower_levels(rois, level_count)
        if level is not None:
            is_valid = is_valid & (level > -1) & (level < level_count)
            level = level.clip(0, level_count - 1).unsqueeze(2) if level_count > 1 else None

        lengths = [(x.size(3), x.size(2)) for x in feature_maps]
        angle_scale = [1] * (len(self.roi_fields) - 5)
        scales = [
            layers.vector([*(self.get_scale(index, length) for length in pair * 2), *angle_scale], np.float32)
            for index, pair in enumerate(lengths)
        ]
        scale = scales[0] if level is None else layers.concatenate([s.unsqueeze(0) for s in scales], 0)
        scaled = rounded(coordinates) + np.array([0, 0, 1, 1]) if self.rounds_corners else coordinates
        scaled = scaled * (scale if level is None else scale.take(level.squeeze(1, 2), 0))
        is_valid = ~(~(is_valid & (abs(scaled) < LARGEST_COORDINATE))).any([1])
        scaled = layers.where(is_valid, settled(scaled), 0).unsqueeze(2)

        left, top, right, bottom, *angle = (scaled.take([column], 1) for column in range(len(self.roi_fields) - 1))
        width, height = (select_by_level(values, level) for values in zip(*lengths, strict=True))
        bins = np.ix_(*(np.arange(count, dtype=np.float32) for count in self.pooled))
        image = layers.where(is_valid, batch_index, 0).astype(np.int32).unsqueeze(2)
        axes = Side(top, bottom, height, bins[0]), Side(left, right, width, bins[1])
        return Boxes(image, *axes, feature_maps, level, next(iter(angle), None)), is_valid

    def _estimate_tap_counts(self, boxes: Boxes) -> Tensor:
        """Return roughly how many pixels a bin of each ROI gathers, [R, 1, 1]. It only orders the ROIs."""
        rows, columns = (
            ((axis.high - axis.low) / axis.count).clip(0, axis.length).unary("CEIL") + 1
            for axis in (boxes.rows, boxes.columns)
        )
        return rows * columns

    def _room(self, operands: Sequence[Operand]) -> tuple[int, int]:
        """The elements of the input and of the output, at their largest. Intermediate tensors are kept in scale."""
        shapes = [[size if size >= 0 else 1000 for size in operand.bounds.max] for operand in operands]
        input_volume = sum(map(math.prod, shapes[: self.get_level_count(len(shapes))]))
        return input_volume, max(math.prod(self.output_shape(*shapes)), 1)

    def _get_pass_size(self, operands: Sequence[Operand]) -> int:
        """The taps per bin that one gather may take."""
        inputs, outputs = self._room(operands)
        return 4 * (inputs + outputs) // outputs


def require_spatial_scale(scale: float) -> None:
    require(0 < scale < math.inf, f"spatial_scale is {scale}. Use the map's size over the image's, such as 0.0625.")


@dataclass(frozen=True, kw_only=True)
class SingleLevelOperator(RoiOperator):
    spatial_scale: float = 1.0

    def __post_init__(self) -> None:
        require_spatial_scale(self.spatial_scale)

    def get_scale(self, level: int, length: Any) -> Any:
        return self.spatial_scale


def grouped_maps(x: Tensor, groups: Size, classes: Size = 1) -> Tensor:
    """[N * classes * groups, H, W, D] from [N, classes * D * groups, H, W].

    Output channels go innermost: they share their bins, so each read is contiguous.
    """
    images, channels, height, width = x.sizes
    depth = channels // (classes * groups)
    maps = x.reshape(images * classes, depth, groups, height, width).transpose(0, 2, 3, 4, 1)
    return maps.reshape(images * classes * groups, height, width, depth)


def group_of_each_bin(pooled: tuple[int, int], groups: tuple[int, int]) -> Array:
    """[PH, PW], in a grid of groups that is numbered by rows."""
    rows, columns = (np.arange(count) * size // count for count, size in zip(pooled, groups, strict=True))
    return np.add.outer(rows * groups[1], columns)
