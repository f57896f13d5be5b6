"""Finding the first node at which the network's values part from the expected ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trtpool.checking.reference import Reference
from trtpool.comparison import compare
from trtpool.errors import node_label
from trtpool.graph.precision import NARROW_PREFIX
from trtpool.graph.rewriting import leading_to
from trtpool.graph.uint8 import CARRIED_PREFIX
from trtpool.tensors import Array, is_float

_VALUES_AT_ONCE = 32  # each batch costs a run, and holds its values twice over
_OUTPUT_TYPES = ("FLOAT", "HALF", "BF16", "INT32", "INT64", "BOOL")


@dataclass(frozen=True)
class Parting:
    node: str
    op_type: str
    value: str
    detail: str

    def __str__(self) -> str:
        return f"{node_label(self.node, self.op_type)}, in {self.value!r}: {self.detail}"


def first_parting(
    definition: Any,
    run: Callable[[], Mapping[str, Array]],
    reference: Reference,
    feeds: Mapping[str, Array],
    outputs: Sequence[str],
    tolerance: float,
) -> Parting | None:
    """Among the nodes that lead to these outputs. `run` evaluates the definition as it then is.

    The network's own tensors are exposed. Converting the model with more outputs would give another network.
    """
    tensors = map_values_to_tensors(definition)
    nodes = leading_to(outputs, reference.model.proto.graph)
    values = [(name, node) for node in nodes for name in node.output if name in tensors]
    for start in range(0, len(values), _VALUES_AT_ONCE):
        batch = dict(values[start : start + _VALUES_AT_ONCE])
        with expose_tensors(definition, [tensors[name] for name in batch]):
            results = run()
        for name, want in reference(feeds, list(batch)).items():
            got = results[tensors[name].name]
            # 8-bit values that travel as floats may be a step apart.
            outcome = compare(got, want if is_float(want.dtype) else want.astype(got.dtype), tolerance)
            if not outcome.passed:
                return Parting(batch[name].name, batch[name].op_type, name, outcome.detail)
    return None


def map_values_to_tensors(definition: Any) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for layer in definition:
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            exposable = tensor.dtype.name in _OUTPUT_TYPES and not tensor.is_shape_tensor
            if tensor.is_network_output or (exposable and layer.type.name != "CONSTANT"):
                name = tensor.name.removeprefix(NARROW_PREFIX).removeprefix(CARRIED_PREFIX)
                # The first is the node's own result. A later one is a cast of it.
                tensors.setdefault(name, tensor)
    return tensors


@contextmanager
def expose_tensors(definition: Any, tensors: Sequence[Any]) -> Iterator[None]:
    inner = [tensor for tensor in tensors if not tensor.is_network_output]
    for tensor in inner:
        definition.mark_output(tensor)
    try:
        yield
    finally:
        for tensor in inner:
            definition.unmark_output(tensor)
