"""Adding operators to a network that was made by hand."""

import gc

import numpy as np
import pytest

import trtpool
from support import assert_close, noise
from trtpool.building import build_plan
from trtpool.ops.base import OPERATORS
from trtpool.ops.window_pool import MaxPool
from trtpool.profile import apply_profile
from trtpool.runtime import select_runtime
from trtpool.simulation.evaluator import simulate

X = noise(2, 8, 7, 9)
ROIS = np.float32([[0, 1, 2, 6, 5], [1, 0, 0, 8, 3]])
BYTES = (X * 30).astype(np.int8), np.float32(0.3), np.int8(3), np.float32(0.17), np.int8(-9)
WINDOW = {"kernel_shape": (3, 2), "strides": (2, 2), "ceil_mode": True}
GROUPS = {"output_dim": 2, "group_size": 2}
BINS = {"output_height": 2, "output_width": 3}
CALLS = {
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], ((X,), WINDOW)),
    **dict.fromkeys(["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"], ((X,), {})),
    **dict.fromkeys(["AdaptiveAvgPool", "AdaptiveMaxPool"], ((X,), {"output_size": (3, 4)})),
    "GeM": ((X, np.float32([2.5])), {}),
    "CaffePool": ((X,), {"kernel": (1,), "stride": (1,)}),
    "SpatialPyramidPool": ((X,), {"pyramid_height": 2}),
    "MaxUnpool": ((X, np.arange(X.size).reshape(X.shape) * 3), {"kernel_shape": (2, 2), "strides": (2, 2)}),
    "RoiAlign": ((X, ROIS[:, 1:], np.array([0, 1])), {"output_height": 2}),
    "MultiLevelRoiAlign": ((X, ROIS), {**BINS, "spatial_scales": (1.0,)}),
    "RotatedRoiAlign": ((X, np.column_stack([ROIS, noise(2)])), {**BINS, "spatial_scales": (1.0,)}),
    "CropAndResize": ((X, ROIS / np.float32([1, 8, 8, 8, 8])), BINS),
    "PrRoIPool": ((X, ROIS), {"pooled_height": 2, "pooled_width": 3}),
    "CumulativePool": ((X,), {"axis": 3, "reverse": True}),
    "MaxRoiPool": ((X, ROIS), {"pooled_shape": (2, 2)}),
    "PSROIPool": ((X, ROIS), GROUPS),
    "PSROIAlign": ((X, ROIS), {"pooled_size": (2,)}),
    "DeformablePSROIPool": ((X, ROIS, noise(2, 2, 2, 2)), {**GROUPS, "trans_std": 0.1}),
    "QLinearAveragePool": (BYTES, WINDOW),
    "QLinearGlobalAveragePool": (BYTES, {}),
}


def outputs_by_hand(x, add, dynamic=False):
    runtime = select_runtime()
    builder, network = runtime.create_network()
    shape = (-1, x.shape[1], -1, -1) if dynamic else x.shape
    for index, y in enumerate(add(network, network.add_input("x", runtime.data_type(x.dtype), shape))):
        y.name = f"y{index}"
        network.mark_output(y)
    gc.collect()
    clutter = [np.full(size, 77, np.uint8) for size in range(1, 600)]  # would take the place of freed weights
    specs = apply_profile(network, {"min": {"x": (1, 8, 4, 4) if dynamic else shape}, "max": {"x": x.shape}})
    assert build_plan(runtime, builder, network, specs).nbytes and clutter
    return list(simulate(runtime.trt, network, {"x": x}).values())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("key", [key for key in OPERATORS if key[1] != "BatchedNMS"], ids=lambda key: key[1])
def test_every_operator_has_a_call(key, dynamic):
    (x, *constants), attributes = CALLS[key[1]]
    call = getattr(trtpool.add, key[1])
    (got,) = outputs_by_hand(x, lambda network, x: [call(network, x, *constants, **attributes)], dynamic)
    assert_close(got, OPERATORS[key](**attributes).reference(x, *constants))


def test_nms_returns_all_of_its_outputs():
    boxes, scores = np.sort(np.abs(X[..., :4]), -1), noise(2, 8, 7)
    attributes = {"max_output_boxes": 9, "iou_threshold": 0.3}
    outputs = outputs_by_hand(boxes, lambda network, x: trtpool.add.BatchedNMS(network, x, scores, **attributes))
    expected_outputs = OPERATORS["trtpool", "BatchedNMS"](**attributes).compute_outputs([boxes, scores], 5)
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert_close(actual, expected)


def test_indices_and_plain_python_values():
    def add(network, x):
        return trtpool.add.MaxPool(network, x, kernel_shape=[2, np.int64(3)], indices=True)

    _, indices = outputs_by_hand(X, add)
    assert_close(indices, MaxPool(kernel_shape=(2, 3)).reference_indices(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda network, x: trtpool.add.MaxPool(x, kernel_shape=(2, 2)), "MaxPool: pass the INetworkDefinition"),
        (lambda network, x: trtpool.add.MaxPool(network, x, kernel=(2, 2)), "Did you mean 'kernel_shape'"),
        (lambda network, x: trtpool.add.MaxPool(network, x, kernel_shape=(9, 9)), "does not fit"),
        (lambda network, x: trtpool.add.MaxRoiPool(network, x, pooled_shape=2), "give it 2 input"),
        (lambda network, x: trtpool.add.GeM(network, x, "three"), "is a str"),
        (lambda network, x: trtpool.add.GeM(network, x, indices=True), "no indices"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(trtpool.TrtpoolError, match=message):
        outputs_by_hand(X, call)
