"""Operators whose layers contain loops, in the branch of an If. TensorRT builds only some loops there."""

import numpy as np
import pytest

import trtpool
from support import assert_close, noise, text_model
from trtpool.checking.reference import Reference
from trtpool.graph.model import load_model
from trtpool.ops.impl.roi import chunking

NMS = "trtpool.BatchedNMS<max_output_boxes=9, iou_threshold=0.5>"


def create_model(inputs, output_type, then_node, else_node):
    return text_model(
        f"({inputs}, bool condition) => ({output_type} y)",
        f"""y = If<then_branch = t() => ({output_type} a) {{ {then_node} }},
                   else_branch = e() => ({output_type} b) {{ {else_node} }}>(condition)""",
    )


def assert_both_branches_match(run, model, arrays):
    feeds = [arrays | {"condition": np.array(condition)} for condition in (True, False)]
    for inputs, outputs in zip(feeds, run(trtpool.convert(model, plugins="off"), *feeds), strict=True):
        assert_close(outputs["y"], Reference(load_model(model))(inputs)["y"])


def test_adaptive_roi_align_with_more_rois_than_a_chunk(run, monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK_VOLUME", 16)
    align = "trtpool.MultiLevelRoiAlign<output_height=2, output_width=2, spatial_scales=[1.0], sampling_ratio=0>"
    model = create_model(
        "float[1,2,9,9] x, float[5,5] rois",
        "float[5,2,2,2]",
        f"a = {align}(x, rois)",
        f"n = Neg(x) b = {align}(n, rois)",
    )
    rois = np.float32([[0, 0, 1, size, 8] for size in range(1, 10, 2)])
    assert_both_branches_match(run, model, {"x": noise(1, 2, 9, 9), "rois": rois})


@pytest.mark.parametrize(
    ("output_type", "outputs"), [("float[2,9]", "{}, {}_indices"), ("int64[2,9]", "{}_values, {}")]
)
def test_cumulative_pool(run, output_type, outputs):
    nodes = (f"{outputs.format(y, y)} = trtpool.CumulativePool<axis={axis}>(x)" for axis, y in enumerate("ab"))
    model = create_model("float[2,9] x", output_type, *nodes)
    assert_both_branches_match(run, model, {"x": noise(2, 9)})


def test_nms_in_a_branch_raises():
    inputs = "float[1,9,4] boxes, float[1,9,2] scores"
    model = create_model(inputs, "float[1,9,4]", f"a = {NMS}(boxes, scores)", "b = Neg(boxes)")
    with pytest.raises(trtpool.TrtpoolError, match=r"\(BatchedNMS\): it is inside an If.*Move it before"):
        trtpool.convert(model)


def test_nms_after_a_branch(run):
    model = text_model(
        "(float[1,9,4] boxes, float[1,9,2] scores, bool condition) => (float[1,9,4] y)",
        f"""chosen = If<then_branch = t() => (float[1,9,2] a) {{ a = Abs(scores) }},
                        else_branch = e() => (float[1,9,2] b) {{ b = Neg(scores) }}>(condition)
            y = {NMS}(boxes, chosen)""",
    )
    assert_both_branches_match(run, model, {"boxes": np.sort(noise(1, 9, 4)), "scores": noise(1, 9, 2)})
