"""cuBLASLt's product with its fastest algorithm, which PyTorch may not pick."""

import ctypes
from functools import cache, partial
from pathlib import Path

import torch
from timing import device_seconds

# From cublasLt.h, cublas_api.h and library_types.h.
TYPES = {torch.float32: 0, torch.float16: 2, torch.int8: 3, torch.int32: 10, torch.bfloat16: 14}
COMPUTE_32F, COMPUTE_32I = 68, 72
DESC_TRANSA, OP_T, PREF_MAX_WORKSPACE_BYTES = 3, 1, 1
HeuristicResult = ctypes.c_uint64 * 12
WORKSPACE_BYTES = 64 << 20


@cache
def library():
    """The copy that PyTorch has loaded."""
    torch.mm(*torch.ones(2, 64, 64, device="cuda"))
    maps = Path("/proc/self/maps").read_text().split()
    return ctypes.CDLL(next(word for word in maps if "libcublasLt" in word))


def call(name, *args):
    if status := getattr(library(), f"cublasLt{name}")(*args):
        raise RuntimeError(f"cublasLt{name} returned {status}")


def create(name, *args):
    handle = ctypes.c_void_p()
    call(f"{name}Create", ctypes.byref(handle), *args)
    return handle


def set_attribute(kind, handle, attribute, value):
    call(f"{kind}SetAttribute", handle, attribute, ctypes.byref(value), ctypes.c_size_t(ctypes.sizeof(value)))


def column_major(dtype, rows, cols):
    sizes = ctypes.c_uint64(rows), ctypes.c_uint64(cols), ctypes.c_int64(rows)
    return create("MatrixLayout", TYPES[dtype], *sizes)


def best_algorithm(a, b, out):
    """A function that writes `a @ b` to `out`. Both operands are contiguous along K."""
    (m, k), n = a.shape, b.shape[1]
    compute, scale, number = COMPUTE_32I, torch.int32, ctypes.c_int32
    if a.is_floating_point():
        compute, scale, number = COMPUTE_32F, torch.float32, ctypes.c_float
    handle, operation, preference = (
        create(""),
        create("MatmulDesc", compute, TYPES[scale]),
        create("MatmulPreference"),
    )
    set_attribute("MatmulDesc", operation, DESC_TRANSA, ctypes.c_int32(OP_T))
    set_attribute("MatmulPreference", preference, PREF_MAX_WORKSPACE_BYTES, ctypes.c_uint64(WORKSPACE_BYTES))
    # cuBLASLt is column-major, so it computes the transpose: B first.
    first, second = column_major(b.dtype, k, n), column_major(a.dtype, k, m)
    result = column_major(out.dtype, n, m)
    found, count = (HeuristicResult * 32)(), ctypes.c_int()
    call(
        "MatmulAlgoGetHeuristic",
        handle,
        operation,
        first,
        second,
        result,
        result,
        preference,
        32,
        found,
        ctypes.byref(count),
    )
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    one, zero = ctypes.pointer(number(1)), ctypes.pointer(number(0))

    def run(algorithm):
        x, y, d, spare = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (b, a, out, workspace))
        operands = one, x, first, y, second, zero, d, result, d, result
        call("Matmul", handle, operation, *operands, algorithm, spare, ctypes.c_size_t(WORKSPACE_BYTES), None)

    return min((partial(run, algorithm) for algorithm in found[: count.value]), key=device_seconds)
