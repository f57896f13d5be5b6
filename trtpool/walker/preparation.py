"""The passes that come before the stand-ins, in their order."""

import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import onnx

from trtpool.graph.facts import Facts
from trtpool.graph.frozen import frozen_windows, index_out_of_range
from trtpool.graph.functions import inline_functions
from trtpool.graph.model import Model
from trtpool.graph.nodes import fed_inputs
from trtpool.graph.parser_faults import MENDED_OPS, mend_parser_faults
from trtpool.graph.passes.custom_nodes import find_custom_node, translate_custom_nodes
from trtpool.graph.patterns import TELLTALE_OPS, recognise_pooling
from trtpool.graph.precision import narrow
from trtpool.graph.qlinear import expand_qlinear, is_qlinear
from trtpool.graph.quantization import QUANTIZING_OPS, spell_out_quantization
from trtpool.graph.rewriting import rewrite
from trtpool.graph.uint8 import carry_uint8
from trtpool.graph.validation import settle_ranks
from trtpool.profile import ONLY_INPUT, ShapeOption
from trtpool.tensors import Shape
from trtpool.walker.stand_ins import is_ours

Sizes = dict[str, Shape]


@dataclass(frozen=True)
class Findings:
    refusal: str | None
    warnings: list[str]


def is_rewritten(node: onnx.NodeProto) -> bool:
    is_converted = is_ours(node) or is_qlinear(node) or bool(find_custom_node(node))
    return is_converted or node.op_type in (*QUANTIZING_OPS, *TELLTALE_OPS, *MENDED_OPS)


def prepare(model: Model, shapes: Mapping[str, ShapeOption | None], precision: str | None) -> Findings:
    inline_functions(model, is_rewritten, always=bool(precision))
    translate_custom_nodes(model)
    low, opt, high = _planned_sizes(model.proto.graph, shapes)
    settle_ranks(model.proto.graph, opt)
    fixed = {
        name: tuple(a if a == b else -1 for a, b in zip(sizes, high.get(name, ()), strict=False))
        for name, sizes in low.items()
    }
    recognise_pooling(Facts(model, fixed))
    findings = _frozen_sizes(model, low, opt, high) if low else Findings(None, [])
    if precision:
        narrow(Facts(model, fixed), precision)
    rewrite(model, expand_qlinear, mend_parser_faults)
    rewrite(model, spell_out_quantization)
    carry_uint8(model)
    return findings


def _frozen_sizes(model: Model, low: Sizes, opt: Sizes, high: Sizes) -> Findings:
    probes = {"min": Facts(model, low)}
    probes |= {which: Facts(model, sizes) for which, sizes in (("max", high), ("opt", opt)) if sizes != low}
    if opt == high:
        probes.pop("opt", None)
    warnings = frozen_windows(Facts(model, {}), probes["min"], probes.get("max", probes["min"]))
    return Findings(index_out_of_range(probes), list(warnings))


def _planned_sizes(graph: onnx.GraphProto, shapes: Mapping[str, ShapeOption | None]) -> tuple[Sizes, Sizes, Sizes]:
    """The min, opt and max shapes. Options that make no sense are refused later, when the inputs are parsed."""
    first = next((value.name for value in fed_inputs(graph)), "")
    given: dict[str, Sizes] = {"min": {}, "opt": {}, "max": {}}
    for which, option in shapes.items():
        with suppress(AttributeError, TypeError):
            given[which] = {
                first if name == ONLY_INPUT else name: tuple(map(operator.index, shape))
                for name, shape in (option or {}).items()
            }
    return given["opt"] | given["min"], given["max"] | given["opt"], given["opt"] | given["max"]
