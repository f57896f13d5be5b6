"""PyTorch's own exporter, with the pooling calls translated while it traces."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trtpool.errors import TrtpoolError, require
from trtpool.files import PathLike
from trtpool.torch.multi_scale import replace_multi_scale_forward
from trtpool.torch.translations import TRANSLATIONS


def export(model: torch.nn.Module, example_inputs: Any, path: PathLike, **options: Any) -> None:
    """Write the model as ONNX, in evaluation mode. `example_inputs` is a tensor or a tuple of arguments.

    `options` are those of `torch.onnx.export`, such as `dynamic_shapes`, `input_names` and `output_names`.
    """
    require(
        isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule),
        f"the model is a {type(model).__name__}. Pass a torch.nn.Module that is not scripted or traced.",
    )
    require(options.pop("dynamo", True), "dynamo=False asks for the TorchScript exporter. Leave that option out.")
    destination, external_data = Path(path).expanduser(), options.pop("external_data", None)
    require(destination.parent.is_dir(), f"there is no folder {destination.parent}. Make it, or choose another path.")
    arguments = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    translating = _Translating()
    try:
        with _evaluating(model):
            module = model
            if _is_detector(model):
                module, arguments, options = _wrap_detector(model, arguments, options)
            with replace_multi_scale_forward(module), translating:
                program = torch.onnx.export(module, arguments, dynamo=True, **{"verbose": False, **options})
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if isinstance(error.__cause__, TrtpoolError):
            raise error.__cause__ from None
        if not _is_detector(model) and any(map(_is_detector, model.modules())):
            cause = cause.rstrip(".") + ". It contains a torchvision detector: pass that module itself"
        raise translating.refusal or TrtpoolError(f"PyTorch cannot export the model: {cause}") from error
    try:
        program.save(destination, external_data=external_data)  # one file, up to ONNX's limit of 2 GB
    except OSError as error:
        raise TrtpoolError(f"cannot write {destination}: {error.strerror}. Choose another path.") from error


def _is_detector(model: torch.nn.Module) -> bool:
    module = sys.modules.get("torchvision.models.detection.generalized_rcnn")  # torchvision need not be installed
    return module is not None and isinstance(model, module.GeneralizedRCNN)


def _wrap_detector(
    model: torch.nn.Module, arguments: Sequence[Any], options: dict[str, Any]
) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]:
    from trtpool.torch.detectors import FixedShapeDetector, stack_images

    images = stack_images(arguments)
    detector = FixedShapeDetector(model, images)
    default_names = detector.output_names
    names = list(options.get("output_names") or default_names)
    is_reordered = any(default_names.index(name) != index for index, name in enumerate(names) if name in default_names)
    require(
        len(names) == len(default_names) and not is_reordered,
        f"output_names is {names}, but the outputs are {default_names}. Pass one name for each, in that order.",
    )
    match options.get("dynamic_shapes"):
        case [[*image_axes]] if isinstance(arguments[0], list | tuple):
            raise TrtpoolError(
                f"dynamic_shapes has {image_axes} for a list of images. Pass one batch [N, 3, H, W] as the example, "
                "and make only axis 0 dynamic."
            )
    return detector, (images,), {"input_names": ["images"], **options, "output_names": names}


class _Translating(TorchFunctionMode):
    """A table of ONNX translations would come too late: tracing has by then fixed the windows and dropped the sizes."""

    refusal: TrtpoolError | None = None  # the exporter would bury it

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torchvision's operators go by name, so that it need not be installed.
        translation = TRANSLATIONS.get(getattr(function, "_qualified_op_name", function))
        try:
            result = translation(*args, **kwargs) if translation else None
        except TrtpoolError as error:
            self.refusal = error
            raise
        return function(*args, **kwargs) if result is None else result


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
