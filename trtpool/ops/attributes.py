"""From an ONNX node to its operator. The operator's fields are the schema."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

import numpy as np
import onnx
from onnx import helper

from trtpool.errors import TrtpoolError, require
from trtpool.ops.base import ALIASES, OPERATORS, Alias, Operator
from trtpool.tensors import Array

NEWEST_OPSET = onnx.defs.onnx_opset_version()
_TYPE_DESCRIPTIONS = {
    bool: "0 or 1",
    int: "an integer",
    float: "a number",
    tuple[int, ...]: "a list of integers",
    tuple[float, ...]: "a list of numbers",
}


def is_registered(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) in OPERATORS or (node.domain, node.op_type) in ALIASES


def node_inputs(node: onnx.NodeProto) -> list[str]:
    """Those that its operator takes. One is blank only if the operator has a default for it."""
    if alias := ALIASES.get((node.domain, node.op_type)):
        return list(node.input[: alias.tensors])
    names = list(node.input)
    while names and not names[-1]:
        names.pop()
    return names + [""] * (max(OPERATORS[node.domain, node.op_type].default_inputs, default=-1) + 1 - len(names))


def count_used_outputs(node: onnx.NodeProto, used_values: Collection[str]) -> int:
    """The number of outputs up to the last that is in `used_values`, and at least 1."""
    return max((count for count, name in enumerate(node.output, start=1) if name and name in used_values), default=1)


def format_input_counts(counts: Collection[int]) -> str:
    return f"{min(counts)} to {max(counts)}" if len(counts) > 2 else " or ".join(map(str, counts))


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {
        attribute.name: None if attribute.ref_attr_name else helper.get_attribute_value(attribute)
        for attribute in node.attribute
    }


def read_operator(
    node: onnx.NodeProto,
    opset: int = NEWEST_OPSET,
    constant: Callable[[str], Array | None] = lambda name: None,
) -> Operator:
    if alias := ALIASES.get((node.domain, node.op_type)):
        return _read_alias(node, alias, constant)
    operator = OPERATORS[node.domain, node.op_type]
    inputs = node_inputs(node)
    given = all(name or index in operator.default_inputs for index, name in enumerate(inputs))
    require(
        len(inputs) in operator.input_counts and given and node.output,
        f"its inputs are {inputs}. Give it {format_input_counts(operator.input_counts)}, and an output.",
    )
    return make_operator(operator, operator.defaults_at(opset) | read_attributes(node))


def make_operator[Schema](operator: type[Schema], attributes: dict[str, Any]) -> Schema:
    """Create the dataclass `operator` from `attributes`, which are checked against its fields."""
    fields = {field.name: field for field in dataclasses.fields(operator)}  # type: ignore[arg-type]
    values = {}
    for name, value in attributes.items():
        if name not in fields:
            close = difflib.get_close_matches(name, fields, 1)
            fix = f"Did you mean {close[0]!r}?" if close else f"Remove it: the attributes are {list(fields)}."
            raise TrtpoolError(f"it has no attribute {name!r}. {fix}")
        values[name] = _read(name, value, fields[name].type)
    for name, field in fields.items():
        require(name in values or field.default is not dataclasses.MISSING, f"{name} is required. Set that attribute.")
    return operator(**values)


def _read_alias(node: onnx.NodeProto, alias: Alias, constant: Callable[[str], Array | None]) -> Operator:
    settings = inspect.signature(alias.operator).parameters
    require(
        len(node.input) == alias.tensors + len(settings) and all(node.input) and node.output and not node.attribute,
        f"its inputs are {list(node.input)}. Give it {alias.tensors}, then {', '.join(settings)}, and no attributes.",
    )
    values = []
    for setting, name in zip(settings.values(), node.input[alias.tensors :], strict=True):
        if (value := constant(name)) is None:
            raise TrtpoolError(f"its {setting.name} is not a constant. Export it with a fixed {setting.name}.")
        values.append(_read(setting.name, value.item() if value.size == 1 else value, setting.annotation))
    return alias.operator(*values)


def _read(name: str, value: Any, expected_type: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if expected_type == float | None:
        return None if value is None else _read(name, value, float)
    if get_origin(expected_type) is Literal:
        choices = get_args(expected_type)
        require(value == "" or value in choices, f"{name} is {value!r}. Use one of {list(choices)}.")
        return value or choices[0]
    if get_origin(expected_type) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        item_type = get_args(expected_type)[0]
        if all(isinstance(item, Real if item_type is float else Integral) for item in items):
            return tuple(map(item_type, items))
    elif isinstance(value, int | float) and (
        expected_type is float or value in (0, 1) or (expected_type is int and value % 1 == 0)
    ):
        return expected_type(value)
    raise TrtpoolError(f"{name} is {value!r:.60}. Make it {_TYPE_DESCRIPTIONS[expected_type]}.")
