"""torchvision's MultiScaleRoIAlign, as PyTorch's two exporters write it.

For each level, NonZero finds its ROIs, RoiAlign pools them, and a scatter puts them into a tensor of zeros. The graph's
own level index becomes the operator's level key, so any rule for the level is kept as it is.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from trtpool.graph.facts import Facts
from trtpool.graph.folding import RESHAPING_OPS
from trtpool.graph.fusion.matching import expect
from trtpool.graph.rewriting import Replacement, attributes
from trtpool.ops.impl.roi.multi_level import MAX_LEVEL_COUNT
from trtpool.ops.multi_level_roi_align import MultiLevelRoiAlign
from trtpool.ops.roi_align import RoiAlign

_SCATTER_OPS = ("ScatterElements", "ScatterND")


@dataclass(frozen=True)
class _Level:
    node: onnx.NodeProto
    operator: RoiAlign
    rois: str
    level_indices: str  # of all ROIs
    index: float | None


def fuse_multi_level_roi_align(last_scatter: onnx.NodeProto, facts: Facts, builder: Replacement) -> None:
    scatters = [last_scatter]
    while len(scatters) <= MAX_LEVEL_COUNT and (scatter := facts.producer(scatters[0].input[0], *_SCATTER_OPS)):
        scatters.insert(0, scatter)
    levels = [_match_level(scatter, facts) for scatter in scatters]
    first, pooled = levels[0], levels[0].operator
    expect(len(levels) <= MAX_LEVEL_COUNT and pooled.mode == "avg")
    for index, level in enumerate(levels):
        expect((level.index, level.rois, level.level_indices) == (index, first.rois, first.level_indices))
        expect(replace(level.operator, spatial_scale=pooled.spatial_scale) == pooled)

    zeros = scatters[0].input[0]
    expect(_is_zeros(zeros, facts))
    roi_shape, x_shape = (facts.shape(name) or (-1, -1) for name in (first.rois, first.node.input[0]))
    expected_shape = roi_shape[0], x_shape[1], *pooled.pooled
    expect(
        all(a == b or min(a, b) < 0 for a, b in zip(facts.shape(zeros) or expected_shape, expected_shape, strict=True))
    )

    operator = MultiLevelRoiAlign(
        output_height=pooled.output_height,
        output_width=pooled.output_width,
        spatial_scales=tuple(level.operator.spatial_scale for level in levels),
        level_thresholds=tuple(map(float, range(len(levels) + 1))),
        sampling_ratio=pooled.sampling_ratio,
        coordinate_transformation_mode=pooled.coordinate_transformation_mode,
    )
    columns = builder.gather(first.rois, range(5), 1), builder.add("Flatten", first.level_indices, axis=1)
    rois = builder.add("Concat", *(builder.add("Cast", column, to=TensorProto.FLOAT) for column in columns), axis=1)
    builder.add_operator(first.node.name, operator, *(level.node.input[0] for level in levels), rois)


def _match_level(scatter: onnx.NodeProto, facts: Facts) -> _Level:
    _, indices, updates = scatter.input
    expect(attributes(scatter).get("axis", 0) == 0 and attributes(scatter).get("reduction", b"none") == b"none")
    cast = facts.producer(updates, "Cast")
    node = expect(facts.producer(cast.input[0] if cast else updates, "RoiAlign"))
    expect(
        not cast or facts.dtype(node.input[0]) in (None, onnx.helper.tensor_dtype_to_np_dtype(attributes(cast)["to"]))
    )
    operator = facts.operator(node)
    expect(isinstance(operator, RoiAlign))
    assert isinstance(operator, RoiAlign)

    batch_column = _skip_reshapes(expect(facts.producer(node.input[2], "Cast")).input[0], facts)
    selected_rois = _match_columns(node.input[1], [1, 2, 3, 4], facts)
    expect(_match_columns(batch_column, [0], facts) == selected_rois)
    gather = expect(facts.producer(selected_rois, "Gather", "GatherND"))
    expect(not any(attributes(gather).values()))  # axis and batch_dims are 0

    if scatter.op_type == "ScatterElements":
        reshape = expect(facts.producer(expect(facts.producer(indices, "Expand")).input[0], "Reshape"))
        expect(facts.setting(reshape, "shape", 1) == [-1, 1, 1, 1])
        indices = reshape.input[0]
    level = _match_level_test(indices, facts)
    expect(_match_level_test(gather.input[1], facts) == level)
    return _Level(node, operator, gather.input[0], *level)


def _skip_reshapes(name: str, facts: Facts) -> str:
    while node := facts.producer(name, *RESHAPING_OPS):
        name = node.input[0]
    return name


def _match_columns(name: str, columns: list[int], facts: Facts) -> str:
    """Return `data` of `data[:, columns]`."""
    node = expect(facts.producer(name, "Gather", "Slice"))
    if node.op_type == "Gather":
        expect(attributes(node).get("axis") == 1 and np.ravel(facts.setting(node, "", 1)).tolist() == columns)
    else:
        bounds = [facts.setting(node, "", index, [1] * (index == 4)) for index in range(1, 5)]
        expect(bounds == [columns[:1], [columns[-1] + 1], [1], [1]])
    return node.input[0]


def _match_level_test(indices: str, facts: Facts) -> tuple[str, float | None]:
    """Return `levels` and `index` of `torch.where(levels == index)[0]`."""
    column = _skip_reshapes(indices, facts)
    if split := facts.producer(column, "Split"):
        expect(len(split.output) == 1)
        column = split.input[0]
    elif facts.producer(column, "Gather", "Slice"):
        column = _match_columns(column, [0], facts)
    transpose = expect(facts.producer(column, "Transpose"))
    expect(attributes(transpose).get("perm", [1, 0]) == [1, 0])
    equal = expect(facts.producer(expect(facts.producer(transpose.input[0], "NonZero")).input[0], "Equal"))
    dtype, shape = facts.dtype(equal.input[1]), facts.shape(equal.input[0])
    expect(dtype is not None and dtype.kind == "i" and (shape is None or len(shape) == 1))
    return equal.input[0], facts.number(equal.input[1])


def _is_zeros(name: str, facts: Facts) -> bool:
    if fill := facts.producer(name, "ConstantOfShape"):
        return not any(numpy_helper.to_array(value).any() for value in attributes(fill).values())
    expand = facts.producer(name, "Expand")
    return facts.number(expand.input[0] if expand else name) == 0
