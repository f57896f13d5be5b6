"""The base of the ROI operators that assign each ROI to a level of a feature pyramid."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtpool.errors import require
from trtpool.layers import Tensor
from trtpool.ops.base import Operand, require_between
from trtpool.ops.boxes import LARGEST_POOLED_SIZE, RoiOperator
from trtpool.tensors import FLOAT_MAX, Array, Shape, format_shape

MAX_LEVEL_COUNT = 10


def compute_fpn_thresholds(
    first_level: int, count: int, canonical_scale: float = 224, canonical_level: float = 4
) -> tuple[float, ...]:
    """Return `level_thresholds` for torchvision's rule, in which level k has the stride 2^k."""
    levels = range(first_level + 1, first_level + count)
    return 0.0, *((canonical_scale * 2 ** (level - canonical_level - 1e-6)) ** 2 for level in levels)


def require_finite(name: str, values: Sequence[float]) -> None:
    require(all(abs(value) <= FLOAT_MAX for value in values), f"{name} has {list(values)}. Use finite float32 values.")


@dataclass(frozen=True, kw_only=True)
class MultiLevelOperator(RoiOperator):
    """The inputs are the feature maps, finest first, and then `rois`.

    An ROI belongs to the last level whose threshold its key reaches. The key is its area, or an extra last column of
    `rois`. Comparing with thresholds needs no logarithm, so every implementation chooses the same level.
    """

    output_height: int
    output_width: int
    level_thresholds: tuple[float, ...] = ()

    input_counts = range(2, MAX_LEVEL_COUNT + 2)

    def __post_init__(self) -> None:
        require_between("output_height", self.output_height, 1, LARGEST_POOLED_SIZE)
        require_between("output_width", self.output_width, 1, LARGEST_POOLED_SIZE)
        require_finite("level_thresholds", self.level_thresholds)
        require(
            all(a <= b for a, b in itertools.pairwise(self.level_thresholds)),
            f"level_thresholds is {list(self.level_thresholds)}. Sort it in ascending order.",
        )

    @classmethod
    def get_level_count(cls, input_count: int) -> int:
        return input_count - 1

    @property
    def pooled(self) -> tuple[int, int]:
        return self.output_height, self.output_width

    @property
    def thresholds(self) -> tuple[float, ...]:
        """`level_thresholds`, or its default."""
        return self.level_thresholds

    def validate(self, *operands: Operand) -> None:
        super().validate(*operands)
        *feature_maps, rois = operands
        first, level_count = feature_maps[0], len(feature_maps)
        require(
            len(self.thresholds) in (level_count, level_count + 1) or (level_count == 1 and not self.thresholds),
            f"level_thresholds has {len(self.thresholds)} values. Pass one for each of the {level_count} feature maps.",
        )
        require(len({shape[1] for shape in rois.bounds}) == 1, f"rois is {rois.bounds}. Make its last axis static.")
        for level, x in enumerate(feature_maps):
            require(x.dtype == first.dtype, f"feature map {level} is {x.dtype}. Cast it to the first's {first.dtype}.")
            for shape, first_shape in zip(x.bounds, first.bounds, strict=True):
                require(
                    all(a == b or -1 in (a, b) for a, b in zip(shape[:2], first_shape[:2], strict=True)),
                    f"feature map {level} is {format_shape(shape)}, and the first is {format_shape(first_shape)}. "
                    "Use the same batch size and channel count for all.",
                )

    def _get_column_counts(self) -> Collection[int]:
        return len(self.roi_fields), len(self.roi_fields) + 1

    def _get_area(self, x1: Any, y1: Any, x2: Any, y2: Any) -> Any:
        """Of arrays or tensors."""
        return (x2 - x1) * (y2 - y1)

    def _convert_corners(self, corners: Array, random: np.random.Generator) -> Array:
        """Return the coordinate columns of `rois` for sample boxes (x1, y1, x2, y2)."""
        return corners

    def sample_input(self, index: int, shapes: Sequence[Shape], random: np.random.Generator) -> Array | None:
        if (rois := super().sample_input(index, shapes, random)) is None:
            return None
        # Shrinking some of the ROIs spreads them over the levels.
        rois[:, 3:] = rois[:, 1:3] + (rois[:, 3:] - rois[:, 1:3]) / 2 ** random.integers(0, index, (len(rois), 1))
        keys = random.choice(self.thresholds or [0.0], len(rois))
        return np.column_stack([rois[:, 0], self._convert_corners(rois[:, 1:], random), keys])[:, : shapes[index][1]]

    def _compute_levels(self, rois: Array, level_count: int) -> Array:
        if not self.thresholds:
            return super()._compute_levels(rois, level_count)
        keys = rois[:, -1] if rois.shape[1] > len(self.roi_fields) else self._get_area(*rois[:, 1:5].T)
        return (keys[:, None] >= np.array(self.thresholds, np.float32)).sum(1) - 1

    def _lower_levels(self, rois: Tensor, level_count: int) -> Tensor | None:
        if not self.thresholds:
            return None
        if rois.shape[1] > len(self.roi_fields):
            keys = rois.take([len(self.roi_fields)], 1)
        else:
            keys = self._get_area(*(rois.take([column], 1) for column in range(1, 5)))
        return ((keys > self.thresholds) | keys.equals(self.thresholds)).astype(np.int32).reduce("SUM", [1]) - 1


@dataclass(frozen=True, kw_only=True)
class ScaledMultiLevelOperator(MultiLevelOperator):
    """Without `spatial_scales`, ROI coordinates are fractions of the feature map."""

    spatial_scales: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            all(2**-50 < scale < 2**50 for scale in self.spatial_scales)
            and len(self.spatial_scales) <= MAX_LEVEL_COUNT,
            f"spatial_scales is {list(self.spatial_scales)}. Use 1 / stride for each feature map, such as 0.25.",
        )

    @property
    def thresholds(self) -> tuple[float, ...]:
        if self.level_thresholds or len(self.spatial_scales) < 2:
            return self.level_thresholds
        return compute_fpn_thresholds(round(-math.log2(self.spatial_scales[0])), len(self.spatial_scales))

    def get_scale(self, level: int, length: Any) -> Any:
        return self.spatial_scales[level] if self.spatial_scales else length

    def validate(self, *operands: Operand) -> None:
        require(
            len(self.spatial_scales) in (0, len(operands) - 1),
            f"spatial_scales has {len(self.spatial_scales)} values. "
            f"Pass one for each of the {len(operands) - 1} feature maps.",
        )
        super().validate(*operands)
