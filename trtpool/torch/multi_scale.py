"""torchvision's MultiScaleRoIAlign as one trtpool::MultiLevelRoiAlign node."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trtpool.ops.impl.roi.multi_level import compute_fpn_thresholds
from trtpool.torch.translations import create_node


def pool_multi_scale(pooler: Any, features: Mapping[str, Tensor], rois: Tensor, image_height: Any) -> Tensor:
    """Return what `pooler` would for `rois`, [R, 5], without changing it."""
    feature_maps = [x for name, x in features.items() if name in pooler.featmap_names]
    # The module infers its scales from the heights in its first call, and keeps them.
    scales = pooler.scales or [
        2.0 ** round(math.log2(_get_example_size(x.shape[-2]) / _get_example_size(image_height))) for x in feature_maps
    ]
    attributes = {}
    if len(feature_maps) > 1:
        first_level, last_level = (int(-math.log2(scale)) for scale in (scales[0], scales[-1]))
        level_count = max(last_level - first_level + 1, 1)
        feature_maps = feature_maps[:level_count]
        # Where the strides skip a level, an ROI beyond the last feature map gives zeros, as in torchvision.
        threshold_count = min(level_count, len(feature_maps) + 1)
        thresholds = compute_fpn_thresholds(
            first_level, threshold_count, pooler.canonical_scale, pooler.canonical_level
        )
        attributes["level_thresholds"] = list(thresholds)
    height, width = pooler.output_size
    return create_node(
        "trtpool::MultiLevelRoiAlign",
        [*feature_maps, rois],
        [rois.shape[0], feature_maps[0].shape[1], height, width],
        output_height=height,
        output_width=width,
        spatial_scales=list(map(float, scales[: len(feature_maps)])),
        sampling_ratio=max(pooler.sampling_ratio, 0),
        coordinate_transformation_mode="output_half_pixel",
        **attributes,
    )


def _get_example_size(size: Any) -> int:
    """Unlike int(), this leaves a dynamic size dynamic."""
    return size.node.hint if isinstance(size, torch.SymInt) else int(size)


def _forward(pooler: Any, x: Mapping[str, Tensor], boxes: Sequence[Tensor], image_shapes: Sequence[Any]) -> Tensor:
    rois = [torch.nn.functional.pad(image_boxes, (1, 0), value=index) for index, image_boxes in enumerate(boxes)]
    return pool_multi_scale(pooler, x, torch.cat(rois), max(_get_example_size(shape[0]) for shape in image_shapes))


@contextmanager
def replace_multi_scale_forward(model: torch.nn.Module) -> Iterator[None]:
    """Make each MultiScaleRoIAlign in `model` export as one node. Its own forward has data-dependent shapes."""
    poolers_module = sys.modules.get("torchvision.ops.poolers")  # torchvision need not be installed
    original_forward = poolers_module and poolers_module.MultiScaleRoIAlign.forward
    poolers = [module for module in model.modules() if getattr(module.forward, "__func__", 0) is original_forward]
    for pooler in poolers:
        pooler.forward = partial(_forward, pooler)
    try:
        yield
    finally:
        for pooler in poolers:
            del pooler.forward
