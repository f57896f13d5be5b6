"""Running the comparison."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from trtpool import gpu
from trtpool.building import Progress
from trtpool.checking.parting import Parting, expose_tensors, first_parting, map_values_to_tensors
from trtpool.checking.reference import Reference
from trtpool.checking.retyping import round_weights, widen
from trtpool.checking.samples import sample_inputs
from trtpool.checking.stages import list_stage_inputs, split_into_stages
from trtpool.comparison import TOLERANCES, Outcome, compare
from trtpool.errors import OtherGpuError
from trtpool.graph.model import ModelSource, load_model
from trtpool.graph.nodes import all_nodes
from trtpool.graph.precision import NARROW_PREFIX, PRECISIONS
from trtpool.graph.qlinear import is_qlinear
from trtpool.graph.quantization import QUANTIZING_OPS
from trtpool.graph.rewriting import attributes
from trtpool.inference.engine import Engine
from trtpool.network import Network
from trtpool.profile import drop_inputs, with_input_names
from trtpool.tensors import Array, Shape, prepare_inputs

_NARROW_FLOATS = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
_TF32_OPS = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
# Rounded activations add about as much error as rounded weights do, and the largest of many errors varies.
_ROUNDING_MARGIN = 3
_MOST_RAISED = 4  # times the default tolerance


@dataclass(frozen=True)
class Trial:
    title: str
    passed: bool
    shapes: Mapping[str, Shape]
    outputs: Mapping[str, Outcome]
    tolerance: float
    remark: str = ""  # on what the outputs were compared with, if not simply the user's graph
    parting: Parting | None = None


class Check:
    """Compares the engine if there is a GPU that it is for, and the simulation if not."""

    def __init__(self, model: ModelSource, network: Network, progress: Progress | None = None) -> None:
        self._network = network
        self.reference = Reference(load_model(model))
        self.why_simulated = gpu.why_unavailable()
        plan = network.plan(progress)  # even for a simulation: a network that does not build must not pass
        self._run: Callable[[Any], dict[str, Array]] = network.simulate
        if not self.why_simulated:
            try:
                self._run = Engine(plan, network.runtime)
            except OtherGpuError as error:
                self.why_simulated = f"the engine cannot run here: {error.cause}"

    def default_tolerance(self) -> tuple[float, str]:
        """And the number format that calls for it."""
        return max((TOLERANCES[name], name) for name in self._formats())

    def trials(
        self, tolerance_override: float | None, seed: int, own_inputs: Mapping[str, Array] | None
    ) -> Iterator[Trial]:
        """With this tolerance or the default. Only the first that fails is traced to a node, which takes more runs."""
        traced = False
        for title, feeds in self._inputs(seed, own_inputs):
            trial, reference = self._compare(title, feeds, self._run(feeds), self.reference, tolerance_override)
            if not trial.passed and (staged := self._compare_in_stages(title, feeds, tolerance_override)):
                trial, reference = staged
            if not trial.passed and not traced:
                failed = [name for name, outcome in trial.outputs.items() if not outcome.passed]
                rerun, traced = partial(self._run_afresh, feeds), True
                parting = first_parting(self._network.definition, rerun, reference, feeds, failed, trial.tolerance)
                trial = replace(trial, parting=parting)
            yield trial

    def _compare(
        self,
        title: str,
        feeds: Mapping[str, Array],
        actual: Mapping[str, Array],
        base: Reference,
        tolerance_override: float | None,
    ) -> tuple[Trial, Reference]:
        """Return the first comparison that passes, or else the last, and its reference."""
        for standard in self._standards(base, feeds, tolerance_override):
            reference, expected, tolerance, remark = standard
            outcomes = {name: compare(actual[name], array, tolerance) for name, array in expected.items()}
            if passed := all(outcome.passed for outcome in outcomes.values()):
                break
        shapes = {name: array.shape for name, array in feeds.items()}
        return Trial(title, passed, shapes, outcomes, tolerance, remark), reference

    def _compare_in_stages(
        self, title: str, feeds: Mapping[str, Array], tolerance_override: float | None
    ) -> tuple[Trial, Reference] | None:
        """See `stages`. None if the model has no TopK or NMS."""
        definition = self._network.definition
        tensors = map_values_to_tensors(definition)
        if not (names := list_stage_inputs(self.reference.model, tensors)):
            return None
        with expose_tensors(definition, [tensors[name] for name in names]):
            actual = self._run_afresh(feeds)
        values = {}
        for name in names:  # the reference takes a reduced-precision tensor as float32
            array = actual[tensors[name].name]
            values[name] = array.astype(np.float32) if tensors[name].name.startswith(NARROW_PREFIX) else array
        reference = Reference(split_into_stages(self.reference.model.copy(), values))
        trial, reference = self._compare(title, feeds, actual | values, reference, tolerance_override)
        output_names = {spec.name for spec in self._network.outputs}
        outcomes = {
            name: outcome for name, outcome in trial.outputs.items() if name in output_names or not outcome.passed
        }
        remark = (
            f"compared in stages: the {len(names)} inputs of TopK, NMS and ROI nodes differ by up to "
            f"{max(trial.outputs[name].error for name in names):.2g} of their largest magnitude, and the reference "
            "continues from the network's values of them"
        )
        return replace(trial, outputs=outcomes, remark="; ".join(filter(None, [remark, trial.remark]))), reference

    def _standards(
        self, base: Reference, feeds: Mapping[str, Array], tolerance_override: float | None
    ) -> Iterator[tuple[Reference, dict[str, Array], float, str]]:
        """What to compare with. Each is worked out only if the one before it was not met."""
        tolerance = self.default_tolerance()[0] if tolerance_override is None else tolerance_override
        expected = base(feeds)
        yield base, expected, tolerance, ""
        if TensorProto.FLOAT16 in self._model_types():
            wide = Reference(widen(base.model.copy()))
            yield wide, wide(feeds), tolerance, "compared with the graph in float32, since float16 can overflow in it"
        elif self._network.precision and tolerance_override is None:
            dtype = helper.tensor_dtype_to_np_dtype(PRECISIONS[self._network.precision])
            rounded = Reference(round_weights(base.model.copy(), dtype))(feeds)
            drift = max(compare(rounded[name], want, tolerance).error for name, want in expected.items())
            if (raised := min(_ROUNDING_MARGIN * drift, _MOST_RAISED * tolerance)) > tolerance:
                remark = f"the tolerance is {raised:.2g}, since rounding the weights alone moves outputs by {drift:.2g}"
                yield base, expected, raised, remark

    def _formats(self) -> set[str]:
        nodes = list(all_nodes(self.reference.model.proto.graph.node))
        types = {*self._model_types(), PRECISIONS.get(self._network.precision or "")}
        formats = {"float32", *(name for code, name in _NARROW_FLOATS.items() if code in types)}
        if any(node.op_type in QUANTIZING_OPS or is_qlinear(node) for node in nodes):
            formats.add("quantized")
        if not self.why_simulated and self._network.options.tf32 and any(node.op_type in _TF32_OPS for node in nodes):
            formats.add("TF32")
        return formats

    def _model_types(self) -> set[Any]:
        graph = self.reference.model.proto.graph
        casts = {attributes(node).get("to") for node in all_nodes(graph.node) if node.op_type == "Cast"}
        return casts | {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}

    def _run_afresh(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        network = self._network
        return network.simulate(feeds) if self.why_simulated else Engine(network.plan(), network.runtime)(feeds)

    def _inputs(self, seed: int, own_inputs: Mapping[str, Array] | None) -> Iterator[tuple[str, dict[str, Array]]]:
        specs = self._network.inputs
        if own_inputs is not None:
            arrays = drop_inputs(own_inputs, self.reference.model.removed_inputs)
            yield "your inputs", prepare_inputs(specs, with_input_names(arrays, [spec.name for spec in specs]))
            return
        distinct: dict[Any, list[str]] = {}
        for which in ("min", "opt", "max"):
            distinct.setdefault(tuple(getattr(spec.bounds, which) for spec in specs), []).append(which)
        for names in distinct.values():
            title = f"{' and '.join(names)} shapes" if len(distinct) > 1 else "seeded inputs"
            yield title, sample_inputs(self._network, self.reference.model.proto.graph, names[0], seed)
