"""torchvision's paste_masks_in_image for all detections at once, as gathers."""

from collections.abc import Sequence

import torch
from torch import Tensor


def paste_masks(masks: Tensor, boxes: Tensor, image_size: Sequence[int]) -> Tensor:
    """Return [R, H, W] for `masks`, [R, M, M], and `boxes`, [R, 4].

    As in torchvision, a mask gets a border of zeros, its box grows to match and is truncated to integers, and the mask
    is resized bilinearly to fill that box.
    """
    scale = (masks.shape[2] + 2) / masks.shape[2]
    centres, radii = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * scale
    starts, ends = ((centres + sign * radii).int().float() for sign in (-1, 1))
    masks = torch.nn.functional.pad(masks, (1, 1, 1, 1))
    # Columns come first, so that the pass over the whole image copies contiguous rows.
    masks = _resize_rows(masks.transpose(1, 2), starts[:, :1], ends[:, :1], image_size[1])
    return _resize_rows(masks.transpose(1, 2), starts[:, 1:], ends[:, 1:], image_size[0])


def _resize_rows(masks: Tensor, starts: Tensor, ends: Tensor, length: int) -> Tensor:
    """Stretch axis 1 over `starts` to `ends`, [R, 1] and inclusive, of an axis of `length`.

    A position outside that range is clipped to the first or the last row, which is the zero border.
    """
    count, row_count, row_length = masks.shape
    offsets = torch.arange(length, device=masks.device, dtype=torch.float32) - starts
    positions = (row_count / (ends - starts + 1).clamp(min=1) * (offsets + 0.5) - 0.5).clamp(0, row_count - 1)
    floors = positions.floor().clamp(max=row_count - 2)
    indices = floors.int() + torch.arange(count, device=masks.device, dtype=torch.int32)[:, None] * row_count
    table, weights = masks.reshape(-1, row_length), (positions - floors)[..., None].to(masks.dtype)
    lower, upper = (torch.nn.functional.embedding(indices + offset, table) for offset in (0, 1))
    return lower * (1 - weights) + upper * weights
