"""The 32-byte sectors that each kernel moves, counted from its own loads and stores under emulation. No GPU is needed.

Each row of the benchmark table runs with fewer images or channels, in the variants that its full size would get.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import TABLE, Workload
from tests.emulation import Sectors, count_sectors
from trtpool.comparison import TOLERANCES, compare
from trtpool.kernels.formats import LINEAR, pitch
from trtpool.kernels.forms import form_of
from trtpool.kernels.kernel import Launch, Variant, ceil_div
from trtpool.kernels.reduction import Reduction
from trtpool.kernels.roi import Layout, Roi

_HERE = Path(__file__).parent
_PLAIN_BLOCK = 512


class Count(NamedTuple):
    """The plain kernel reads only what its outputs need, so its distinct sectors are the least possible."""

    variant: Variant
    ours: Sectors
    plain: Sectors


def reduced(workload: Workload) -> Workload:
    _, _, height, width = workload.shape
    if workload.boxes:
        return workload.resized((1, 64 if workload.channel_step == 1 else 9 * 49, height, width), workload.boxes)
    return workload.resized((1, 2048 if height * width < 256 else 256, height, width), 0)


def counts(workload: Workload, small: Workload, every_tactic: bool) -> Iterator[Count]:
    form = form_of(workload.operator, *workload.operands())
    assert form
    if isinstance(form, Roi):  # its channels are compiled in, so the GPU shrinks with them
        blocks = form.blocks_to_fill_a_gpu * small.shape[1] / workload.shape[1]
        form = form_of(small.operator, *small.operands())
        assert isinstance(form, Roi)
        form = replace(form, blocks_to_fill_a_gpu=blocks)
    arrays = small.inputs()
    want = small.operator.reference(*arrays)

    def count(variant: Variant) -> Sectors:
        got, sectors = count_sectors(variant, arrays)
        outcome = compare(got, want, TOLERANCES[small.dtype])
        assert outcome.passed, f"{small}, {variant}: {outcome.detail}"
        return sectors

    plain: dict[tuple[str, str], Sectors] = {}
    for variant in form.kernel().variants:
        if variant.formats not in plain:
            plain[variant.formats] = count(_plain(form, variant.formats, small.shape[1]))
        elif not every_tactic:
            continue
        yield Count(variant, count(variant), plain[variant.formats])


def _plain(form: Reduction | Roi, formats: tuple[str, str], channels: int) -> Variant:
    def blocks(*shapes: Sequence[Any]) -> int:
        return int(ceil_div(math.prod(form.operator.output_shape(*shapes)), _PLAIN_BLOCK))

    if isinstance(form, Reduction):
        return form.variant(
            *("plain", str(_HERE / "plain_reduction.cu")),
            lambda x: Launch(blocks(x), (*x[:2], *form.sizes(x))),
            formats[0],
            CHANNELS_LAST=formats[0] != LINEAR,
            BLOCK=_PLAIN_BLOCK,
        )
    sizes = zip(formats, (channels, form.depth), strict=True)
    pitches = (0 if name == LINEAR else pitch(name, size) for name, size in sizes)
    return form.variant(
        *("plain", str(_HERE / "plain_roi.cu")),
        lambda *shapes: Launch(blocks(*shapes), form.scalars(*shapes)),
        Layout(formats, *pitches),
        WIDE=1,
        BLOCK=_PLAIN_BLOCK,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sectors", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="count only the rows whose names hold this")
    parser.add_argument("--all", action="store_true", help="count every tactic, not only the first of each format")
    args = parser.parse_args()
    print("| Work | Channels | Variant | Least | Moved | Moved, plain | Requested | Requested, plain |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    for workload in TABLE:
        # The exponent makes no difference to what is read. Sectors are counted only where there is a peer to time.
        if args.only not in str(workload) or getattr(workload.operator, "p", 3) != 3 or not workload.targets:
            continue
        small = reduced(workload)
        names: list[object] = [workload, small.shape[1]]
        for variant, ours, plain in counts(workload, small, args.all):
            sectors = (plain.distinct, ours.moved, plain.moved, ours.requested, plain.requested)
            print("|", " | ".join(map(str, [*names, variant, *(f"{count:,}" for count in sectors)])), "|", flush=True)
            names = ["", ""]


if __name__ == "__main__":
    main()
