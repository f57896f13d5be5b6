"""The pooling calls that PyTorch's exporter refuses, freezes or gets wrong.

Each translation takes its call's arguments, under PyTorch's names. It gives None where the exporter does well alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true
from torch.nn import functional

from trtpool.errors import require
from trtpool.ops.window import Axis

_REDUCTIONS = {"AdaptiveAvgPool": torch.mean, "AdaptiveMaxPool": torch.amax}


def create_node(op_type: str, inputs: Sequence[Tensor], shape: Sequence[Any], **attributes: Any) -> Tensor:
    version = 1 if op_type.startswith("trtpool::") else None
    return torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=inputs[0].dtype, shape=shape, version=version).to(
        inputs[0].device
    )


def _per_axis(setting: Any, axes: int) -> list[Any]:
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * axes if len(values) == 1 else values


def _divides(sizes: Sequence[Any], lengths: Sequence[Any]) -> bool:
    """Whether the bins are ordinary windows, at every size that the model takes."""
    pairs = zip(sizes, lengths, strict=True)
    return all(has_static_value(n) and has_static_value(length) and length % n == 0 for n, length in pairs)


def _adaptive(op_type: str, axes: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    lengths = input.shape[-axes:]
    sizes = [length if n is None else n for n, length in zip(_per_axis(output_size, axes), lengths, strict=True)]
    if return_indices:
        require(
            _divides(sizes, lengths),
            "adaptive max pooling exports its indices only where the output size divides a fixed input size. "
            "Call it without return_indices.",
        )
        return None
    pooled = {i - axes: n for i, n in enumerate(sizes) if not statically_known_true(n == lengths[i])}
    require(
        all(map(has_static_value, pooled.values())),
        "an adaptive pool's output size changes with the input's. Give it a fixed one, or export for one input size.",
    )
    bins, last = list(map(int, pooled.values())), list(range(-len(pooled), 0))
    if not pooled:
        return input.clone()
    if set(bins) == {1}:
        return _REDUCTIONS[op_type](input, list(pooled), keepdim=True)
    if _divides(sizes, lengths):
        kernel = [int(length // n) for n, length in zip(sizes, lengths, strict=True)]
        return getattr(functional, f"{op_type[8:11].lower()}_pool{axes}d")(input, kernel)
    moved = input.movedim(list(pooled), last)
    planes = moved if moved.ndim == len(bins) + 2 else moved.unsqueeze(0).flatten(0, -len(bins) - 1).unsqueeze(1)
    y = create_node(f"trtpool::{op_type}", [planes], [*planes.shape[:2], *bins], output_size=bins)
    return y.reshape(*moved.shape[: -len(bins)], *bins).movedim(last, list(pooled))


def _whole_axes(input: Tensor, kernel: Sequence[Any], padding: Any) -> list[int]:
    """The axes of a dynamic window that was taken from the map's own size, as cirtorch's are. Others must be 1."""
    whole = [i for i in range(-len(kernel), 0) if statically_known_true(kernel[i] == input.shape[i])]
    rest = [kernel[i] for i in range(-len(kernel), 0) if i not in whole]
    is_plain = not any(_per_axis(padding, 1)) and all(statically_known_true(size == 1) for size in rest)
    return whole if is_plain and not all(map(has_static_value, kernel)) else []


def _reduced(reduce: Callable[..., Tensor], input: Tensor, kernel: Sequence[Any], stride: Any, padding: Any) -> Any:
    """None unless the window spans whole axes."""
    if not (whole := _whole_axes(input, kernel, padding)):
        return None
    steps = _per_axis(stride or kernel, len(kernel))
    picks = [slice(None, None, None if i in whole else steps[i]) for i in range(-len(kernel), 0)]
    y = reduce(input, whole, keepdim=True)
    return y[(..., *picks)] if any(pick.step not in (None, 1) for pick in picks) else y


def _average(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    kernel = _per_axis(kernel_size, axes)
    if divisor_override is None:
        return _reduced(torch.mean, input, kernel, stride, padding)
    if (total := _reduced(torch.sum, input, kernel, stride, padding)) is not None:
        return total / divisor_override
    # Over zeros that hold every window whole, each average is the sum over one and the same count.
    strides, pads = _per_axis(stride or kernel, axes), _per_axis(padding, axes)
    windows = [Axis(k, s, 1, pad, pad, ceil_mode) for k, s, pad in zip(kernel, strides, pads, strict=True)]
    padded = functional.pad(input, [pad for axis in windows[::-1] for pad in (axis.before, axis.after_rounding_down)])
    return getattr(functional, f"avg_pool{axes}d")(padded, kernel, strides) * (math.prod(kernel) / divisor_override)


def _maximum(
    axes: int, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **rest: Any
) -> Tensor | None:
    if set(_per_axis(dilation, 1)) != {1}:
        return None
    return _reduced(torch.amax, input, _per_axis(kernel_size, axes), stride, padding)


def _lp(axes: int, input: Tensor, norm_type: Any, kernel_size: Any, stride: Any = None, **rest: Any) -> Tensor | None:
    kernel = _per_axis(kernel_size, axes)
    if not _whole_axes(input, kernel, 0):
        return None
    return _reduced(torch.sum, input.pow(norm_type), kernel, stride, 0).pow(1 / norm_type)


def _roi(op_type: str, x: Tensor, rois: Tensor, channels: int, bins: list[int], **attributes: Any) -> Any:
    """torchvision's second output serves only its backward pass."""
    return create_node(op_type, [x, rois], [rois.shape[0], channels, *bins], **attributes), None


def _roi_pool(x: Tensor, rois: Tensor, scale: float, *bins: int) -> Any:
    return _roi("::MaxRoiPool", x, rois, x.shape[1], list(bins), pooled_shape=bins, spatial_scale=float(scale))


def _ps_roi_pool(x: Tensor, rois: Tensor, scale: float, *bins: int) -> Any:
    channels = int(x.shape[1]) // math.prod(bins)
    settings = {"mode": "torchvision", "output_dim": channels, "pooled_size": bins, "spatial_scale": float(scale)}
    return _roi("trtpool::PSROIPool", x, rois, channels, list(bins), **settings)


def _ps_roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, sampling_ratio: int) -> Any:
    settings = {"pooled_size": [height, width], "spatial_scale": float(scale), "sampling_ratio": sampling_ratio}
    return _roi("trtpool::PSROIAlign", x, rois, x.shape[1] // (height * width), [height, width], **settings)


def _translate_cumulative(mode: str, input: Tensor, dim: int) -> Any:
    if not input.is_floating_point() or not input.ndim:
        return None
    outputs = torch.onnx.ops.symbolic_multi_out(
        "trtpool::CumulativePool",
        [input],
        {"axis": dim, "mode": mode, "select_last_index": 1},
        dtypes=[input.dtype, torch.int64],
        shapes=[input.shape] * 2,
        version=1,
    )
    return getattr(torch.return_types, f"cum{mode}")([output.to(input.device) for output in outputs])


_BY_AXES: dict[str, Callable[..., Any]] = {
    "adaptive_avg_pool{}d": partial(_adaptive, "AdaptiveAvgPool"),
    "adaptive_max_pool{}d": partial(_adaptive, "AdaptiveMaxPool"),
    "adaptive_max_pool{}d_with_indices": partial(_adaptive, "AdaptiveMaxPool", return_indices=True),
    "avg_pool{}d": _average,
    "lp_pool{}d": _lp,
    "max_pool{}d": _maximum,
}
TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(functional, name.format(axes)): partial(translation, axes)
        for name, translation in _BY_AXES.items()
        for axes in (1, 2, 3)
    },
    **{
        getattr(owner, f"cum{mode}"): partial(_translate_cumulative, mode)
        for owner in (torch, Tensor)
        for mode in ("max", "min")
    },
    "torchvision::ps_roi_align": _ps_roi_align,
    "torchvision::ps_roi_pool": _ps_roi_pool,
    "torchvision::roi_pool": _roi_pool,
}
