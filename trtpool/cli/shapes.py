"""The syntax of the shape options: `x:1x3x224x224,y:[1,4]`."""

import os
import re
from collections.abc import Iterable, Sequence

_SIZE = r"\d{1,10}"
_LIST = rf"(?:{_SIZE}(?:(?: ?, ?| ){_SIZE})*(?: ?,)?)?"
_CROSSED = rf"{_SIZE}(?: ?[xX*\u00d7] ?{_SIZE})*"
_SHAPE = rf"\[ ?{_LIST} ?\]|\( ?{_LIST} ?\)|{_CROSSED}|scalar"
# A name may hold colons, so its shape is the one that a separator or the end follows.
_ENTRY = re.compile(
    rf"""(?:(?:(?P<quote>['"])(?P<quoted>.+?)(?P=quote)|(?P<name>[^,]+?)) ?[:=] ?)??"""
    rf"(?P<shape>{_SHAPE})(?: ?[,;] ?| (?![:=] ?(?:{_SHAPE})(?:[ ,;]|\Z))|\Z)"
)
_OPTION = re.compile(r"--[a-z-]*shapes(=.*)?", re.IGNORECASE)
_MORE_SHAPES = re.compile(r"(?!-)(.+[:=])?([\d\[\](),xX*\u00d7 ]*|scalar)")


def join_shape_words(arguments: Iterable[str]) -> list[str]:
    """The shell splits `--shapes x:[1, 3] y:[4]` into several words, of which an option would get only the first."""
    joined: list[str] = []
    in_value = False
    for word in arguments:
        if in_value and word and _MORE_SHAPES.fullmatch(word) and not os.path.exists(word):
            joined[-1] += f" {word}"
            continue
        follows_option = bool(joined and _OPTION.fullmatch(joined[-1]) and "=" not in joined[-1])
        in_value = follows_option or bool(_OPTION.fullmatch(word) and "=" in word)
        joined.append(word)
    return joined


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Shapes by input name. The name is empty where it was left out."""
    shapes: dict[str, tuple[int, ...]] = {}
    for text in (" ".join(text.split()) for text in texts):
        position = 0
        while position < len(text) or not text:
            entry = _ENTRY.match(text, position)
            name = (entry["quoted"] or entry["name"] or "") if entry else ""
            if not entry or (position and not name):
                raise ValueError(
                    f"cannot read {text!r}. Write it as x:1x3x224x224 or x:[1,3,224,224], with commas between inputs."
                )
            if name in shapes:
                raise ValueError(f"{name or 'the input'!r} is given twice. Give it once.")
            shapes[name] = tuple(map(int, re.findall(_SIZE, entry["shape"])))
            position = entry.end()
    return shapes


def format_entry(name: str, shape: Sequence[int]) -> str:
    """Text that `parse_shapes` reads back."""
    sizes = "x".join(map(str, shape)) or "scalar"
    quote = "" if re.fullmatch(r"[\w/.:-]*", name) else "'" if '"' in name else '"'
    return f"{quote}{name}{quote}:{sizes}" if name else sizes
