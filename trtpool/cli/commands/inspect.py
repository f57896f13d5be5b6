"""`trtpool inspect`."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trtpool.cli.options import PATH, conversion_options
from trtpool.cli.output import conclude, json_option, print_json, say, section
from trtpool.cli.shapes import format_entry

if TYPE_CHECKING:
    from trtpool.inspection.pooling_report import PoolingReport
    from trtpool.tensors import Bounds


@click.command()
@click.argument("file", type=PATH)
@click.option("--no-build", is_flag=True, help="Leave out the trial build, which takes a while for a large model.")
@conversion_options
@json_option
def inspect(file: Path, no_build: bool, **options: Any) -> None:
    """Describe a model and all that would stop its build, or an engine."""
    from trtpool.files import ENGINE, what_file_is

    sound = _engine(file) if what_file_is(file) == ENGINE.name else _model(file, not no_build, options)
    click.get_current_context().exit(0 if sound else 1)


def _model(path: Path, build: bool, options: dict[str, Any]) -> bool:
    from trtpool.cli.progress import build_progress
    from trtpool.inspection.model_report import inspect_model

    with build_progress() as progress:
        report = inspect_model(path, build, progress, **options)
    arguments = _shape_arguments(report.shapes)
    print_json({"kind": "model", "file": path, **vars(report), "shape_options": arguments})
    say(f"Model: {click.format_filename(path)} (opset {report.opset}, {_count(report.nodes, 'node')})")
    section("Inputs", report.inputs)
    section("Outputs", report.outputs)
    section(
        "Shape options" + " (the dynamic sizes are examples: put in your own)" * report.shapes_are_examples,
        [shlex.join(arguments) or "none needed"],
    )
    section("Pooling nodes", (line for node in report.pooling for line in _pooling_lines(node)))
    if report.warnings:
        section("Warnings", report.warnings)
    if report.problems:
        at = " at the example sizes" * report.shapes_are_examples
        conclude(f"{_count(len(report.problems), 'problem')} would stop a build{at}:", fg="red", bold=True)
        for problem in report.problems:
            conclude(f"  {problem}")
    else:
        conclude("It builds." if report.built else "It converts. The builder was not tried.", fg="green", bold=True)
    return not report.problems


def _shape_arguments(ranges: "Mapping[str, Bounds]") -> list[str]:
    varies = any(each.min != each.max for each in ranges.values())
    options = {f"--{which}-shapes": which for which in ("min", "opt", "max")} if varies else {"--shapes": "opt"}
    arguments = []
    for option, which in options.items() if ranges else ():
        arguments += [option, ",".join(format_entry(name, getattr(each, which)) for name, each in ranges.items())]
    return arguments


def _pooling_lines(node: "PoolingReport") -> Iterator[str]:
    yield f"{node.name!r} ({node.op_type})"
    settings = (
        f"{name}={list(value) if isinstance(value, tuple) else value}" for name, value in node.attributes.items()
    )
    yield f"  attributes:    {', '.join(settings) or 'none'}"
    if not node.becomes:
        yield "  becomes:       not known until the problems are mended"
        return
    yield f"  input:         {node.input_shape}"
    yield f"  output:        {node.output_shape or 'as an input of the model says'}"
    yield f"  becomes:       {node.becomes}"
    yield f"  parser alone:  {node.parser_alone or 'not asked, since the model writes this as other nodes'}"


def _engine(path: Path) -> bool:
    from trtpool.inference.facts import engine_facts
    from trtpool.inference.header import format_gpus

    facts = engine_facts(path)
    header = facts.header
    print_json({"kind": "engine", "file": path, **vars(facts)})
    say(f"Engine: {click.format_filename(path)} ({header.actual_size / 1e6:.1f} MB)")
    say(f"Runtime: {header}")
    if header.gpus:
        say(f"GPUs: {format_gpus(header.gpus)}")
    if facts.why_not_loaded:
        conclude(f"Its tensors, profiles and layers cannot be shown: {facts.why_not_loaded}", fg="yellow")
        return not header.truncated
    for index, inputs in enumerate(facts.profiles):
        section(f"Inputs (profile {index})", inputs)
    section("Outputs", facts.outputs)
    section(f"Layers ({len(facts.layers)})", facts.layers)
    return True


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
