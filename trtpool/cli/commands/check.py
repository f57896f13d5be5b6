"""`trtpool check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import trtpool
from trtpool.cli.options import INPUTS_HELP, PATH, conversion_options
from trtpool.cli.output import conclude, json_option, print_json, say, section, warn

if TYPE_CHECKING:
    from trtpool.checking.check import Trial


@click.command()
@click.argument("model", type=PATH)
@click.option("-i", "--inputs", metavar="FILE", multiple=True, help=f"Use these, not seeded inputs: {INPUTS_HELP}")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="The seed of the inputs.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1),
    help="The allowed error, as a share of an output's largest magnitude.  [default: by the precision]",
)
@conversion_options
@json_option
def check(model: Path, inputs: tuple[str, ...], seed: int, tolerance: float | None, **options: Any) -> None:
    """Compare the engine, or its simulation where there is no GPU, with ONNX Runtime."""
    from trtpool.checking.check import Check
    from trtpool.cli.arrays import read_arrays
    from trtpool.cli.progress import build_progress
    from trtpool.graph.passes.select_outputs import select_outputs
    from trtpool.walker.examples import Example

    own_inputs = read_arrays(inputs) if inputs else None
    if own_inputs and not any(options[f"{which}_shapes"] for which in ("min", "opt", "max")):
        options["opt_shapes"] = {name: Example(array) for name, array in own_inputs.items()}
    source = select_outputs(model, options.pop("outputs"))
    network = trtpool.convert(source, **options)
    for warning in network.warnings:
        warn(warning)
    with build_progress() as progress:
        comparison = Check(source, network, progress)
    if comparison.why_simulated:
        subject = "simulation"
        say(f"Running the simulation on the CPU, since {comparison.why_simulated}.")
    else:
        subject = "engine"
        say(f"Running the engine on the GPU, with {network.runtime}.")
    if tolerance is None:
        default, number_format = comparison.default_tolerance()
        say(f"Tolerance: {default:g} of each output's largest magnitude ({number_format})")
    trials = []
    for trial in comparison.trials(tolerance, seed, own_inputs):
        _report(trial)
        trials.append(trial)
    passed, outside = all(trial.passed for trial in trials), list(comparison.reference.outside_onnxruntime)
    if outside:
        section("Expected values came from NumPy references for", outside)
    verdict = f"PASSED: the {subject} matches" if passed else f"FAILED: the {subject} differs from"
    conclude(f"{verdict} ONNX Runtime.", fg="green" if passed else "red", bold=True)
    print_json(
        {
            "passed": passed,
            "subject": subject,
            "runtime": str(network.runtime),
            "trials": trials,
            "outside_onnxruntime": outside,
            "warnings": network.warnings,
        }
    )
    click.get_current_context().exit(0 if passed else 1)


def _report(trial: "Trial") -> None:
    from trtpool.tensors import format_shape

    sizes = ", ".join(f"{name!r} {format_shape(shape)}" for name, shape in trial.shapes.items())
    lines = [f"{name!r}: {'ok' if each.passed else 'MISMATCH'}, {each.detail}" for name, each in trial.outputs.items()]
    if trial.remark:
        lines.append(trial.remark)
    if trial.parting:
        lines.append(f"results first part at {trial.parting}")
    section(f"{trial.title.capitalize()} ({sizes})", lines)
