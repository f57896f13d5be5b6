"""`convert`, `build`, and the Network between them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from trtpool.build_options import BuildOptions
from trtpool.building import Progress, build_plan
from trtpool.errors import ConversionError, TrtpoolError, require
from trtpool.files import PathLike, refuse_to_overwrite, replacing
from trtpool.graph.model import Model, ModelSource, load_model
from trtpool.graph.nodes import fed_inputs
from trtpool.graph.passes.select_outputs import select_outputs
from trtpool.layers import Layers
from trtpool.profile import ShapeOption, drop_inputs, envelope, network_outputs, read_profiles
from trtpool.runtime import Runtime, select_runtime
from trtpool.simulation.evaluator import simulate
from trtpool.tensors import DTYPES, Array, TensorSpec, prepare_inputs
from trtpool.walker.consistency import sized_by_data
from trtpool.walker.parsing import DATA_DEPENDENT
from trtpool.walker.plugin_choice import PLUGIN_MODES
from trtpool.walker.walk import walk

if TYPE_CHECKING:
    from trtpool.serving.triton import TritonModel


class Network:
    """A converted model, as `convert` returns it. Keep it for as long as its `definition` is in use."""

    def __init__(
        self,
        model: Model,
        runtime: Runtime,
        shapes: Mapping[str, ShapeOption | None],
        profiles: Sequence[Mapping[str, ShapeOption]] | None,
        plugins: str,
        precision: str | None,
        options: BuildOptions,
    ) -> None:
        self.runtime, self.options, self.precision = runtime, options, precision
        self.sources = model.files
        self._builder, self.definition = runtime.create_network()
        self._layers = Layers(runtime, self.definition)
        names = [value.name for value in fed_inputs(model.proto.graph)]
        ranges = [] if profiles is None else read_profiles(profiles, names, model.removed_inputs)
        shapes = {selector: drop_inputs(option, model.removed_inputs) for selector, option in shapes.items()}
        self._walked = walk(model, self._layers, envelope(ranges) if ranges else shapes, plugins, precision)
        self.warnings = self._walked.warnings
        self.inputs = self._walked.inputs  # with ranges that cover every profile
        self.pooling = self._walked.pooling
        self.profiles = [
            [replace(spec, bounds=each.get(spec.name, spec.bounds)) for spec in self.inputs] for each in ranges or [{}]
        ]

    @property
    def outputs(self) -> list[TensorSpec]:
        return [
            TensorSpec(out.name, DTYPES[out.dtype.name], tuple(out.shape)) for out in network_outputs(self.definition)
        ]

    def simulate(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Evaluate the layers of `definition` on the CPU."""
        return simulate(self.runtime.trt, self.definition, prepare_inputs(self.inputs, inputs))

    def build(self, path: PathLike, progress: Progress | None = None) -> None:
        """Write the engine as a plain plan. An earlier file stays as it is unless this succeeds."""
        refuse_to_overwrite(path, *self.sources)
        plan = self.plan(progress)
        with replacing(path) as file:
            file.write(plan)

    def build_for_triton(self, repository: PathLike, name: str, progress: Progress | None = None) -> "TritonModel":
        """Write the engine and its configuration into a model repository of Triton Inference Server."""
        from trtpool.inference.engine import Engine
        from trtpool.serving.triton import TritonModel, require_triton

        require_triton(self.runtime)
        served = TritonModel(repository, name, self.profiles, self.outputs, self.sources)
        plan = self.plan(progress)
        with Engine(plan, self.runtime, cuda_graphs=False, allow_host_code=True) as engine:  # the code is our own
            served.write(plan, [node.op_type for node in self.pooling], engine)
        return served

    def plan(self, progress: Progress | None = None) -> Any:
        """The serialized engine, as a buffer."""
        try:
            return build_plan(
                self.runtime, self._builder, self.definition, *self.profiles, options=self.options, progress=progress
            )
        except TrtpoolError as error:
            if self.runtime.builds_data_dependent_shapes or not (nodes := sized_by_data(self.definition, self.inputs)):
                raise
            raise ConversionError(f"node {name!r}: {DATA_DEPENDENT}" for name in nodes) from error


def convert(
    model: ModelSource,
    *,
    min_shapes: ShapeOption | None = None,
    opt_shapes: ShapeOption | None = None,
    max_shapes: ShapeOption | None = None,
    profiles: Sequence[Mapping[str, ShapeOption]] | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    plugins: str = "auto",
    runtime: str = "auto",
    plugin_libraries: Iterable[PathLike] = (),
    **build_options: Any,
) -> Network:
    """Turn a model (a path, bytes or a ModelProto) into a TensorRT network.

    A dynamic input needs `opt_shapes` for one size, or `min_shapes` and `max_shapes` for a range. `profiles` has
    several dicts of those three. `outputs` cuts the model at these tensors. The remaining options are the fields of
    `BuildOptions`.
    """
    require(plugins in PLUGIN_MODES, f"plugins is {plugins!r}. Use one of {list(PLUGIN_MODES)}.")
    shapes = {"min": min_shapes, "opt": opt_shapes, "max": max_shapes}
    require(profiles is None or not any(shapes.values()), "there are both profiles and shapes. Give one or the other.")
    options = BuildOptions(**build_options)
    loaded, selected = load_model(select_outputs(model, outputs)), select_runtime(runtime)
    options.validate(selected)
    selected.load_plugin_libraries(plugin_libraries)
    return Network(loaded, selected, shapes, profiles, plugins, precision, options)


def build(model: ModelSource, path: PathLike, **options: Any) -> Network:
    """Convert a model with `convert`'s options, and write its engine."""
    network = convert(model, **options)
    network.build(path)
    return network
