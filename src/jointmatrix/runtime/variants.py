"""Warns of a kernel that is compiled again and again because one of its constants keeps changing."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType
from weakref import WeakKeyDictionary

from jointmatrix.errors import PerformanceWarning
from jointmatrix.frontend.capture import Key

MANY_VALUES = 64  # more than a search over tile sizes tries for any one of them
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# For each kernel, the values that each constant has had. None once it has been warned of.
_seen: WeakKeyDictionary[CodeType, dict[str, set[int]] | None] = WeakKeyDictionary()


def _constants(name: str, key: Key) -> Iterator[tuple[str, Key]]:
    """What is compiled in, each by the name that the kernel's author knows it by."""
    match key:
        case "function", _, _, captures, defaults:
            for inner, part in (*captures, *defaults):
                yield from _constants(inner, part)
        case ("sequence", _, parts) | ("partial", parts):
            for index, part in enumerate(parts):
                yield from _constants(f"{name}[{index}]", part)
        case "dict", pairs:
            for label, part in pairs:
                yield from _constants(f"{name}[{label!r}]", part)
        case "record", _, pairs:
            for label, part in pairs:
                yield from _constants(f"{name}.{label}", part)
        case "number" | "plain", *_:
            yield name, key


def note_compilation(function: Key, arguments: Sequence[tuple[str, Key]]) -> None:
    _, code, file, *_ = function
    if file.startswith(_PACKAGE) or (seen := _seen.setdefault(code, defaultdict(set))) is None:
        return
    found = defaultdict(list)  # two functions may each capture a value of one name
    for outer, whole in ("", function), *arguments:
        for name, key in _constants(outer, whole):
            found[name].append(key)
    for name, keys in found.items():
        seen[name].add(hash(tuple(keys)))
    if changing := [name for name in found if len(seen[name]) >= MANY_VALUES]:
        _seen[code] = None
        warnings.warn_explicit(
            f"{code.co_name} has been compiled for {MANY_VALUES} values of {', '.join(changing[:4])}; "
            "pass a number that changes as an argument without jm.Const, which compiles nothing",
            PerformanceWarning,
            file,
            code.co_firstlineno,
        )
