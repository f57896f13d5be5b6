"""Passes from ONNX to ONNX."""

# These modules register their nodes.
from trtpool.graph.passes import custom_cumulative_nodes, custom_nms_nodes, custom_roi_nodes  # noqa: F401
