"""A plugin's self-test: the node alone, on this GPU."""

import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from trtpool import gpu
from trtpool.building import build_plan
from trtpool.comparison import TOLERANCES, compare
from trtpool.inference.engine import Engine
from trtpool.kernels.kernel import Kernel
from trtpool.kernels.launch import run_variant
from trtpool.kernels.plugin import add_plugin
from trtpool.layers import Layers, Tensor
from trtpool.ops.base import Operand, Operator
from trtpool.profile import apply_profile
from trtpool.runtime import Runtime
from trtpool.tensors import Array, Bounds, Shape, TensorSpec, is_float

_SHAPE_CHANGES = 200
_TOLERATED_GROWTH = 2**20  # bytes. The driver takes memory in steps of 2 MiB
_INCIDENTAL_LAYERS = {"CAST", "SHUFFLE", "SQUEEZE", "UNSQUEEZE"}


def trial_bounds(operand: Operand) -> Bounds:
    """A count that depends on the data, as of boxes after NMS, is tried over a typical range."""
    return Bounds(
        *(
            tuple(size if size >= 0 else typical for size in shape)
            for shape, typical in zip(operand.bounds, (0, 300, 1000), strict=True)
        )
    )


def _sample_inputs(operator: Operator, operands: Sequence[Operand], shapes: Sequence[Shape]) -> dict[str, Array]:
    random, feeds = np.random.default_rng(0), {}
    for index, operand in enumerate(operands):
        values = operand.value if operand.value is not None else operator.sample_input(index, shapes, random)
        if values is None:
            assert is_float(operand.dtype)
            values = random.standard_normal(shapes[index], np.float32)
        feeds[f"input{index}"] = np.asarray(values, operand.dtype)
    return feeds


class Trial:
    """Each `why_` method gives how the plugin fails, if it does. They raise TrtpoolError if it cannot run at all."""

    def __init__(self, operator: Operator, operands: Sequence[Operand], kernel: Kernel, runtime: Runtime) -> None:
        self._operator, self._operands, self._kernel, self._runtime = operator, operands, kernel, runtime
        self._bounds = [trial_bounds(operand) for operand in operands]
        self._plans: dict[bool, Any] = {}

    def why_wrong(self) -> str | None:
        """The engine holds one variant, and in the real network TensorRT may pick another, so each is run as well."""
        for feeds in self._feeds.values():
            arrays = list(feeds.values())
            want = self._operator.reference(*arrays)
            for variant in (None, *self._kernel.variants):
                got = run_variant(variant, arrays) if variant else self._plugin(feeds)["y"]
                outcome = compare(got, want, TOLERANCES[want.dtype.name])
                if not outcome.passed:
                    return f"its self-test gave wrong results ({variant or 'in an engine'}: {outcome.detail})"
        return None

    def why_slower(self) -> str | None:
        stock, usual = self._engine(with_plugin=False), self._feeds[tuple(each.opt for each in self._bounds)]
        ratio = statistics.median(self._plugin.seconds_on_gpu(usual) / stock.seconds_on_gpu(usual) for _ in range(5))
        return f"it took {ratio:.2f}x the time of stock layers in its self-test" if ratio > 1 else None

    def why_leaking(self) -> str | None:
        device, feeds = gpu.Device(), list(self._feeds.values())
        if len(feeds) == 1:
            return None
        # A CUDA graph takes memory of its own, and is replayed without a change of shape.
        engine = self._engine(with_plugin=True, cuda_graphs=False)
        for each in feeds:  # its buffers grow to their full size
            engine(each)
        free = device.free_bytes()
        for call in range(_SHAPE_CHANGES):
            engine(feeds[call % len(feeds)])
        growth = free - device.free_bytes()
        return f"it lost {growth >> 20} MiB as shapes changed in its self-test" if growth > _TOLERATED_GROWTH else None

    def stock_is_one_layer(self) -> bool:
        """Whether the stock form is a single pooling or reduction, which is one of TensorRT's own kernels."""
        _builder, layers, _ = self._network(with_plugin=False)
        makers = {layer.get_output(0).name: layer for layer in layers.definition if layer.num_outputs}
        kinds, name = [], "y"
        while name in makers:  # back along the data, which leaves out the arithmetic of sizes
            kinds.append(makers[name].type.name)
            name = makers[name].get_input(0).name if makers[name].num_inputs else ""
        return [kind for kind in kinds if kind not in _INCIDENTAL_LAYERS] in (["POOLING"], ["REDUCE"])

    @cached_property
    def _feeds(self) -> dict[tuple[Shape, ...], dict[str, Array]]:
        """For each different one of the min, opt and max shapes."""
        distinct = dict.fromkeys(zip(*self._bounds, strict=True))
        return {shapes: _sample_inputs(self._operator, self._operands, shapes) for shapes in distinct}

    @cached_property
    def _plugin(self) -> Engine:
        return self._engine(with_plugin=True)

    def _engine(self, with_plugin: bool, cuda_graphs: bool = True) -> Engine:
        if with_plugin not in self._plans:
            builder, layers, specs = self._network(with_plugin)
            self._plans[with_plugin] = build_plan(self._runtime, builder, layers.definition, specs)
        return Engine(self._plans[with_plugin], self._runtime, cuda_graphs=cuda_graphs)

    def _network(self, with_plugin: bool) -> tuple[Any, Layers, list[TensorSpec]]:
        """From inputs "input0", "input1"... to the output "y"."""
        builder, definition = self._runtime.create_network()
        layers = Layers(self._runtime, definition)
        bounds = {f"input{index}": each for index, each in enumerate(self._bounds)}
        tensors = [
            definition.add_input(name, self._runtime.data_type(operand.dtype), each.declared)
            for (name, each), operand in zip(bounds.items(), self._operands, strict=True)
        ]
        options = {which: {name: getattr(each, which) for name, each in bounds.items()} for which in Bounds._fields}
        specs = apply_profile(definition, options)
        inputs = [Tensor(layers, tensor) for tensor in tensors]
        result = add_plugin(self._kernel, inputs) if with_plugin else self._operator.lower(inputs, self._operands)
        result = layers.add("identity", result) if result in inputs else result  # a window of one cell
        result.native.name = "y"
        definition.mark_output(result.native)
        return builder, layers, specs
