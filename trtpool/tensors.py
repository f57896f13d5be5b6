"""Element types, shapes, and the description of an input or output."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from trtpool.errors import TrtpoolError, require

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]  # -1 stands for a size that is not known

# By the name of TensorRT's DataType, which both runtimes share.
DTYPES: dict[str, DType] = {
    "FLOAT": np.dtype(np.float32),
    "HALF": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP8": np.dtype(ml_dtypes.float8_e4m3fn),
    "FP4": np.dtype(ml_dtypes.float4_e2m1fn),
    "E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "INT4": np.dtype(ml_dtypes.int4),
    "INT8": np.dtype(np.int8),
    "UINT8": np.dtype(np.uint8),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "BOOL": np.dtype(np.bool_),
}
FLOATS = (DTYPES["FLOAT"], DTYPES["HALF"], DTYPES["BF16"])
RESIZE = "Resize the array, or build with shape options that cover it."
FLOAT_MAX = float(np.finfo(np.float32).max)
FLOAT_TINY = float(np.finfo(np.float32).tiny)


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name  # ml_dtypes' types have no NumPy kind


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    info = describe(dtype)
    return float(info.min), float(info.max)


def get_next_float32(value: float, direction: float) -> float:
    """Return the neighbour of `value` towards `direction`, which turns an inclusive threshold into a strict one."""
    neighbour = float(np.nextafter(np.float32(value), np.float32(direction)))
    return neighbour if abs(neighbour) >= FLOAT_TINY else float(np.copysign(FLOAT_TINY, direction))  # GPUs flush those


def format_shape(shape: Iterable[int]) -> str:
    return "x".join("?" if size < 0 else str(size) for size in shape) or "scalar"


class Bounds(NamedTuple):
    """What an optimisation profile holds for one tensor."""

    min: Shape
    opt: Shape
    max: Shape

    @property
    def declared(self) -> Shape:
        """With -1 for each size that varies."""
        return tuple(low if low == high else -1 for low, high in zip(self.min, self.max, strict=True))

    def admits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        if self.min == self.max:
            return format_shape(self.min)
        return f"{format_shape(self.min)} to {format_shape(self.max)}"


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a network or an engine."""

    name: str
    dtype: DType
    shape: Shape
    bounds: Bounds | None = None  # inputs only
    holds_sizes: bool = False  # the input's values are sizes, and `bounds` limits those rather than its shape

    def __str__(self) -> str:
        if self.holds_sizes:
            return f"{self.name!r} ({self.dtype} {format_shape(self.shape)}, with values {self.bounds})"
        return f"{self.name!r} ({self.dtype} {self.bounds or format_shape(self.shape)})"

    def sizes_of(self, array: Any) -> Shape:
        """What `bounds` limits."""
        if not self.holds_sizes:
            return array.shape
        if array.shape != self.shape:
            raise TrtpoolError(f"input {self} does not accept an array of shape {format_shape(array.shape)}.")
        return tuple(array.ravel().tolist())

    def admits(self, sizes: Shape) -> bool:
        return not self.bounds or self.bounds.admits(sizes)

    def require_sizes(self, sizes: Shape) -> None:
        if not self.admits(sizes):
            raise TrtpoolError(f"input {self} does not accept {format_shape(sizes)}. {RESIZE}")

    def wrong_type(self, dtype: DType) -> TrtpoolError:
        return TrtpoolError(f"input {self} cannot take this {dtype} array. Convert it to {self.dtype} first.")


def prepare_inputs(specs: Sequence[TensorSpec], feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """The caller's arrays, contiguous and of the declared types, or an error that shows what is accepted."""
    require_names(specs, feeds)
    arrays = {}
    for spec in specs:
        arrays[spec.name] = array = np.asarray(with_input_type(spec, np.asarray(feeds[spec.name])), order="C")
        spec.require_sizes(spec.sizes_of(array))
    return arrays


def require_names(specs: Sequence[TensorSpec], feeds: Mapping[str, Any]) -> None:
    if isinstance(feeds, Mapping) and feeds.keys() == {spec.name for spec in specs}:
        return
    accepted = ", ".join(map(str, specs)) or "none"
    require(isinstance(feeds, Mapping), f"pass the inputs as a dict of arrays by name. The inputs are: {accepted}.")
    raise TrtpoolError(
        f"got arrays for {list(feeds)}, but the inputs are: {accepted}. Pass one array for each, by name."
    )


def with_input_type(spec: TensorSpec, given: Array) -> Array:
    """Floats are rounded to the input's precision, and integers narrowed if every value fits."""
    if given.dtype == spec.dtype:
        return given
    floats = is_float(given.dtype) and is_float(spec.dtype)
    if floats or (given.dtype.kind in "iu" and spec.dtype.kind in "iu"):
        array = np.asarray(given, spec.dtype)
        if floats or np.array_equal(array, given):
            return array
    raise spec.wrong_type(given.dtype)
