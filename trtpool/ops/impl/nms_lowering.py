"""Exact greedy NMS in native layers, with no data-dependent shape.

An outer loop takes the best remaining candidates, one chunk at a time, until the output is full or none is left. So
every candidate counts, but only those that can reach the output cost anything. An inner loop resolves the chunk.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trtpool.layers import Size, Tensor
from trtpool.ops.rounding import divided, settled
from trtpool.tensors import FLOAT_TINY

_MIN_CHUNK_SIZE = 512
_MAX_CHUNK_SIZE = 2048  # TopK takes up to 3,840
_MAX_PAIR_COUNT = 2**23  # of boxes of one image whose IoU is computed at a time


class Candidates:
    """Every pair of a box and a class. Its flat index is `box_index * class_count + class_index`."""

    def __init__(self, boxes: Tensor, scores: Tensor) -> None:
        """`boxes` is [N, B, 1 or C, 4], with ordered corners. `scores` is [N, B, C], and -inf for a rejected pair."""
        self.boxes, self._scores = boxes, scores
        self.batch_size, self.box_count, self.class_count = scores.sizes
        self.count = self.box_count * self.class_count

    @cached_property
    def flat_scores(self) -> Tensor:
        """[N, B * C + 1]. The last is a sentinel, so that index 0 exists even if B is 0."""
        scores = self._scores.reshape(self.batch_size, self.count)
        return scores.slice({1: (0, self.count + 1, 1)}, fill=-math.inf)

    def split_indices(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the box indices and the class indices."""
        box_indices = indices // self.class_count
        return box_indices, indices - box_indices * self.class_count

    def gather_boxes(self, indices: Tensor, boxes: Tensor) -> Tensor:
        """Return [N, M, 4] for flat `indices`, [N, M]. An index that is out of range gives an arbitrary box."""
        layers, boxes_per_row = boxes.layers, boxes.size(2)
        row_count = self.batch_size * self.box_count * boxes_per_row
        table = boxes.reshape(row_count, 4).slice({0: (0, row_count + 1, 1)}, fill=0)
        box_indices, class_indices = self.split_indices(indices)
        first_rows = layers.iota(self.batch_size).unsqueeze(1) * self.box_count
        rows = (box_indices + first_rows) * boxes_per_row + class_indices.minimum(boxes_per_row - 1)
        return table.take(rows.clip(0, row_count), 0)


def select_candidates(
    candidates: Candidates, output_size: int, iou_threshold: float, class_agnostic: bool, class_limit: int
) -> tuple[Tensor, Tensor]:
    """Return the selected flat indices, [N, output_size] and padded with -1, and their count, [N, 1].

    If `class_limit` is not 0, only that many of each class's best candidates take part.
    """
    layers, batch_size = candidates.boxes.layers, candidates.batch_size
    chunk_size = _get_chunk_size(output_size, candidates.count)
    if isinstance(candidates.box_count, int) and candidates.box_count <= class_limit:
        class_limit = 0
    chunk_positions = layers.iota(chunk_size).astype(np.int32)
    # Rows are the boxes that can suppress: those selected so far, and then the chunk. Columns are the chunk.
    precedes = (layers.iota(output_size + chunk_size) - output_size).unsqueeze(1) < chunk_positions

    def fill_rows(width: Size, value: float, dtype: type) -> Tensor:
        return layers.constant([[value]], dtype).slice({0: (0, batch_size, 0), 1: (0, width, 0)})

    def process_chunk(scores: Tensor, selected: Tensor, count: Tensor, _: Tensor, *visited: Tensor) -> Sequence[Tensor]:
        chunk_scores, indices = scores.top_k(chunk_size, 1)
        is_candidate = chunk_scores > -math.inf
        has_more = is_candidate.take([chunk_size - 1], 1)
        earlier = selected.slice({1: (0, output_size, 1)})
        row_indices = layers.concatenate([earlier, indices], 1)
        classes = candidates.split_indices(indices)[1]
        if class_limit:
            one_hot = classes.unsqueeze(2).equals(layers.iota(candidates.class_count)).astype(np.int32)
            ranks = (one_hot * (one_hot.cumsum(1) + visited[0].unsqueeze(1))).reduce("SUM", [2], keep_dims=False)
            is_candidate = is_candidate & ~(ranks > class_limit)
            visited = (visited[0] + one_hot.reduce("SUM", [1], keep_dims=False),)

        row_boxes = candidates.gather_boxes(row_indices, candidates.boxes)
        ious = _compute_ious(row_boxes, row_boxes.slice({1: (output_size, chunk_size, 1)}))
        suppresses = (ious > iou_threshold) & precedes
        if not class_agnostic:
            suppresses = suppresses & candidates.split_indices(row_indices)[1].unsqueeze(2).equals(classes.unsqueeze(1))
        is_kept = _resolve_chunk(suppresses, earlier > -1, is_candidate)

        # Each candidate that is suppressed or beyond the output has a spare column of its own.
        slots = is_kept.astype(np.int32).cumsum(1) + (count - 1)
        slots = layers.where(is_kept & (slots < output_size), slots, chunk_positions + output_size)
        selected = selected.put(slots, indices, 1)
        count = (count + is_kept.astype(np.int32).reduce("SUM", [1])).minimum(output_size)
        scores = scores.put(indices, fill_rows(chunk_size, -math.inf, np.float32), 1)
        return scores, selected, count, (has_more & (count < output_size)).any([0]), *visited

    padded_count = candidates.count + chunk_size
    states = [
        candidates.flat_scores.slice({1: (0, padded_count, 1)}, fill=-math.inf),
        fill_rows(output_size + chunk_size, -1, np.int32),
        fill_rows(1, 0, np.int32),
        layers.constant([[True]], np.bool_),
        *([fill_rows(candidates.class_count, 0, np.int32)] if class_limit else []),
    ]
    if isinstance(candidates.count, int) and candidates.count <= chunk_size:
        selected = process_chunk(*states)[1]
    else:
        (selected,) = layers.loop(states, lambda *current: ~current[3], process_chunk, [1])
    selected = selected.slice({1: (0, output_size, 1)})
    return selected, (selected > -1).astype(np.int32).reduce("SUM", [1])


def _get_chunk_size(output_size: int, candidate_count: Size) -> int:
    """Return a size at which one chunk usually fills the output."""
    size = min(max(2 * output_size, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
    size = min(size, _MAX_PAIR_COUNT // (output_size + size))
    return min(size, max(candidate_count, 1)) if isinstance(candidate_count, int) else size


def _compute_ious(row_boxes: Tensor, column_boxes: Tensor) -> Tensor:
    """Return [N, rows, columns], correctly rounded so that an IoU equal to the threshold does not suppress."""
    x1, y1, x2, y2 = (
        (row_boxes.take(corner, 2).unsqueeze(2), column_boxes.take(corner, 2).unsqueeze(1)) for corner in range(4)
    )
    row_areas, column_areas = (settled((x2[i] - x1[i]) * (y2[i] - y1[i])) for i in (0, 1))
    width, height = (
        (Tensor.minimum(*ends) - Tensor.maximum(*starts)).maximum(0) for starts, ends in ((x1, x2), (y1, y2))
    )
    overlaps = settled(width * height)
    return divided(overlaps, (settled(row_areas + column_areas) - overlaps).maximum(FLOAT_TINY))


def _resolve_chunk(suppresses: Tensor, is_selected: Tensor, is_candidate: Tensor) -> Tensor:
    """Return which candidates no kept box suppresses, by fixed-point iteration.

    A candidate depends only on better ones, so each iteration makes at least one more of them final.
    """
    layers = suppresses.layers

    def update_kept(is_kept: Tensor, _: Tensor) -> Sequence[Tensor]:
        is_active = layers.concatenate([is_selected, is_kept], 1).unsqueeze(2)
        is_now_kept = is_candidate & ~(suppresses & is_active).any([1], keep_dims=False)
        return is_now_kept, ((is_kept & ~is_now_kept) | (is_now_kept & ~is_kept)).any([0, 1])

    has_changed = layers.constant([[True]], np.bool_)
    return layers.loop([is_candidate, has_changed], lambda _, has_changed: ~has_changed, update_kept)[0]
