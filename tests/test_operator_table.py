"""docs/operators.md lists what the registry holds. Run this file to bring it up to date."""

import dataclasses
import inspect
import re
from pathlib import Path

from trtpool.graph.passes.custom_nodes import CUSTOM_NODES
from trtpool.ops.attributes import format_input_counts
from trtpool.ops.base import ALIASES, OPERATORS, WithIndices

PAGE = Path(__file__).parents[1] / "docs/operators.md"
TABLES = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def attribute(field):
    if field.default is dataclasses.MISSING:
        return f"**`{field.name}`**"
    default = list(field.default) if isinstance(field.default, tuple) else field.default
    return (
        f"`{field.name}`"
        if default in ([], None)
        else f"`{field.name}={int(default) if isinstance(default, bool) else default}`"
    )


def tables():
    lines = ["| Operator | Domain | Inputs | Attributes (**required**) |", "|---|---|---|---|"]
    for (domain, name), kind in sorted(OPERATORS.items()):
        inputs = format_input_counts(kind.input_counts)
        attributes = ", ".join(map(attribute, dataclasses.fields(kind)))
        title = f"{name}, with Indices" if issubclass(kind, WithIndices) else name
        lines.append(f"| {title} | {f'`{domain}`' if domain else 'ONNX'} | {inputs} | {attributes} |")
    lines += ["", "| Exporter's node | Tensor inputs | Constant inputs after those |", "|---|---|---|"]
    for (domain, name), alias in sorted(ALIASES.items()):
        settings = ", ".join(f"`{setting}`" for setting in inspect.signature(alias.operator).parameters)
        lines.append(f"| `{domain}::{name}` | {alias.tensors} | {settings} |")
    lines += ["", "| Custom node | Domain | Inputs | Attributes (**required**) |", "|---|---|---|---|"]
    for (domain, name), node_class in sorted(CUSTOM_NODES.items()):
        attributes = ", ".join(map(attribute, dataclasses.fields(node_class)))
        domain_text = {"*": "any", "": "ONNX"}.get(domain, f"`{domain}`")
        lines.append(f"| {name} | {domain_text} | {format_input_counts(node_class.input_counts)} | {attributes} |")
    return "\n".join(lines) + "\n"


def test_the_tables_are_current():
    assert TABLES.search(PAGE.read_text())[0] == tables(), f"run {Path(__file__).name}"


def test_every_operator_has_a_section():
    headings = " ".join(re.findall("^#+ (.*)", PAGE.read_text(), re.MULTILINE)).replace(",", "").split()
    assert {name for _, name in OPERATORS} <= set(headings)


if __name__ == "__main__":
    PAGE.write_text(TABLES.sub(lambda _: tables(), PAGE.read_text()))
