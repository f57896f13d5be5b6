"""What an operator provides, and the registry of operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trtpool.errors import require
from trtpool.layers import Tensor
from trtpool.tensors import DTYPES, FLOATS, Array, Bounds, DType, Shape


@dataclass(frozen=True, eq=False)
class Operand:
    """What is known of a node's input before it runs. Sizes that depend on the data are -1 in `bounds`."""

    dtype: DType
    bounds: Bounds
    value: Array | None = None  # of a constant

    @classmethod
    def of(cls, array: Array, constant: bool = False) -> "Operand":
        return cls(array.dtype, Bounds(array.shape, array.shape, array.shape), array if constant else None)

    @property
    def rank(self) -> int:
        return len(self.bounds.opt)


@dataclass(frozen=True, kw_only=True)
class Operator(ABC):
    """One node. Its fields are the node's attributes, with ONNX's names and defaults.

    A method that refuses raises TrtpoolError with the cause and the fix; the walker adds the node's name.
    """

    input_counts: ClassVar[Collection[int]] = (1,)
    default_inputs: ClassVar[Mapping[int, Array]] = {}  # for those that a node may leave blank
    size_inputs: ClassVar[Collection[int]] = ()  # `output_shape` takes their values rather than their shapes
    output_dtypes: ClassVar[Sequence[DType | int]] = (0,)  # an int is the index of the input that has the same dtype

    @classmethod
    def defaults_at(cls, opset: int) -> dict[str, Any]:
        """Attributes whose default was another in this version of ONNX's operators."""
        return {}

    @classmethod
    def get_data_inputs(cls, input_count: int) -> Sequence[int]:
        """Indices of the inputs that are pooled, and so may take a reduced precision together with the output."""
        return (0,)

    @classmethod
    def get_coordinate_inputs(cls, input_count: int) -> Sequence[int]:
        """Indices of the inputs that decide which elements are read, and so must stay float32."""
        return ()

    @abstractmethod
    def output_shape(self, *shapes: Any) -> Sequence[Any]:
        """In `+ - * //` alone, so that it serves ints, stand-in nodes and a plugin's expressions."""

    @abstractmethod
    def validate(self, *operands: Operand) -> None:
        """Refuse inputs of the wrong type or shape."""

    @abstractmethod
    def reference(self, *arrays: Array) -> Array:
        """The definition, in plain NumPy."""

    @abstractmethod
    def lower(self, tensors: Sequence[Tensor], operands: Sequence[Operand]) -> Tensor:
        """Add the operator in stock layers."""

    def get_output_shapes(self, *shapes: Any) -> Sequence[Sequence[Any]]:
        """`output_shape` for each of `output_dtypes`."""
        return [self.output_shape(*shapes)] * len(self.output_dtypes)

    def compute_outputs(self, arrays: Sequence[Array], output_count: int) -> Sequence[Array]:
        """`reference` for the first `output_count` outputs."""
        return [self.reference(*arrays)]

    def lower_outputs(
        self, tensors: Sequence[Tensor], operands: Sequence[Operand], output_count: int
    ) -> Sequence[Tensor]:
        """`lower` for the first `output_count` outputs."""
        return [self.lower(tensors, operands)]

    def onnxruntime_agrees(self, *arrays: Array) -> bool:
        """False where ONNX Runtime would run the node and give another result than the definition."""
        return True

    def sample_input(self, index: int, shapes: Sequence[Shape], random: np.random.Generator) -> Array | None:
        """Values that suit input `index`, where noise does not."""
        return None


@dataclass(frozen=True, kw_only=True)
class WithIndices(Operator):
    """An operator with an optional second output: int64, and of the first one's shape."""

    output_dtypes = (0, DTYPES["INT64"])

    @abstractmethod
    def reference_indices(self, x: Array) -> Array: ...

    @abstractmethod
    def lower_indices(self, x: Tensor) -> Tensor: ...

    def compute_outputs(self, arrays: Sequence[Array], output_count: int) -> Sequence[Array]:
        values = self.reference(*arrays)
        return [values, self.reference_indices(arrays[0])] if output_count > 1 else [values]

    def lower_outputs(
        self, tensors: Sequence[Tensor], operands: Sequence[Operand], output_count: int
    ) -> Sequence[Tensor]:
        values = self.lower(tensors, operands)
        return [values, self.lower_indices(tensors[0])] if output_count > 1 else [values]


@dataclass(frozen=True)
class Alias:
    """An exporter's name for an operator. After `tensors` inputs come its settings, as constant inputs."""

    tensors: int
    operator: Callable[..., Operator]  # its parameters are those settings


OPERATORS: dict[tuple[str, str], type[Operator]] = {}
ALIASES: dict[tuple[str, str], Alias] = {}


def register[Class: type[Operator]](domain: str = "") -> Callable[[Class], Class]:
    """Make the class the converter of the operator that it is named after."""

    def add(operator: Class) -> Class:
        OPERATORS[domain, operator.__name__] = operator
        return operator

    return add


def require_type(name: str, operand: Operand, dtypes: Sequence[DType]) -> None:
    require(operand.dtype in dtypes, f"{name} is {operand.dtype}. Cast it to one of {', '.join(map(str, dtypes))}.")


def require_rank(x: Operand, layout: str) -> None:
    require(x.rank == len(layout), f"the input has rank {x.rank}. Give it as {layout}.")


def require_within(name: str, values: Sequence[int], counts: Collection[int], least: int, most: int) -> None:
    """Of an attribute that is a list of integers."""
    how_many = " or ".join(str(count) for count in counts if count)
    require(
        len(values) in counts and all(least <= value <= most for value in values),
        f"{name} is {list(values)}. Give {how_many} value(s) from {least} to {most}.",
    )


def require_between(name: str, value: int, least: int, most: int) -> None:
    require(least <= value <= most, f"{name} is {value}. Use {least} to {most}.")


def pair(values: Sequence[int]) -> tuple[int, int]:
    """Height and width, from an attribute that may give one value for both."""
    return values[0], values[-1]


def as_floats(x: Tensor) -> Tensor:
    """TensorRT reads int8 in a pooling or reduction layer as quantized. float16 holds every 8-bit integer."""
    return x if x.dtype in FLOATS else x.astype(np.float16)
