"""The native layers of each operator at the size of a real model: their number, memory, work and build time.

python -m benchmarks.real_sizes [--only TEXT] [--large-rois] [--check]
"""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser

import trtpool
from benchmarks.costs import count_work, measure_build
from benchmarks.networks import live_layers, tensor_bytes
from benchmarks.workloads import generate_rois
from trtpool.checking.samples import sample_inputs
from trtpool.ops.boxes import RoiOperator
from trtpool.profile import network_inputs, network_outputs
from trtpool.tensors import Array

MEAN = 100  # of the maps: a sum that cancels would show

_RFCN = "float[1,3969,38,63] x, float[300,5] rois"
_FPN = "float[1,256,200,304] x, float[1000,4] rois, int64[1000] images"
_FPN_BATCH = "float[8,256,200,304] x, float[8000,4] rois, int64[8000] images"
_INDEXED = "float[1,256,200,304] x, float[1000,5] rois"
_PYRAMID = ", ".join(f"float[1,256,{200 >> level},{336 >> level}] x{level}" for level in range(4))
_BINS = "output_height=7, output_width=7"
_SCALES = "spatial_scales=[0.25,0.125,0.0625,0.03125]"
_PSROI = "output_dim=81, group_size=7, spatial_scale=0.0625"
_ALIGN = f"{_BINS}, spatial_scale=0.25"
_HALVING = "kernel_shape=[2,2], strides=[2,2]"

# Each has its inputs and its nodes, in ONNX's text syntax.
CASES = {
    "PSROIPool, average": (_RFCN, f"y = trtpool.PSROIPool<{_PSROI}>(x, rois)"),
    "PSROIPool, torchvision": (_RFCN, f'y = trtpool.PSROIPool<{_PSROI}, mode="torchvision">(x, rois)'),
    "PSROIPool, bilinear": (
        _RFCN,
        f'y = trtpool.PSROIPool<{_PSROI}, mode="bilinear", spatial_bins_y=7, spatial_bins_x=7>(x, rois)',
    ),
    "PSROIAlign, adaptive": (_RFCN, "y = trtpool.PSROIAlign<pooled_size=[7], spatial_scale=0.0625>(x, rois)"),
    "DeformablePSROIPool, 4x4 samples": (
        f"{_RFCN}, float[300,2,7,7] offsets",
        f"y = trtpool.DeformablePSROIPool<{_PSROI}, sample_per_part=4, trans_std=0.1>(x, rois, offsets)",
    ),
    "RoiAlign, 2x2 samples": (_FPN, f"y = RoiAlign<{_ALIGN}, sampling_ratio=2>(x, rois, images)"),
    "RoiAlign, adaptive": (_FPN, f"y = RoiAlign<{_ALIGN}>(x, rois, images)"),
    "RoiAlign, adaptive maximum": (_FPN, f'y = RoiAlign<{_ALIGN}, mode="max">(x, rois, images)'),
    **{
        f"MultiLevelRoiAlign, {title}": (
            f"{_PYRAMID}, float[1000,5] rois",
            f"y = trtpool.MultiLevelRoiAlign<{_BINS}, {_SCALES}, {attributes}>(x0, x1, x2, x3, rois)",
        )
        for title, attributes in {
            "2x2 samples": "sampling_ratio=2",
            "adaptive": "sampling_ratio=0",
            "adaptive maximum": 'mode="max"',
        }.items()
    },
    **{
        f"RotatedRoiAlign, {title}": (
            "float[1,256,200,304] x, float[1000,6] rois",
            f"y = trtpool.RotatedRoiAlign<{_BINS}, spatial_scales=[0.25], sampling_ratio={ratio}>(x, rois)",
        )
        for title, ratio in (("2x2 samples", 2), ("adaptive", 0))
    },
    "CropAndResize": (_INDEXED, f"y = trtpool.CropAndResize<{_BINS}>(x, rois)"),
    "PrRoIPool": (_INDEXED, "y = mmcv.PrRoIPool<pooled_height=7, pooled_width=7, spatial_scale=0.25>(x, rois)"),
    "MaxRoiPool": (
        "float[1,512,38,63] x, float[300,5] rois",
        "y = MaxRoiPool<pooled_shape=[7,7], spatial_scale=0.0625>(x, rois)",
    ),
    "CumulativePool": ("float[1,128,128,128] x", "y = trtpool.CumulativePool<axis=2>(x)"),
    "MaxPool with Indices, MaxUnpool": (
        "float[4,64,360,480] x",
        f"pooled, indices = MaxPool<{_HALVING}>(x)  y = MaxUnpool<{_HALVING}>(pooled, indices)",
    ),
    **{
        f"Adaptive{kind}Pool to {size}": (
            "float[1,2048,65,65] x",
            f"y = trtpool.Adaptive{kind}Pool<output_size=[{size},{size}]>(x)",
        )
        for kind in ("Avg", "Max")
        for size in (1, 2, 3, 6)
    },
}
BATCH_CASES = {
    "RoiAlign, 2x2 samples, batch 8": (_FPN_BATCH, CASES["RoiAlign, 2x2 samples"][1]),
    "RoiAlign, adaptive, batch 8": (_FPN_BATCH, CASES["RoiAlign, adaptive"][1]),
}


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    network: trtpool.Network

    @classmethod
    def named(cls, name: str, **options: Any) -> "Case":
        inputs, nodes = (CASES | BATCH_CASES)[name]
        header = '<ir_version: 10, opset_import: ["": 21, "trtpool": 1, "mmcv": 1]>'
        model = onnx.parser.parse_model(f"{header} case ({inputs}) => (float[?,?,?,?] y) {{ {nodes} }}")
        return cls(model, trtpool.convert(model, plugins="off", **options))

    @property
    def io_bytes(self) -> int:
        definition = self.network.definition
        return sum(map(tensor_bytes, network_inputs(definition) + network_outputs(definition)))

    def inputs(self, large_rois: bool = False) -> dict[str, Array]:
        """The ROIs have a detector's sizes or, with `large_rois`, corners anywhere on the feature map."""
        feeds, node = sample_inputs(self.network, self.model.graph, "opt", seed=0), self.network.pooling[0]
        level_count = len(node.operator.get_data_inputs(len(node.inputs)))
        feeds |= {name: feeds[name] + MEAN for name in node.inputs[:level_count]}
        is_normalized = getattr(node.operator, "mode", "") == "bilinear" and "PSROIPool" in node.op_type
        if isinstance(node.operator, RoiOperator) and not (large_rois or is_normalized):
            shapes = [feeds[name].shape for name in node.inputs[:level_count]]
            rois = generate_rois(node.operator, shapes, len(feeds["rois"]))
            feeds |= dict(zip(node.inputs[level_count:], rois, strict=False))
        return feeds

    def expected(self, feeds: Mapping[str, Array]) -> Array:
        values = dict(feeds)
        for node, pooling in zip(self.model.graph.node, self.network.pooling, strict=True):
            outputs = pooling.operator.compute_outputs([values[name] for name in node.input], len(node.output))
            values.update(zip(node.output, outputs, strict=True))
        return values["y"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose names contain this")
    parser.add_argument("--large-rois", action="store_true", help="put the ROIs' corners anywhere on the feature map")
    parser.add_argument("--check", action="store_true", help="also compare the simulation with the reference")
    args = parser.parse_args()
    columns = ["Case", "Layers", "Activations", "Multiple", "GFLOP", "Gathered", "Build", *["Error"] * args.check]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in (name for name in CASES | BATCH_CASES if args.only in name):
        case = Case.named(name)
        seconds, activation_bytes = measure_build(case.network)
        feeds = case.inputs(args.large_rois)
        outputs, work = count_work(case.network, feeds)
        cells = [name, len(live_layers(case.network.definition)), f"{activation_bytes / 1e6:,.0f} MB"]
        cells += [f"{activation_bytes / case.io_bytes:.1f}", f"{work.flops / 1e9:.2f}"]
        cells += [f"{work.gathered_bytes / 1e6:,.0f} MB", f"{seconds:.2f} s"]
        if args.check:
            cells.append(f"{np.abs(outputs['y'] - case.expected(feeds)).max() / MEAN:.0e}")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
