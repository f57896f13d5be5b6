"""trtpool::BatchedNMS: exact greedy non-maximum suppression, with padded outputs and a count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trtpool.errors import require
from trtpool.layers import Tensor
from trtpool.ops.base import Operand, Operator, register, require_between, require_type
from trtpool.ops.impl.nms_lowering import Candidates, select_candidates
from trtpool.tensors import DTYPES, FLOATS, Array, Shape, format_shape

MAX_OUTPUT_BOXES = 2**16
_INT32 = DTYPES["INT32"]


@register("trtpool")
@dataclass(frozen=True, kw_only=True)
class BatchedNMS(Operator):
    """The inputs are `boxes`, [N, B, 4] or [N, B, 1 or C, 4], and `scores`, [N, B, C].

    The outputs are the selected boxes, scores, class indices and box indices, by descending score, and their count.
    """

    max_output_boxes: int
    iou_threshold: float
    score_threshold: float | None = None
    min_size: float | None = None
    background_class: int = -1
    class_agnostic: bool = False
    max_candidates_per_class: int = 0
    box_format: Literal["corners", "unordered_corners", "center_size"] = "corners"

    input_counts = (2,)
    output_dtypes = (0, 1, _INT32, _INT32, _INT32)

    def __post_init__(self) -> None:
        require_between("max_output_boxes", self.max_output_boxes, 1, MAX_OUTPUT_BOXES)
        require_between("max_candidates_per_class", self.max_candidates_per_class, 0, 2**31 - 1)
        require_between("background_class", self.background_class, -1, 2**31 - 1)
        require(0 <= self.iou_threshold <= 1, f"iou_threshold is {self.iou_threshold}. Use 0 to 1.")
        for name, value in ("score_threshold", self.score_threshold), ("min_size", self.min_size):
            require(value is None or not np.isnan(value), f"{name} is NaN. Set it to a number, or omit it.")

    @classmethod
    def get_data_inputs(cls, input_count: int) -> Sequence[int]:
        return ()

    @classmethod
    def get_coordinate_inputs(cls, input_count: int) -> Sequence[int]:
        return 0, 1  # float16 scores would have many ties

    def output_shape(self, *shapes: Any) -> Sequence[Any]:
        return shapes[1][0], self.max_output_boxes, 4

    def get_output_shapes(self, *shapes: Any) -> Sequence[Sequence[Any]]:
        shape = self.output_shape(*shapes)
        return shape, shape[:2], shape[:2], shape[:2], shape[:1]

    def validate(self, *operands: Operand) -> None:
        boxes, scores = operands
        require_type("boxes", boxes, FLOATS)
        require_type("scores", scores, FLOATS)
        for box_shape, score_shape in zip(boxes.bounds, scores.bounds, strict=True):
            require(
                _are_compatible(box_shape, score_shape),
                f"boxes is {format_shape(box_shape)} and scores is {format_shape(score_shape)}. Pass scores as "
                "[batch, boxes, classes] with at least one class, and boxes as [batch, boxes, 4] or "
                "[batch, boxes, classes, 4].",
            )
            require(
                score_shape[1] * score_shape[2] < 2**30,
                f"scores is {format_shape(score_shape)}. Use fewer than 2^30 scores for each image.",
            )

    def sample_input(self, index: int, shapes: Sequence[Shape], random: np.random.Generator) -> Array | None:
        if index == 1:
            return random.random(shapes[1])
        starts, sizes = random.uniform(0, 100, (2, *shapes[0][:-1], 2))
        return np.concatenate([starts, sizes if self.box_format == "center_size" else starts + sizes], -1)

    def reference(self, *arrays: Array) -> Array:
        return self.compute_outputs(arrays, 1)[0]

    def compute_outputs(self, arrays: Sequence[Array], output_count: int) -> Sequence[Array]:
        boxes, scores = (array.astype(np.float32) for array in arrays)
        boxes = np.broadcast_to(boxes if boxes.ndim == 4 else boxes[:, :, None], (*scores.shape, 4))
        if self.box_format == "center_size":
            centres, half_sizes = boxes[..., :2], boxes[..., 2:] * np.float32(0.5)
            boxes = np.concatenate([centres - half_sizes, centres + half_sizes], -1)
        outputs = [
            np.zeros(shape, arrays[dtype].dtype if isinstance(dtype, int) else dtype)
            for shape, dtype in zip(self.get_output_shapes(boxes.shape, scores.shape), self.output_dtypes, strict=True)
        ]
        outputs[3].fill(-1)
        for image, (image_boxes, image_scores) in enumerate(zip(boxes, scores, strict=True)):
            with np.errstate(all="ignore"):
                indices = box_indices, class_indices = self._compute_selection(image_boxes, image_scores)
            outputs[4][image] = count = len(box_indices)
            columns = image_boxes[indices], image_scores[indices], class_indices, box_indices
            for output, values in zip(outputs, columns, strict=False):
                output[image, :count] = values
        return outputs[:output_count]

    def _compute_selection(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Return the box indices and class indices that one image selects."""
        starts, ends = boxes[..., :2], boxes[..., 2:]
        if self.box_format != "corners":
            starts, ends = np.minimum(starts, ends), np.maximum(starts, ends)
        is_candidate = scores > np.float32(-np.inf if self.score_threshold is None else self.score_threshold)
        is_candidate &= np.arange(scores.shape[1]) != self.background_class
        if self.min_size is not None:
            is_candidate &= (ends - starts >= np.float32(self.min_size)).all(-1)
        keys = np.where(is_candidate, -scores, np.inf)
        if self.max_candidates_per_class:
            is_candidate &= np.argsort(np.argsort(keys, 0, stable=True), 0) < self.max_candidates_per_class
        order = np.flatnonzero(is_candidate)[np.argsort(keys[is_candidate], stable=True)]
        starts, ends, classes = starts.reshape(-1, 2)[order], ends.reshape(-1, 2)[order], order % scores.shape[1]
        areas, is_remaining = (ends - starts).prod(1), np.ones(len(order), bool)
        selected: list[int] = []
        while is_remaining.any() and len(selected) < self.max_output_boxes:
            best = is_remaining.argmax()
            selected.append(order[best])
            overlaps = (np.minimum(ends, ends[best]) - np.maximum(starts, starts[best])).clip(min=0).prod(1)
            is_suppressed = overlaps / (areas[best] + areas - overlaps) > np.float32(self.iou_threshold)
            is_remaining &= ~(is_suppressed & (self.class_agnostic | (classes == classes[best])))
            is_remaining[best] = False
        return np.divmod(np.array(selected, np.int64), scores.shape[1])

    def lower(self, tensors: Sequence[Tensor], operands: Sequence[Operand]) -> Tensor:
        return self.lower_outputs(tensors, operands, 1)[0]

    def lower_outputs(
        self, tensors: Sequence[Tensor], operands: Sequence[Operand], output_count: int
    ) -> Sequence[Tensor]:
        require(
            not tensors[0].layers.is_in_conditional(tensors),
            "it is inside an If, where TensorRT cannot build its loops. Move it before the If: it accepts zero boxes.",
        )
        boxes, scores = (tensor.astype(np.float32) for tensor in tensors)
        layers, boxes = boxes.layers, boxes if boxes.rank == 4 else boxes.unsqueeze(2)
        starts, ends = boxes.take([0, 1], 3), boxes.take([2, 3], 3)
        if self.box_format == "center_size":
            starts, ends = starts - ends * 0.5, starts + ends * 0.5
            boxes = layers.concatenate([starts, ends], 3)
        if self.box_format != "corners":
            starts, ends = starts.minimum(ends), starts.maximum(ends)

        is_candidate = scores > (-np.inf if self.score_threshold is None else self.score_threshold)
        if self.background_class >= 0:
            is_candidate = is_candidate & ~layers.iota(scores.size(2)).equals(self.background_class)
        if self.min_size is not None:
            sizes = ends - starts
            is_candidate = is_candidate & ~((sizes < self.min_size) | sizes.unary("ISNAN")).any([3], keep_dims=False)
        ordered_boxes = boxes if self.box_format == "corners" else layers.concatenate([starts, ends], 3)
        candidates = Candidates(ordered_boxes, layers.where(is_candidate, scores, -np.inf))
        indices, count = select_candidates(
            candidates, self.max_output_boxes, self.iou_threshold, self.class_agnostic, self.max_candidates_per_class
        )

        is_selected = indices > -1
        indices = indices.maximum(0)
        box_indices, class_indices = candidates.split_indices(indices)
        selected_scores = candidates.flat_scores.take_along_axis(indices, 1)
        return [
            layers.where(is_selected.unsqueeze(2), candidates.gather_boxes(indices, boxes), 0).astype(tensors[0].dtype),
            layers.where(is_selected, selected_scores, 0).astype(tensors[1].dtype),
            class_indices,
            layers.where(is_selected, box_indices, -1),
            count.squeeze(1),
        ][:output_count]


def _are_compatible(box_shape: Shape, score_shape: Shape) -> bool:
    if len(score_shape) != 3 or len(box_shape) not in (3, 4) or score_shape[2] == 0:
        return False
    has_class_axis = len(box_shape) == 4 and box_shape[2] != 1
    pairs = [*zip(box_shape[: 2 + has_class_axis], score_shape, strict=False), (box_shape[-1], 4)]
    return all(actual == expected or -1 in (actual, expected) for actual, expected in pairs)
