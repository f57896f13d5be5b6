"""The errors that users see."""

from collections.abc import Iterable, Sequence

_MOST_LISTED = 20


class TrtpoolError(Exception):
    """The base of every error that a model, a call or the machine causes."""


class ConversionError(TrtpoolError):
    """Nodes that cannot be converted. Each problem names its node, the cause and the fix."""

    def __init__(self, problems: str | Iterable[str], data_dependent_labels: Sequence[str] = ()) -> None:
        """`data_dependent_labels` name NonZero and NonMaxSuppression nodes, which share one entry in the message."""
        entries = [problems] if isinstance(problems, str) else list(dict.fromkeys(problems))
        self.problems = entries + [_describe_data_dependent([label]) for label in data_dependent_labels]
        entries += [_describe_data_dependent(data_dependent_labels)] if data_dependent_labels else []
        count, lines = len(entries), entries[:_MOST_LISTED]
        if count > _MOST_LISTED:
            lines.append(f"and {count - _MOST_LISTED} more, which `trtpool inspect` lists")
        super().__init__(lines[0] if count == 1 else "\n  - ".join([f"{count} problems in the model:", *lines]))


def _describe_data_dependent(labels: Sequence[str]) -> str:
    remainder = f" and {len(labels) - _MOST_LISTED} more" if len(labels) > _MOST_LISTED else ""
    return (
        f"{', '.join(labels[:_MOST_LISTED])}{remainder}: the output shape depends on the data, which TensorRT-RTX does "
        "not support. Export a torchvision detector with trtpool.torch.export, cut the model earlier with --outputs "
        "(in Python: outputs), or build on a GPU with trtpool's [tensorrt] extra."
    )


class OtherGpuError(TrtpoolError):
    """An engine is for other GPUs than the one at hand."""

    def __init__(self, cause: str, fix: str) -> None:
        self.cause = cause
        super().__init__(f"{cause}. {fix}.")


def node_label(name: str, op_type: str) -> str:
    return f"node {name!r} ({op_type})"


def require(condition: object, message: str) -> None:
    if not condition:
        raise TrtpoolError(message)
