"""The product's tile and grid on the CPU, whose compiler joins tiles into blocks that suit the caches."""

from __future__ import annotations

from jointmatrix.dtypes import int64
from jointmatrix.isa.targets import CPU
from jointmatrix.ops.common.problem import Problem
from jointmatrix.runtime.device import Device
from jointmatrix.runtime.kernel import Persistent, persistent

_SIDE, _CHECKED_SIDE, _DEPTH, _LONGEST_DEPTH = 128, 64, 256, 1024
_THIN_SIDES = (1, 4, 8)  # with so few rows or columns, the other operand is read where it lies
_PACK_COST = 24  # of an operand's element, in multiply-adds
_THREAD_COST, _FEWEST_THREADS = 2**25, 4  # in bits of sums that are multiplied and added


def host_tile(problem: Problem, is_sparse: bool, packs_result: bool, device: Device) -> tuple[int, int, int]:
    """It changes no bit, but that bfloat16 in a thin tile is always summed by FMAs."""
    if device.check:
        return _CHECKED_SIDE, _CHECKED_SIDE, _CHECKED_SIDE * problem.a_type.per_byte
    # Bytes are summed in int32 for one step, and then added to an int64.
    depth = _LONGEST_DEPTH if problem.a_type.bits == 1 or problem.acc_type is int64 else _DEPTH
    thin = next((side for side in _THIN_SIDES if side >= min(problem.m, problem.n)), None)
    if thin is None or is_sparse:
        return _SIDE, _SIDE, depth
    if device.target is not CPU:  # a chip's rule costs more than packing does, so one variant is enough
        return _SIDE, _THIN_SIDES[-1] if problem.n < problem.m else _SIDE, depth
    thin = _THIN_SIDES[-1] if packs_result else thin  # whole bytes
    return (_SIDE, thin, depth) if problem.n < problem.m else (thin, _SIDE, depth)


def host_grid(problem: Problem, threads: int) -> int | Persistent:
    """A small product is not worth all the threads, or any but the caller's."""
    batches, m, n, k = problem[:4]
    worth = batches * (m * n + _PACK_COST * (m + n)) * max(k, 1) * problem.acc_type.bits // _THREAD_COST
    if worth < _FEWEST_THREADS:
        return 1
    return min(worth, threads) if worth < _FEWEST_THREADS * threads else persistent
