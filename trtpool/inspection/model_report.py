"""What a model holds, what would become of it, and all that would stop its build."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx

from trtpool.building import Progress
from trtpool.errors import ConversionError, TrtpoolError
from trtpool.graph.functions import inline_functions
from trtpool.graph.model import Model, ModelSource, read_model
from trtpool.graph.nodes import all_nodes, fed_inputs
from trtpool.graph.passes.select_outputs import select_outputs
from trtpool.inspection.cutting import cut_out
from trtpool.inspection.example_shapes import Dims, declared_dims, example_ranges
from trtpool.inspection.pooling_report import PoolingReport, describe_pooling
from trtpool.network import Network, convert
from trtpool.profile import drop_inputs, with_input_names
from trtpool.tensors import Bounds
from trtpool.walker.stand_ins import is_ours

_MOST_CUTS = 20  # each is a conversion, and the parser stops at its first failure


@dataclass(frozen=True)
class Value:
    """An input or output."""

    name: str
    dtype: str | None
    shape: Dims | None

    def __str__(self) -> str:
        shape = "with no shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name!r}: {self.dtype or 'no type'} {shape}"


@dataclass
class ModelReport:
    opset: int
    nodes: int
    inputs: list[Value]
    outputs: list[Value]
    shapes: dict[str, Bounds] = field(default_factory=dict)  # of the inputs that need shape options
    shapes_are_examples: bool = False
    pooling: list[PoolingReport] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    built: bool = False  # whether the builder was tried too, and succeeded


@dataclass(frozen=True)
class _Attempt:
    ranges: dict[str, Bounds]
    network: Network | None
    problems: list[str]


def inspect_model(source: ModelSource, build: bool, progress: Progress | None, **options: Any) -> ModelReport:
    """`options` are those of `convert`. `build` asks for a trial build, where the runtime makes one quickly."""
    model = read_model(select_outputs(source, options.pop("outputs", None)))
    graph = model.proto.graph
    inputs, outputs = (list(map(_declared, values)) for values in (fed_inputs(graph), graph.output))
    report = ModelReport(model.opset, len(list(all_nodes(graph.node))), inputs, outputs)
    inline_functions(model, is_ours)
    _make_names_unique(model.proto.graph)
    names = [value.name for value in inputs]
    given = {
        which: drop_inputs(with_input_names(options.pop(f"{which}_shapes", None) or {}, names), model.removed_inputs)
        for which in Bounds._fields
    }

    attempt = _with_examples(model, given, options)
    ranges = _given_ranges(given) | attempt.ranges
    report.shapes, report.shapes_are_examples = ranges, bool(attempt.ranges)
    report.problems, network = attempt.problems, attempt.network
    if network:
        report.outputs = _inferred(outputs, network, [value for value in inputs if value.name in attempt.ranges])
        if build and network.runtime.is_rtx:
            report.problems = _build_problems(network, progress)
            report.built = not report.problems
    else:
        network = _search_further(model.copy(), report.problems, ranges, options)
    report.warnings = list(network.warnings) if network else []
    report.pooling = describe_pooling(model, network, whole=bool(attempt.network))
    return report


def _attempt(
    model: Model, given: Mapping[str, Mapping[str, Any]], ranges: dict[str, Bounds], options: Mapping[str, Any]
) -> _Attempt:
    shapes: dict[str, Any] = {
        f"{which}_shapes": {**given.get(which, {}), **{name: getattr(each, which) for name, each in ranges.items()}}
        for which in Bounds._fields
    }
    try:
        return _Attempt(ranges, convert(model, **shapes, **options), [])
    except TrtpoolError as error:
        return _Attempt(ranges, None, _problems(error))


def _with_examples(model: Model, given: Mapping[str, Mapping[str, Any]], options: Mapping[str, Any]) -> _Attempt:
    """The first attempt that converts, or else the one with the fewest problems."""
    attempts: list[_Attempt] = []
    for ranges in example_ranges(model.proto.graph, {name for named in given.values() for name in named}):
        if all(ranges != earlier.ranges for earlier in attempts):
            attempts.append(_attempt(model, given, ranges, options))
            if attempts[-1].network:
                break
    return min(attempts, key=lambda attempt: len(attempt.problems))


def _search_further(
    model: Model, problems: list[str], ranges: dict[str, Bounds], options: Mapping[str, Any]
) -> Network | None:
    """Adds to `problems`, and returns what converts once the faulty nodes are out."""
    latest = problems
    for _ in range(_MOST_CUTS):
        if (new_ranges := cut_out(model, latest, ranges)) is None:
            break
        attempt = _attempt(model, {}, ranges := ranges | new_ranges, options)
        if attempt.network:
            return attempt.network
        latest = [problem for problem in attempt.problems if problem.startswith("node ")]
        problems += [problem for problem in latest if problem not in problems]
    return None


def _build_problems(network: Network, progress: Progress | None) -> list[str]:
    try:
        network.plan(progress)
    except TrtpoolError as error:
        return _problems(error)
    return []


def _problems(error: TrtpoolError) -> list[str]:
    return list(error.problems) if isinstance(error, ConversionError) else [str(error)]


def _make_names_unique(graph: onnx.GraphProto) -> None:
    seen: Counter[str] = Counter()
    for node in all_nodes(graph.node):
        seen[name := node.name] += 1
        if seen[name] > 1:
            node.name = f"{name:.480} ({seen[name]})"


def _given_ranges(given: Mapping[str, Mapping[str, Any]]) -> dict[str, Bounds]:
    usual = {**given["min"], **given["max"], **given["opt"]}
    return {name: Bounds(given["min"].get(name, opt), opt, given["max"].get(name, opt)) for name, opt in usual.items()}


def _inferred(declared: list[Value], network: Network, with_examples: list[Value]) -> list[Value]:
    """The types and sizes that TensorRT finds, with the model's names for sizes that vary or follow an example's."""
    names = {value.name: dict(enumerate(value.shape or ())) for value in declared}
    open_sizes = {dim for value in with_examples for dim in value.shape or () if isinstance(dim, str)} - {"?"}

    def dim(name: str, axis: int, size: int) -> int | str:
        given = names[name].get(axis)
        if isinstance(given, str) and (size < 0 or open_sizes & {given, *re.findall(r"\w+", given)}):
            return given
        return size if size >= 0 else "?"

    return [
        Value(spec.name, str(spec.dtype), [dim(spec.name, *each) for each in enumerate(spec.shape)])
        for spec in network.outputs
    ]


def _declared(value: onnx.ValueInfoProto) -> Value:
    code = value.type.tensor_type.elem_type
    known = code in onnx.helper.get_all_tensor_dtypes()
    return Value(value.name, str(onnx.helper.tensor_dtype_to_np_dtype(code)) if known else None, declared_dims(value))
