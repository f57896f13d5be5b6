"""tf2onnx's CropAndResize: a Loop over the boxes, whose body resizes one image with `tf_crop_and_resize`."""

from collections.abc import Sequence

import numpy as np
import onnx

from trtpool.graph.facts import Facts
from trtpool.graph.fusion.matching import expect
from trtpool.graph.model import Model
from trtpool.graph.passes.custom_roi_nodes import add_indexed_rois
from trtpool.graph.rewriting import Replacement, attributes, optional_input
from trtpool.ops.crop_and_resize import CropAndResize

_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
_RESIZE_DEFAULTS = {"antialias": 0, "exclude_outside": 0, "keep_aspect_ratio_policy": b"stretch", "axes": None}


def fuse_crop_and_resize_loop(loop: onnx.NodeProto, facts: Facts, builder: Replacement) -> None:
    body = attributes(loop)["body"]
    resize = next((node for node in body.node if node.op_type == "Resize"), None)
    if not resize or attributes(resize).get("coordinate_transformation_mode") != b"tf_crop_and_resize":
        return
    matcher = _BodyMatcher(facts.model, body)
    x, is_channels_last, boxes, batch_indices = matcher.match_inputs(resize)
    matcher.match_outputs(resize)
    expect(len(loop.input) == 2 and len(loop.output) == 1 and (not loop.input[1] or facts.number(loop.input[1]) == 1))
    if size := facts.producer(loop.input[0], "Size"):
        expect(size.input[0] == batch_indices)
    else:  # tf2onnx folds a static count
        expect((facts.number(loop.input[0]),) == facts.shape(batch_indices))

    resize_attributes = attributes(resize)
    expect(all(resize_attributes.get(name, default) == default for name, default in _RESIZE_DEFAULTS.items()))
    mode = {b"linear": "bilinear", b"nearest": "nearest"}[resize_attributes.get("mode", b"nearest")]
    nearest_mode = resize_attributes.get("nearest_mode", b"round_prefer_floor").decode()
    expect(mode == "bilinear" or nearest_mode.startswith("round_prefer"))
    height, width = matcher.match_size(resize)
    operator = CropAndResize(
        output_height=height,
        output_width=width,
        mode="nearest" if mode == "nearest" else "bilinear",
        nearest_mode="round_prefer_ceil" if nearest_mode == "round_prefer_ceil" else "round_prefer_floor",
        extrapolation_value=resize_attributes.get("extrapolation_value", 0.0),
    )
    x = builder.add("Transpose", x, perm=_TO_NCHW) if is_channels_last else x
    crops = builder.add_operator(loop.name, operator, x, add_indexed_rois(builder, boxes, batch_indices))
    builder.add("Transpose", *crops, perm=_TO_NHWC)


class _BodyMatcher:
    def __init__(self, model: Model, body: onnx.GraphProto) -> None:
        self._body = body
        self._counter = body.input[0].name
        self._local_values = {name for node in body.node for name in node.output}
        self._local_values.update(value.name for value in body.input)
        # The body is analysed as if it followed the main graph, whose values it reads.
        merged = model.copy()
        merged.proto.graph.node.extend(body.node)
        merged.proto.graph.initializer.extend(body.initializer)
        self._facts = Facts(merged, {})

    def match_inputs(self, resize: onnx.NodeProto) -> tuple[str, bool, str, str]:
        """Return the images, whether they are NHWC, the boxes and the batch indices."""
        transpose = self._facts.producer(resize.input[0], "Transpose")  # tf2onnx removes it after a convolution
        expect(not transpose or attributes(transpose).get("perm") == _TO_NCHW)
        x, batch_index = self._match_row((transpose or resize).input[0])
        batch_indices, counter = self._match_row(batch_index)
        zeros, starts, ones, ends = self._flatten_concat(resize.input[1])
        expect(self._get_list(zeros) == [0, 0] and self._get_list(ones) == [1, 1])
        (box, start_range), (same_box, end_range) = self._match_slice(starts), self._match_slice(ends)
        expect(box == same_box and start_range == (0, 2) and end_range[0] == 2 and end_range[1] >= 4)
        reshape = self._get_producer(box, "Reshape")
        expect(self._get_list(reshape.input[1]) in ([4], [-1]))
        boxes, box_counter = self._match_row(reshape.input[0])
        expect(counter == box_counter == self._counter and self._local_values.isdisjoint((x, boxes, batch_indices)))
        return x, bool(transpose), boxes, batch_indices

    def match_outputs(self, resize: onnx.NodeProto) -> None:
        condition, crop = (value.name for value in self._body.output)
        expect(self._skip_nodes(condition, "Identity") == self._body.input[1].name)
        squeeze = self._get_producer(crop, "Squeeze")
        transpose = self._get_producer(squeeze.input[0], "Transpose")
        expect(self._facts.setting(squeeze, "axes", 1) == [0] and attributes(transpose).get("perm") == _TO_NHWC)
        expect(transpose.input[0] == resize.output[0])

    def match_size(self, resize: onnx.NodeProto) -> Sequence[int]:
        """Return the crop's height and width, if the batch and channel axes keep their sizes."""
        if sizes := self._get_list(resize.input[3]):
            expect(sizes[:2] == [1, expect(self._facts.shape(resize.input[0]))[1]])
            return sizes[2:]
        leading_dims, *size = self._flatten_concat(resize.input[3])
        shape, dim_range = self._match_slice(leading_dims)
        expect(dim_range == (0, 2) and self._get_producer(shape, "Shape").input[0] == resize.input[0])
        return [length for name in size for length in expect(self._get_list(name))]

    def _skip_nodes(self, name: str, *op_types: str) -> str:
        while name in self._local_values and (node := self._facts.producer(name, *op_types)):
            name = node.input[0]
        return name

    def _get_producer(self, name: str, op_type: str) -> onnx.NodeProto:
        return expect(self._facts.producer(self._skip_nodes(name, "Identity"), op_type))

    def _get_list(self, name: str) -> list[int] | None:
        value = self._facts.value(name)
        return None if value is None else np.ravel(value).tolist()

    def _flatten_concat(self, name: str) -> list[str]:
        node = self._facts.producer(name, "Concat") if self._get_list(name) is None else None
        return [part for operand in node.input for part in self._flatten_concat(operand)] if node else [name]

    def _get_first_axis_slice(self, name: str) -> onnx.NodeProto:
        node = self._get_producer(name, "Slice")
        expect(self._facts.setting(node, "axes", 3, [0]) == [0] and self._facts.setting(node, "", 4, [1]) == [1])
        return node

    def _match_slice(self, name: str) -> tuple[str, tuple[int, int]]:
        """Return `data` and (start, end) of `data[start:end]`."""
        node = self._get_first_axis_slice(name)
        (start,), (end,) = (expect(self._get_list(optional_input(node, index))) for index in (1, 2))
        return node.input[0], (start, end)

    def _match_row(self, name: str) -> tuple[str, str]:
        """Return `data` and `index` of `data[index : index + 1]`."""
        node = self._get_first_axis_slice(name)
        end = self._get_producer(node.input[2], "Add")
        expect(end.input[0] == node.input[1] and self._get_list(end.input[1]) == [1])
        return node.input[0], node.input[1]
