"""A sound node of every operator and alias in the registry, for tests that then spoil one of its settings."""

import dataclasses
import inspect

import numpy as np
from onnx import helper

from support import noise, one_node
from trtpool.ops.base import ALIASES, OPERATORS

KEYS = [*OPERATORS, *ALIASES]
_BOXES = np.float32([[0, 1, 1, 5, 4], [0, 0, 2, 3, 3]])
_SCALE, _ZERO = np.float32(0.1), np.uint8(3)
_QUANTIZED = {"x": np.ones((1, 4, 6, 6), np.uint8), "xs": _SCALE, "xz": _ZERO, "ys": _SCALE, "yz": _ZERO}
# By a part of the operator's name. The first that matches is added to, or replaces, a plain map.
_INPUTS = {
    "QLinear": _QUANTIZED,
    "MaxUnpool": {"i": np.zeros((1, 4, 6, 6), np.int64)},
    "NMS": {"x": _BOXES[None, :, 1:], "scores": noise(1, 2, 3)},
    "MultiLevel": {"rois": _BOXES},
    "Rotated": {"rois": np.column_stack([_BOXES, noise(2)])},
    "Crop": {"rois": _BOXES},
    "PrRoI": {"rois": _BOXES},
    "RoiAlign": {"rois": _BOXES[:, 1:], "batch": np.zeros(2, np.int64)},
    "Deformable": {"rois": _BOXES, "trans": noise(2, 2, 2, 2)},
    "ROI": {"rois": _BOXES},
    "Roi": {"rois": _BOXES},
    "roi": {"rois": _BOXES},
    "1d": {"x": noise(1, 4, 6)},
    "3d": {"x": noise(1, 4, 6, 6, 6)},
}
_SETTINGS = {
    **dict.fromkeys(["kernel_shape", "kernel", "pooled_size", "pooled_shape"], (2, 2)),
    **dict.fromkeys(["pooled_height", "pooled_width", "group_size", "pyramid_height", "sampling_ratio"], 2),
    **dict.fromkeys(["output_height", "output_width", "max_output_boxes", "axis"], 2),
    "iou_threshold": 0.5,
    "spatial_scales": (1.0,),
    "output_dim": 1,
    "spatial_scale": 1.0,
}


def setting_types(key):
    """Of an operator's attributes, or of an alias's constant inputs."""
    if key in ALIASES:
        return {name: each.annotation for name, each in inspect.signature(ALIASES[key].operator).parameters.items()}
    return {field.name: field.type for field in dataclasses.fields(OPERATORS[key])}


def sample_inputs(key):
    return {"x": noise(1, 4, 6, 6)} | next((inputs for part, inputs in _INPUTS.items() if part in key[1]), {})


def sample_settings(key):
    known = _SETTINGS | {"output_size": (4,) * (sample_inputs(key)["x"].ndim - 2)}
    return {name: known[name] for name in setting_types(key) if name in known}


def sample_model(key, dynamic=False, **changes):
    """`dynamic` leaves the sizes of the map "x" open. A change may be any value that an attribute can hold."""
    inputs, settings = sample_inputs(key), sample_settings(key) | changes
    constants = [name for name, array in inputs.items() if not array.ndim]
    if key in ALIASES:
        inputs, constants, settings = inputs | {k: np.asarray(v) for k, v in settings.items()}, list(settings), {}
    model = one_node(key[1], inputs, constants=constants, domain=key[0])
    for name, value in settings.items():
        empty = helper.AttributeProto.INTS if isinstance(value, list | tuple) and not value else None
        model.graph.node[0].attribute.append(helper.make_attribute(name, value, attr_type=empty))
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:] if dynamic else ():
        dim.Clear()
    return model
