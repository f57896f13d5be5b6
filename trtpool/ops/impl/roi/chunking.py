"""Pooling ROIs in chunks of similar size.

A gather loop runs as long as its largest ROI needs. Over all ROIs at once, one large ROI would set the cost of every
other. Over chunks of sorted ROIs, the cost is close to the sum of the ROIs' own.
"""

import math
from collections.abc import Callable

import numpy as np

from trtpool.layers import Tensor

_CHUNK_VOLUME = 2**21  # output elements: enough to fill a GPU, so that the loop's overhead stays small
_BUCKETS_PER_OCTAVE = 4
_BUCKET_COUNT = 64


def pool_in_chunks(
    rois: Tensor, tap_counts: Tensor, pool_rois: Callable[[Tensor], Tensor], roi_volume: int, max_roi_count: int
) -> Tensor:
    """Return `pool_rois(rois)`, computed for chunks of ROIs in the order of `tap_counts`.

    `roi_volume` is the number of output elements of one ROI. It and `max_roi_count`, which is -1 if unknown, affect
    only the speed.
    """
    chunk_size = math.ceil(_CHUNK_VOLUME / roi_volume)
    if 0 <= max_roi_count <= chunk_size:
        return pool_rois(rois)
    layers, (roi_count, column_count) = rois.layers, rois.sizes
    chunk_count = (roi_count + (chunk_size - 1)) // chunk_size
    chunk_count = max(chunk_count, 1) if isinstance(chunk_count, int) else chunk_count.maximum(1)
    padded_count = chunk_count * chunk_size
    padding = {0: (0, padded_count, 1)}

    ranks = _compute_ranks(tap_counts.reshape(roi_count, 1).slice(padding, fill=1))
    indices = layers.iota(padded_count).astype(np.int32)
    sorted_rois = rois.slice(padding, fill=0).take(indices.put(ranks, indices), 0)
    chunks = layers.map_slices(sorted_rois.reshape(chunk_count, chunk_size, column_count), pool_rois)
    return chunks.reshape(padded_count, *chunks.sizes[2:]).take(ranks.slice({0: (0, roi_count, 1)}), 0)


def _compute_ranks(tap_counts: Tensor) -> Tensor:
    """Return each ROI's index in a counting sort by the logarithm of `tap_counts`, [R, 1]. TopK sorts only 3,840."""
    buckets = (tap_counts.unary("LOG") * (_BUCKETS_PER_OCTAVE / math.log(2))).astype(np.int32)
    one_hot = buckets.clip(0, _BUCKET_COUNT - 1).equals(np.arange(_BUCKET_COUNT)).astype(np.int32)
    bucket_sizes = one_hot.reduce("SUM", [0])
    bucket_starts = bucket_sizes.cumsum(1) - bucket_sizes
    return (one_hot * (bucket_starts + one_hot.cumsum(0) - 1)).reduce("SUM", [1], keep_dims=False)
