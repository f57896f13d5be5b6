"""The kernels' peers, written as their users write them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from benchmarks.speed.bench import Bench
from benchmarks.workloads import COMPILED, MULTI_SCALE
from trtpool import gpu
from trtpool.ops.adaptive_pool import AdaptiveAvgPool
from trtpool.ops.base import Operator
from trtpool.ops.boxes import SingleLevelOperator
from trtpool.ops.gem import GeM
from trtpool.ops.multi_level_roi_align import MultiLevelRoiAlign
from trtpool.ops.psroi_pool import PSROIPool
from trtpool.ops.roi_align import PSROIAlign, RoiAlign
from trtpool.tensors import Array


def time_copy(x: Array, bench: Bench) -> float:
    source, target = gpu.Buffer(bench.device, x.nbytes), gpu.Buffer(bench.device, x.nbytes)
    bench.stream.upload(x, source)
    return bench.seconds(partial(bench.stream.copy, target.address, source.address, x.nbytes))


def time_torch(peer: str, operator: Operator, arrays: Sequence[Array], bench: Bench) -> tuple[Array, float]:
    """The result and the time. A dry run uses the CPU, and traces without compiling."""
    import torch

    x, *others = arrays
    if isinstance(operator, RoiAlign):
        others = [np.column_stack([others[1], others[0]])]
    elif isinstance(operator, GeM) and operator.p % 1:
        others = [np.array([operator.p])]  # a learned exponent is a tensor
    function = None if isinstance(operator, MultiLevelRoiAlign) else _function(operator)
    if peer == COMPILED:
        torch.compiler.reset()  # it stops compiling a function after a few shapes
        function = torch.compile(function, dynamic=False, fullgraph=True, backend="eager" if bench.dry else "inductor")
    on_stream = nullcontext() if bench.dry else torch.cuda.stream(torch.cuda.ExternalStream(bench.stream.handle))
    with on_stream, torch.no_grad():
        device = "cpu" if bench.dry else "cuda"
        tensors = [torch.from_numpy(np.asarray(array, x.dtype)).to(device) for array in (x, *others)]
        if function is None:
            assert isinstance(operator, MultiLevelRoiAlign)
            return _time_pyramid(peer, operator, tensors, bench)
        return function(*tensors).cpu().numpy(), bench.seconds(partial(function, *tensors))


def _time_pyramid(peer: str, operator: MultiLevelRoiAlign, tensors: Sequence[Any], bench: Bench) -> tuple[Array, float]:
    """Time the whole module, or only its roi_align calls, on ROIs that are already split by level."""
    from torchvision import ops

    *feature_maps, rois = tensors
    features, (batch_size, _, height, width) = dict(enumerate(feature_maps)), feature_maps[0].shape
    boxes = [rois[rois[:, 0] == index, 1:] for index in range(batch_size)]
    pooler = ops.MultiScaleRoIAlign(list(features), operator.pooled, operator.sampling_ratio)
    pooler.scales, pooler.map_levels = list(operator.spatial_scales), ops.poolers.LevelMapper(2, 5)
    run_module = partial(pooler, features, boxes, [(4 * height, 4 * width)])
    levels = pooler.map_levels(boxes)
    calls = [
        partial(ops.roi_align, x, rois[levels == level], operator.pooled, scale, operator.sampling_ratio)
        for level, (x, scale) in enumerate(zip(feature_maps, operator.spatial_scales, strict=True))
    ]
    timed = run_module if peer == MULTI_SCALE else lambda: [call() for call in calls]
    return run_module().cpu().numpy(), bench.seconds(timed)


def _function(operator: Operator) -> Callable[..., Any]:
    from torch.nn.functional import adaptive_avg_pool2d

    if isinstance(operator, GeM):
        eps, fixed = operator.eps, operator.p
        return lambda x, p=fixed: adaptive_avg_pool2d(x.clamp(min=eps).pow(p), 1).pow(1 / p)
    if isinstance(operator, AdaptiveAvgPool):
        return partial(adaptive_avg_pool2d, output_size=operator.output_size)
    from torchvision import ops

    assert isinstance(operator, SingleLevelOperator)
    settings = {"output_size": operator.pooled, "spatial_scale": operator.spatial_scale}
    if isinstance(operator, RoiAlign):
        return partial(ops.roi_align, **settings, sampling_ratio=operator.sampling_ratio, aligned=True)
    if isinstance(operator, PSROIAlign):
        return partial(ops.ps_roi_align, **settings, sampling_ratio=operator.sampling_ratio)
    return partial(ops.ps_roi_pool if isinstance(operator, PSROIPool) else ops.roi_pool, **settings)
