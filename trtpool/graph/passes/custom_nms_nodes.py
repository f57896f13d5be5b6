"""The NMS plugin nodes of TensorRT and mmdeploy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from trtpool.errors import require
from trtpool.graph.passes.custom_nodes import CustomNode, NodeContext, register_custom_node
from trtpool.graph.rewriting import Replacement
from trtpool.ops.nms import BatchedNMS
from trtpool.tensors import get_next_float32


def _find_padding(builder: Replacement, box_indices: str) -> str:
    return builder.add("Less", box_indices, builder.constant(0, np.int32))


@register_custom_node("*::EfficientNMS_TRT")
@dataclass(frozen=True, kw_only=True)
class EfficientNms(CustomNode):
    """The inputs are boxes, scores and optional anchors. Both of its thresholds are inclusive."""

    score_threshold: float
    iou_threshold: float
    max_output_boxes: int
    background_class: int = -1
    score_activation: bool = False
    class_agnostic: bool = False
    box_coding: bool = False  # 1 is centre and size

    input_counts = (2, 3)

    def translate(self, context: NodeContext) -> Sequence[str]:
        require(0 < self.iou_threshold <= 1, f"iou_threshold is {self.iou_threshold}. Use a value above 0, up to 1.")
        builder, (boxes, scores, *anchors) = context.builder, context.inputs
        operator = BatchedNMS(
            max_output_boxes=self.max_output_boxes,
            iou_threshold=max(get_next_float32(self.iou_threshold, -math.inf), 0.0),
            score_threshold=self._get_score_threshold(),
            background_class=max(self.background_class, -1),
            class_agnostic=self.class_agnostic,
            box_format="center_size" if self.box_coding else "unordered_corners",
        )
        boxes = self._decode_boxes(builder, boxes, anchors[0]) if anchors else boxes
        scores = builder.add("Reshape", scores, builder.constant([0, 0, 0], np.int64))  # drops a trailing unit axis
        boxes, scores, classes, box_indices, count = builder.add_operator(context.name, operator, boxes, scores)
        if self.score_activation:
            scores = builder.add("Where", _find_padding(builder, box_indices), scores, builder.add("Sigmoid", scores))
        return builder.add("Flatten", count, axis=1), boxes, scores, classes

    def _get_score_threshold(self) -> float | None:
        """Return the strict threshold on the input scores, which are logits with `score_activation`."""
        threshold = self.score_threshold
        if self.score_activation:
            if threshold <= 0:
                return None
            threshold = math.log(threshold / (1 - threshold)) if threshold < 1 else math.inf
        return get_next_float32(threshold, -math.inf)

    def _decode_boxes(self, builder: Replacement, boxes: str, anchors: str) -> str:
        def split_pairs(value: str) -> tuple[str, str]:
            value = builder.add("Reshape", value, builder.constant([0, 0, -1, 4], np.int64))
            first, second = builder.gather(value, [0, 1], 3), builder.gather(value, [2, 3], 3)
            if self.box_coding:
                return first, second
            return builder.add("Min", first, second), builder.add("Max", first, second)

        (first, second), (anchor_first, anchor_second) = split_pairs(boxes), split_pairs(anchors)
        if self.box_coding:
            first = builder.add("Mul", first, anchor_second)
            second = builder.add("Mul", builder.add("Exp", second), anchor_second)
        else:
            second = builder.add("Add", second, anchor_second)
        return builder.add("Concat", builder.add("Add", first, anchor_first), second, axis=3)


@register_custom_node("*::TRTBatchedNMS")
@dataclass(frozen=True, kw_only=True)
class MmdeployBatchedNms(CustomNode):
    """The outputs are detections (x1, y1, x2, y2, score), labels and optional indices. Padding is 0, -1 and -1."""

    keep_topk: int
    score_threshold: float
    iou_threshold: float
    topk: int = -1
    background_label_id: int = 0
    clip_boxes: bool = True
    return_index: bool = False
    num_classes: int = 0  # implied by the scores' shape
    is_normalized: bool = False  # has no effect in the plugin

    def translate(self, context: NodeContext) -> Sequence[str]:
        require(self.keep_topk > 0, f"keep_topk is {self.keep_topk}. Use the number of output rows, at least 1.")
        builder = context.builder
        operator = BatchedNMS(
            max_output_boxes=self.keep_topk,
            iou_threshold=self.iou_threshold,
            score_threshold=self.score_threshold,
            background_class=max(self.background_label_id, -1),
            max_candidates_per_class=max(self.topk, 0),
        )
        boxes, scores, classes, box_indices, _ = builder.add_operator(context.name, operator, *context.inputs)
        if self.clip_boxes:
            boxes = builder.add("Relu", boxes)
            boxes = builder.add("Min", boxes, builder.add("Sign", boxes))  # a constant 1 would need the boxes' dtype
        scores = builder.add("Reshape", scores, builder.constant([0, 0, 1], np.int64))
        labels = builder.add("Where", _find_padding(builder, box_indices), box_indices, classes)
        outputs = [builder.add("Concat", boxes, scores, axis=2), labels]
        if not self.return_index:
            return outputs
        # With one box for each class, the index is into boxes that are ordered by class first.
        shape = builder.add("Cast", builder.add("Shape", context.inputs[0]), to=TensorProto.INT32)
        has_class_boxes = builder.add("Greater", builder.gather(shape, [2], 0), builder.constant(1, np.int32))
        class_stride = builder.add(
            "Where", has_class_boxes, builder.gather(shape, [1], 0), builder.constant(0, np.int32)
        )
        return [*outputs, builder.add("Add", builder.add("Mul", classes, class_stride), box_indices)]
