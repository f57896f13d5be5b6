"""Small models for tests, and comparisons."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import trtpool
from benchmarks import networks
from trtpool.comparison import TOLERANCES
from trtpool.ops.attributes import read_operator


def noise(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def text_model(signature, body, opset=21, functions="", **weights):
    """A model in ONNX's text syntax."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "trtpool": 1, "local": 1, "mmcv": 1]>'
    model = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def one_node(op_type, inputs, *, constants=(), dynamic=False, domain="", opset=22, outputs=("y",), **attributes):
    """A node named "pool" whose inputs are like these arrays."""
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim if dynamic else array.shape
        )
        for name, array in inputs.items()
        if name not in constants
    ]
    types = {"y": helper.np_dtype_to_tensor_dtype(next(iter(inputs.values())).dtype), "indices": onnx.TensorProto.INT64}
    graph = helper.make_graph(
        [helper.make_node(op_type, list(inputs), outputs, "pool", domain=domain, **attributes)],
        "test",
        declared,
        [helper.make_tensor_value_info(name, types.get(name, types["y"]), None) for name in outputs],
        [numpy_helper.from_array(inputs[name], name) for name in constants],
    )
    opsets = [helper.make_opsetid("", opset)] + [helper.make_opsetid(domain, 1)] * bool(domain)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def convert_for(model, *feeds, plugins="off", **options):
    """Converted with the narrowest profile that covers these inputs."""
    for which, pick in (("min", np.min), ("max", np.max)):
        options[f"{which}_shapes"] = {
            name: pick([each[name].shape for each in feeds], 0).astype(int).tolist() for name in feeds[0]
        }
    return trtpool.convert(model, plugins=plugins, **options)


def assert_matches_reference(run, op_type, *feeds, floor=0.1, **settings):
    """One node, whose shapes are dynamic if there are several sets of inputs."""
    constants = settings.get("constants", ())
    given = [{name: array for name, array in each.items() if name not in constants} for each in feeds]
    network = convert_for(one_node(op_type, feeds[0], dynamic=len(feeds) > 1, **settings), *given)
    (node,) = network.pooling
    for each, got in zip(feeds, run(network, *given), strict=True):
        want = node.operator.reference(*each.values())
        assert_close(got["y"], want, floor)
        if len(feeds) == 1:
            assert network.outputs[0].shape == want.shape
        if "indices" in got:
            np.testing.assert_array_equal(got["indices"], node.operator.reference_indices(each["x"]))
    return network


def reference_of(op_type, inputs, **settings):
    return read_operator(one_node(op_type, inputs, **settings).graph.node[0]).reference(*inputs.values())


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((value.name for value in model.graph.output), session.run(None, feeds), strict=True))


def assert_close(got, want, floor=0.1):
    """Each value within its type's tolerance. One that cancels towards 0 may err like one of size `floor`."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    tolerance = TOLERANCES.get(want.dtype.name, 0)
    np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=tolerance, atol=tolerance * floor)


def assert_matches_onnxruntime(run, model, *feeds):
    network = convert_for(model, *feeds)
    for each, got in zip(feeds, run(network, *feeds), strict=True):
        want = onnxruntime_outputs(model, each)
        assert list(got) == list(want)
        for name in want:
            assert_close(got[name], want[name])
    return network


def live_layers(network):
    return networks.live_layers(network.definition)


def live_kinds(network):
    return [layer.type.name for layer in live_layers(network) if layer.type.name != "CONSTANT"]
