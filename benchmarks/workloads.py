"""The kernels' benchmark table, and its inputs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trtpool.ops.adaptive_pool import AdaptiveAvgPool
from trtpool.ops.base import Operand, Operator
from trtpool.ops.boxes import RoiOperator
from trtpool.ops.crop_and_resize import CropAndResize
from trtpool.ops.gem import GeM
from trtpool.ops.max_roi_pool import MaxRoiPool
from trtpool.ops.multi_level_roi_align import MultiLevelRoiAlign
from trtpool.ops.prroi_pool import PrRoIPool
from trtpool.ops.psroi_pool import PSROIPool
from trtpool.ops.roi_align import PSROIAlign, RoiAlign
from trtpool.ops.rotated_roi_align import RotatedRoiAlign
from trtpool.tensors import Array, Shape, format_shape

COPY, EAGER, COMPILED, TORCHVISION = "device copy", "PyTorch", "torch.compile", "torchvision"
MULTI_SCALE = "torchvision's MultiScaleRoIAlign"
_LEAST_SIDE, _MOST_SIDE = 2, 32  # in cells. A detector gives each box to a map on which it is about this large
_PYRAMID_SIDE_RANGE = 6, 175  # in pixels of the finest level: 24 to 700 in the image
_LEARNED_P = 2.85


@dataclass(frozen=True)
class Workload:
    """`targets` are the least speed wanted, as a multiple of each peer's. That of a copy is in bytes per second."""

    title: str
    operator: Operator
    shape: Shape
    targets: Mapping[str, float] = field(default_factory=dict)
    boxes: int = 0
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.title}, {self.dtype} {format_shape(self.shape)}" + f", {self.boxes} boxes" * bool(self.boxes)

    def resized(self, shape: Shape, boxes: int) -> "Workload":
        operator = self.operator
        if isinstance(operator, PSROIPool):
            operator = replace(operator, output_dim=shape[1] // 49)
        return replace(self, operator=operator, shape=shape, boxes=boxes if self.boxes else 0)

    @property
    def channel_step(self) -> int:
        """The channels must be a multiple of it."""
        return 49 if isinstance(self.operator, PSROIPool | PSROIAlign) else 1

    @property
    def feature_map_shapes(self) -> list[Shape]:
        """`shape`, and that of each further pyramid level."""
        level_count = len(self.operator.spatial_scales) if isinstance(self.operator, MultiLevelRoiAlign) else 1
        return [(*self.shape[:2], *(-(-size >> level) for size in self.shape[2:])) for level in range(level_count)]

    def inputs(self) -> list[Array]:
        random = np.random.default_rng(0)
        shapes = self.feature_map_shapes
        return [
            *(random.random(shape, np.float32).astype(self.dtype, copy=False) for shape in shapes),
            *(generate_rois(self.operator, shapes, self.boxes) if isinstance(self.operator, RoiOperator) else ()),
        ]

    def operands(self) -> list[Operand]:
        """Like `inputs`, without making the feature maps."""
        feature_maps = [np.broadcast_to(np.zeros((), self.dtype), shape) for shape in self.feature_map_shapes]
        others = replace(self, shape=(1, 1, *self.shape[2:])).inputs()[len(feature_maps) :]
        return list(map(Operand.of, feature_maps + others))


def generate_rois(operator: RoiOperator, feature_map_shapes: Sequence[Shape], roi_count: int) -> list[Array]:
    """Return `rois` with log-uniform side lengths, as a detector produces them, and any separate batch indices."""
    random, (batch_size, _, height, width) = np.random.default_rng(0), feature_map_shapes[0]
    min_side, max_side = _PYRAMID_SIDE_RANGE if len(feature_map_shapes) > 1 else (_LEAST_SIDE, _MOST_SIDE)
    extent = np.array([width, height])
    sides = np.minimum(min_side * (max_side / min_side) ** random.random((roi_count, 2)), extent)
    starts = random.random((roi_count, 2)) * (extent - sides)
    scales = np.tile([operator.get_scale(0, length) for length in (width, height)], 2)
    if isinstance(operator, RotatedRoiAlign):
        columns = np.hstack([np.hstack([starts + sides / 2, sides]) / scales, random.uniform(-3, 3, (roi_count, 1))])
    else:
        columns = np.hstack([starts, starts + sides]) / scales
    batch_indices = np.sort(random.integers(0, batch_size, roi_count))
    if operator.has_batch_input:
        return [columns.astype(np.float32), batch_indices]
    return [np.column_stack([batch_indices, columns]).astype(np.float32)]


def _table() -> Iterator[Workload]:
    for dtype, (size, roi_count) in itertools.product(("float16", "float32"), ((7, 1000), (14, 100))):
        pyramid_align = MultiLevelRoiAlign(
            output_height=size,
            output_width=size,
            spatial_scales=(1 / 4, 1 / 8, 1 / 16, 1 / 32),
            sampling_ratio=2,
            coordinate_transformation_mode="output_half_pixel",
        )
        title, targets = f"MultiLevelRoiAlign to {size}", {TORCHVISION: 2.0, MULTI_SCALE: 2.0}
        yield Workload(title, pyramid_align, (1, 256, 200, 336), targets, roi_count, dtype)
    for shape in (256, 2048, 16, 8), (8, 2048, 64, 48), (1, 2048, 32, 24):
        for p in 3.0, _LEARNED_P:
            targets = {EAGER: 4.0, COMPILED: 1.0 if p == 3 else 2.0} | ({COPY: 0.8} if shape[0] > 1 else {})
            for dtype in "float32", "float16":
                yield Workload(f"GeM, p = {p:g}", GeM(p=p), shape, targets, dtype=dtype)
    rfcn, scale = (1, 3969, 38, 63), 1 / 16
    pool = PSROIPool(mode="torchvision", output_dim=81, group_size=7, spatial_scale=scale)
    ps_align = PSROIAlign(pooled_size=(7, 7), sampling_ratio=2, spatial_scale=scale)
    for boxes in 300, 2000:
        yield Workload("PSROIPool", pool, rfcn, {TORCHVISION: 3.0}, boxes)
        yield Workload("PSROIAlign", ps_align, rfcn, {TORCHVISION: 2.0}, boxes)
    align = RoiAlign(output_height=7, output_width=7, sampling_ratio=2, spatial_scale=1 / 4)
    yield Workload("RoiAlign", align, (1, 256, 200, 304), {TORCHVISION: 2.0}, 1000)
    yield Workload("RoiAlign, adaptive", replace(align, sampling_ratio=0), (1, 256, 200, 304), {TORCHVISION: 2.0}, 1000)
    for operator in (
        RotatedRoiAlign(output_height=7, output_width=7, sampling_ratio=2, spatial_scales=(1 / 4,)),
        CropAndResize(output_height=7, output_width=7),
        PrRoIPool(pooled_height=7, pooled_width=7, spatial_scale=1 / 4),
    ):
        yield Workload(type(operator).__name__, operator, (1, 256, 200, 304), {}, 1000)
    max_pool = MaxRoiPool(pooled_shape=(7, 7), spatial_scale=scale)
    yield Workload("MaxRoiPool", max_pool, (1, 512, 38, 63), {TORCHVISION: 2.0}, 300)
    for size in 1, 2, 3, 6:
        average = AdaptiveAvgPool(output_size=(size, size))
        yield Workload(f"adaptive average to {size}", average, (1, 2048, 65, 65), {EAGER: 2.0})


TABLE = list(_table())


def random_workloads(count: int, seed: int) -> Iterator[Workload]:
    """The table's operators at other sizes and in either type, so that no kernel is tuned to the table alone."""
    random = np.random.default_rng(seed)
    kinds = list({type(workload.operator): workload for workload in TABLE if workload.targets}.values())
    for index in range(count):
        workload = kinds[index % len(kinds)]
        images, height, width = int(2 ** random.uniform(0, 2 if workload.boxes else 6)), *random.integers(7, 80, 2)
        steps = max(2 ** random.uniform(20, 24) / (images * height * width * workload.channel_step), 1)
        shape = (
            images,
            min(int(steps), 4096 // workload.channel_step) * workload.channel_step,
            int(height),
            int(width),
        )
        targets = {peer: 1.0 for peer in workload.targets if peer != COMPILED}  # which is slow to compile
        dtype = str(random.choice(["float32", "float16"]))
        yield replace(workload.resized(shape, int(random.integers(10, 1000))), targets=targets, dtype=dtype)
