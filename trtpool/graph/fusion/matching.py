"""Helpers for patterns that span many nodes."""


class Mismatch(ValueError):
    """The nodes compute something else. Like any ValueError in a pattern, it leaves them as they are."""


def expect[Value](value: Value | None) -> Value:
    if not value:
        raise Mismatch
    return value
