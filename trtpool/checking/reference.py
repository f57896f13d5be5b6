"""The expected outputs of the user's own graph.

ONNX Runtime computes them. A node that it lacks, refuses or gets wrong goes to trtpool's NumPy reference if it is a
pooling node, and otherwise to the onnx package's.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from trtpool.errors import TrtpoolError, node_label
from trtpool.graph.functions import inline_functions
from trtpool.graph.model import Model
from trtpool.graph.nodes import all_nodes, values_read
from trtpool.graph.passes.custom_nodes import translate_custom_nodes
from trtpool.graph.rewriting import attributes, optional_input
from trtpool.ops.attributes import count_used_outputs, is_registered, node_inputs, read_operator
from trtpool.tensors import Array
from trtpool.walker.preparation import is_rewritten

Values = dict[str, Any]
_SILENT = 4
_INTEGER_PRODUCTS = ("QGemm", "QLinearConv", "QLinearMatMul")


class Reference:
    def __init__(self, model: Model) -> None:
        inline_functions(model, is_rewritten)
        translate_custom_nodes(model)
        self.model = model
        self.outside_onnxruntime: dict[str, None] = {}  # the labels of such nodes, in order

    def __call__(self, feeds: Mapping[str, Array], names: Sequence[str] = ()) -> dict[str, Array]:
        """The graph's outputs, or else these of its values."""
        graph = self.model.proto.graph
        names = names or [value.name for value in graph.output]
        declared = {value.name: value.type.tensor_type.elem_type for value in graph.input}
        given = {
            name: array.astype(np.float32, copy=False) if declared[name] == onnx.TensorProto.FLOAT else array
            for name, array in feeds.items()
        }
        return dict(zip(names, self._run_graph(graph, given, names), strict=True))

    def _run_graph(self, graph: onnx.GraphProto, outer: Mapping[str, Any], names: Sequence[str] = ()) -> list[Any]:
        names = names or [value.name for value in graph.output]
        values = {**outer, **{each.name: self.model.read(each) for each in graph.initializer}}
        runs = [list(run) for _, run in itertools.groupby(enumerate(graph.node), _run_key)]
        last_read = {name: index for index, node in enumerate(graph.node) for name in values_read(node)}
        last_read.update(dict.fromkeys(names, len(graph.node)))
        for run in runs:
            nodes, end = [node for _, node in run], run[-1][0]
            wanted = [name for node in nodes for name in node.output if last_read.get(name, -1) > end]
            if wanted:
                values.update(
                    self._run_apart(nodes[0], wanted, values)
                    if _runs_apart(nodes[0])
                    else self._run_nodes(nodes, wanted, values)
                )
            values = {name: value for name, value in values.items() if last_read.get(name, -1) > end}
        return [values[name] for name in names]

    def _run_apart(self, node: onnx.NodeProto, wanted: Sequence[str], values: Values) -> Values:
        if node.op_type == "If":
            branch = attributes(node)["then_branch" if values[node.input[0]].item() else "else_branch"]
            return dict(zip(node.output, self._run_graph(branch, values), strict=True))
        if node.op_type == "Loop":
            return dict(zip(node.output, self._run_loop(node, values), strict=True))
        if node.op_type in _INTEGER_PRODUCTS:
            return self._run_nodes([node], wanted, values | _unsigned_weights(node, values))
        operator = read_operator(node, self.model.opset, values.get)
        arrays = [values[name] if name else operator.default_inputs[i] for i, name in enumerate(node_inputs(node))]
        if operator.onnxruntime_agrees(*arrays):
            try:
                return self._onnxruntime([node], wanted, values)
            except Exception:  # its errors share no narrower base
                pass
        self.outside_onnxruntime[node_label(node.name, node.op_type)] = None
        return dict(zip(node.output, operator.compute_outputs(arrays, count_used_outputs(node, wanted)), strict=False))

    def _run_loop(self, node: onnx.NodeProto, values: Values) -> list[Any]:
        body = attributes(node)["body"]
        trips, go_on, *states = (values.get(name) for name in node.input)
        heeds_condition, go_on = go_on is not None, np.array(True) if go_on is None else go_on
        scans: list[list[Array]] = [[] for _ in body.output[1 + len(states) :]]
        for trip in itertools.count() if trips is None else range(trips.item()):
            if heeds_condition and not go_on.item():
                break
            inputs = zip((value.name for value in body.input), [np.array(trip, np.int64), go_on, *states], strict=True)
            go_on, *results = self._run_graph(body, {**values, **dict(inputs)})
            states = results[: len(states)]
            for scan, item in zip(scans, results[len(states) :], strict=True):
                scan.append(item)
        return [*states, *map(np.array, scans)]

    def _run_nodes(self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str], values: Values) -> Values:
        try:
            return self._onnxruntime(nodes, wanted, values)
        except Exception as refusal:  # its errors share no narrower base
            if len(nodes) == 1:
                return self._onnx_reference(nodes[0], values, refusal)
        made: Values = {}
        for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):  # narrow down to the nodes that it refuses
            made |= self._run_nodes(half, [name for node in half for name in node.output if name], values | made)
        return made

    def _onnxruntime(self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str], values: Values) -> Values:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _SILENT
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # the graph as written
        part, feeds = self._extract(nodes, wanted, values)
        session = onnxruntime.InferenceSession(
            part.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        return dict(zip(wanted, session.run(list(wanted), feeds), strict=True))

    def _onnx_reference(self, node: onnx.NodeProto, values: Values, refusal: Exception) -> Values:
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        label, wanted = node_label(node.name, node.op_type), [name for name in node.output if name]
        try:
            part, feeds = self._extract([node], wanted, values)
            results = ReferenceEvaluator(part).run(wanted, feeds)
        except Exception as error:
            raise TrtpoolError(
                f"{label}: there is nothing to compare with, since ONNX Runtime cannot run it on these inputs "
                f"({' '.join(str(refusal).split())}). If they do not suit the model, give your own with --inputs."
            ) from error
        self.outside_onnxruntime[label] = None
        return dict(zip(wanted, results, strict=True))

    def _extract(
        self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str], values: Values
    ) -> tuple[onnx.ModelProto, Values]:
        """These nodes as a model, and its inputs. Weights are fed like any other, so its size is no limit."""
        made = {name for node in nodes for name in node.output}
        read = {name: np.asarray(values[name]) for node in nodes for name in values_read(node) if name not in made}
        feeds = {name: array for name, array in read.items() if array.dtype.isbuiltin == 1}  # it takes no others
        graph = helper.make_graph(
            nodes,
            "part",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for name, array in feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in wanted],
            [numpy_helper.from_array(array, name) for name, array in read.items() if name not in feeds],
        )
        whole = self.model.proto
        ir_version = helper.find_min_ir_version_for(whole.opset_import, ignore_unknown=True)
        return helper.make_model(
            graph, opset_imports=whole.opset_import, functions=whole.functions, ir_version=max(ir_version, 10)
        ), feeds


def _unsigned_weights(node: onnx.NodeProto, values: Values) -> Values:
    """The same steps, counted from 0. On a CPU without VNNI, ONNX Runtime's sums of uint8 times int8 saturate."""
    x, weights, zero_point = (optional_input(node, index) for index in (0, 3, 5))
    if not zero_point or (values[x].dtype, values[weights].dtype) != (np.uint8, np.int8):
        return {}
    return {name: np.asarray(values[name].view(np.uint8) ^ 128) for name in (weights, zero_point)}


def _runs_apart(node: onnx.NodeProto) -> bool:
    nodes = all_nodes([node]) if node.op_type in ("If", "Loop") else [node]
    return any(is_registered(each) or each.op_type in _INTEGER_PRODUCTS for each in nodes)


def _run_key(numbered: tuple[int, onnx.NodeProto]) -> int:
    """Equal for neighbours that can share a session."""
    return numbered[0] if _runs_apart(numbered[1]) else -1
