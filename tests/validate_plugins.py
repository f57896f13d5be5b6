"""Run by test_plugins.py, in a process where `tensorrt` is TensorRT 11's bindings without a builder.

TensorRT's own code checks each plugin's schema, creates it, lists its formats and tactics, and evaluates the shapes
and launch of each. Only the builder's symbolic integers are replaced, by plain ones.
"""

import operator
from types import SimpleNamespace

import tensorrt as trt
import tensorrt.plugin as trtp

from kernel_corners import ALL_CASES, SAMPLE
from trtpool.kernels.plugin import register_plugin

OPERATIONS = {
    "SUM": operator.add,
    "SUB": operator.sub,
    "PROD": operator.mul,
    "FLOOR_DIV": operator.floordiv,
    "MAX": max,
}


class Dimension:
    def __init__(self, value):
        self.value = value


class Scalars(dict):
    """Unlike a dict, it can take the attribute `nbSymExprs`."""


trt.IDimensionExpr = Dimension
trt.DimsExprs = lambda rank: [None] * rank
BUILDER = SimpleNamespace(
    constant=Dimension, operation=lambda op, a, b: Dimension(OPERATIONS[op.name](a.value, b.value))
)

TYPES = {"float32": trt.float32, "float16": trt.float16, "int64": trt.int64}


def described(shape, dtype, memory_format="LINEAR"):
    description = trt.DynamicPluginTensorDesc()
    description.desc.type, description.desc.format = dtype, getattr(trt.TensorFormat, memory_format)
    description.desc.dims = description.min = description.opt = description.max = trt.Dims(shape)
    return description


def check_variant(plugin, variant, shapes, tensors):
    """As the builder asks for a tactic's launch and then its code."""
    sizes, scalars = SimpleNamespace(), Scalars()
    plugin.get_launch_params(None, tensors, len(shapes), sizes, scalars, BUILDER)
    entry, ptx = plugin.get_kernel([each.desc for each in tensors[:-1]], [tensors[-1].desc])
    launch = variant.launch(*shapes)
    assert entry == variant.name and f".entry {entry}(".encode() in ptx
    assert ptx.count(f".param .u32 {entry}_param".encode()) == scalars.nbSymExprs
    assert ptx.count(f"{entry}_param".encode(), 0, ptx.index(b")", ptx.index(b".entry"))) == len(tensors) + len(scalars)
    assert list(scalars.values()) == list(launch.scalars)
    assert (sizes.grid_x, sizes.block_x, sizes.shared_mem) == (
        max(launch.blocks, 1),
        variant.threads,
        launch.shared_bytes,
    )


assert trt.__version__.startswith("11.")
trtp._tensor.SymExprImpl = lambda expression: expression._expr.value
for name in SAMPLE:
    case = ALL_CASES[name]
    kernel = case.kernel
    assert register_plugin(kernel) is register_plugin(case.kernel)
    creator = trt.get_plugin_registry().get_creator(kernel.name, "1", "trtpool")
    request = trt.QuickPluginCreationRequest.STRICT_AOT
    plugin = creator.create_plugin(
        kernel.name, "trtpool", trt.PluginFieldCollection([]), trt.TensorRTPhase.BUILD, request
    )

    types = [TYPES[dtype.name] for dtype in kernel.variants[0].dtypes]
    shapes = [array.shape or (1,) for array in case.arrays[: len(types)]]
    assert plugin.get_output_data_types(types, list(map(len, shapes))) == types[:1]
    (output,) = plugin.get_output_shapes([list(map(Dimension, shape)) for shape in shapes], [], BUILDER)
    assert tuple(size.value for size in output) == case.expected.shape

    ends, types = [*shapes, case.expected.shape], [*types, types[0]]
    offered = plugin.get_supported_format_combinations(list(map(described, ends, types)), len(shapes))
    reached = []
    for start in range(0, len(offered), len(ends)):
        combination = offered[start : start + len(ends)]
        formats = [each.format.name for each in combination]
        assert [each.type for each in combination] == types and formats[:-1] in [
            variant.input_formats for variant in kernel.variants
        ]
        tensors = list(map(described, ends, types, formats))
        plugin.configure_plugin(tensors[:-1], tensors[-1:])
        variants = [variant for variant in kernel.variants if variant.formats == (formats[0], formats[-1])]
        for tactic, variant in zip([0, *sorted(plugin.get_valid_tactics())], variants[:1] + variants, strict=True):
            plugin.set_tactic(tactic)
            check_variant(plugin, variant, shapes, tensors)
        reached += variants
    assert set(reached) == set(kernel.variants)
    print(name)
