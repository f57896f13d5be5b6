"""A small node for each kernel."""

from trtpool.ops.adaptive_pool import AdaptiveAvgPool, AdaptiveMaxPool
from trtpool.ops.base import Operand, Operator
from trtpool.ops.crop_and_resize import CropAndResize
from trtpool.ops.deformable_psroi_pool import DeformablePSROIPool
from trtpool.ops.gem import GeM
from trtpool.ops.max_roi_pool import MaxRoiPool
from trtpool.ops.multi_level_roi_align import MultiLevelRoiAlign
from trtpool.ops.prroi_pool import PrRoIPool
from trtpool.ops.psroi_pool import PSROIPool
from trtpool.ops.roi_align import PSROIAlign, RoiAlign
from trtpool.ops.rotated_roi_align import RotatedRoiAlign
from trtpool.tensors import DTYPES, Bounds, DType


def examples(dtype: DType) -> dict[str, tuple[Operator, list[Operand]]]:
    """By the operator's name, with a map of this type."""

    def operand(dtype: DType, *shape: int) -> Operand:
        return Operand(dtype, Bounds(shape, shape, shape))

    x, rois = operand(dtype, 2, 36, 19, 23), operand(DTYPES["FLOAT"], 10, 5)
    return {
        "GeM": (GeM(p=2.5), [x]),
        "AdaptiveAvgPool": (AdaptiveAvgPool(output_size=(3, 6)), [x]),
        "AdaptiveMaxPool": (AdaptiveMaxPool(output_size=(3, 6)), [x]),
        "MaxRoiPool": (MaxRoiPool(pooled_shape=(7, 7)), [x, rois]),
        "RoiAlign": (
            RoiAlign(output_height=7, output_width=7),
            [x, operand(DTYPES["FLOAT"], 10, 4), operand(DTYPES["INT64"], 10)],
        ),
        "MultiLevelRoiAlign": (
            MultiLevelRoiAlign(output_height=7, output_width=7, sampling_ratio=2, spatial_scales=(0.125, 0.0625)),
            [x, operand(dtype, 2, 36, 10, 12), rois],
        ),
        "RotatedRoiAlign": (
            RotatedRoiAlign(output_height=7, output_width=7, spatial_scales=(0.25,)),
            [x, operand(DTYPES["FLOAT"], 10, 6)],
        ),
        "CropAndResize": (CropAndResize(output_height=7, output_width=7), [x, rois]),
        "PrRoIPool": (PrRoIPool(pooled_height=7, pooled_width=7), [x, rois]),
        "PSROIPool (average)": (PSROIPool(output_dim=4, group_size=3), [x, rois]),
        "PSROIPool (torchvision)": (PSROIPool(mode="torchvision", output_dim=4, group_size=3), [x, rois]),
        "PSROIPool (bilinear)": (
            PSROIPool(mode="bilinear", output_dim=4, group_size=6, spatial_bins_y=3, spatial_bins_x=3),
            [x, rois],
        ),
        "PSROIAlign": (PSROIAlign(pooled_size=(3, 3), sampling_ratio=2), [x, rois]),
        "DeformablePSROIPool": (
            DeformablePSROIPool(output_dim=4, group_size=3, sample_per_part=4, trans_std=0.1),
            [x, rois, operand(dtype, 10, 2, 3, 3)],
        ),
    }
