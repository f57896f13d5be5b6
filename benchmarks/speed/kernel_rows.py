"""A kernel beside its peers. Nothing here needs TensorRT."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from benchmarks.speed.bench import Bench, Comparison, Result, describe, mismatch, require_match
from benchmarks.speed.peers import time_copy, time_torch
from benchmarks.workloads import COPY, Workload
from trtpool.kernels.formats import LINEAR
from trtpool.kernels.forms import kernel_for
from trtpool.kernels.kernel import Variant
from trtpool.kernels.launch import Loaded
from trtpool.ops.base import Operand
from trtpool.tensors import Array

_CHECKED_BOXES, _CHECKED_IMAGES = 32, 2


def measure_kernel(workload: Workload, bench: Bench, result: Result) -> None:
    """Every variant is checked and timed. The fastest for NCHW and for channels-last input then meet the peers."""
    arrays = workload.inputs()
    rows, want = _reference_rows(workload, arrays)
    kernel = kernel_for(workload.operator, *map(Operand.of, arrays))
    assert kernel
    times: dict[bool, dict[Variant, float]] = {}
    whole = None
    for variant in kernel.variants:
        with closing(Loaded(variant, arrays, bench.device, bench.stream)) as loaded:
            got = loaded.run()
            require_match(variant, got[rows], want)
            # The other rows must have been written, and alike by every variant.
            whole = np.nan_to_num(got) if whole is None else whole
            require_match(variant, got, whole)
            seconds = result.seconds_by_variant[str(variant)] = bench.seconds(loaded.enqueue)
            times.setdefault(variant.formats[0] == LINEAR, {})[variant] = seconds
    fastest = [min(each.items(), key=lambda item: item[1]) for each in times.values()]
    assert whole is not None

    for peer, target in workload.targets.items():
        theirs, share, note = None, 1.0, ""
        try:
            if peer == COPY:
                theirs, share = time_copy(arrays[0], bench), (arrays[0].nbytes + whole.nbytes) / (2 * arrays[0].nbytes)
            else:
                got, theirs = time_torch(peer, workload.operator, arrays, bench)
                # Not a failure: torchvision fuses its box arithmetic, and in float16 rounds it.
                note = (detail := mismatch(got, whole)) and f"the peer differs: {detail}"
        except Exception as error:  # a missing or broken peer costs only its own comparison
            note = describe(error)
        result.comparisons += [
            Comparison(str(variant), ours, peer, target, theirs, theirs and share * theirs / ours, note)
            for variant, ours in fastest
        ]


def _reference_rows(workload: Workload, arrays: Sequence[Array]) -> tuple[Array, Array]:
    """Some boxes or images from the first to the last, and their results. NumPy would take minutes over all."""
    count, most = (workload.boxes, _CHECKED_BOXES) if workload.boxes else (len(arrays[0]), _CHECKED_IMAGES)
    rows = np.linspace(0, count - 1, min(count, most)).astype(int)
    level_count = len(workload.feature_map_shapes) if workload.boxes else 0
    chosen = [*arrays[:level_count], *(array[rows] for array in arrays[level_count:])]
    return rows, workload.operator.reference(*chosen)
