"""The results as JSON and as a Markdown table."""

import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.speed.bench import Result
from trtpool import gpu

_PACKAGES = ("trtpool", "tensorrt", "tensorrt-rtx", "nvidia-cuda-nvrtc", "torch", "torchvision", "polygraphy")
_COLUMNS = ("Work", "Ours", "µs", "Peer", "µs", "Speed-up", "Target", "Outcome")


def machine(device: gpu.Device) -> dict[str, str]:
    installed = {each.name.replace("_", "-"): each.version for each in distributions()}
    return {
        "GPU": f"{device.name} (sm_{device.compute_capability})",
        "CUDA driver": gpu.driver_version(),
        "Python": platform.python_version(),
        **{name: installed[name] for name in _PACKAGES if name in installed},
    }


def lines_of(result: Result) -> Iterator[str]:
    for each in result.comparisons:
        outcome = "no peer" if each.speedup is None else "met" if each.speedup >= each.target else "**missed**"
        yield _line(
            *(result.name, each.ours, _microseconds(each.seconds), each.peer, _microseconds(each.peer_seconds)),
            *(f"{each.speedup:.2f}" if each.speedup else "", f"{each.target:g}"),
            f"{outcome} ({each.note})" if each.note else outcome,
        )
    for variant, seconds in () if result.comparisons else result.seconds_by_variant.items():
        yield _line(result.name, variant, _microseconds(seconds), *[""] * 4, "no peer")
    if result.skipped or result.failure:
        yield _line(result.name, *[""] * 6, f"**failed**: {result.failure}" if result.failure else result.skipped)


def write(folder: Path, facts: Mapping[str, str], results: Sequence[Result]) -> None:
    content = {"machine": facts, "rows": list(map(asdict, results))}
    (folder / "speed.json").write_text(json.dumps(content, indent=1), "utf-8")
    heading = [", ".join(f"{name}: {value}" for name, value in facts.items()), ""]
    table = [
        _line(*_COLUMNS),
        "|---|---|--:|---|--:|--:|--:|---|",
        *(line for each in results for line in lines_of(each)),
    ]
    (folder / "speed.md").write_text("\n".join([*heading, *table, ""]), "utf-8")


def _microseconds(seconds: float | None) -> str:
    return f"{seconds * 1e6:.1f}" if seconds else ""


def _line(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
