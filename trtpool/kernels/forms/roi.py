"""The ROI operators' kernels. Each header in plugins/ explains its constants."""

import math

from trtpool.kernels.forms import form_of
from trtpool.kernels.kernel import Constants
from trtpool.kernels.roi import Roi
from trtpool.ops.base import Operand
from trtpool.ops.crop_and_resize import CropAndResize
from trtpool.ops.deformable_psroi_pool import DeformablePSROIPool
from trtpool.ops.impl.roi.sample_grid import Sampling
from trtpool.ops.max_roi_pool import MaxRoiPool
from trtpool.ops.multi_level_roi_align import MultiLevelRoiAlign
from trtpool.ops.prroi_pool import PrRoIPool
from trtpool.ops.psroi_pool import PSROIPool
from trtpool.ops.roi_align import PSROIAlign, RoiAlign
from trtpool.ops.rotated_roi_align import RotatedRoiAlign
from trtpool.tensors import FLOAT_MAX, limits


@form_of.register
def _max_roi_pool(pool: MaxRoiPool, *operands: Operand) -> Roi:
    return Roi(pool, operands, "geometry_cells.cuh", {"ROUNDS_FIRST": False, "FAR_EDGE": 1}, maximum=True)


@form_of.register
def _psroi_pool(pool: PSROIPool, *operands: Operand) -> Roi:
    if pool.mode == "bilinear":
        parts = {"PARTS_Y": pool.spatial_bins_y, "PARTS_X": pool.spatial_bins_x}
        return Roi(pool, operands, "geometry_crop.cuh", parts, parts=math.prod(pool.groups))
    return Roi(pool, operands, "geometry_cells.cuh", {"ROUNDS_FIRST": pool.rounds_corners, "FAR_EDGE": 0}, pool.groups)


def _get_grid_constants(sampling: Sampling, empty_is_nan: bool = False) -> Constants:
    return {
        "SAMPLES": sampling.ratio,
        "PIXEL_OFFSET": sampling.pixel_offset,
        "SAMPLE_OFFSET": sampling.sample_offset,
        "MIN_SIZE": -FLOAT_MAX if sampling.min_size is None else float(sampling.min_size),
        "MARGIN": sampling.margin,
        "EMPTY_IS_NAN": empty_is_nan,
    }


@form_of.register
def _roi_align(pool: RoiAlign | MultiLevelRoiAlign, *operands: Operand) -> Roi:
    constants = _get_grid_constants(pool.sampling)
    if pool.mode == "avg":
        return Roi(pool, operands, "geometry_align.cuh", constants, tap_count=2 * pool.sampling.ratio)
    if isinstance(pool, RoiAlign):
        return Roi(pool, operands, "geometry_align.cuh", constants, maximum=True)
    constants = {**constants, "EMPTY_VALUE": limits(operands[0].dtype)[0]}
    return Roi(pool, operands, "geometry_align.cuh", constants, maximum=True, max_of_samples=True)


@form_of.register
def _psroi_align(pool: PSROIAlign, *operands: Operand) -> Roi:
    return Roi(pool, operands, "geometry_align.cuh", _get_grid_constants(pool.sampling, empty_is_nan=True), pool.pooled)


@form_of.register
def _rotated_roi_align(pool: RotatedRoiAlign, *operands: Operand) -> Roi:
    constants = {**_get_grid_constants(pool.sampling), "CLOCKWISE": pool.clockwise}
    return Roi(pool, operands, "roi_geometry_rotated.cuh", constants, is_rotated=True)


@form_of.register
def _crop_and_resize(pool: CropAndResize, *operands: Operand) -> Roi:
    constants = {
        "NEAREST": pool.mode == "nearest",
        "ROUNDS_HALF_UP": pool.nearest_mode == "round_prefer_ceil",
        "EMPTY_VALUE": float(pool.extrapolation_value),
    }
    return Roi(pool, operands, "roi_geometry_resize.cuh", constants, tap_count=2)


@form_of.register
def _prroi_pool(pool: PrRoIPool, *operands: Operand) -> Roi:
    return Roi(pool, operands, "roi_geometry_precise.cuh", {}, tap_count=0)


@form_of.register
def _deformable_psroi_pool(pool: DeformablePSROIPool, *operands: Operand) -> Roi:
    constants = {"SAMPLES_Y": pool.samples[0], "SAMPLES_X": pool.samples[1], "TRANS_STD": float(pool.trans_std)}
    has_offsets = len(operands) == 3 and not pool.no_trans
    return Roi(pool, operands, "geometry_deformable.cuh", constants, pool.groups, has_offsets=has_offsets)
