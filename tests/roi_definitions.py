"""ROI operators as their defining kernels compute them: one sample at a time, in float64.

They share no code with trtpool's references.
"""

import itertools
import math

import numpy as np


def read_clamped(image, y, x):
    _, height, width = image.shape
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    top, left = int(y), int(x)
    bottom, right = min(top + 1, height - 1), min(left + 1, width - 1)
    upper, lower = (image[:, row, left] * (1 - x + left) + image[:, row, right] * (x - left) for row in (top, bottom))
    return upper * (1 - y + top) + lower * (y - top)


def read_zero_padded(image, y, x):
    is_outside = y < -1 or y > image.shape[1] or x < -1 or x > image.shape[2]
    return np.zeros(len(image)) if is_outside else read_clamped(image, y, x)


def pool_samples(read, channels, starts, sizes, pooled, ratio, mode="avg", offset=0.5, min_count=0):
    """`starts`, `sizes` and `pooled` are (y, x) pairs."""
    counts = [
        ratio if ratio > 0 else max(math.ceil(size / bins), min_count) for size, bins in zip(sizes, pooled, strict=True)
    ]
    result = np.zeros((channels, *pooled))
    for index in np.ndindex(*pooled):
        positions = (
            [
                starts[axis] + (index[axis] + (u + offset) / counts[axis]) * sizes[axis] / pooled[axis]
                for u in range(counts[axis])
            ]
            for axis in (0, 1)
        )
        samples = [read(y, x) for y, x in itertools.product(*positions)]
        if samples:
            result[:, *index] = np.mean(samples, 0) if mode == "avg" else np.max(samples, 0)
        elif mode == "max":
            result[:, *index] = np.finfo(np.float32).min
    return result


def pool_aligned_roi(x, roi, scale, pooled, ratio, aligned, mode="avg", min_size=None):
    image, (x1, y1, x2, y2) = (
        x[int(roi[0])].astype(np.float64),
        (float(value) * scale - 0.5 * aligned for value in roi[1:]),
    )
    min_size = (-math.inf if aligned else 1) if min_size is None else min_size
    sizes = max(y2 - y1, min_size), max(x2 - x1, min_size)
    return pool_samples(lambda y, x: read_zero_padded(image, y, x), len(image), (y1, x1), sizes, pooled, ratio, mode)


def pool_rotated_roi(x, roi, scale, pooled, ratio, aligned, clockwise, min_size):
    image, angle = x[int(roi[0])].astype(np.float64), float(-roi[5] if clockwise else roi[5])
    centre_x, centre_y = (float(value) * scale - 0.5 * aligned for value in roi[1:3])
    width, height = (max(float(value) * scale, min_size) for value in roi[3:5])

    def read(v, u):
        sin, cos = math.sin(angle), math.cos(angle)
        return read_zero_padded(image, centre_y + v * cos - u * sin, centre_x + v * sin + u * cos)

    return pool_samples(read, len(image), (-height / 2, -width / 2), (height, width), pooled, ratio)


def get_mmdeploy_level(area, finest_scale, level_count):
    return min(max(math.floor(math.log2(math.sqrt(max(area, 0)) / finest_scale + 1e-6)), 0), level_count - 1)


def pool_precise_roi(x, roi, scale, pooled):
    """The trapezoidal rule is exact here, since it is applied between every two kinks of the interpolated map."""
    image, weights = x[int(roi[0])].astype(np.float64), []
    for low, high, bins, length in zip(roi[2:0:-1], roi[:2:-1], pooled, image.shape[1:], strict=True):
        edges = np.linspace(float(low) * scale, float(max(low, high)) * scale, bins + 1)
        weights.append(np.zeros((bins, length)))
        for index, (start, end) in enumerate(itertools.pairwise(edges) if high > low else ()):
            points = np.unique([start, end, *range(math.ceil(start), math.ceil(end))])
            hats = np.maximum(1 - np.abs(points[:, None] - np.arange(length)), 0)
            weights[-1][index] = np.trapezoid(hats, points, axis=0) / (end - start)
    return weights[0] @ image @ weights[1].T


def pool_pyramid_roi(feature_maps, batch_index, box, attributes):
    """TensorRT's PyramidROIAlign_TRT."""
    is_legacy, size, image_size = attributes["legacy"], attributes["pooled_size"], np.array(attributes["image_size"])
    corners = box.astype(np.float64).reshape(2, 2)[:, :: 1 if attributes["roi_coords_swap"] or is_legacy else -1]
    if attributes["roi_coords_absolute"] and not is_legacy:
        corners = corners / image_size
    low, high = np.sort(corners.clip(0, 1), 0)
    area = np.prod(high - low + (attributes["roi_coords_plusone"] and not is_legacy) / image_size)
    threshold = 224**2 / 8 / 1024**2 if is_legacy else attributes["fpn_scale"] ** 2 / 4 / image_size.prod()
    image = feature_maps[sum(area > threshold * 4**level for level in range(3))][batch_index].astype(np.float64)
    lengths, transform = np.array(image.shape[1:]), attributes["roi_coords_transform"]
    if is_legacy:
        grid = low * (lengths - 1), (high - low) * (lengths - 1) * size / (size - 1), (size, size), 1, "avg", 0
    else:
        starts, sizes = low * lengths - 0.5 * (transform == 2), (high - low) * lengths
        grid = starts, sizes, (size, size), attributes["sampling_ratio"], "avg", 0.5 * (transform > 0), 1
    return pool_samples(lambda y, x: read_clamped(image, y, x), len(image), *grid)
