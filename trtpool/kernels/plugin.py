"""A kernel as an ahead-of-time TensorRT plugin: the plan holds its PTX, and runs without Python."""

import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from trtpool.kernels.kernel import Kernel, Variant
from trtpool.kernels.nvrtc import compile_ptx
from trtpool.layers import Tensor

_NAMESPACE = "trtpool"
_TYPE_NAMES = {"float32": "FP32", "float16": "FP16", "int64": "INT64"}


def add_plugin(kernel: Kernel, tensors: Sequence[Tensor]) -> Tensor:
    """Add the kernel to the network, given its node's inputs."""
    layers, dtypes = tensors[0].layers, kernel.variants[0].dtypes
    inputs = [layers.tensor(tensor, dtype, 1).native for tensor, dtype in zip(tensors, dtypes, strict=False)]
    ahead_of_time = True
    return layers.add("plugin", register_plugin(kernel)(*inputs), ahead_of_time)


def register_plugin(kernel: Kernel) -> Any:
    """TensorRT's definition of the plugin. Each kernel is its own plugin, since attributes are compiled in.

    The variants for one pair of formats are its tactics 1, 2...
    """
    trtp = import_module("tensorrt.plugin")
    if registered := getattr(getattr(trtp.op, _NAMESPACE, None), kernel.name, None):
        return registered
    tactics: dict[tuple[str, str], list[Variant]] = {}
    for variant in kernel.variants:
        tactics.setdefault(variant.formats, []).append(variant)
    # Now, because the builder would swallow an error in one of its callbacks.
    ptx = {variant: compile_ptx(variant) for variant in kernel.variants}
    dtypes, output_shape = kernel.variants[0].dtypes, kernel.variants[0].output_shape

    def shapes(inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(tensor.shape_expr) for tensor in inputs]

    def describe(*inputs: Any) -> Any:
        return trtp.from_shape_expr(tuple(output_shape(*shapes(inputs))), inputs[0].dtype)

    def offer(*_: Any) -> list[Any]:
        types = ",".join(_TYPE_NAMES[dtype.name] for dtype in (*dtypes, dtypes[0]))
        return [
            trtp.AutoTuneCombination(
                types, ",".join([*variants[0].input_formats, output_format]), list(range(1, len(variants) + 1))
            )
            for (_, output_format), variants in tactics.items()
        ]

    def implement(*arguments: Any) -> Any:
        *inputs, (output,), tactic = arguments
        variant = tactics[inputs[0].format.name, output.format.name][max(tactic, 1) - 1]  # 0 asks for the default
        launch = variant.launch(*shapes(inputs))
        scalars = trtp.SymIntExprs.from_tuple(tuple(map(trtp.SymInt32, launch.scalars)))
        blocks = trtp.max(launch.blocks, 1)  # an empty batch must not make an empty grid
        sizes = trtp.KernelLaunchParams(grid_x=blocks, block_x=variant.threads, shared_mem=launch.shared_bytes)
        return variant.name, ptx[variant], sizes, scalars

    inputs = {f"input{index}": trtp.TensorDesc for index in range(len(dtypes))}
    tensors = {**inputs, "outputs": tuple[trtp.TensorDesc]}  # type: ignore[name-defined]
    identifier = f"{_NAMESPACE}::{kernel.name}"
    trtp.register(identifier)(_declare(describe, inputs, trtp.TensorDesc))
    trtp.autotune(identifier)(_declare(offer, tensors, list[trtp.AutoTuneCombination]))  # type: ignore[name-defined]
    compiled = tuple[str, bytes, trtp.KernelLaunchParams, trtp.SymExprs]  # type: ignore[name-defined]
    trtp.aot_impl(identifier)(_declare(implement, {**tensors, "tactic": int}, compiled))
    return getattr(getattr(trtp.op, _NAMESPACE), kernel.name)


def _declare(function: Callable[..., Any], parameters: dict[str, Any], result: Any) -> Callable[..., Any]:
    """TensorRT takes a plugin's schema from its functions' signatures."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    declared = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in parameters.items()]
    function.__signature__ = inspect.Signature(declared, return_annotation=result)  # type: ignore[attr-defined]
    return function
