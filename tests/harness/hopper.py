"""Lets a test's kernel emit the operations that otherwise only the passes do."""

from jointmatrix import ir
from jointmatrix.dtypes import boolean
from jointmatrix.frontend import scalars
from jointmatrix.frontend.tracing import emit, emit_effect, intrinsic
from jointmatrix.isa.table import fastest


def _emit(name, *operands, **attrs):
    values = (
        x if isinstance(x, ir.Value) and not scalars.is_scalar(x) else scalars.index(x) for x in operands
    )
    emit_effect(name, *values, **attrs)


@intrinsic
def aligned(array, axis):
    return emit("aligned", array.type, array, axis=axis)


@intrinsic
def cluster_barrier():
    _emit("cluster_barrier")


@intrinsic
def mbarrier_init(barriers, index, arrivals):
    _emit("mbarrier_init", barriers, index, arrivals=arrivals)


@intrinsic
def mbarrier_arrive(barriers, index, expect_bytes=0, cluster=False):
    _emit("mbarrier_arrive", barriers, index, expect_bytes=expect_bytes, cluster=cluster)


@intrinsic
def mbarrier_wait(barriers, index, parity):
    _emit("mbarrier_wait", barriers, index, parity)


@intrinsic
def tma_load(tile, array, corner, barriers, index):
    _emit("tma_load", tile, array, barriers, index, *corner, writes=tile, multicast=False, evict_first=False)


@intrinsic
def fence_shared():
    _emit("fence_shared")


@intrinsic
def tma_store(array, corner, tile):
    _emit("tma_store", array, tile, *corner, writes=array, evict_first=False)


@intrinsic
def tma_store_wait(pending):
    _emit("tma_store_wait", pending=pending)


@intrinsic
def wgmma(a, b, c, accumulate=True):
    (rows, depth), cols = a.type.shape, c.type.shape[1]
    row = fastest("sm_90", (rows, cols, depth), (a.type.dtype, b.type.dtype, c.type.dtype), subgroups=4)
    operands = a, b, c, scalars.convert(accumulate, boolean), scalars.index(0)
    return emit("wgmma", c.type, *operands, row=row, depth=depth)


@intrinsic
def wgmma_wait(c, pending):
    return emit("wgmma_wait", c.type, c, pending=pending)
