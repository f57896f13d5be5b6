"""Options that several commands share. Each also has trtexec's spelling."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from trtpool.cli.shapes import parse_shapes

Command = Callable[..., None]
INPUTS_HELP = "FILE.npy for a model's only input, NAME=FILE.npy, or an .npz of arrays by name."
SHAPE_OPTIONS = ("shapes", "min_shapes", "opt_shapes", "max_shapes")


class _Path(click.Path):  # type: ignore[type-arg,unused-ignore]
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # shells leave the ~ of --output=~/a alone


PATH = _Path(path_type=Path, readable=False)  # a bad file is status 1, and has a message of its own
shape_option = functools.partial(click.option, metavar="SHAPES", multiple=True)
alias = functools.partial(click.option, hidden=True)  # for trtexec's options that are more than another name
plugin_library_option = click.option(
    "--plugin-library",
    "--staticPlugins",
    "--dynamicPlugins",
    "plugin_libraries",
    type=PATH,
    multiple=True,
    help="A library of your own TensorRT plugins.",
)


def one_of(**choices: Any) -> Any:
    """The value of whichever was given, of two ways to say one thing."""
    given = [value for value in choices.values() if value is not None]
    if len(given) != 1:
        first, second = choices
        raise click.UsageError(
            f"Give {first}, or else --{second}, but not both." if given else f"Missing argument '{first}'."
        )
    return given[0]


def read_shapes(name: str, texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    try:
        return parse_shapes(texts)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=f"'--{name.replace('_', '-')}'") from error


def read_profile(texts: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """From the texts of SHAPE_OPTIONS to `trtpool.convert`'s three."""
    profile = {name: read_shapes(name, texts.get(name, ())) for name in SHAPE_OPTIONS}
    shapes = profile.pop("shapes")
    if both := {name for ranged in profile.values() for name in ranged} & set(shapes):
        raise click.UsageError(f"{min(both) or 'the input'!r} has both --shapes and a range. Give one or the other.")
    profile["opt_shapes"] |= shapes
    return profile


def _workspace(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    size = text and re.sub(r"(?i)^workspace:", "", text.strip())
    if size and ":" in size:
        raise click.BadParameter("only the workspace pool can be limited. Write it as 512M or workspace:512M.")
    return f"{size}M" if size and size[-1].isdigit() else size


def _refuse_calibration(context: click.Context, option: click.Parameter, given: bool) -> None:
    if given:
        raise click.UsageError(
            f"{option.opts[0]} needs weak typing, which TensorRT has removed. Use --fp16, or give a quantized model: "
            "its Q/DQ nodes are followed with no option."
        )


def conversion_options(command: Command) -> Command:
    """Adds options of `trtpool.convert`, which the command receives under their Python names."""
    flag = functools.partial(alias, is_flag=True)

    @shape_option("--shapes", help="One size for each dynamic input, as x:1x3x256x128,y:4.")
    @shape_option("--min-shapes", "--minShapes", help="The smallest sizes of a range.")
    @shape_option("--opt-shapes", "--optShapes", help="The sizes to tune for.  [default: the largest]")
    @shape_option("--max-shapes", "--maxShapes", help="The largest sizes of a range.")
    @click.option(
        "--outputs",
        metavar="NAMES",
        multiple=True,
        callback=lambda context, option, names: names or None,
        help="Cut the model at these tensors, as a,b.  [default: the model's own outputs]",
    )
    @click.option(
        "--precision",
        type=click.Choice(["fp16", "bf16"], case_sensitive=False),
        help="Compute in half precision where that is safe. Also --fp16 or --bf16.  [default: the model's own types]",
    )
    @click.option(
        "--plugins",
        type=click.Choice(["auto", "on", "off"], case_sensitive=False),
        default="auto",
        show_default=True,
        help="CUDA plugins: auto uses each one that passes its self-test on this GPU.",
    )
    @click.option(
        "--runtime",
        type=click.Choice(["auto", "tensorrt", "rtx"], case_sensitive=False),
        default="auto",
        show_default=True,
        help="auto is TensorRT where it is installed and there is a GPU, and TensorRT-RTX otherwise.",
    )
    @click.option("--no-tf32", "--noTF32", is_flag=True, help="Keep float32 products at full precision.")
    @click.option(
        "--workspace",
        "--memPoolSize",
        metavar="SIZE",
        callback=_workspace,
        help="The most scratch memory that a layer may use, as 512M or 2G. A bare number is in MiB.",
    )
    @click.option(
        "--optimization-level",
        "--builderOptimizationLevel",
        type=click.IntRange(0, 5),
        help="Higher builds for longer, and may run faster.  [default: 3]",
    )
    @plugin_library_option
    @flag("--fp16")
    @flag("--bf16")
    @flag("--stronglyTyped", expose_value=False)  # which every network is
    @flag("--int8", expose_value=False, callback=_refuse_calibration)
    @flag("--fp8", expose_value=False, callback=_refuse_calibration)
    @flag("--best", expose_value=False, callback=_refuse_calibration)
    @functools.wraps(command)
    def with_options(precision: str | None, fp16: bool, bf16: bool, no_tf32: bool, **options: Any) -> None:
        precisions = {each for each in (precision, fp16 and "fp16", bf16 and "bf16") if each}
        if len(precisions) > 1:
            raise click.UsageError("Both fp16 and bf16 are asked for. Choose one.")
        options |= read_profile({name: options.pop(name) for name in SHAPE_OPTIONS})
        command(precision=next(iter(precisions), None), tf32=not no_tf32, **options)

    return with_options


def loading_options(command: Command) -> Command:
    """Adds options of `trtpool.load`, likewise."""
    for option in (
        click.option("--allow-host-code", is_flag=True, help="Run the CPU code in a version-compatible engine."),
        plugin_library_option,
        click.option("--device", type=click.IntRange(0), help="The GPU's index.  [default: 0]"),
    ):
        command = option(command)
    return command
