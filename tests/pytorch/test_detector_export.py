"""torchvision's two-stage detectors, from the module to the network's outputs, against PyTorch eager."""

import copy

import numpy as np
import onnx
import pytest

import trtpool
from support import assert_close, convert_for, live_layers
from trtpool.checking.check import Check

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

import trtpool.torch  # noqa: E402
from benchmarks.detectors import compare_detections  # noqa: E402
from detector import create_detector  # noqa: E402
from trtpool.torch.mask_pasting import paste_masks  # noqa: E402

MAX_ERRORS = {"num_detections": 0, "labels": 0, "boxes": 5e-3, "scores": 1e-4, "masks": 1e-3}


def assert_matches_eager(model, images, outputs):
    """Return each image's number of detections. In float64, eager adds no rounding error of its own."""
    with torch.no_grad():
        detections = copy.deepcopy(model).double()(list(images.double()))
    for index, tensors in enumerate(detections):
        errors = compare_detections(outputs, index, {name: tensor.numpy() for name, tensor in tensors.items()})
        assert all(error <= MAX_ERRORS[name] for name, error in errors.items()), errors
        count = outputs["num_detections"][index]
        assert (np.diff(outputs["scores"][index]) <= 0).all()
        assert not any(outputs[name][index, count:].any() for name in tensors)
    return outputs["num_detections"].tolist()


@pytest.fixture(scope="module")
def mask_rcnn(tmp_path_factory):
    """The model, and its export with a dynamic batch from an example of one image."""
    model, path = (
        create_detector("mask", "tiny", box_detections_per_img=150),
        tmp_path_factory.mktemp("mask") / "m.onnx",
    )
    trtpool.torch.export(model, torch.rand(1, 3, 75, 131), path, dynamic_shapes=({0: "batch"},))
    return model, path


def test_mask_rcnn_with_a_dynamic_batch(run, mask_rcnn):
    model, path = mask_rcnn
    generator = torch.Generator().manual_seed(1)
    batches = [torch.rand(batch_size, 3, 75, 131, generator=generator) for batch_size in (1, 3)]
    feeds = [{"images": images.numpy()} for images in batches]
    network = convert_for(path, *feeds)
    assert [(spec.name, spec.dtype.name, spec.shape) for spec in network.outputs] == [
        ("num_detections", "int32", (-1,)),
        ("boxes", "float32", (-1, 150, 4)),
        ("scores", "float32", (-1, 150)),
        ("labels", "int64", (-1, 150)),
        ("masks", "float32", (-1, 150, 1, 75, 131)),
    ]
    for images, outputs in zip(batches, run(network, *feeds), strict=True):
        assert all(0 < count < 150 for count in assert_matches_eager(model, images, outputs))


def test_fp16_keeps_boxes_in_float32_and_passes_check(mask_rcnn):
    network = trtpool.convert(mask_rcnn[1], opt_shapes={"images": (1, 3, 75, 131)}, precision="fp16", plugins="off")
    for node in network.pooling:
        dtypes = [operand.dtype.name for operand in node.operands]
        expected = {"BatchedNMS": ["float32"] * 2, "MultiLevelRoiAlign": ["float16"] * 4 + ["float32"]}
        assert dtypes == expected.get(node.op_type, ["float16"])
    products = [layer for layer in live_layers(network) if layer.type.name == "MATRIX_MULTIPLY"]
    assert [layer.get_output(0).dtype.name for layer in products] == ["HALF", "HALF", "FLOAT", "FLOAT"]
    assert all(trial.passed for trial in Check(mask_rcnn[1], network).trials(None, 0, None))


@pytest.mark.parametrize(
    ("options", "has_detections"),
    [
        ({"rpn_pre_nms_top_n_test": 4000, "rpn_score_thresh": 0.3, "box_nms_thresh": 0.3}, True),
        ({"fixed_size": (120, 90), "rpn_post_nms_top_n_test": 900, "box_score_thresh": 1.0}, False),
    ],
)
def test_faster_rcnn_options(run, tmp_path, options, has_detections):
    model, images = create_detector("faster", "tiny", seed=0, **options).train(), torch.rand(2, 3, 100, 80)
    trtpool.torch.export(model, list(images), tmp_path / "model.onnx")
    assert model.training
    (outputs,) = run(trtpool.convert(tmp_path / "model.onnx", plugins="off"), {"images": images.numpy()}, build=False)
    assert all(assert_matches_eager(model.eval(), images, outputs)) == has_detections


def test_saturated_objectness_selects_the_proposals_of_eager(run, tmp_path):
    model, images = create_detector("faster", "tiny"), torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        model.rpn.head.cls_logits.bias += 60  # every score is 1, in float64 too
    trtpool.torch.export(model, images, tmp_path / "model.onnx")
    (outputs,) = run(trtpool.convert(tmp_path / "model.onnx"), {"images": images.numpy()}, build=False)
    assert assert_matches_eager(model, images, outputs) == [20]


def test_mask_pasting_matches_torchvision():
    generator = torch.Generator().manual_seed(0)
    corners = (torch.rand(40, 2, 2, generator=generator) * torch.tensor([61, 37])).sort(1).values.reshape(40, 4)
    boxes = torch.cat([corners, torch.tensor([[0, 0, 61, 37], [5, 5, 5.02, 5.02], [60.5, 0, 61, 1]])])
    masks = torch.rand(len(boxes), 1, 14, 14, generator=generator)
    expected = torchvision.models.detection.roi_heads.paste_masks_in_image(masks, boxes, (37, 61))
    assert_close(paste_masks(masks[:, 0], boxes, (37, 61)).numpy(), expected[:, 0].numpy())


class Pooler(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.pool = torchvision.ops.MultiScaleRoIAlign(names, 3, -1, canonical_scale=32)

    def forward(self, image, first_boxes, second_boxes):
        features = {str(level): image[..., :: 4 << level, :: 4 << level] for level in range(3)}
        return self.pool(features, [first_boxes, second_boxes], [image.shape[-2:]] * 2)


@pytest.mark.parametrize("names", ["012", "1", "02"])
def test_multi_scale_roi_align_by_itself(run, tmp_path, names):
    def make_arguments(length, count):
        boxes = torch.tensor([[1, 2, 9, 8], [0, 0, 60, 50], [3, 4, 23, 24], [5, 5, 21, 21.0]])
        return torch.rand(2, 2, length, 64), boxes[:count], boxes[1:]

    torch.manual_seed(0)
    model, input_names = Pooler(list(names)), ["image", "first", "second"]
    options = {"input_names": input_names, "dynamic_shapes": ({2: "height"}, {0: "count"}, None)}
    trtpool.torch.export(model, make_arguments(64, 2), tmp_path / "model.onnx", **options)
    assert model.pool.scales is None and "forward" not in vars(model.pool)
    arguments = [make_arguments(64, 0), make_arguments(96, 4)]
    feeds = [dict(zip(input_names, map(torch.Tensor.numpy, tensors), strict=True)) for tensors in arguments]
    network = convert_for(tmp_path / "model.onnx", *feeds)
    assert [node.op_type for node in network.pooling] == ["MultiLevelRoiAlign"]
    for tensors, outputs in zip(arguments, run(network, *feeds, build=False), strict=True):
        assert_close(*outputs.values(), model(*tensors).numpy())


def test_cummax_and_cummin(run, tmp_path):
    class Scan(torch.nn.Module):
        def forward(self, x):
            return *torch.cummax(x, 1), x.cummin(dim=-1).values

    x = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0)).round()
    trtpool.torch.export(Scan(), x, tmp_path / "model.onnx", input_names=["x"])
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["CumulativePool"] * 2
    (outputs,) = run(trtpool.convert(tmp_path / "model.onnx"), {"x": x.numpy()}, build=False)
    for actual, expected in zip(outputs.values(), Scan()(x), strict=True):
        assert_close(actual, expected.numpy())


def test_unsupported_detectors_raise(tmp_path):
    model, images = create_detector("faster", "tiny"), torch.rand(2, 3, 64, 64)

    def assert_raises(message, example=images, **options):
        with pytest.raises(trtpool.TrtpoolError, match=message):
            trtpool.torch.export(model, example, tmp_path / "model.onnx", **options)

    assert_raises("images of one size", [images[0], images[1, :, :32]])
    assert_raises("one float batch", images.byte())
    assert_raises("only axis 0", dynamic_shapes=({2: "height"},))
    assert_raises("only axis 0", ([images[0]],), dynamic_shapes=([{1: "height"}],))
    assert_raises(r"Pass a batch \[N, 3, H, W\]", images.permute(0, 2, 3, 1))
    assert_raises("--fp16", images.half())
    assert_raises("in that order", output_names=["boxes", "labels", "scores"])
    assert_raises("in that order", output_names=["count", "boxes", "labels", "scores"])
    model.roi_heads.keypoint_roi_pool = model.roi_heads.keypoint_head = model.roi_heads.keypoint_predictor = (
        torch.nn.ReLU()
    )
    assert_raises("keypoint head")
    model.rpn.filter_proposals = lambda *arguments: None
    assert_raises(r"model\.rpn\.filter_proposals is not RegionProposalNetwork's own")
    assert not list(tmp_path.iterdir())
