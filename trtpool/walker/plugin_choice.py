"""Whether a node becomes a plugin. It must first prove itself on this GPU, in an engine of its own."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trtpool.errors import TrtpoolError, require
from trtpool.kernels.examples import examples
from trtpool.kernels.formats import stored_shape
from trtpool.kernels.forms import kernel_for
from trtpool.kernels.kernel import ELEMENT_TYPES, Kernel
from trtpool.ops.base import Operand, Operator
from trtpool.runtime import Runtime
from trtpool.walker.plugin_trial import Trial, trial_bounds

PLUGIN_MODES = ("auto", "on", "off")
_MOST_ELEMENTS = 2 * 10**9  # a kernel's offsets are int32, and its loops step a little past the end


class _Verdict(NamedTuple):
    reason: str | None = None
    is_fault: bool = True  # rather than that the plugin is not worth using


_verdicts: dict[object, _Verdict] = {}


def why_not_plugin(
    operator: Operator, operands: Sequence[Operand], kernel: Kernel, runtime: Runtime, mode: str
) -> str | None:
    """The reason to use stock layers instead. In mode "on" it is raised, unless they are one layer and faster."""
    if mode == "off":
        return "plugins are off"
    verdict = _Verdict(runtime.why_no_plugins or kernel.refusal or _why_too_large(operator, operands, kernel))
    if not verdict.reason:
        key = (kernel.name, mode, *(operand.bounds for operand in operands))
        if key not in _verdicts:
            _verdicts[key] = _judge(Trial(operator, operands, kernel, runtime), thorough=mode == "auto")
        verdict = _verdicts[key]
    fix = "Build on a GPU with trtpool's [tensorrt] extra, or set" if runtime.why_no_plugins else "Set"
    require(
        not (verdict.reason and verdict.is_fault and mode == "on"),
        f"plugins are on, but {verdict.reason}. {fix} plugins to 'auto' for stock layers.",
    )
    return verdict.reason


def self_test_plugins(runtime: Runtime) -> Iterator[tuple[str, str | None]]:
    """Each plugin's name, and why it cannot be used, if so. It checks results at a small size, and not speed."""
    for nodes in zip(*(examples(dtype).items() for dtype in ELEMENT_TYPES), strict=True):
        reason = runtime.why_no_plugins
        for _, (operator, operands) in nodes:
            kernel = kernel_for(operator, *operands)
            assert kernel
            try:
                reason = reason or Trial(operator, operands, kernel, runtime).why_wrong()
            except TrtpoolError as error:
                reason = _failure(error)
        yield nodes[0][0], reason


def _why_too_large(operator: Operator, operands: Sequence[Operand], kernel: Kernel) -> str | None:
    if any(-1 in operand.bounds.max for operand in operands[: kernel.variants[0].feature_map_count]):
        return "the input's size depends on the data"
    shapes = [trial_bounds(operand).max for operand in operands]
    output_shape = tuple(operator.output_shape(*shapes))
    stored = [shape for variant in kernel.variants for shape in map(stored_shape, variant.input_formats, shapes)]
    stored += [stored_shape(variant.formats[1], output_shape) for variant in kernel.variants]
    if max(map(math.prod, shapes + stored)) > _MOST_ELEMENTS:
        return f"the kernel takes tensors of at most {_MOST_ELEMENTS:,} elements"
    return None


def _judge(trial: Trial, thorough: bool) -> _Verdict:
    try:
        if reason := trial.why_wrong():
            return _Verdict(reason)
        if (thorough or trial.stock_is_one_layer()) and (reason := trial.why_slower()):
            return _Verdict(reason, is_fault=False)
        return _Verdict(trial.why_leaking() if thorough else None)
    except TrtpoolError as error:
        return _Verdict(_failure(error))


def _failure(error: TrtpoolError) -> str:
    return f"its self-test failed ({error})"
