"""Splits a call into a hashable key, from which alone the kernel is compiled, and its run-time values."""

from __future__ import annotations

import builtins
import dataclasses
import math
from collections.abc import Hashable
from copy import copy
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from jointmatrix.arrays.libraries import find_view
from jointmatrix.arrays.view import View
from jointmatrix.dtypes import BY_NUMPY, DType, boolean, find_dtype, float64, int64, uint64
from jointmatrix.frontend.compound import Compound, Packing
from jointmatrix.frontend.operators import MAX_UNROLLED
from jointmatrix.frontend.source import Attributes, outside_names
from jointmatrix.frontend.tracing import INTRINSICS
from jointmatrix.isa.instruction import Instruction

Key = tuple[Any, ...]  # a tag, then its parts; `frontend.thaw` reads them
_NO_ATTRIBUTES: Attributes = {}
MAX_ITEMS = 16 * MAX_UNROLLED  # of all the sequences in a call, however they nest
MAX_NESTING = 64
_BUILTINS = dict(vars(builtins))  # a copy, since `torch.export` replaces `max` and `min` while it traces
_PLAIN = {type(None), str, DType, Instruction, Packing}


class Known(NamedTuple):
    """A value whose numbers are compile-time constants."""

    value: Hashable


class Captured:
    """A number, or a hook whose captured numbers are run-time values. It is taken apart once, and a `Capture`
    that meets it takes over its key and its values."""

    __slots__ = ("key", "name", "names", "source", "value", "values", "view_slots", "views")

    def __init__(self, value: Any, name: str, source: Any = None) -> None:
        """`source` is what the caller gave, if `value` was made from that."""
        capture = Capture()
        self.value, self.name, self.source = value, name, value if source is None else source
        self.key = capture._captured(value, name, True)
        self.values, self.names = capture.values, capture.names
        self.views, self.view_slots = capture.views, capture.view_slots

    def holding(self, parts: list[Any]) -> Captured:
        """A copy with another `View` or number for each of its values."""
        other = copy(self)
        other.values = [x.address if type(x) is View else x for x in parts]
        other.views = [parts[slot] for slot in self.view_slots]
        return other


class Capture:
    """Collects the run-time values, in the order of the compiled kernel's parameters."""

    __slots__ = ("functions", "items", "names", "open", "values", "view_slots", "views")

    def __init__(self) -> None:
        self.values: list[Any] = []  # numbers, and the addresses of arrays
        self.names: list[str] = []
        self.views: list[View] = []
        self.view_slots: list[int] = []  # where in `values` each of them is
        self.functions: dict[tuple[Any, bool], int] = {}
        self.items = 0
        self.open: list[int] = []  # the objects that are being taken apart

    def freeze(self, x: Any, name: str, vary: bool, attributes: Attributes = _NO_ATTRIBUTES) -> Key:
        """With `vary`, numbers are run-time values. Of other objects, only `attributes` are read."""
        kind = type(x)
        if kind in _PLAIN:
            return "plain", x
        if kind is int or kind is float or kind is bool:
            return self._number(x, name, vary, None)
        if kind is FunctionType:
            return self._function(x, False)
        if kind is Captured:
            self.view_slots += [len(self.values) + slot for slot in x.view_slots]
            self.values += x.values
            self.names += x.names
            self.views += x.views
            return "captured", x.key
        view = x if kind is View else find_view(x)
        if view is not None:
            self.view_slots.append(len(self.values))
            self.values.append(view.address)
            self.names.append(name)
            self.views.append(view)
            return "array", view.geometry.dtype, len(view.geometry.shape)
        if kind is Known:
            return self.freeze(x.value, name, False)
        if len(self.open) > MAX_NESTING or (id(x) in self.open and not attributes):
            return "unusable", f"contains itself, or lies over {MAX_NESTING} levels deep; pass its parts"
        self.open.append(id(x))
        key = self._rare(x, name, vary, attributes)
        self.open.pop()
        return key

    def _number(self, x: Any, name: str, vary: bool, dtype: DType | None) -> Key:
        if not vary:
            return "number", type(x), x.hex() if type(x) is float else x, dtype
        if type(x) is int and not -(2**63) <= x < 2**64:
            raise ValueError(f"{name} has {x.bit_length()} bits, but integers must fit in 64")
        self.values.append(x)
        self.names.append(name)
        weak = float64 if type(x) is float else boolean if type(x) is bool else int64 if x < 2**63 else uint64
        return "scalar", dtype or weak, dtype is None

    def _captured(self, x: Any, name: str, vary: bool, attributes: Attributes = _NO_ATTRIBUTES) -> Key:
        return self._function(x, vary) if type(x) is FunctionType else self.freeze(x, name, vary, attributes)

    def _function(self, function: FunctionType, vary: bool) -> Key:
        if function in INTRINSICS:
            return "plain", function
        if (function, vary) in self.functions:
            return "again", self.functions[function, vary]
        self.functions[function, vary] = len(self.functions)
        code, module = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__)) if function.__closure__ else {}
        captures = []
        for name, attributes in outside_names(code).items():
            try:
                if name in cells:
                    value = cells[name].cell_contents
                else:
                    value = module[name] if name in module else _BUILTINS[name]
            except (KeyError, ValueError):
                continue  # an error only if the compiler reaches it
            captures.append((name, self._captured(value, name, vary, attributes)))
        positional = function.__defaults__ or ()
        if not positional and not function.__kwdefaults__:  # as most have none, and each launch comes here
            return "function", code, code.co_filename, tuple(captures), ()
        named = zip(code.co_varnames[code.co_argcount - len(positional) : code.co_argcount], positional)
        defaults = [
            (k, self._captured(x, k, vary)) for k, x in (*named, *(function.__kwdefaults__ or {}).items())
        ]
        return "function", code, code.co_filename, tuple(captures), tuple(defaults)

    def _rare(self, x: Any, name: str, vary: bool, attributes: Attributes) -> Key:
        if getattr(x, "__name__", None) == "jointmatrix":
            return "package", x  # its names never change, and reading them would slow every launch
        if hasattr(type(x), "_in_kernel"):
            x = x._in_kernel()
        if isinstance(x, Compound):
            return "sequence", type(x), tuple(self.freeze(part, name, True) for part in x)
        if isinstance(x, np.generic) and x.dtype in BY_NUMPY:
            dtype = BY_NUMPY[x.dtype]
            return self._number(x.item(), name, vary, dtype if vary or dtype is not int64 else None)
        if element_type := find_dtype(x):
            return "plain", element_type
        if isinstance(x, Enum) and not isinstance(x, int | float | str):
            return "plain", x
        if isinstance(x, Enum | np.str_) and not attributes:
            return self.freeze(x.value if isinstance(x, Enum) else str(x), name, vary)
        if x is math or x is np:
            vary = False  # pi is a constant, even in a hook
        if isinstance(x, tuple | list | range | dict):
            if len(x) > MAX_UNROLLED:
                return "unusable", f"has {len(x)} items, over the limit of {MAX_UNROLLED}; pass an array"
            self.items += len(x)
            if self.items > MAX_ITEMS:
                raise ValueError(
                    f"with {name}, the call passes the limit of {MAX_ITEMS} items; pass an array"
                )
            if isinstance(x, dict):
                return "dict", tuple((key, self._captured(item, name, vary)) for key, item in x.items())
            labels = getattr(x, "_fields", None) or [f"{name}[{i}]" for i in range(len(x))]
            return (
                "sequence",
                type(x),
                tuple(self.freeze(item, label, vary) for item, label in zip(x, labels)),
            )
        if isinstance(x, partial):
            parts = (x.func, *x.args, x.keywords)
            return "partial", tuple(self._captured(part, name, vary) for part in parts)
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            attributes = {field.name: _NO_ATTRIBUTES for field in dataclasses.fields(x)} | attributes
        if attributes:
            found = ((key, getattr(x, key), rest) for key, rest in attributes.items() if hasattr(x, key))
            frozen = tuple((key, self._captured(item, key, vary, rest)) for key, item, rest in found)
            return "record", name, frozen
        if isinstance(x, BuiltinFunctionType | type):
            return "builtin", x
        if isinstance(x, np.ufunc):
            return "unusable", "is NumPy's, which a kernel cannot call; use the functions of jm or math"
        return "unusable", f"is a {type(x).__name__}, which a kernel cannot use"
