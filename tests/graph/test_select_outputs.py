"""Cutting a model with `outputs`, and the error that advises it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import trtpool
from support import assert_close, noise, text_model

X = noise(2, 3, 4, 4)


def create_model():
    model = text_model(
        "(float[N,3,4,4] x, float[1,B,4] boxes) => (int64[4,?] y, int64[?,3] kept)",
        """[relu] active = Relu(x)  pooled = GlobalMaxPool(active)  best = ArgMax<axis=1>(pooled)
        [first] y = NonZero(pooled)
        scores = Reshape(pooled, shape)  [second] kept = NonMaxSuppression(boxes, scores)""",
        shape=np.int64([1, 1, -1]),
    )
    model.graph.node.add(op_type="Neg", input=["active"], output=["a,b"])
    return model


def test_data_dependent_nodes_share_one_message():
    with pytest.raises(trtpool.TrtpoolError) as caught:
        trtpool.convert(create_model(), opt_shapes={"x": X.shape, "boxes": (1, 6, 4)}, runtime="rtx")
    message = str(caught.value)
    assert message.startswith("node 'first' (NonZero), node 'second' (NonMaxSuppression): ") and "\n" not in message
    assert all(message.count(advice) == 1 for advice in ("trtpool.torch.export", "--outputs", "[tensorrt]"))


@pytest.mark.parametrize("outputs", [["pooled", "best"], "pooled, best", ("pooled", "best", "pooled")])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_cut_removes_later_nodes_and_unused_inputs(run, outputs, precision):
    model, shapes = create_model(), {"x": X.shape, "boxes": (1, 6, 4)}
    network = trtpool.convert(model, outputs=outputs, opt_shapes=shapes, precision=precision)
    (actual,) = run(network, {"x": X})
    assert list(actual) == ["pooled", "best"] and model == create_model()
    assert_close(actual["pooled"], X.clip(0).max((2, 3), keepdims=True))
    assert_close(actual["best"], actual["pooled"].argmax(1, keepdims=True))


def test_cut_with_profiles_and_a_comma_in_a_name():
    profiles = [{"opt_shapes": {"x": (batch_size, 3, 4, 4), "boxes": (1, 6, 4)}} for batch_size in (1, 2)]
    network = trtpool.convert(create_model(), outputs=["a,b"], profiles=profiles)
    assert_close(network.simulate({"x": X})["a,b"], -X.clip(0))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["poolde"], r"Did you mean one of \['pooled'"),
        (["relu"], r"a node's name.*\['active'\]"),
        (["x"], "no node of the main graph produces"),
        ([], "Pass a list of tensor names"),
        (3, "Pass a list of tensor names"),
    ],
)
def test_invalid_outputs_raise(outputs, message):
    with pytest.raises(trtpool.TrtpoolError, match=message):
        trtpool.convert(create_model(), outputs=outputs)


def test_commands_take_outputs(tmp_path):
    onnx.save(create_model(), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=X, boxes=noise(1, 6, 4))

    def run_command(name, *arguments):
        command = [
            sys.executable,
            "-m",
            "trtpool",
            name,
            "model.onnx",
            "--outputs",
            "pooled",
            "--outputs=best",
            *arguments,
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert "'pooled' (float32 2x3x1x1)" in run_command("build", "--shapes", "2x3x4x4")
    assert list(json.loads(run_command("check", "-i", "inputs.npz", "--json"))["trials"][0]["outputs"]) == [
        "pooled",
        "best",
    ]
    assert [output["name"] for output in json.loads(run_command("inspect", "--json"))["outputs"]] == ["pooled", "best"]
