"""`jointmatrix nearest`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from functools import partial
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray

from jointmatrix.arrays.view import HOST
from jointmatrix.cli import fingerprints, searching, terminal
from jointmatrix.cli.fingerprints import Fingerprints
from jointmatrix.cli.options import Device, Json
from jointmatrix.cli.searching import Alpha, Beta, Metric, MetricOption, Output, counted, id_cell
from jointmatrix.ops.search.api import count_within, nearest_with_progress, within_with_progress
from jointmatrix.ops.search.arguments import check_kinds, check_widths
from jointmatrix.ops.search.metrics import Tversky
from jointmatrix.ops.search.request import Progress
from jointmatrix.ops.search.within import offsets_of
from jointmatrix.runtime.array import to_device

_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
_USUAL_K = 10
Lists = tuple[NDArray[np.int64] | None, NDArray[Any], NDArray[np.int64]]


class BitOrder(StrEnum):
    big = "big"
    little = "little"


class Neighbours(NamedTuple):
    metric: str
    offsets: NDArray[np.int64] | None  # None if the next two have a row for each query
    scores: NDArray[Any]
    indices: NDArray[np.int64]
    query_ids: list[str] | None
    ids: list[str] | None  # of all the database's rows

    def lines(self) -> Iterator[Sequence[object]]:
        yield (
            "query",
            *["query_id"] * bool(self.query_ids),
            "rank",
            "index",
            *["id"] * bool(self.ids),
            self.metric,
        )
        parts: Iterable[Any] = (
            range(len(self.scores)) if self.offsets is None else (slice(*x) for x in pairwise(self.offsets))
        )
        for query, part in enumerate(parts):
            own = query, *id_cell(self.query_ids, query)
            for rank, (index, score) in enumerate(zip(self.indices[part].tolist(), self.scores[part]), 1):
                yield *own, rank, index, *id_cell(self.ids, index), score

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {} if self.offsets is None else {"offsets": self.offsets}
        arrays |= {"scores": self.scores, "indices": self.indices}
        if self.query_ids:
            arrays["query_ids"] = np.array(self.query_ids, object)
        if self.ids:
            arrays["ids"] = np.array(self.ids, object)[self.indices]
        return arrays


def nearest(
    queries: Annotated[Path, typer.Argument(help="Rows of bits: an .npy file, or FPS text, also as .gz.")],
    database: Annotated[
        Path | None,
        typer.Argument(
            help="The same; an .npy file may be larger than memory. By default, the other queries."
        ),
    ] = None,
    k: Annotated[
        int | None,
        typer.Option("-k", min=1, help="The most rows for each query: 10, or with a threshold all."),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="The least similarity of a result, or its most bits that differ.")
    ] = None,
    metric: MetricOption = Metric.hamming,
    alpha: Alpha = None,
    beta: Beta = None,
    output: Output = None,
    device: Device = "auto",
    bit_order: Annotated[
        BitOrder | None,
        typer.Option(help="numpy.packbits's bitorder for an .npy file that meets an FPS file."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Find each query's nearest rows in a database of binary vectors, exactly."""
    with terminal.reporting_errors():
        measure = searching.chosen_metric(metric, alpha, beta, threshold)
        searching.check_output(output, [queries, database or queries])
        device = terminal.choose_device(device)
        with terminal.progress_bars() as bars:
            wanted = rows = fingerprints.read(queries, bars, one_row=database is not None)
            if database:
                names = str(queries), str(database)
                wanted, rows = _comparable(names, wanted, fingerprints.read(database, bars), bit_order)
            scans = 1 + (k is not None and threshold is not None)
            task = bars.add_task("Searching", total=scans * len(wanted.data) * len(rows.data))
            start, arrays = perf_counter(), (to_device(wanted.data, device), rows.data if database else None)
            found = _search(*arrays, k, threshold, measure, partial(bars.advance, task))
        hits = "" if threshold is None else f", with {counted(len(found[2]), 'hit', 'hits')}"
        terminal.say(
            f"Searched {counted(len(rows.data), 'row', 'rows')} of {rows.width:,} bits for "
            f"{counted(len(wanted.data), 'query', 'queries')} in {perf_counter() - start:.2f} s{hits}."
        )
        searching.deliver(Neighbours(metric.value, *found, wanted.ids, rows.ids), output, as_json)


def _search(
    queries: Any, rows: Any, k: int | None, threshold: float | None, metric: str | Tversky, progress: Progress
) -> Lists:
    if k is None and threshold is not None:
        found = within_with_progress(queries, rows, threshold, metric, None, progress)
        offsets, scores, indices = (to_device(x, HOST) for x in found)
        return offsets, scores, indices
    # With both limits, the hits are only counted: all of them may not fit in memory.
    hits = None if threshold is None else count_within(queries, rows, threshold, metric, progress)
    k = min(k or _USUAL_K, max(queries.shape[0] - 1, 0) if rows is None else len(rows))
    if k:
        scores, indices = (
            to_device(x, HOST) for x in nearest_with_progress(queries, rows, k, metric, None, progress)
        )
    else:
        shape = queries.shape[0], 0
        scores, indices = (
            np.empty(shape, np.int32 if metric == "hamming" else np.float32),
            np.empty(shape, np.int64),
        )
    if hits is None:
        return None, scores, indices
    kept = np.arange(k) < hits[:, None]
    return offsets_of(kept.sum(1)), scores[kept], indices[kept]


def _comparable(
    names: tuple[str, str], x: Fingerprints, y: Fingerprints, order: BitOrder | None
) -> list[Fingerprints]:
    """With their bits in one order."""
    if (x.ids is None) == (y.ids is None):
        check_kinds(names, (str(x.data.dtype), str(y.data.dtype)))
        if (bits := x.bits or y.bits) and x.data.shape[1] == y.data.shape[1]:
            x, y = (
                z if z.bits else z.narrowed(bits) for z in (x, y)
            )  # lines cut from a file lack its header
        check_widths(names, x.width, y.width)
        if x.kind and y.kind and x.kind != y.kind:
            terminal.say(f"warning: {names[0]} has the type {x.kind!r}, but {names[1]} has {y.kind!r}")
        return [x, y]
    name, other = (names[1], y) if x.ids else (names[0], x)
    if other.data.dtype == bool:  # whose order is known
        if (other.width + 7) // 8 == (y if other is x else x).data.shape[1]:
            x, y = (z.narrowed(other.width) if z.ids and not z.bits else z for z in (x, y))
        check_widths(names, x.width, y.width)
        unpacked = partial(np.unpackbits, axis=1, count=x.width, bitorder="little")
        return [z._replace(data=unpacked(z.data).view(bool)) if z.ids else z for z in (x, y)]
    if other.data.dtype != np.uint8:
        raise TypeError(
            f"{name} holds {other.data.dtype}, whose bit order may differ from FPS's; save uint8 or bool"
        )
    check_widths(names, 8 * x.data.shape[1], 8 * y.data.shape[1])
    if order is None:
        raise ValueError(
            f"FPS has the lowest bit of a byte first, but {name} does not say which it has; "
            "add --bit-order big if numpy.packbits made it with its default, or else --bit-order little"
        )
    return [z._replace(data=_REVERSED[z.data]) if z.ids and order is BitOrder.big else z for z in (x, y)]
