"""From a model to a network."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from trtpool.errors import ConversionError, TrtpoolError, require
from trtpool.graph.model import Model
from trtpool.graph.precision import require_precision
from trtpool.kernels.forms import kernel_for
from trtpool.kernels.plugin import add_plugin
from trtpool.layers import Layers, Tensor
from trtpool.ops.base import Operand, Operator
from trtpool.profile import ShapeOption, apply_profile, inputs_sized, network_outputs
from trtpool.tensors import DTYPES, Bounds, DType, Shape, TensorSpec
from trtpool.walker.consistency import inconsistency, inferred_shape
from trtpool.walker.declared_sizes import DeclaredSizes
from trtpool.walker.examples import with_size_values
from trtpool.walker.parsing import parse
from trtpool.walker.plugin_choice import why_not_plugin
from trtpool.walker.preparation import prepare
from trtpool.walker.stand_ins import Input, Site, insert_stand_ins
from trtpool.walker.wiring import wire_in


@dataclass(frozen=True)
class PoolingNode:
    """What became of one pooling node."""

    name: str
    form: str
    operator: Operator = field(repr=False)
    inputs: Sequence[str] = field(repr=False)
    operands: Sequence[Operand] = field(repr=False)

    @property
    def op_type(self) -> str:
        return type(self.operator).__name__

    def __str__(self) -> str:
        return f"{self.name!r} ({self.op_type}): {self.form}"


@dataclass(frozen=True)
class Walked:
    inputs: list[TensorSpec]
    pooling: list[PoolingNode]
    warnings: list[str]  # of nodes that are built as written, but are unlikely to be what was meant
    owners: tuple[Any, ...]  # of the weights, which the network only borrows


def walk(
    model: Model, layers: Layers, shapes: Mapping[str, ShapeOption | None], plugins: str, precision: str | None
) -> Walked:
    """Add the model to an empty network. The model is used up."""
    require_precision(precision)
    definition = layers.definition
    declared_sizes = DeclaredSizes(model.proto.graph)
    frozen = prepare(model, shapes, precision)
    sites, problems = insert_stand_ins(model)
    parsed = parse(model, layers.runtime, definition)
    if problems or parsed.unsupported or parsed.data_dependent:
        raise ConversionError(problems + parsed.unsupported, parsed.data_dependent)
    markers = {layer.name: layer for layer in definition if layer.type.name == "IDENTITY"}
    tensors = _marked_tensors(sites, markers, layers)
    if parsed.failures:  # a pooling node with unfit inputs is the likelier cause, and the clearer one
        _validate(_operands(sites, tensors, [_shapes(tensors)] * 3))
        raise ConversionError(frozen.warnings[:1] + parsed.failures)

    inputs = apply_profile(definition, with_size_values(shapes, definition), declared_sizes)
    probes, misfit = [], None
    for which in Bounds._fields:
        with inputs_sized(definition, inputs, which):
            probes.append(_shapes(tensors))
            misfit = misfit or inconsistency(model, definition, which)
    operands = _operands(sites, tensors, probes)
    _validate(operands)
    if refusal := frozen.refusal or misfit:
        raise ConversionError([*frozen.warnings[:1], refusal])  # a frozen window is the likely cause
    replacements, pooling = [], []
    for site in sites:
        if site.output_markers[0] not in markers:  # the parser left out a branch that is never taken
            continue
        with _blaming(site, problems):
            require(site in operands, f"its inputs have no valid shape: {layers.runtime.log.first_error}")
            sources = [Tensor(layers, tensors[each]) for each in site.inputs]
            results, form = _convert(site, sources, operands[site], plugins)
            replacements += [(markers[name], y.native) for name, y in zip(site.output_markers, results, strict=True)]
            pooling.append(
                PoolingNode(site.name, form, site.operator, [each.name for each in site.inputs], operands[site])
            )
    if problems:
        raise ConversionError(problems)
    wire_in(definition, replacements)
    if any(inferred_shape(output) is None for output in network_outputs(definition)):  # inside an If or a Loop
        cause = f"the model cannot take these shapes: {layers.runtime.log.first_error}. Choose those it was made for."
        raise ConversionError([*frozen.warnings[:1], cause])
    for warning in frozen.warnings:
        warnings.warn(warning, stacklevel=1)
    return Walked(inputs, pooling, frozen.warnings, parsed.owners)


@contextmanager
def _blaming(site: Site, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except TrtpoolError as error:
        problems.append(f"{site.label}: {error}")


def _marked_tensors(sites: Sequence[Site], markers: Mapping[str, Any], layers: Layers) -> dict[Input, Any]:
    """The ITensor of each input that the parser got as far as."""
    tensors = {}
    for each in (each for site in sites for each in site.inputs):
        if each.marker in markers:
            tensors[each] = markers[each.marker].get_input(0)
        elif each.value is not None:  # some parsers make no layer for an Identity of a constant
            tensors[each] = layers.weight(each.value).native
    return tensors


def _shapes(tensors: Mapping[Input, Any]) -> dict[Input, Shape | None]:
    return {each: inferred_shape(tensor) for each, tensor in tensors.items()}


def _operands(
    sites: Sequence[Site], tensors: Mapping[Input, Any], probes: Sequence[Mapping[Input, Shape | None]]
) -> dict[Site, list[Operand]]:
    """For each site whose inputs all have a shape. `probes` holds those at the profile's min, opt and max."""
    declared = _shapes(tensors)
    return {
        site: [
            Operand(
                _dtype(each, tensors[each]),
                # Inference can fail at one shape in a branch that is not taken there.
                Bounds(*(probe[each] or declared[each] or () for probe in probes)),
                each.value,
            )
            for each in site.inputs
        ]
        for site in sites
        if all(declared.get(each) is not None for each in site.inputs)
    }


def _dtype(each: Input, tensor: Any) -> DType:
    """As the model has it, which may not be as the network does."""
    if each.value is not None and each.value.itemsize == 1:
        return each.value.dtype
    return DTYPES["UINT8" if each.is_uint8 else tensor.dtype.name]


def _validate(operands: Mapping[Site, Sequence[Operand]]) -> None:
    problems: list[str] = []
    for site, each in operands.items():
        with _blaming(site, problems):
            site.operator.validate(*each)
    if problems:
        raise ConversionError(problems)


def _convert(
    site: Site, tensors: Sequence[Tensor], operands: Sequence[Operand], plugins: str
) -> tuple[list[Tensor], str]:
    layers = tensors[0].layers
    definition, first = layers.definition, layers.definition.num_layers
    kernel = kernel_for(site.operator, *operands)
    reason = kernel and why_not_plugin(site.operator, operands, kernel, layers.runtime, plugins)
    if kernel and not reason:
        results = [add_plugin(kernel, tensors)]
    else:
        results = list(site.operator.lower_outputs(tensors, operands, len(site.output_markers)))
    if results[0] is tensors[0]:  # a window of one cell
        results[0] = layers.add("identity", results[0])
    kinds: Counter[str] = Counter()
    for index in range(first, definition.num_layers):
        layer = definition.get_layer(index)
        layer.name, layer.metadata = f"{site.name:.200} #{index}", f"[ONNX Layer: {site.name:.200}]"
        kinds[layer.type.name.lower()] += 1
    if kernel and not reason:
        return results, "CUDA plugin"
    return results, _describe(kinds) + (f"; no plugin, because {reason}" if reason else "")


def _describe(kinds: Counter[str]) -> str:
    del kinds["constant"]
    if kinds.total() > 4:
        return f"{kinds.total()} stock layers"
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items()) + (
        " layers" if kinds.total() > 1 else " layer"
    )
