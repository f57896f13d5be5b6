"""Loading a model."""

import copy
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from trtpool.errors import TrtpoolError, node_label, require
from trtpool.files import PathLike, what_content_is
from trtpool.graph import validation
from trtpool.graph.external_data import is_external, locate, stored_tensors
from trtpool.graph.nodes import tidy_nodes
from trtpool.graph.weights import copy_apart, parse_apart
from trtpool.tensors import Array


@dataclass
class Model:
    """A private copy, free to be rewritten. External data stays on disk."""

    proto: onnx.ModelProto
    path: Path | None
    weights: dict[str, Array]  # of the main graph's large initializers, which hold no data themselves
    origins: dict[str, str] = field(default_factory=dict)  # from a node that trtpool added to the user's node
    files: set[Path] = field(default_factory=set)  # the model's own, and those of its external data
    removed_inputs: frozenset[str] = frozenset()  # which the selected outputs do not need

    @property
    def folder(self) -> str:
        return str(self.path.parent) if self.path else ""

    @property
    def opset(self) -> int:
        return next(each.version for each in self.proto.opset_import if each.domain in ("", "ai.onnx"))

    def read(self, tensor: onnx.TensorProto) -> Array:
        """The values of an initializer, wherever they are kept."""
        if tensor.name in self.weights and not tensor.HasField("raw_data"):
            return self.weights[tensor.name]
        try:
            if is_external(tensor):  # onnx's own reader refuses links, which download caches are made of
                content = locate(tensor, self.path).read()
                tensor = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
                tensor.raw_data = content
            return numpy_helper.to_array(tensor)
        except (OSError, ValueError) as error:
            raise TrtpoolError(
                f"the weights {tensor.name!r} cannot be read ({error}). Export the model again."
            ) from error

    def copy(self) -> "Model":
        """It shares the arrays of the weights, which are never changed in place."""
        return replace(self, proto=copy.deepcopy(self.proto), weights=dict(self.weights), origins=dict(self.origins))

    def label(self, name: str, op_type: str) -> str:
        return self.origins.get(name) or node_label(name, op_type)


ModelSource = PathLike | bytes | onnx.ModelProto | Model


def load_model(source: ModelSource) -> Model:
    """A model that the passes can rely on."""
    model = read_model(source)
    validation.require_well_formed(model.proto, model.opset)
    return model


def read_model(source: ModelSource) -> Model:
    """A model whose graph and weights are sound, though its nodes may be malformed."""
    if isinstance(source, Model):
        return source.copy()
    path = None
    if isinstance(source, onnx.ModelProto):
        validation.require_shallow(source)
        proto, weights = copy_apart(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        proto, weights = _parse(memoryview(source), "the model")
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source)).absolute()
        proto, weights = _parse(_content(path), str(path))
    else:
        raise TrtpoolError(f"the model is a {type(source).__name__}. Pass a path, bytes or an onnx.ModelProto.")
    require(proto.graph.output, "the model has no outputs. Export it again.")
    validation.require_text_names(proto)
    tidy_nodes(proto)
    validation.require_bounded_functions(proto)
    validation.settle_opset(proto)
    files = {path} if path else set()
    for tensor in stored_tensors(proto):
        validation.require_whole(tensor)
        if is_external(tensor):
            files.add(locate(tensor, path).file)
    return Model(proto, path, weights, files=files)


def _content(path: Path) -> memoryview:
    require(not os.path.isdir(path), f"{path} is a folder. Give the path of the .onnx file itself.")
    require(not os.path.exists(path) or not path.is_char_device(), f"{path} is a device. Give an .onnx file.")
    try:
        # Mapping spares a copy of the weights. A pipe or an empty file has no size to map.
        return np.memmap(path, mode="r").data if path.stat().st_size else memoryview(path.read_bytes())
    except OSError as error:
        raise TrtpoolError(f"cannot read {path}: {error.strerror}. Give the path of an .onnx file.") from error


def _parse(content: memoryview, name: str) -> tuple[onnx.ModelProto, dict[str, Array]]:
    if kind := what_content_is(content):
        raise TrtpoolError(f"{name} is {kind.name}, not an ONNX model. {kind.way_to_model}")
    damaged = f"{name} is not an ONNX model, or is cut short. Export or download it again."
    try:
        proto, weights = parse_apart(content)
    except DecodeError as error:
        raise TrtpoolError(validation.TOO_DEEP if "MaxDepth" in str(error) else damaged) from error
    require(proto.HasField("graph"), damaged)
    validation.require_shallow(proto)
    return proto, weights
