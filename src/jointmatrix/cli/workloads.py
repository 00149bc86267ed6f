"""What `jointmatrix bench` times: each op's operands, its right result, and its peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from jointmatrix.arrays.view import HOST
from jointmatrix.cli.timing import Call
from jointmatrix.dtypes import DType, bfloat16, bit, float16, float32, float64, int8, limits, uint8
from jointmatrix.operands.packed import pack
from jointmatrix.operands.pruning import compress, prune
from jointmatrix.ops.conv.api import conv2d
from jointmatrix.ops.matmul.api import matmul
from jointmatrix.ops.search.api import nearest
from jointmatrix.runtime.array import to_device

Numbers = np.ndarray[Any, Any]
_SAMPLES = 8  # rows that are checked
_BITS, _CHANNELS, _SIDE = 1024, 128, 28
# The largest relative error of the rows that are checked, by the result's type. Integers are exact.
_TOLERANCES = {"float16": 1e-3, "bfloat16": 5e-3, "float32": 1e-5, "float64": 1e-13}


class Machine(NamedTuple):
    device: str
    torch: Any  # None unless PyTorch is installed and reaches the device

    def put(self, array: Numbers) -> Any:
        """On a GPU a tensor if there is PyTorch: ours and the peer then share an allocator and a stream."""
        moved = to_device(array, self.device)
        return self.torch.from_dlpack(moved) if self.torch and self.device != HOST else moved

    def beside_torch(self, name: str, make: Callable[[Any], Call]) -> tuple[str, Call | str]:
        wanted = "PyTorch: pip install torch" if self.device == HOST else "PyTorch for this GPU"
        return name, make(self.torch) if self.torch else wanted


class Workload(NamedTuple):
    name: str
    operations: int
    ours: Call
    sample: Callable[[Numbers], Numbers]  # the part of our result that is checked
    exact: Numbers
    peer_name: str
    peer: Call | str  # or what must be installed for it

    def check(self) -> None:
        found = self.sample(to_device(self.ours(), HOST))
        error = np.linalg.norm(found.astype(np.float64) - self.exact) / np.linalg.norm(self.exact)
        if not error <= _TOLERANCES.get(found.dtype.name, 0):
            raise ArithmeticError(f"our result for {self.name} is wrong: its relative error is {error:.1e}")


def optional(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        return None


def _draw(dtype: DType, *shape: int) -> Numbers:
    rng = np.random.default_rng()
    if dtype.is_float:
        return rng.standard_normal(shape, np.float32).astype(dtype.numpy)
    return rng.integers(*limits(dtype), shape, dtype.numpy, endpoint=True)


def _spread(rows: Numbers) -> Numbers:
    return rows[np.linspace(0, len(rows) - 1, _SAMPLES, dtype=int)]


def _product(name: str, a: Numbers, b: Numbers, ours: Call, peer: tuple[str, Call | str]) -> Workload:
    exact = _spread(a).astype(np.float64) @ b.astype(np.float64)
    return Workload(f"matmul, {name}, {len(a)}³", 2 * len(a) ** 3, ours, _spread, exact, *peer)


def _dense(dtype: DType, machine: Machine, size: int) -> Workload:
    a, b = _draw(dtype, size, size), _draw(dtype, size, size).T
    x, y = machine.put(a), machine.put(b)
    peer: tuple[str, Call | str] = "NumPy", lambda: x @ y
    if machine.device != HOST:
        name = "_int_mm" if dtype is int8 else "mm"
        peer = machine.beside_torch(f"torch.{name}", lambda torch: partial(getattr(torch, name), x, y))
    return _product(dtype.name, a, b, partial(matmul, x, y), peer)


def _sparse(machine: Machine, size: int) -> Workload:
    b = _draw(float16, size, size).T
    x, y = prune(machine.put(_draw(float16, size, size))), machine.put(b)
    peer = machine.beside_torch("torch.mm, dense", lambda torch: partial(torch.mm, x, y))
    return _product("2:4 float16", to_device(x, HOST), b, partial(matmul, compress(x), y), peer)


def _bits(machine: Machine, size: int) -> Workload:
    a, b = _draw(bit, size, size), _draw(bit, size, size)
    x, y = machine.put(a), machine.put(b)
    peer = machine.beside_torch("torch.mm, float16", lambda torch: partial(torch.mm, x.half(), y.half().T))
    return _product("1-bit", a, b.T, partial(matmul, pack(x, bit), pack(y, bit).T), peer)


def _convolution(dtype: DType, machine: Machine, size: int) -> Workload:
    """A layer of ResNet, channels-last."""
    batch = max(1, size**2 >> 17)
    images, filters = (
        _draw(dtype, count, side, side, _CHANNELS).transpose(0, 3, 1, 2)
        for count, side in ((batch, _SIDE), (_CHANNELS, 3))
    )
    x, w = machine.put(images), machine.put(filters)
    padded = np.pad(images[[0, -1]].astype(np.float64), ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return Workload(
        f"conv2d, {dtype}, 3 × 3 on {batch} × {_CHANNELS} × {_SIDE}²",
        2 * batch * _SIDE**2 * filters.size,
        partial(conv2d, x, w, padding=1),
        lambda result: result[[0, -1]],
        np.einsum("ncpqrs,kcrs->nkpq", windows, filters.astype(np.float64), optimize=True),
        *machine.beside_torch(
            "torch.conv2d", lambda torch: partial(torch.conv2d, *map(torch.as_tensor, (x, w)), padding=1)
        ),
    )


def _search(machine: Machine, size: int) -> Workload:
    queries, rows = (_draw(uint8, count, _BITS // 8) for count in (size // 4, 64 * size))
    x, y = machine.put(queries), machine.put(rows)

    def signs_and_topk(torch: Any) -> Call:
        shifts = torch.arange(8, dtype=torch.uint8, device=x.device)
        u, v = ((z[:, :, None] >> shifts & 1).flatten(1).half() * 2 - 1 for z in (x, y))
        return lambda: (u @ v.T).topk(10)

    peer: tuple[str, Call | str] = "faiss", "faiss: pip install faiss-cpu"
    if machine.device != HOST:
        peer = machine.beside_torch("torch.mm and topk", signs_and_topk)
    elif faiss := optional("faiss"):
        index = faiss.IndexBinaryFlat(_BITS)
        index.add(rows)
        peer = "faiss", partial(index.search, queries, 10)
    distances = [np.bitwise_count(rows ^ query).sum(1) for query in _spread(queries)]
    return Workload(
        f"nearest, top 10 of {len(queries):,} × {len(rows):,}",
        2 * len(queries) * len(rows) * _BITS,
        lambda: nearest(x, y, 10)[1],
        _spread,
        np.argsort(distances, stable=True)[:, :10],
        *peer,
    )


def workloads(op: str, on_gpu: bool) -> Iterator[Callable[[Machine, int], Workload]]:
    """Each takes the side of a product, by which the other ops' sizes grow too."""
    if op == "matmul" and on_gpu:
        yield from (partial(_dense, dtype) for dtype in (float16, bfloat16, int8, float32))
        yield from (_sparse, _bits)
    elif op == "matmul":
        yield from (partial(_dense, dtype) for dtype in (float32, float64))
    else:
        yield _search if op == "nearest" else partial(_convolution, float16 if on_gpu else float32)
