"""Recognising the pooling that exporters spell out in other nodes.

A pattern is given the last node of its spelling. It adds nodes that compute the same function, or none.
"""

from collections.abc import Callable

import onnx

from trtpool.graph.facts import MALFORMED, Facts
from trtpool.graph.fusion.crop_and_resize import fuse_crop_and_resize_loop
from trtpool.graph.fusion.multi_level_roi_align import fuse_multi_level_roi_align
from trtpool.graph.patterns import adaptive, indices, padding, powers
from trtpool.graph.rewriting import Replacement, Scope, drop_unread, rewrite

_PATTERNS: dict[str, list[Callable[[onnx.NodeProto, Facts, Replacement], None]]] = {
    "Add": [indices.restored_indices],
    "AveragePool": [padding.padded_pool],
    "Div": [adaptive.adaptive_average],
    "Loop": [fuse_crop_and_resize_loop],
    "LpPool": [padding.padded_pool],
    "MaxPool": [padding.padded_pool],
    "Pow": [powers.gem, powers.lp_pool],
    "ReduceMean": [adaptive.adaptive_average],
    "Reshape": [indices.unpool],
    "ScatterElements": [fuse_multi_level_roi_align],
    "ScatterND": [fuse_multi_level_roi_align],
    "Slice": [indices.plane_starts],
    "Sqrt": [powers.gem, powers.lp_pool],
}
TELLTALE_OPS = ("GatherND", "Loop", "Pow", "ScatterND")  # each spelling holds one of these, or a pooling node


def recognise_pooling(facts: Facts) -> None:
    def rule(node: onnx.NodeProto, scope: Scope, new: Replacement) -> None:
        if node.domain or not (node.input and node.output):
            return
        for pattern in _PATTERNS.get(node.op_type, ()):
            try:
                pattern(node, facts, new)
            except MALFORMED:
                new.nodes.clear()
            if new.nodes:
                new.finish()
                return

    if rewrite(facts.model, rule):
        drop_unread(facts.model.proto.graph)
