"""`jointmatrix nearest`."""

from __future__ import annotations

import codecs
import csv
from enum import StrEnum
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any, BinaryIO, NamedTuple

import numpy as np
import typer

from jointmatrix.arrays.view import HOST
from jointmatrix.cli import files, fingerprints, terminal
from jointmatrix.cli.fingerprints import Fingerprints
from jointmatrix.cli.options import Device, Json
from jointmatrix.operands.array import to_device
from jointmatrix.ops.search.api import nearest_with_progress
from jointmatrix.ops.search.config import MAX_K
from jointmatrix.ops.search.rows import check_widths

_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


class Metric(StrEnum):
    hamming = "hamming"
    tanimoto = "tanimoto"


class BitOrder(StrEnum):
    big = "big"
    little = "little"


class Result(NamedTuple):
    metric: str
    scores: np.ndarray[Any, Any]
    indices: np.ndarray[Any, Any]
    query_ids: list[str] | None
    ids: list[str] | None  # of all the database's rows


def nearest(
    queries: Annotated[Path, typer.Argument(help="Rows of bits: uint8 in .npy, or FPS text, also as .gz.")],
    database: Annotated[Path, typer.Argument(help="The same. An .npy file may be larger than memory.")],
    k: Annotated[
        int, typer.Option("-k", min=1, max=MAX_K, help="How many rows to find for each query.")
    ] = 10,
    metric: Annotated[
        Metric, typer.Option(help="Fewest bits that differ, or greatest similarity.")
    ] = Metric.hamming,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="A .csv or .npz file; else CSV is printed."),
    ] = None,
    device: Device = "auto",
    bit_order: Annotated[
        BitOrder | None,
        typer.Option(help="numpy.packbits's bitorder for an .npy file that meets an FPS file."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Find each query's nearest rows in a database of binary vectors, exactly."""
    with terminal.reporting_errors():
        write = _writer(output, (queries, database))
        result = _search((queries, database), k, metric.value, terminal.choose_device(device), bit_order)
        if output or not as_json:
            with files.replacing(output) if output else terminal.standard_output() as file:
                write(file, result)
        if as_json:
            terminal.show_json({name: array.tolist() for name, array in _arrays(result).items()})
        if output:
            terminal.say(f"Wrote {output}.")


def _writer(output: Path | None, inputs: tuple[Path, Path]) -> Any:
    if output is None:
        return _write_csv
    suffix = files.suffix(output, ".csv", ".npz")
    files.refuse_input(output, inputs)
    files.check_writable(output)
    return _write_csv if suffix == ".csv" else _write_npz


def _search(paths: tuple[Path, Path], k: int, metric: str, device: str, order: BitOrder | None) -> Result:
    with terminal.progress_bars() as bars:
        queries, database = _comparable(
            paths, *(fingerprints.read(path, bars) for path in paths), order=order
        )
        task, start = bars.add_task("Searching", total=len(queries.data) * len(database.data)), perf_counter()
        found = nearest_with_progress(
            to_device(queries.data, device), database.data, k, metric, partial(bars.advance, task)
        )
        scores, indices = (to_device(x, HOST) for x in found)
    terminal.say(
        f"Searched {len(database.data):,} rows of {database.width:,} bits for {len(queries.data):,} "
        f"{'query' if len(queries.data) == 1 else 'queries'} in {perf_counter() - start:.2f} s."
    )
    return Result(metric, scores, indices, queries.ids, database.ids)


def _comparable(paths: tuple[Path, Path], *both: Fingerprints, order: BitOrder | None) -> list[Fingerprints]:
    """With their bits in one order."""
    names, (x, y) = (str(paths[0]), str(paths[1])), both
    if (x.ids is None) == (y.ids is None):
        if (bits := x.bits or y.bits) and x.data.shape[1] == y.data.shape[1]:
            x, y = (z if z.bits else z.narrowed(bits) for z in both)  # lines cut from a file lack its header
        check_widths(names, x.width, y.width)
        if x.kind and y.kind and x.kind != y.kind:
            terminal.say(f"warning: {names[0]} has the type {x.kind!r}, but {names[1]} has {y.kind!r}")
        return [x, y]
    check_widths(names, 8 * x.data.shape[1], 8 * y.data.shape[1])
    if order is None:
        raise ValueError(
            f"FPS has the lowest bit of a byte first, but {names[y.ids is None]} does not say which it has; "
            "add --bit-order big if numpy.packbits made it with its default, or else --bit-order little"
        )
    return [z._replace(data=_REVERSED[z.data]) if z.ids and order is BitOrder.big else z for z in both]


def _write_csv(file: BinaryIO, result: Result) -> None:
    def name(ids: list[str] | None, row: int) -> list[str]:
        return [files.as_text(ids[row])] if ids else []

    table = csv.writer(codecs.getwriter("utf-8")(file), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    query_id, row_id = ["query_id"] * bool(result.query_ids), ["id"] * bool(result.ids)
    table.writerow(["query", *query_id, "rank", "index", *row_id, result.metric])
    for query, (scores, indices) in enumerate(zip(result.scores, result.indices)):
        own = query, *name(result.query_ids, query)
        table.writerows(
            [*own, rank, index, *name(result.ids, index), score]
            for rank, (index, score) in enumerate(zip(indices.tolist(), scores), 1)
        )


def _write_npz(file: BinaryIO, result: Result) -> None:
    files.write_npz(file, _arrays(result))


def _arrays(result: Result) -> dict[str, Any]:
    arrays: dict[str, Any] = {"scores": result.scores, "indices": result.indices}
    if result.query_ids:
        arrays["query_ids"] = np.array(result.query_ids, object)
    if result.ids:
        arrays["ids"] = np.array(result.ids, object)[result.indices]
    return arrays
