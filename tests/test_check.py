"""`trtpool check`: its tolerance, its trace of a mismatch, and its JSON."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from support import noise, text_model
from trtpool.checking import check as checking
from trtpool.cli.main import main
from trtpool.errors import OtherGpuError, TrtpoolError
from trtpool.ops.impl import nms_lowering
from trtpool.ops.window_pool import AveragePool

MAP = "(float[1,2,6,6] x) => (float[] y)"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def report(model, *options, status=0):
        onnx.save(model, "model.onnx")
        result = CliRunner().invoke(main, ["check", "model.onnx", *options], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in options else result.stdout

    return report


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-2), ("bf16", 5e-2)])
def test_the_tolerance_fits_the_precision(check, precision, tolerance):
    model = text_model(MAP, "a = Neg(x)  b = Conv(a, w)  y = Relu(b)", w=noise(4, 2, 3, 3))
    report = check(model, "--precision", precision, "--json")
    assert (report["passed"], report["trials"][0]["tolerance"], report["trials"][0]["shapes"]) == (
        True,
        tolerance,
        {"x": [1, 2, 6, 6]},
    )
    report = check(model, "--precision", precision, "--tolerance", "1e-5", "--json", status=1)
    (trial,) = report["trials"]
    assert not (report["passed"] or trial["outputs"]["y"]["passed"]) and trial["parting"]["node"] == "b"


@pytest.mark.parametrize(("offset", "status"), [(60, 0), (2000, 1)])
def test_the_tolerance_follows_a_model_that_magnifies_rounding_but_only_so_far(check, offset, status):
    """The offset cancels, and its rounding errors do not."""
    np.save("x.npy", np.ones((1, 2, 6, 6), "f4"))
    w = noise(64, 2, 1, 1) / 4 + np.float32([offset, -offset]).reshape(2, 1, 1)
    model = text_model(MAP, "y = Conv(x, w)", w=w)
    (trial,) = check(model, "--precision", "fp16", "-i", "x.npy", "--json", status=status)["trials"]
    assert trial["outputs"]["y"]["error"] > 1e-2 and 1e-2 < trial["tolerance"] <= 4e-2
    check(model, "--precision", "fp16", "-i", "x.npy", "--tolerance", "0.01", status=1)


def test_it_names_the_first_node_where_results_part(check, monkeypatch):
    lower = AveragePool._lower
    monkeypatch.setattr(AveragePool, "_lower", lambda *arguments: lower(*arguments) * 1.1)
    chain = "  ".join(f"v{i + 1} = Neg(v{i})" for i in range(40))
    body = f"""v0 = MaxPool<kernel_shape=[2,2]>(x)  {chain}  bad = AveragePool<kernel_shape=[2,2]>(v40)
               worse = AveragePool<kernel_shape=[2,2]>(bad)  y = Neg(worse)"""
    assert "results first part at node 'bad' (AveragePool)" in check(text_model(MAP, body), status=1)


def test_a_float16_gem_that_overflows_as_written(check):
    np.save("x.npy", noise(1, 2, 6, 6) * 300)
    body = "c = Clip(x, eps)  w = Pow(c, p)  m = GlobalAveragePool(w)  y = Pow(m, q)"
    model = text_model(
        MAP.replace("float", "float16"), body, eps=np.float16(1e-6), p=np.float16(3), q=np.float16(1 / 3)
    )
    assert "the graph in float32" in check(model, "-i", "x.npy")


def test_own_inputs_that_hold_sizes(check):
    np.savez("inputs.npz", x=noise(48), sizes=np.array([1, 2, 4, 6]))
    model = text_model("(float[N] x, int64[4] sizes) => (float[] y)", "m = Reshape(x, sizes)  y = GlobalMaxPool(m)")
    assert "PASSED" in check(model, "-i", "inputs.npz")


@pytest.mark.filterwarnings("ignore:.*whole map")
def test_it_passes_on_the_warnings(check):
    model = text_model("(float[1,2,H,W] x) => (float[] y)", "y = AveragePool<kernel_shape=[7,7], strides=[7,7]>(x)")
    (warning,) = check(model, "--shapes", "1x2x9x9", "--json")["warnings"]
    assert "whole map" in warning


def test_only_an_engine_for_other_gpus_gives_way_to_the_simulation(check, monkeypatch):
    model = text_model(MAP, "y = GlobalMaxPool(x)")
    monkeypatch.setattr(checking, "gpu", SimpleNamespace(why_unavailable=lambda: None))
    monkeypatch.setattr(checking, "Engine", Mock(side_effect=OtherGpuError("it is for sm_120", "Build it again")))
    assert "simulation on the CPU, since the engine cannot run here: it is for sm_120." in check(model)
    monkeypatch.setattr(checking, "Engine", Mock(side_effect=TrtpoolError("CUDA is out of memory")))
    assert "PASSED" not in check(model, status=1)


def create_selecting_model(selection):
    """It selects among 900 scores, of which float16 rounding reorders some."""
    return text_model(
        "(float[1,2,30,30] x, float[1,900,4] boxes) => (float[] y)",
        f"""c = Conv(x, w)  [pool] p = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>(c)  features = Conv(p, v)
        scores = Reshape(features, shape)  {selection}""",
        w=noise(2, 2, 1, 1),
        v=noise(1, 2, 1, 1),
        shape=np.int64([1, 900, 1]),
        k=np.int64([800]),
    )


TOP_K = "best, indices = TopK<axis=1>(scores, k)  y = Gather<axis=1>(boxes, indices)"
NMS = "[nms] y = trtpool.BatchedNMS<max_output_boxes=500, iou_threshold=0.1>(boxes, scores)"


@pytest.mark.parametrize("selection", [TOP_K, NMS])
def test_reordered_selection_is_compared_in_stages(check, selection):
    (trial,) = check(create_selecting_model(selection), "--fp16", "--json")["trials"]
    assert "compared in stages" in trial["remark"] and list(trial["outputs"]) == ["y"]


@pytest.mark.parametrize("selection", [TOP_K, NMS])
def test_stages_catch_a_fault_before_the_selection(check, monkeypatch, selection):
    lower = AveragePool.lower
    monkeypatch.setattr(AveragePool, "lower", lambda *arguments: lower(*arguments) * 1.1)
    (trial,) = check(create_selecting_model(selection), "--fp16", "--json", status=1)["trials"]
    assert not trial["outputs"]["scores"]["passed"] and trial["parting"]["node"] == "pool"


def test_stages_catch_a_fault_in_the_selection(check, monkeypatch):
    compute_ious = nms_lowering._compute_ious
    monkeypatch.setattr(nms_lowering, "_compute_ious", lambda *boxes: compute_ious(*boxes) * 0.9)
    (trial,) = check(create_selecting_model(NMS), "--json", status=1)["trials"]
    assert trial["parting"]["node"] == "nms"
