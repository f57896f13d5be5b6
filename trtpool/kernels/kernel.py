"""The description of a kernel."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, cast

import numpy as np

from trtpool.kernels.formats import LINEAR, from_format, stored_shape, to_format
from trtpool.tensors import DTYPES, Array, DType, Shape

SHARED_BYTES = 48 * 1024  # what a block gets on every GPU without asking for more
VECTOR_BYTES = 16  # the widest load that a thread can make
ELEMENT_TYPES = (DTYPES["FLOAT"], DTYPES["HALF"])
_C_TYPES = {DTYPES["FLOAT"]: "float", DTYPES["HALF"]: "__half", DTYPES["INT64"]: "long long"}

_PACKAGE = Path(__file__).parents[1]
# Inside the package once installed, and beside it in a checkout.
SOURCES = _PACKAGE / "plugins" if (_PACKAGE / "plugins").is_dir() else _PACKAGE.parent / "plugins"

Constants = Mapping[str, int | float | tuple[float, ...]]


def product(sizes: Sequence[Any]) -> Any:
    """Unlike math.prod it never has an int on the left, which a plugin's expressions do not support."""
    return reduce(operator.mul, sizes) if sizes else 1


def ceil_div(size: Any, divisor: int) -> Any:
    return (size + (divisor - 1)) // divisor


def power_of_two(wanted: float, least: int, most: int) -> int:
    """The largest one that is not above `wanted`, within these two."""
    return 1 << (int(min(max(wanted, least), most)).bit_length() - 1)


def read_as(dtype: DType) -> DType:
    """The type in which a kernel takes boxes, offsets or exponents of this type."""
    return dtype if dtype in ELEMENT_TYPES else DTYPES["FLOAT"]


@dataclass(frozen=True)
class Launch:
    """Sizes are ints, or a plugin's expressions."""

    blocks: Any
    scalars: Sequence[Any]
    shared_bytes: Any = 0


@dataclass(frozen=True, eq=False)
class Variant:
    """One compiled form of a kernel. Its parameters are TensorRT's: input pointers, int32 scalars, an output pointer.

    It reads the first inputs of its node, in `dtypes`. The output has the first one's type. `formats` are those of the
    first `feature_map_count` inputs, and of the output. `output_shape` and `launch` take the shapes of the inputs that
    it reads.
    """

    label: str
    files: Sequence[str]
    dtypes: Sequence[DType]
    constants: Constants
    output_shape: Callable[..., Sequence[Any]]
    launch: Callable[..., Launch]
    formats: tuple[str, str] = (LINEAR, LINEAR)
    feature_map_count: int = 1

    def __str__(self) -> str:
        return f"{' to '.join(dict.fromkeys(self.formats))}, {self.label}"

    @property
    def threads(self) -> int:
        return cast(int, self.constants["BLOCK"])

    @property
    def input_formats(self) -> list[str]:
        return [self.formats[0] if index < self.feature_map_count else LINEAR for index in range(len(self.dtypes))]

    @cached_property
    def name(self) -> str:
        """Differs between variants, so that TensorRT cannot take one for another."""
        return f"{Path(self.files[-1]).stem}_{_digest([self._body])}"

    @property
    def source(self) -> str:
        return f"#define KERNEL {self.name}\n{self._body}"

    @property
    def _body(self) -> str:
        # Numbers only: no text from a model reaches the compiler.
        types = {f"INPUT{index}": _C_TYPES[dtype] for index, dtype in enumerate(self.dtypes)}
        literals = {name: _literal(value) for name, value in self.constants.items()}
        lines = [f"#define {name} {text}\n" for name, text in (types | literals).items()]
        return "".join(lines + [f'#include "{file}"\n' for file in self.files])


@dataclass(frozen=True, eq=False)
class Kernel:
    """The variants that compute one node, for TensorRT to choose from, or else why there are none."""

    variants: Sequence[Variant]
    refusal: str | None = None

    @cached_property
    def name(self) -> str:
        """It covers the sources' text too, because TensorRT's timing cache knows a plugin by its name."""
        files = [path.read_text() for path in sorted(SOURCES.glob("*.cu*"))]
        return f"pool_{_digest([*files, *(f'{variant}{variant.name}' for variant in self.variants)])}"


class Call:
    """A variant's arguments for its node's inputs, as they lie in memory."""

    def __init__(self, variant: Variant, arrays: Sequence[Array]) -> None:
        inputs = [np.asarray(array, dtype, order="C") for array, dtype in zip(arrays, variant.dtypes, strict=False)]
        shapes = [array.shape for array in inputs]
        self._format = variant.formats[1]
        self._shape: Shape = tuple(variant.output_shape(*shapes))
        self.launch = variant.launch(*shapes)
        self.blocks: int = max(self.launch.blocks, 1)  # a grid cannot be empty
        self.inputs = list(map(to_format, variant.input_formats, inputs))
        self.output = np.full(stored_shape(self._format, self._shape), np.nan, variant.dtypes[0])

    @property
    def result(self) -> Array:
        """`output` as the node gives it."""
        return from_format(self._format, self.output, self._shape)


def _literal(value: int | float | tuple[float, ...]) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_literal, value))
    if not isinstance(value, float):
        return f"{value:d}"
    return f"({float(np.float32(value))!r}f)"


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]
