"""A custom op takes only tensors and plain values. A recipe says how to make the real arguments from them.

`Ingredients` splits a call as `frontend/capture.py` does, but in Python that `torch.compile` can trace. So
the tensors that a hook captures are inputs of the graph, and all else that it reads is guarded.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from dataclasses import make_dataclass
from functools import cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jointmatrix.arrays.interception import at_trace_time
from jointmatrix.dtypes import BY_NAME, DType
from jointmatrix.frontend.source import Attributes, outside_names
from jointmatrix.frontend.tracing import INTRINSICS
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Quantized
from jointmatrix.operands.sparse import Sparse
from jointmatrix.ops.bitmask import BitMask
from jointmatrix.torch.operands import (
    packed_of,
    packed_parts,
    quantized_of,
    quantized_parts,
    sparse_of,
    sparse_parts,
)

Recipe = tuple[Any, ...]  # a tag, then its parts
Reads = tuple[tuple[str, Any], ...]  # attributes, each with those that follow it
_CONSTANT = (str, torch.dtype, type, BuiltinFunctionType)


@at_trace_time
def _reads(code: CodeType) -> Reads:
    def as_tuples(attributes: Attributes) -> Reads:
        return tuple((name, as_tuples(rest)) for name, rest in attributes.items())

    return as_tuples(outside_names(code))


@at_trace_time
def _is_intrinsic(code: CodeType) -> bool:
    return any(getattr(function, "__code__", None) is code for function in INTRINSICS)


def _scopes(function: Any) -> tuple[Any, ...]:
    if torch.compiler.is_dynamo_compiling():
        from jointmatrix.torch.dynamo import scopes_if_traced

        if (scopes := scopes_if_traced(function)) is not None:
            return scopes
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return cells, function.__globals__, function.__defaults__, function.__kwdefaults__


class Ingredients:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.is_complete = True  # it met no array of another library
        self.callers: list[CodeType] = []

    def recipe(self, x: Any, reads: Reads = ()) -> Recipe:
        if isinstance(x, Tensor):
            self.tensors.append(x)
            return "tensor", len(self.tensors) - 1, x.dtype, x.ndim
        if isinstance(x, (int, float, torch.SymInt, torch.SymFloat)):
            if isinstance(x, int) and not isinstance(x, bool) and not -(2**63) <= x < 2**63:
                return "constant", int(x)
            kind = bool if isinstance(x, bool) else int if isinstance(x, (int, torch.SymInt)) else float
            self.numbers.append(x)
            return "number", len(self.numbers) - 1, kind
        if x is None or isinstance(x, _CONSTANT):
            return "constant", x
        if isinstance(x, ModuleType) and x.__name__ in ("jointmatrix", "math", "numpy"):
            return "constant", x
        if isinstance(x, FunctionType):
            return ("constant", x) if _is_intrinsic(x.__code__) else self._function(x)
        if isinstance(x, (tuple, list)):
            kind = type(x) if hasattr(x, "_fields") else list if isinstance(x, list) else tuple  # type: ignore[assignment]
            return "sequence", kind, self._each(x)
        if isinstance(x, dict):
            return "dict", tuple(x), self._each(list(x.values()))
        return self._object(x, reads)

    def _each(self, items: Sequence[Any]) -> tuple[Recipe, ...]:
        return tuple([self.recipe(item) for item in items])

    def _object(self, x: Any, reads: Reads) -> Recipe:
        if isinstance(x, DType):
            return "dtype", x.name
        if isinstance(x, Sparse):
            return "sparse", self._each(sparse_parts(x))
        if isinstance(x, Packed):
            return "packed", self._each(packed_parts(x))
        if isinstance(x, Quantized):
            return "quantized", self._each(quantized_parts(x))
        if isinstance(x, BitMask):
            return "mask", self._each((x.clear, x.set, x.flip))
        if isinstance(x, partial):
            return "partial", self._each((x.func, x.args, x.keywords))
        if isinstance(x, (np.ndarray, np.generic)) or hasattr(x, "__dlpack__"):
            self.is_complete = False
            return "constant", None
        names = [(name, ()) for name in getattr(type(x), "__dataclass_fields__", ())] + list(reads)
        found = {name: self.recipe(getattr(x, name), rest) for name, rest in names if hasattr(x, name)}
        self.is_complete &= bool(found)
        return "record", tuple(found), tuple(found.values())

    def _function(self, function: FunctionType) -> Recipe:
        code = function.__code__
        if len(self.callers) > 16:  # it refers to itself
            self.is_complete = False
            return "constant", None
        self.callers.append(code)
        cells, module, defaults, keywords = _scopes(function)
        free, found = dict(zip(code.co_freevars, cells)), {}
        for name, reads in _reads(code):
            if name in free or name in module:
                found[name] = self.recipe(free[name] if name in free else module[name], reads)
        options = self._each((defaults, keywords))
        self.callers.pop()
        return "function", code, tuple(found), tuple(found.values()), options


@cache
def _record_type(names: tuple[str, ...]) -> type:
    return make_dataclass("Record", names)


def cook(recipe: Recipe, tensor: Callable[..., Any], number: Callable[..., Any]) -> Any:
    """`tensor` and `number` get the parts of a recipe with their tag, which begin with its index."""

    def each(recipes: Sequence[Recipe]) -> list[Any]:
        return [cook(x, tensor, number) for x in recipes]

    match recipe:
        case "constant", value:
            return value
        case "tensor", *parts:
            return tensor(*parts)
        case "number", *parts:
            return number(*parts)
        case "sequence", kind, items:
            return kind(*each(items)) if hasattr(kind, "_fields") else kind(each(items))
        case "dict", keys, items:
            return dict(zip(keys, each(items)))
        case "record", names, items:
            return _record_type(names)(*each(items))
        case "dtype", name:
            return BY_NAME[name]
        case "partial", parts:
            function, args, keywords = each(parts)
            return partial(function, *args, **keywords)
        case "function", code, names, items, options:
            scope, (defaults, keywords) = dict(zip(names, each(items))), each(options)
            cells = tuple(CellType(scope.get(name)) for name in code.co_freevars)
            function = FunctionType(code, scope, None, defaults, cells)
            function.__kwdefaults__ = keywords
            return function
    makers: dict[str, Any] = {
        "sparse": sparse_of,
        "packed": packed_of,
        "quantized": quantized_of,
        "mask": BitMask,
    }
    return makers[recipe[0]](*each(recipe[1]))


def spelled(recipe: Any) -> str:
    """The same in any process, unless the recipe has an object whose name is its address."""
    if isinstance(recipe, tuple):
        return f"({','.join(map(spelled, recipe))})"
    return marshal.dumps(recipe, 2).hex() if isinstance(recipe, CodeType) else repr(recipe)
