import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtpool
from support import (
    assert_close,
    assert_matches_onnxruntime,
    assert_matches_reference,
    live_kinds,
    noise,
    one_node,
    onnxruntime_outputs,
    reference_of,
    text_model,
)
from trtpool.ops.rounding import round_half_away
from trtpool.simulation import arithmetic

F = np.float32
OURS = {"domain": "trtpool"}
# By name: the operator, its attributes, and the input's channels.
FORMS = {
    "align": ("RoiAlign", {"output_height": 2, "output_width": 3, "sampling_ratio": 2}, 2),
    "align_many_samples": ("RoiAlign", {"output_height": 2, "output_width": 2, "sampling_ratio": 13}, 1),
    "align_adaptive": ("RoiAlign", {"output_height": 3, "output_width": 2}, 2),
    "align_unshifted": ("RoiAlign", {"output_width": 7, "coordinate_transformation_mode": "output_half_pixel"}, 2),
    "align_max": ("RoiAlign", {"output_height": 2, "output_width": 2, "sampling_ratio": 3, "mode": "max"}, 2),
    "align_max_adaptive": ("RoiAlign", {"output_height": 2, "output_width": 3, "mode": "max"}, 2),
    "max": ("MaxRoiPool", {"pooled_shape": [3, 2]}, 2),
    "max_one_bin": ("MaxRoiPool", {"pooled_shape": [1, 1]}, 1),
    "ps_average": ("PSROIPool", {**OURS, "output_dim": 2, "group_size": 2, "pooled_size": [3]}, 8),
    "ps_torchvision": ("PSROIPool", {**OURS, "mode": "torchvision", "output_dim": 2, "pooled_size": [2, 3]}, 12),
    "ps_bilinear": (
        "PSROIPool",
        {**OURS, "mode": "bilinear", "output_dim": 2, "group_size": 4, "spatial_bins_y": 2, "spatial_bins_x": 3},
        12,
    ),
    "ps_bilinear_one_bin": ("PSROIPool", {**OURS, "mode": "bilinear", "output_dim": 2, "spatial_bins_y": 3}, 6),
    "ps_align": ("PSROIAlign", {**OURS, "pooled_size": [2, 3], "sampling_ratio": 3}, 12),
    "ps_align_adaptive": ("PSROIAlign", {**OURS, "pooled_size": [2]}, 8),
    "deformable": (
        "DeformablePSROIPool",
        {**OURS, "output_dim": 4, "group_size": 2, "pooled_size": [3], "part_size": 2, "trans_std": 0.2}
        | {"sample_per_part": 3, "spatial_bins_x": 2},
        16,
    ),
}
STANDARD = [name for name, (_, attributes, _) in FORMS.items() if "domain" not in attributes]


def random_boxes(count, images, height, width, seed=0):
    """On quarters, so that ties occur. Some are reversed, and some outside the map."""
    random = np.random.default_rng(seed)
    corners = np.round(random.uniform(-0.3, 1.3, (count, 2, 2)) * (width, height) * 4) / 4
    corners[2:] = np.sort(corners[2:], axis=1)
    return np.column_stack([random.integers(0, images, count), corners.reshape(count, 4)]).astype(F)


def feeds_for(name, rois, images=2, height=9, width=11, dtype=F, scale=1):
    """`rois` is in cells of the map."""
    op_type, attributes, channels = FORMS[name]
    rois = np.array(rois, F).reshape(-1, 5)
    rois[:, 1:] /= np.tile((width, height), 2) * scale if attributes.get("mode") == "bilinear" else scale
    feeds = {"x": noise(images, channels, height, width, dtype=dtype), "rois": rois}
    if op_type == "RoiAlign":
        feeds |= {"rois": rois[:, 1:].copy(), "images": np.nan_to_num(rois[:, 0], nan=-1).astype(np.int64)}
    if op_type == "DeformablePSROIPool":
        feeds["offsets"] = noise(len(rois), 4, 2, 2, dtype=dtype)
    return feeds


def check(run, name, *feeds, **more):
    return assert_matches_reference(run, FORMS[name][0], *feeds, **FORMS[name][1], **more)


def reference(name, feeds):
    return reference_of(FORMS[name][0], feeds, **FORMS[name][1])


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=4)
@given(st.data())
def test_random_boxes_and_shapes(run, name, data):
    dtype, scale = data.draw(st.sampled_from([F, np.float16])), data.draw(st.sampled_from([1.0, 0.0625, 0.3]))
    feeds = []
    for count in data.draw(st.sampled_from([(0, 1, 9), (9,), (0,)])):
        sizes = [data.draw(st.integers(1, most)) for most in (3, 24, 24)]
        feeds.append(feeds_for(name, random_boxes(count, *sizes, seed=sum(sizes)), *sizes, dtype, scale))
    check(run, name, *feeds, spatial_scale=scale)


@pytest.mark.parametrize("name", FORMS)
def test_dynamic_shapes_with_no_boxes_among_them(run, name):
    shapes = {0: (1, 1, 1), 1: (3, 20, 4), 30: (2, 17, 33)}
    check(run, name, *(feeds_for(name, random_boxes(count, *sizes), *sizes) for count, sizes in shapes.items()))


@pytest.mark.parametrize("name", STANDARD)
def test_the_reference_matches_onnxruntime(name):
    feeds = feeds_for(name, random_boxes(60, 2, 9, 11)[2:])
    want = onnxruntime_outputs(one_node(FORMS[name][0], feeds, opset=21, **FORMS[name][1]), feeds)["y"]
    assert_close(reference(name, feeds), want)


@pytest.mark.parametrize("opset", [10, 15, 16, 21])
def test_roi_align_shifts_by_half_a_pixel_from_opset_16(run, opset):
    feeds = feeds_for("align", random_boxes(9, 2, 9, 11)[2:])
    assert_matches_onnxruntime(run, one_node("RoiAlign", feeds, opset=opset, **FORMS["align"][1]), feeds)


@pytest.mark.parametrize("name", FORMS)
def test_a_bad_row_gives_zeros_and_affects_no_other(run, name):
    good = [[0, 1, 1, 6, 7], [1, 2, 0, 9, 5]]
    bad = [[batch, 1, 1, 6, 6] for batch in (2, -1, 3e9, np.nan)]
    bad += [[1, np.nan, 1, 6, 6], [0, 1, 1, 6, np.nan], [0, -np.inf, 0, np.inf, 5], [1, 0, 0, 3e38, 5]]
    feeds = feeds_for(name, good + bad)
    (got,) = run(check(run, name, feeds), feeds)
    assert not got["y"][2:].any()
    assert_close(got["y"][:2], reference(name, {key: each[:2] for key, each in feeds.items()}))


@pytest.mark.parametrize("name", FORMS)
def test_boxes_far_larger_than_the_map(run, name):
    rois = [[0, -300, -200, 400, 500], [1, 3, -5000, 4, 7000], [0, -40, 2, 3, 3], [1, 1e4, 1e4, 3e4, 3e4]]
    rois += [[0, -(2**19) + 0.5, 2, 2**19 - 77, 4]]
    check(run, name, feeds_for(name, rois), floor=1e-3)


@pytest.mark.parametrize("name", ["align_adaptive", "align_max_adaptive", "ps_align_adaptive"])
def test_an_absurd_box_takes_no_longer_than_the_map(run, name):
    """Past 2^20 cells float32 cannot tell neighbouring samples apart, so those rows have no exact value."""
    feeds = feeds_for(name, [[0, -1e12, -1e12, 1e12, 1e12], [1, 0, 0, 1e20, 1e25], [0, 1, 1, 5, 5]])
    (got,) = run(trtpool.convert(one_node(FORMS[name][0], feeds, **FORMS[name][1]), plugins="off"), feeds)
    assert np.abs(got["y"]).max() <= np.abs(feeds["x"]).max()
    assert_close(got["y"][2], reference(name, feeds)[2])


@pytest.mark.parametrize("name", [name for name in FORMS if "max" not in name])
def test_a_nan_in_the_map_stays_in_its_own_bins(run, name):
    feeds = feeds_for(name, [[0, 0.3, 0.3, 3.2, 3.2], [0, 5, 5, 10, 8], [1, 0, 0, 10, 8]])
    feeds["x"][0, :, 1:3, 1:3] = np.nan
    (got,) = run(check(run, name, feeds), feeds)
    assert np.isnan(got["y"]).any((1, 2, 3)).tolist() == [True, False, False]


@pytest.mark.parametrize("name", FORMS)
def test_geometry_is_float32_under_a_float16_map(run, name):
    rois = random_boxes(12, 2, 9, 11)
    check(run, name, feeds_for(name, rois, dtype=np.float16, scale=1e-4), spatial_scale=1e-4)  # beyond 65,504


@pytest.mark.parametrize("name", ["ps_torchvision", "ps_bilinear"])
def test_channels_last(run, name):
    feeds = feeds_for(name, random_boxes(9, 2, 9, 11))
    moved = feeds | {"x": np.moveaxis(feeds["x"], 1, 3).copy()}
    (got,) = run(check(run, name, moved, layout="NHWC"), moved)
    assert_close(got["y"], np.moveaxis(reference(name, feeds), 1, 3))


@pytest.mark.parametrize("name", FORMS)
def test_no_matrix_product_is_used(name):
    """TensorRT may compute one in TF32, and TensorRT-RTX has none in float32 for Turing."""
    feeds = feeds_for(name, random_boxes(20, 2, 9, 11))
    network = trtpool.convert(one_node(FORMS[name][0], feeds, **FORMS[name][1]), plugins="off")
    assert "MATRIX_MULTIPLY" not in live_kinds(network)


def test_adaptive_roi_align_keeps_its_precision():
    feeds = feeds_for("align_adaptive", random_boxes(20, 2, 30, 40), 2, 30, 40)
    feeds["x"] += 100
    got = trtpool.convert(one_node("RoiAlign", feeds, **FORMS["align_adaptive"][1]), plugins="off").simulate(feeds)
    np.testing.assert_allclose(got["y"], reference("align_adaptive", feeds), atol=3e-4)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxRoiPool", {"pooled_shape": [7, 1]}),
        ("PSROIPool", {**OURS, "mode": "torchvision", "output_dim": 1, "pooled_size": [7, 1]}),
        ("PSROIAlign", {**OURS, "pooled_size": [7, 1]}),
    ],
)
def test_bins_survive_a_gpu_that_multiplies_by_the_reciprocal(monkeypatch, op_type, attributes):
    feeds = {"x": noise(1, 7, 140, 3), "rois": F([[0, 0, 0, 2, length] for length in range(130)])}
    monkeypatch.setitem(arithmetic._BINARY, "DIV", lambda a, b: a * (1 / b))
    got = trtpool.convert(one_node(op_type, feeds, **attributes), plugins="off").simulate(feeds)
    assert_close(got["y"], reference_of(op_type, feeds, **attributes))


def test_values_worked_out_by_hand():
    def pooled(op_type, box, **attributes):
        feeds = {"x": np.arange(16, dtype=F).reshape(1, 1, 4, 4), "rois": F([[0, *box]])}
        return reference_of(op_type, feeds, **OURS, **attributes).item()

    assert pooled("PSROIPool", (0, 0, 3, 3), output_dim=1) == 7.5
    assert pooled("PSROIPool", (0, 0, 4, 4), output_dim=1, mode="torchvision") == 5  # no last row or column
    assert pooled("PSROIPool", (0, 0, 1, 0.5), output_dim=1, mode="bilinear") == 4 * 0.75 + 1.5
    assert pooled("PSROIAlign", (1, 1, 3, 2), pooled_size=[1]) == 4 * 1 + 1.5
    assert np.isnan(pooled("PSROIAlign", (1, 1, 1, 2), pooled_size=[1]))
    assert pooled("DeformablePSROIPool", (1, 2, 2, 2), output_dim=1, sample_per_part=2) == 4 * 1.75 + 1
    assert round_half_away(F([0.5, 2.5, -0.5, 0.49999997])).tolist() == [1, 3, -1, 0]


@pytest.mark.parametrize(
    ("name", "changes", "attributes", "message"),
    [
        ("align", {"rois": noise(2, 5)}, {}, r"one row of \(x1"),
        ("align", {"images": np.zeros(3, np.int64)}, {}, "one for each box"),
        ("align", {}, {"sampling_ratio": 10**6}, "sampling_ratio is 1000000"),
        ("max", {}, {"pooled_shape": [0, 2]}, r"pooled_shape is \[0, 2\]"),
        ("max", {"x": noise(2, 9, 11)}, {}, "rank 3"),
        ("ps_align", {}, {"pooled_size": [5]}, "multiple of 25 channels"),
        ("ps_bilinear", {}, {"spatial_bins_x": 2}, "8 channels"),
        ("ps_average", {}, {"pooled_size": [2, 3]}, "two equal ones"),
        ("deformable", {"offsets": noise(2, 6, 2, 2)}, {}, "K divides output_dim"),
        ("deformable", {}, {"part_size": 3}, "2K x 3 x 3"),
    ],
)
def test_bad_nodes(name, changes, attributes, message):
    feeds = feeds_for(name, random_boxes(2, 2, 9, 11)) | changes
    with pytest.raises(trtpool.TrtpoolError, match=f"^node 'pool'.*{message}"):
        trtpool.convert(one_node(FORMS[name][0], feeds, **FORMS[name][1] | attributes))


@pytest.mark.parametrize("settings", ['mode="max"', 'mode="avg"', "sampling_ratio=2"])
def test_inside_a_branch(run, settings):
    align = f"RoiAlign<output_height=2, output_width=2, {settings}>"
    model = text_model(
        "(float[2,2,9,11] x, float[R,4] rois, int64[R] images, bool c) => (float[R,2,2,2] y)",
        f"""y = If<then_branch = t() => (float[R,2,2,2] a) {{ a = {align}(x, rois, images) }},
                   else_branch = e() => (float[R,2,2,2] b) {{ n = Neg(x)  b = {align}(n, rois, images) }}>(c)""",
    )
    feeds = [feeds_for("align", random_boxes(count, 2, 9, 11)[2:]) for count in (3, 9)]
    assert_matches_onnxruntime(run, model, *({**each, "c": np.array(c)} for each in feeds for c in (True, False)))
