"""From the caller's shape options to the range of each input."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from trtpool.errors import TrtpoolError, require
from trtpool.tensors import DTYPES, Bounds, Shape, TensorSpec, format_shape

ShapeOption = Mapping[str, Sequence[int]]
ONLY_INPUT = ""  # the key of a shape or an array whose input was not named


def network_inputs(definition: Any) -> list[Any]:
    return [definition.get_input(index) for index in range(definition.num_inputs)]


def network_outputs(definition: Any) -> list[Any]:
    return [definition.get_output(index) for index in range(definition.num_outputs)]


def with_input_names(values: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Fill in the name that may be left out when there is one input."""
    named = dict(values)
    if ONLY_INPUT in named:
        require(len(names) == 1, f"the inputs are {list(names)}. Say which one is meant, by putting its name first.")
        require(names[0] not in named, f"input {names[0]!r} is given twice. Give it once.")
        named[names[0]] = named.pop(ONLY_INPUT)
    return named


def drop_inputs(values: Any, names: Collection[str]) -> Any:
    """Return a dict by input name without `names`. Any other type is returned as it is, and rejected later."""
    return (
        {name: value for name, value in values.items() if name not in names} if isinstance(values, Mapping) else values
    )


def apply_profile(
    definition: Any,
    options: Mapping[str, ShapeOption | None],
    declared_sizes: Callable[[str, Mapping[str, Bounds]], Bounds | None] = lambda name, others: None,
) -> list[TensorSpec]:
    """Describe the network's inputs, and make static each size that the options leave no room for.

    `options` has the keys "min", "opt" and "max". For an input that holds sizes and that they leave out,
    `declared_sizes` is given its name and the other inputs' ranges.
    """
    tensors = network_inputs(definition)
    names = [tensor.name for tensor in tensors]
    given = {which: _read_option(which, option or {}, names) for which, option in options.items()}
    ranges: dict[str, Bounds] = {}
    unsized: list[Any] = []
    for tensor in sorted(tensors, key=lambda tensor: tensor.is_shape_tensor):
        own = {which: named[tensor.name] for which, named in given.items() if tensor.name in named}
        if own or not (-1 in tensor.shape or tensor.is_shape_tensor):
            ranges[tensor.name] = _bounds(tensor, own)
        elif tensor.is_shape_tensor and not unsized and (declared := declared_sizes(tensor.name, ranges)):
            ranges[tensor.name] = _bounds(tensor, declared._asdict())
        else:
            unsized.append(tensor)
    if unsized:
        raise TrtpoolError(
            f"{'; '.join(map(_describe_unsized, unsized))}. Give one size with --shapes NAME:1x2x3, or a range with "
            "--min-shapes, --opt-shapes and --max-shapes (in Python: min_shapes, opt_shapes and max_shapes)."
        )
    specs = []
    for tensor in tensors:
        bounds = ranges[tensor.name]
        if not tensor.is_shape_tensor:
            tensor.shape = bounds.declared
        dtype = DTYPES[tensor.dtype.name]
        specs.append(TensorSpec(tensor.name, dtype, tuple(tensor.shape), bounds, tensor.is_shape_tensor))
    return specs


def read_profiles(
    profiles: Sequence[Mapping[str, ShapeOption]], names: Sequence[str], ignored_names: Collection[str]
) -> list[dict[str, Bounds]]:
    """The ranges that each of several profiles gives, by input name."""
    keys = {f"{which}_shapes": which for which in Bounds._fields}
    require(
        isinstance(profiles, Sequence)
        and profiles
        and all(isinstance(profile, Mapping) and set(profile) <= set(keys) for profile in profiles),
        f"profiles is {profiles!r}. Pass a list of dicts, each with keys from {list(keys)}.",
    )
    read: list[dict[str, Bounds]] = []
    for index, profile in enumerate(profiles):
        given: dict[str, dict[str, Shape]] = {}
        for key, option in profile.items():
            for name, shape in _read_option(keys[key], drop_inputs(option or {}, ignored_names), names).items():
                given.setdefault(name, {})[keys[key]] = shape
        read.append({name: _completed(name, shapes) for name, shapes in given.items()})
        for name, bounds in read[-1].items():
            _require_ordered(name, bounds)
        ranks = [{name: len(bounds.opt) for name, bounds in each.items()} for each in (read[0], read[-1])]
        require(ranks[0] == ranks[1], f"profiles 0 and {index} differ in their inputs or ranks. Give each the same.")
    return read


def envelope(profiles: Sequence[Mapping[str, Bounds]]) -> dict[str, ShapeOption]:
    """Options for `apply_profile` that cover every profile, and are tuned for the first."""

    def extreme(pick: Callable[..., int], which: str) -> ShapeOption:
        return {
            name: [pick(sizes) for sizes in zip(*(getattr(each[name], which) for each in profiles), strict=True)]
            for name in profiles[0]
        }

    opt = {name: bounds.opt for name, bounds in profiles[0].items()}
    return {"min": extreme(min, "min"), "opt": opt, "max": extreme(max, "max")}


@contextmanager
def inputs_sized(definition: Any, specs: Sequence[TensorSpec], which: str) -> Iterator[None]:
    """Let TensorRT infer every shape at the profile's min, opt or max."""
    tensors = {tensor.name: tensor for tensor in network_inputs(definition)}
    dynamic = [(tensors[spec.name], spec) for spec in specs if -1 in spec.shape]
    for tensor, spec in dynamic:
        tensor.shape = getattr(spec.bounds, which)
    try:
        yield
    finally:
        for tensor, spec in dynamic:
            tensor.shape = spec.shape


def _describe_unsized(tensor: Any) -> str:
    if tensor.is_shape_tensor:
        return f"input {tensor.name!r} holds sizes, so the shape options must give its values"
    return f"input {tensor.name!r} has the dynamic shape {format_shape(tensor.shape)}"


def _read_option(which: str, option: ShapeOption, names: Sequence[str]) -> dict[str, Shape]:
    try:
        shapes = {name: tuple(map(operator.index, shape)) for name, shape in option.items()}
    except (AttributeError, TypeError):
        raise TrtpoolError(f"{which}_shapes is {option!r}. Pass a dict such as {{'x': (1, 3, 224, 224)}}.") from None
    shapes = with_input_names(shapes, names)
    for name in shapes:
        require(name in names, f"a shape is given for {name!r}, which is not an input. The inputs are {list(names)}.")
    return shapes


def _bounds(tensor: Any, given: Mapping[str, Shape]) -> Bounds:
    name, declared = tensor.name, tuple(tensor.shape)
    if not given:
        return Bounds(declared, declared, declared)
    bounds = _completed(name, given)
    if tensor.is_shape_tensor:
        declared = (-1,) * (declared[0] if declared else 1)
    for shape in bounds:
        fits = len(shape) == len(declared) and all(want in (-1, got) for want, got in zip(declared, shape, strict=True))
        require(fits, f"input {name!r} is {format_shape(declared)}, not {format_shape(shape)}. Only a ? can be chosen.")
        require(
            all(abs(size) < 2**31 and (size >= 0 or tensor.is_shape_tensor) for size in shape),
            f"input {name!r} cannot be {shape}. Use sizes from 0 to 2^31 - 1.",
        )
    _require_ordered(name, bounds)
    return bounds


def _completed(name: str, given: Mapping[str, Shape]) -> Bounds:
    require(
        set(given) == {"opt"} or {"min", "max"} <= set(given),
        f"input {name!r} has only its {' and '.join(given)} shape. Give min and max for a range, or opt for one size.",
    )
    opt = given["opt"] if "opt" in given else given["max"]
    return Bounds(given.get("min", opt), opt, given.get("max", opt))


def _require_ordered(name: str, bounds: Bounds) -> None:
    require(
        len(bounds.min) == len(bounds.max) and bounds.admits(bounds.opt),
        f"input {name!r} has min, opt and max shapes {', '.join(map(format_shape, bounds))}. "
        "Keep min <= opt <= max on every axis.",
    )
