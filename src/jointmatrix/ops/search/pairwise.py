"""All scores of two sets of rows."""

from __future__ import annotations

from jointmatrix.arrays.view import Geometry
from jointmatrix.dtypes import DType, int32, uint8
from jointmatrix.language import cdiv
from jointmatrix.ops.search import config
from jointmatrix.ops.search.kernels import direct, pairwise
from jointmatrix.ops.search.kernels.order import Blocks
from jointmatrix.ops.search.kernels.scores import Metric, Scoring
from jointmatrix.ops.search.rows import Rows
from jointmatrix.ops.search.views import as_bits
from jointmatrix.runtime.plan import Recorder, persistent


def record_scores(
    plan: Recorder, x: Rows, y: Rows, metric: Metric, shape: tuple[int, ...], dtype: DType
) -> None:
    out = plan.result(shape, dtype)._replace(geometry=Geometry.dense(dtype, (x.length, y.length)))
    if not (x.length and y.length):
        return
    device, x = plan.device, x.cleaned(plan)
    if not config.is_few(x.length, device):
        y, kernel = y.cleaned(plan), config.work_group_kernel(pairwise.scores, device)
        plan.launch(
            kernel,
            persistent,
            as_bits(x.view),
            as_bits(y.view),
            x.set_bits(plan),
            y.set_bits(plan),
            out,
            metric,
        )
        return
    is_short = y.view.geometry.span()[1] <= config.SKEWED_BYTES
    in_place = y.view.geometry.dtype is uint8 if device.runs_cpu_kernels else is_short and y.skewed(few=True)
    y = y if in_place else y.cleaned(plan)
    few = config.direct_config(Scoring(metric, False, int32), Blocks(256), y.bits, device)
    own_bits = None if metric.is_distance else x.set_bits(plan)
    operands = direct.Operands(x.source(device).data, own_bits, y.source(device))
    groups = cdiv(x.length * cdiv(y.length, few.tile[0]), few.subgroups)
    plan.launch(config.direct_kernel(pairwise.few_scores, few, device), groups, operands, out, few)
