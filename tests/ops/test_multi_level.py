"""Pyramid levels, and the chunked gather loops of every operator whose tap count depends on the ROI."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtpool
from benchmarks.costs import count_work, measure_build
from benchmarks.real_sizes import BATCH_CASES, Case
from kernel_corners import ALL_CASES
from support import assert_close, assert_matches_reference, convert_for, noise, one_node
from trtpool.ops.impl.roi import chunking

F = np.float32
BINS = {"output_height": 2, "output_width": 3}


def make_rois(count, seed=0, batch_size=2, max_side=60):
    random = np.random.default_rng(seed)
    starts = random.uniform(-5, 50, (count, 2))
    ends = starts + max_side ** random.random((count, 2))
    return np.column_stack([random.integers(0, batch_size, count), starts, ends]).astype(F)


@settings(max_examples=10)
@given(st.integers(0, 999), st.integers(2, 4), st.integers(0, 2))
def test_default_levels_match_torchvision(run, seed, level_count, ratio):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    feeds = {f"p{level}": noise(1, 2, 128 >> level, 128 >> level, seed=level) for level in range(level_count)}
    on_thresholds = [[0, 3, 5, 3 + side, 5 + side] for side in (0, 111.5, 112, 223.5, 224, 448)]
    feeds["rois"] = np.vstack([make_rois(12, seed, 1, 600), on_thresholds, [[0, 9, 0, 3, 8]]]).astype(F)
    *feature_maps, rois = map(torch.from_numpy, feeds.values())
    pooler = ops.MultiScaleRoIAlign(list(range(level_count)), (2, 3), ratio)
    expected = pooler(dict(enumerate(feature_maps)), [rois[:, 1:]], [(512, 512)]).numpy()
    model = one_node(
        "MultiLevelRoiAlign", feeds, domain="trtpool", spatial_scales=pooler.scales, sampling_ratio=ratio, **BINS,
        coordinate_transformation_mode="output_half_pixel",
    )  # fmt: skip
    assert_close(run(convert_for(model, feeds), feeds, build=False)[0]["y"], expected, floor=1)


@pytest.mark.parametrize("dtype", [F, np.float16])
def test_dynamic_levels_and_roi_count(run, dtype):
    feeds = [
        {f"p{level}": noise(batch_size, 3, size >> level, size + 3, dtype=dtype, seed=level) for level in range(3)}
        | {"rois": make_rois(count, batch_size=batch_size)}
        for batch_size, size, count in ((1, 4, 0), (3, 30, 20), (2, 17, 1))
    ]
    levels = {"spatial_scales": [0.5, 0.25, 0.125], "level_thresholds": [0.0, 30.0, 200.0]}
    assert_matches_reference(run, "MultiLevelRoiAlign", *feeds, domain="trtpool", sampling_ratio=2, **BINS, **levels)


@pytest.mark.parametrize(
    "name", [name for name in ALL_CASES if name.startswith(("multi", "rotated", "crop", "precise"))]
)
def test_layers_pass_the_kernels_edge_cases(run, name):
    case = ALL_CASES[name]
    (outputs,) = run(trtpool.convert(case.model, plugins="off"), case.feeds, build=False)
    assert_close(outputs["y"], case.expected)


def test_each_roi_is_gathered_once_whatever_the_level_count():
    def count_gathered_bytes(level_count):
        feeds = {f"p{level}": noise(2, 64, 16, 16) for level in range(level_count)} | {"rois": make_rois(50)}
        scales = [0.25] * level_count
        model = one_node("MultiLevelRoiAlign", feeds, domain="trtpool", spatial_scales=scales, sampling_ratio=2, **BINS)
        return count_work(trtpool.convert(model, plugins="off"), feeds)[1].gathered_bytes

    assert count_gathered_bytes(5) < 1.02 * count_gathered_bytes(1)


VARIABLE_TAP_NODES = {
    "MultiLevelRoiAlign": {"domain": "trtpool", "spatial_scales": [0.5], **BINS},
    "RotatedRoiAlign": {"domain": "trtpool", "spatial_scales": [0.5], **BINS},
    "PrRoIPool": {"domain": "mmcv", "pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.5},
    "PSROIPool": {"domain": "trtpool", "output_dim": 1, "group_size": 2, "spatial_scale": 0.5},
    "PSROIAlign": {"domain": "trtpool", "pooled_size": [2], "spatial_scale": 0.5},
}


@pytest.mark.parametrize("op_type", VARIABLE_TAP_NODES)
def test_chunks_keep_the_order_of_the_rois(run, monkeypatch, op_type):
    monkeypatch.setattr(chunking, "_CHUNK_VOLUME", 48)
    feeds = []
    for count in 0, 1, 12, 29:
        rois = make_rois(count, seed=count)
        rois[5:6, 0], rois[7:8, 2] = 9, np.nan
        rois = np.column_stack([rois, noise(count)]) if op_type == "RotatedRoiAlign" else rois
        feeds.append({"x": noise(2, 4, 20 + count, 31), "rois": rois})
    network = assert_matches_reference(run, op_type, *feeds, **VARIABLE_TAP_NODES[op_type])
    assert "ITERATOR" in {layer.type.name for layer in network.definition}


def count_adaptive_flops(batch_size, length, rois):
    feeds = {"x": noise(batch_size, 64, length, length), "rois": rois[:, 1:], "batch": rois[:, 0].astype(np.int64)}
    model = one_node("RoiAlign", feeds, output_height=7, output_width=7)
    return count_work(trtpool.convert(model, plugins="off"), feeds)[1].flops


def test_adaptive_roi_align_costs_only_what_its_rois_cover(monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK_VOLUME", 2**15)
    rois = make_rois(200, batch_size=1, max_side=30)
    flops = count_adaptive_flops(1, 90, rois)
    assert count_adaptive_flops(4, 200, rois) == flops
    assert count_adaptive_flops(1, 90, np.tile(rois, (3, 1))) < 3.05 * flops
    with_large_roi = np.vstack([rois, F([[0, 0, 0, 90, 90]])])  # it has over 10 times the others' mean tap count
    assert count_adaptive_flops(1, 90, with_large_roi) < 2 * flops


@pytest.mark.parametrize("name", BATCH_CASES)
def test_roi_align_at_batch_8_builds_for_turing_in_3_gb(name):
    assert measure_build(Case.named(name, runtime="rtx", gpus=["75", "86"]).network)[1] < 3e9


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"spatial_scales": [1.0]}, "spatial_scales has 1 values"),
        ({}, "level_thresholds has 0 values"),
        ({"spatial_scales": [1.0, 0.5], "level_thresholds": [9.0, 0.0]}, "ascending"),
        ({"spatial_scales": [1.0, 0.0]}, r"spatial_scales is \[1.0, 0.0\]"),
        ({"spatial_scales": [1.0, 0.5], "padding_mode": "border"}, "Set sampling_ratio"),
    ],
)
def test_invalid_attributes_raise(attributes, message):
    feeds = {"a": noise(2, 2, 8, 8), "b": noise(2, 2, 4, 4), "rois": make_rois(3)}
    with pytest.raises(trtpool.TrtpoolError, match=f"^node 'pool'.*{message}"):
        trtpool.convert(one_node("MultiLevelRoiAlign", feeds, domain="trtpool", **BINS, **attributes))
