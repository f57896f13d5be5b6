"""The corner pooling, cummax and cummin nodes of mmcv."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto

from trtpool.graph.passes.custom_nodes import CustomNode, NodeContext, register_custom_node
from trtpool.ops.base import require_between
from trtpool.ops.cumulative_pool import CumulativePool


@register_custom_node("*::MMCVCornerPool")
@dataclass(frozen=True, kw_only=True)
class MmcvCornerPool(CustomNode):
    mode: int  # top, bottom, left, right

    input_counts = (1,)

    def translate(self, context: NodeContext) -> Sequence[str]:
        require_between("mode", self.mode, 0, 3)
        operator = CumulativePool(axis=2 + self.mode // 2, reverse=self.mode % 2 == 0)
        return context.builder.add_operator(context.name, operator, *context.inputs)[:1]


@register_custom_node("mmcv::cummax")
@dataclass(frozen=True, kw_only=True)
class MmcvCumulativeMax(CustomNode):
    dim: int

    input_counts = (1,)

    def _create_operator(self) -> CumulativePool:
        return CumulativePool(axis=self.dim)

    def translate(self, context: NodeContext) -> Sequence[str]:
        values, indices = context.builder.add_operator(context.name, self._create_operator(), *context.inputs)
        return values, context.builder.add("Cast", indices, to=TensorProto.INT32)


@register_custom_node("mmcv::cummin")
@dataclass(frozen=True, kw_only=True)
class MmcvCumulativeMin(MmcvCumulativeMax):
    def _create_operator(self) -> CumulativePool:
        return CumulativePool(axis=self.dim, mode="min")
