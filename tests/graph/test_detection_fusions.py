"""torchvision's exported MultiScaleRoIAlign, and tf2onnx's CropAndResize loop."""

import io

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtpool
from support import assert_close, assert_matches_onnxruntime, noise, text_model

F = np.float32
CROP_SIGNATURE = "(float[N,H,W,2] x, float[R,4] boxes, int32[R] batch) => (float[R,3,5,2] y)"
CROP_LOOP = """
    count = Size(batch)
    shape = Shape(x)  channels = Slice(shape, three, four)  size = Cast<to=7>(size32)
    stack = Loop(count, go) <body = body(int64[1] i, bool go_in) => (bool go_out, float[?,?,?] crop) {
        next = Add(i, one)
        first = Slice(batch, i, next)  last = Add(first, one32)  image = Slice(x, first, last, zero32)
        planes = Transpose<perm=[0,3,1,2]>(image)
        row = Slice(boxes, i, next, zero)  box = Reshape(row, four)
        low = Slice(box, zero, two)  high = Slice(box, two, four)
        starts = Concat<axis=0>(zeros, low)  ends = Concat<axis=0>(ones, high)  roi = Concat<axis=0>(starts, ends)
        dims = Shape(planes)  leading = Slice(dims, zero, two)  sizes = Concat<axis=0>(leading, size)
        resized = Resize<coordinate_transformation_mode="tf_crop_and_resize", mode="linear">(planes, roi, , sizes)
        pixels = Transpose<perm=[0,2,3,1]>(resized)
        crop = Squeeze(pixels, zero)
        go_out = Identity(go_in)
    }>
    final = Concat<axis=0>(minus_one, size, channels)
    y = Reshape(stack, final)
"""
CROP_CONSTANTS = {
    **{name: np.int64([value]) for value, name in enumerate(["minus_one", "zero", "one", "two", "three", "four"], -1)},
    "zero32": np.int32([0]),
    "one32": np.int32([1]),
    "size32": np.int32([3, 5]),
    "zeros": F([0, 0]),
    "ones": F([1, 1]),
    "go": True,
}


def create_crop_loop(old="", new=""):
    assert old in CROP_LOOP
    return text_model(CROP_SIGNATURE, CROP_LOOP.replace(old, new), opset=13, **CROP_CONSTANTS)


def make_crop_feeds(roi_count, height):
    random = np.random.default_rng(roi_count)
    boxes = np.vstack([random.uniform(-0.1, 1.1, (roi_count - 1, 4)), [0, 0.25, 0.25, 0.75]]).astype(F)
    return {"x": noise(2, height, 9, 2), "boxes": boxes, "batch": random.integers(0, 2, roi_count, np.int32)}


@pytest.mark.parametrize(
    "mode",
    ['mode="linear", extrapolation_value=2.5', 'mode="nearest"', 'mode="nearest", nearest_mode="round_prefer_ceil"'],
)
def test_crop_loop_is_fused(run, mode):
    model = create_crop_loop('mode="linear"', mode)
    network = assert_matches_onnxruntime(run, model, make_crop_feeds(1, 5), make_crop_feeds(12, 8))
    assert [node.op_type for node in network.pooling] == ["CropAndResize"]


def test_crop_loop_after_a_convolution_is_fused(run):
    """There tf2onnx gives the loop NCHW images."""
    body = CROP_LOOP.replace("Slice(x, first", "Slice(nchw, first").replace("Transpose<perm=[0,3,1,2]>", "Identity")
    model = text_model(CROP_SIGNATURE, f"nchw = Transpose<perm=[0,3,1,2]>(x) {body}", opset=13, **CROP_CONSTANTS)
    assert_matches_onnxruntime(run, model, make_crop_feeds(5, 8))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('mode="linear"', 'mode="cubic"'),
        ("(zeros, low)", "(zeros, high)"),
        ("Slice(boxes, i, next, zero)", "Slice(boxes, zero, one, zero)"),
        ("Transpose<perm=[0,2,3,1]>(resized)", "Transpose<perm=[0,3,2,1]>(resized)"),
        ("Size(batch)", "Size(size32)"),
    ],
)
def test_another_loop_raises_instead_of_crashing(old, new):
    shapes = {name: array.shape for name, array in make_crop_feeds(4, 8).items()}
    with pytest.raises(trtpool.TrtpoolError, match="node '"):
        trtpool.convert(create_crop_loop(old, new), opt_shapes=shapes)


def test_loop_whose_iteration_number_is_a_vector(run):
    body = """y = Loop(count, go, start)
    <body = body(int64[1] i, bool go_in, int64[1] total) => (bool go_out, int64[1] out) {
        length = Shape(i)  step = Add(i, length)  out = Add(total, step)  go_out = Identity(go_in)
    }>"""
    model = text_model("(int64[1] start) => (int64[1] y)", body, count=np.int64(4), go=True)
    assert_matches_onnxruntime(run, model, {"start": np.int64([5])})


def export_multi_scale(**options):
    """Return the model as PyTorch's own exporter writes it, its inputs and the eager result."""
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")

    class Pooler(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = ops.MultiScaleRoIAlign(list("abc"), (3, 2), 2, canonical_scale=40)

        def forward(self, a, b, c, first_boxes, second_boxes):
            return self.pool({"a": a, "b": b, "c": c}, [first_boxes, second_boxes], [(64, 64)] * 2)

    feeds = {name: noise(2, 3, 16 >> level, 16 >> level, seed=level) for level, name in enumerate("abc")}
    feeds["first"], feeds["second"] = (
        F([[1, 2, 9, 8], [0, 0, 60, 50]]),
        F([[3, 4, 23, 24], [5, 5, 45, 45], [9, 1, 30, 20]]),
    )
    module, arguments = Pooler().eval(), tuple(map(torch.from_numpy, feeds.values()))
    expected = module(*arguments).numpy()
    options |= {"input_names": list(feeds), "output_names": ["y"], "verbose": False}
    if options["dynamo"]:
        return torch.onnx.export(module, arguments, **options).model_proto, feeds, expected
    torch.onnx.export(module, arguments, file := io.BytesIO(), **options)
    return onnx.load_from_string(file.getvalue()), feeds, expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{"dynamo": True}, *({"dynamo": False, "opset_version": opset} for opset in (11, 17))]
)
def test_multi_scale_roi_align_is_fused(run, options):
    model, feeds, expected = export_multi_scale(**options)
    network = trtpool.convert(model, plugins="off")
    assert [node.op_type for node in network.pooling] == ["MultiLevelRoiAlign"]
    assert_close(run(network, feeds)[0]["y"], expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", ["sampling_ratio", "fill", "columns"])
def test_another_scatter_is_not_fused(change):
    model, _, _ = export_multi_scale(dynamo=False, opset_version=17)
    nodes = {name: node for node in model.graph.node for name in node.output}
    align = [node for node in model.graph.node if node.op_type == "RoiAlign"][1]
    if change == "sampling_ratio":
        next(attribute for attribute in align.attribute if attribute.name == change).i = 3
    elif change == "fill":
        scatter = next(node for node in model.graph.node if node.op_type == "ScatterElements")
        nodes[scatter.input[0]].attribute[0].t.CopyFrom(numpy_helper.from_array(F([1])))
    else:
        nodes[nodes[align.input[1]].input[1]].attribute[0].t.CopyFrom(numpy_helper.from_array(np.int64([2, 1, 4, 3])))
    with pytest.raises(trtpool.TrtpoolError, match=r"\(NonZero\)"):
        trtpool.convert(model, runtime="rtx")
