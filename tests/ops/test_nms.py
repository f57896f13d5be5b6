"""BatchedNMS and the NMS plugin nodes, against a scalar greedy NMS and against ONNX Runtime's."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

import trtpool
from support import assert_close, convert_for, noise, one_node, onnxruntime_outputs
from trtpool.checking.reference import Reference
from trtpool.graph.model import load_model
from trtpool.ops.impl import nms_lowering

F = np.float32
BOOLS, SEEDS = st.integers(0, 1), st.integers(0, 10**6)
OUTPUTS = ("boxes_out", "scores_out", "classes", "box_indices", "count")


@pytest.fixture(autouse=True, scope="module")
def use_small_chunks():
    """So that small inputs take several iterations of the outer loop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nms_lowering, "_MAX_CHUNK_SIZE", 16)
        yield


def make_inputs(seed, box_shape, class_count):
    """Integer corners and rounded scores, so that IoUs and scores meet the thresholds exactly, and tie."""
    random = np.random.default_rng(seed)
    starts = random.integers(0, 5, (*box_shape, 2))
    boxes = np.concatenate([starts, starts + random.integers(-1, 6, starts.shape)], -1)
    return {"boxes": boxes.astype(F), "scores": (random.integers(0, 64, (*box_shape[:2], class_count)) / 64).astype(F)}


def compute_iou(a, b):
    overlap = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return overlap and overlap / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap)


def select_greedily(boxes, scores, is_candidate, is_suppressed, class_agnostic=False, class_limit=math.inf):
    """Return (box, score, class index, box index) of one image's selection, best first."""
    boxes = np.broadcast_to(boxes.reshape(len(scores), -1, 4), (*scores.shape, 4))
    selected, visit_counts = [], Counter()
    for box_index, class_index in sorted(np.ndindex(scores.shape), key=lambda index: -scores[index]):
        box, score = boxes[box_index, class_index].tolist(), scores[box_index, class_index]
        if is_candidate(box, score, class_index):
            visit_counts[class_index] += 1
            other_boxes = (row[0] for row in selected if class_agnostic or row[2] == class_index)
            if visit_counts[class_index] <= class_limit and not any(is_suppressed(box, other) for other in other_boxes):
                selected.append((box, score, class_index, box_index))
    return selected


def pad_selections(selections, size, padding):
    """Return one [N, size, ...] array for each field."""
    rows = [(selection + [padding] * size)[:size] for selection in selections]
    return [np.array([[row[field] for row in image_rows] for image_rows in rows]) for field in range(len(padding))]


def create_model(op_type, feeds, outputs, float_outputs, **attributes):
    model = one_node(op_type, feeds, outputs=outputs, opset=11, **attributes)
    for index, output in enumerate(model.graph.output):
        if index not in float_outputs:
            output.type.tensor_type.elem_type = TensorProto.INT32
    return model


def assert_outputs_equal(run, model, feeds, expected):
    for outputs in run(convert_for(model, feeds), feeds, build=False)[0], Reference(load_model(model))(feeds):
        for actual, array in zip(outputs.values(), expected, strict=True):
            assert_close(actual, np.asarray(array, F if actual.dtype.kind == "f" else np.int32))


@settings(max_examples=40)
@given(
    SEEDS,
    st.sampled_from([(2, 5), (2, 30), (1, 30, 1), (2, 20, 3)]),
    st.fixed_dictionaries(
        {
            "max_output_boxes": st.sampled_from([1, 7, 70]),
            "iou_threshold": st.sampled_from([0.0, 0.25, 0.5, 1.0]),
            "background_class": st.integers(-1, 3),
            "class_agnostic": BOOLS,
            "max_candidates_per_class": st.sampled_from([0, 0, 3, 19]),
        },
        optional={"score_threshold": st.sampled_from([0.0, 0.5, 2.0]), "min_size": st.sampled_from([0.0, 2.0])},
    ),
)
def test_batched_nms_is_greedy(run, seed, box_shape, attributes):
    feeds, size = make_inputs(seed, box_shape, 3), attributes["max_output_boxes"]

    def is_candidate(box, score, class_index):
        is_large = min(box[2] - box[0], box[3] - box[1]) >= attributes.get("min_size", -9)
        return (
            is_large and score > attributes.get("score_threshold", -9) and class_index != attributes["background_class"]
        )

    def is_suppressed(box, other):
        return compute_iou(box, other) > attributes["iou_threshold"]

    options = attributes["class_agnostic"], attributes["max_candidates_per_class"] or math.inf
    selections = [
        select_greedily(*image, is_candidate, is_suppressed, *options) for image in zip(*feeds.values(), strict=True)
    ]
    expected = [*pad_selections(selections, size, ([0] * 4, 0, 0, -1)), [min(len(rows), size) for rows in selections]]
    model = create_model("BatchedNMS", feeds, OUTPUTS, (0, 1), domain="trtpool", **attributes)
    assert_outputs_equal(run, model, feeds, expected)


def test_no_candidate_is_dropped(run, monkeypatch):
    """The only box that the best does not suppress is behind more candidates than any TopK can return."""
    monkeypatch.setattr(nms_lowering, "_MAX_CHUNK_SIZE", 2048)
    feeds = {
        "boxes": np.tile(F([0, 0, 9, 9]), (1, 6000, 1)),
        "scores": np.linspace(1, 0.1, 6000, dtype=F)[None, :, None],
    }
    feeds["boxes"][0, -1] += 50
    model = create_model("BatchedNMS", feeds, OUTPUTS, (0, 1), domain="trtpool", max_output_boxes=3, iou_threshold=0.5)
    assert run(convert_for(model, feeds), feeds)[0]["box_indices"].tolist() == [[0, 5999, -1]]


def test_a_chain_of_overlaps_keeps_every_second_box(run):
    boxes = F([[index, 0, index + 4, 1] for index in range(41)])[None]
    feeds = {"boxes": boxes, "scores": np.linspace(1, 0.1, 41, dtype=F)[None, :, None]}
    model = create_model("BatchedNMS", feeds, OUTPUTS, (0, 1), domain="trtpool", max_output_boxes=21, iou_threshold=0.5)
    assert run(convert_for(model, feeds), feeds)[0]["box_indices"].tolist() == [list(range(0, 41, 2))]


@pytest.mark.parametrize("dtype", [F, np.float16])
def test_dynamic_shapes_match_onnxruntime(run, dtype):
    feeds = []
    for shape in (1, 0), (3, 1), (2, 90):
        boxes = np.abs(make_inputs(0, shape, 2)["boxes"])
        boxes[..., 2:] += 5
        scores = np.random.default_rng(0).permutation(math.prod(shape) * 2).reshape(*shape, 2) / 512
        feeds.append({"boxes": boxes.astype(dtype), "scores": scores.astype(dtype)})
    attributes = {"max_output_boxes": 99, "iou_threshold": 0.45, "max_candidates_per_class": 90}
    model = create_model("BatchedNMS", feeds[0], OUTPUTS, (0, 1), domain="trtpool", dynamic=True, **attributes)
    for arrays, outputs in zip(feeds, run(convert_for(model, *feeds), *feeds), strict=True):
        inputs = {
            "b": arrays["boxes"].astype(F),
            "s": arrays["scores"].astype(F).mT,
            "k": np.int64([99]),
            "t": F([0.45]),
        }
        peer = one_node("NonMaxSuppression", inputs, outputs=["indices"])
        actual = [
            [image, outputs["classes"][image, row], outputs["box_indices"][image, row]]
            for image, count in enumerate(outputs["count"])
            for row in range(count)
        ]
        assert sorted(actual) == sorted(onnxruntime_outputs(peer, inputs)["indices"].tolist())
        assert outputs["boxes_out"].dtype == outputs["scores_out"].dtype == dtype


def sort_corners(boxes):
    return np.sort(np.reshape(boxes, (-1, 2, 2)), 1).reshape(np.shape(boxes))


@settings(max_examples=30)
@given(SEEDS, st.sampled_from([(2, 25), (2, 9, 3)]), BOOLS, BOOLS, BOOLS, BOOLS, st.integers(-1, 1))
def test_efficient_nms(run, seed, box_shape, box_coding, score_activation, class_agnostic, has_anchors, background):
    feeds = make_inputs(seed, box_shape, 3)
    boxes = feeds["boxes"].reshape(*box_shape[:2], -1, 4)
    if score_activation:
        feeds["scores"] = feeds["scores"] * 8 - 4
    if has_anchors:
        feeds["anchors"] = np.abs(make_inputs(seed + 1, (1, box_shape[1]), 1)["boxes"])
        anchors = feeds["anchors"][:, :, None]
        if box_coding:
            feeds["boxes"] = noise(*box_shape, 4, seed=seed) / 4
            deltas = feeds["boxes"].reshape(boxes.shape)
            centres, sizes = (
                deltas[..., :2] * anchors[..., 2:] + anchors[..., :2],
                np.exp(deltas[..., 2:]) * anchors[..., 2:],
            )
            boxes = np.concatenate([centres, sizes], -1)
        else:
            boxes = sort_corners(boxes) + sort_corners(anchors)
    if box_coding:
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    scores = 1 / (1 + np.exp(-feeds["scores"].astype(np.float64))) if score_activation else feeds["scores"]
    selections = [
        select_greedily(
            *image,
            lambda box, score, class_index: score >= 0.5 and class_index != background,
            lambda box, other: compute_iou(sort_corners(box), sort_corners(other)) >= 0.25,
            class_agnostic,
        )
        for image in zip(boxes, scores, strict=True)
    ]
    expected = [[[min(len(rows), 20)] for rows in selections], *pad_selections(selections, 20, ([0] * 4, 0, 0))]
    model = create_model(
        "EfficientNMS_TRT", feeds, ("count", *OUTPUTS[:3]), (1, 2), domain="TRT", score_threshold=0.5,
        iou_threshold=0.25, max_output_boxes=20, background_class=[background], score_activation=score_activation,
        class_agnostic=class_agnostic, box_coding=box_coding, plugin_version="1",
    )  # fmt: skip
    assert_outputs_equal(run, model, feeds, expected)


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([1, 3]), st.sampled_from([-1, 4, 5000]), st.integers(-1, 1), BOOLS, BOOLS)
def test_mmdeploy_batched_nms(run, seed, boxes_per_row, topk, background, clip_boxes, return_index):
    feeds = make_inputs(seed, (2, 15, boxes_per_row), 3)
    selections = [
        select_greedily(
            *image,
            lambda box, score, class_index: score > 0.25 and class_index != background,
            lambda box, other: compute_iou(box, other) > 0.25,
            class_limit=topk if topk > 0 else math.inf,
        )
        for image in zip(*feeds.values(), strict=True)
    ]
    boxes, scores, labels, indices = pad_selections(selections, 30, ([0] * 4, 0, -1, -1))
    detections = np.concatenate([boxes.clip(0, 1) if clip_boxes else boxes, scores[..., None]], 2)
    expected = [detections, labels, indices + labels.clip(0) * 15 * (boxes_per_row > 1)][: 2 + return_index]
    model = create_model(
        "TRTBatchedNMS", feeds, ("dets", "labels", "index")[: len(expected)], (0,), domain="mmdeploy", num_classes=3,
        background_label_id=background, iou_threshold=0.25, score_threshold=0.25, topk=topk, keep_topk=30,
        is_normalized=0, clip_boxes=clip_boxes, return_index=return_index,
    )  # fmt: skip
    assert_outputs_equal(run, model, feeds, expected)


def test_mmdeploy_batched_nms_clips_float16_boxes(run):
    feeds = {"boxes": np.float16([[[[-0.5, 0.25, 0.75, 3]]]]), "scores": np.float16([[[0, 1]]])}
    attributes = {"keep_topk": 1, "score_threshold": 0.5, "iou_threshold": 0.5}
    model = create_model("TRTBatchedNMS", feeds, ("dets", "labels"), (0,), domain="mmdeploy", **attributes)
    assert_close(run(convert_for(model, feeds), feeds)[0]["dets"], np.float16([[[0, 0.25, 0.75, 1, 1]]]))


def test_labels_that_the_file_declares_as_int64(run):
    feeds = make_inputs(0, (2, 15, 1), 3)
    attributes = {"keep_topk": 4, "score_threshold": 0.5, "iou_threshold": 0.5}
    model = create_model("TRTBatchedNMS", feeds, ("dets", "labels"), (0,), domain="mmdeploy", **attributes)
    expected = Reference(load_model(model))(feeds)["labels"].astype(np.int64)
    model.graph.output[1].type.tensor_type.elem_type = TensorProto.INT64
    assert_close(run(convert_for(model, feeds), feeds)[0]["labels"], expected)


@pytest.mark.parametrize(
    ("box_shape", "attributes", "message"),
    [
        ((2, 9), {"iou_threshold": 45.0}, "iou_threshold is 45"),
        ((2, 9), {"max_output_boxes": 0}, "max_output_boxes is 0"),
        ((2, 9, 2), {}, r"boxes is 2x9x2x4 and scores is 2x9x3"),
    ],
)
def test_invalid_node_raises(box_shape, attributes, message):
    attributes = {"iou_threshold": 0.5, "max_output_boxes": 5} | attributes
    with pytest.raises(trtpool.TrtpoolError, match=f"^node 'pool'.*{message}"):
        trtpool.convert(one_node("BatchedNMS", make_inputs(0, box_shape, 3), domain="trtpool", **attributes))
