"""Adding an operator to your own INetworkDefinition: `trtpool.add.MaxPool(network, x, kernel_shape=(3, 3))`.

There is one call for each operator, under its name. It takes the network, the node's inputs as ITensors or as constant
arrays, and its attributes as keywords. It returns the output ITensor, or a tuple of them if there are several.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from trtpool.errors import TrtpoolError, require
from trtpool.layers import Layers, Tensor
from trtpool.ops.attributes import format_input_counts, make_operator
from trtpool.ops.base import OPERATORS, Operand, Operator, WithIndices
from trtpool.runtime import select_runtime
from trtpool.tensors import Bounds


def _add(kind: type[Operator], network: Any, inputs: list[Any], indices: bool, attributes: dict[str, Any]) -> Any:
    require(type(network).__name__ == "INetworkDefinition", "pass the INetworkDefinition first.")
    runtime = select_runtime("rtx" if "rtx" in type(network).__module__ else "tensorrt")
    require(
        network.get_flag(runtime.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED),
        "the builder may change this network's number formats. Create it with the STRONGLY_TYPED flag.",
    )
    operator, layers = make_operator(kind, attributes), Layers(runtime, network)
    require(not indices or isinstance(operator, WithIndices), "it has no indices. Leave that option out.")
    while inputs and inputs[-1] is None:
        inputs.pop()
    inputs += [None] * (max(kind.default_inputs, default=-1) + 1 - len(inputs))
    inputs = [kind.default_inputs.get(index) if each is None else each for index, each in enumerate(inputs)]
    require(
        len(inputs) in kind.input_counts and all(each is not None for each in inputs),
        f"give it {format_input_counts(kind.input_counts)} input(s), and its attributes as keywords.",
    )
    tensors, operands = zip(*(_operand(layers, each) for each in inputs), strict=True)
    operator.validate(*operands)
    output_count = 1 + indices if isinstance(operator, WithIndices) else len(kind.output_dtypes)
    y, *other_outputs = operator.lower_outputs(tensors, operands, output_count)
    if y is tensors[0]:  # a window of one cell
        y = layers.add("identity", y)
    return tuple(output.native for output in (y, *other_outputs)) if other_outputs else y.native


def _operand(layers: Layers, value: Any) -> tuple[Tensor, Operand]:
    if isinstance(value, layers.trt.ITensor):
        tensor = Tensor(layers, value)
        return tensor, Operand(tensor.dtype, Bounds(tensor.shape, tensor.shape, tensor.shape))
    array = np.asarray(value)
    require(
        array.dtype.kind in "fiu", f"an input is a {type(value).__name__}. Pass an ITensor, or an array of numbers."
    )
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    return layers.weight(array), Operand.of(array, constant=True)


def _call_for(kind: type[Operator]) -> Callable[..., Any]:
    def call(network: Any, /, *inputs: Any, indices: bool = False, **attributes: Any) -> Any:
        try:
            return _add(kind, network, list(inputs), indices, attributes)
        except TrtpoolError as error:
            raise TrtpoolError(f"{kind.__name__}: {error}") from error

    call.__name__ = call.__qualname__ = kind.__name__
    call.__doc__ = f"Add {kind.__name__} to the network. Its attributes: {inspect.signature(kind)}"
    return call


_CALLS = {name: _call_for(kind) for (_, name), kind in OPERATORS.items()}
__all__ = sorted(_CALLS)
globals().update(_CALLS)
