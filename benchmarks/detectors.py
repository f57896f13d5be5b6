"""Faster and Mask R-CNN: the build's time and activation memory, and the simulation's agreement with PyTorch.

PYTHONPATH=models python -m benchmarks.detectors [--backbone tiny]
"""

import argparse
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

import trtpool
import trtpool.torch
from benchmarks.costs import measure_build
from detector import ARCHITECTURES, IMAGE_SIZES, create_detector
from trtpool.tensors import Array


def compare_detections(
    outputs: Mapping[str, Array], image_index: int, expected: Mapping[str, Array]
) -> dict[str, float]:
    """Return the largest error in each output. Rounding may swap two scores, so rows are paired by box and label."""
    count = outputs["num_detections"][image_index]
    errors = {"num_detections": float(abs(count - len(expected["boxes"])))}
    if count and len(expected["boxes"]):
        actual = {name: outputs[name][image_index, :count] for name in expected}
        distances = np.abs(expected["boxes"][:, None] - actual["boxes"]).sum(2)
        rows = (distances + (expected["labels"][:, None] != actual["labels"])).argmin(1)
        errors |= {name: float(np.abs(actual[name][rows] - values).max()) for name, values in expected.items()}
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", choices=IMAGE_SIZES, default="resnet50")
    args = parser.parse_args()
    print("| Model | Precision | Convert | Build | Activations | Detections | Largest errors |\n" + "|---" * 7 + "|")
    for architecture in ARCHITECTURES:
        model, images = create_detector(architecture, args.backbone), torch.rand(1, 3, *IMAGE_SIZES[args.backbone])
        with torch.no_grad():
            expected = {name: tensor.numpy() for name, tensor in model(list(images))[0].items()}
        with tempfile.TemporaryDirectory() as directory:
            trtpool.torch.export(model, images, path := Path(directory, "model.onnx"))
            for precision in None, "fp16":
                start = time.perf_counter()
                network = trtpool.convert(path, precision=precision, plugins="off")
                convert_seconds = time.perf_counter() - start
                build_seconds, activation_bytes = measure_build(network)
                errors = {} if precision else compare_detections(network.simulate({"images": images}), 0, expected)
                cells = [architecture, precision or "float32", f"{convert_seconds:.1f} s", f"{build_seconds:.1f} s"]
                cells += [f"{activation_bytes / 1e6:,.0f} MB", str(len(expected["boxes"]))]
                cells.append(", ".join(f"{name} {error:.1g}" for name, error in errors.items()))
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
