"""What `nearest` and `cluster` share: the options of a metric, and the ways to write a result."""

from __future__ import annotations

import codecs
import csv
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Protocol

import typer
from numpy.typing import NDArray

from jointmatrix.cli import files, terminal
from jointmatrix.ops.search.metrics import Tversky


class Metric(StrEnum):
    hamming = "hamming"
    tanimoto = "tanimoto"
    dice = "dice"
    cosine = "cosine"
    tversky = "tversky"


MetricOption = Annotated[
    Metric, typer.Option(case_sensitive=False, help="The bits that differ, or a similarity.")
]
Alpha = Annotated[float | None, typer.Option(help="Tversky's weight of the bits that only the query has.")]
Beta = Annotated[float | None, typer.Option(help="Tversky's weight of the bits that only the row has.")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", dir_okay=False, help="A .csv or .npz file; else CSV is printed."),
]


class Result(Protocol):
    def lines(self) -> Iterator[Sequence[object]]:
        """Of the CSV file, the heads first."""

    def arrays(self) -> dict[str, NDArray[Any]]: ...


def chosen_metric(
    metric: Metric, alpha: float | None, beta: float | None, threshold: float | None
) -> str | Tversky:
    """Refuses what it can before any file is read."""
    if threshold is not None and metric is Metric.hamming and not threshold.is_integer():
        raise ValueError(
            f"a Hamming threshold is a whole number of bits, not {threshold}; "
            "for a similarity, add --metric tanimoto"
        )
    if threshold is not None and metric is not Metric.hamming and not 0 <= threshold <= 1:
        raise ValueError(f"with --metric {metric}, the threshold must be from 0 to 1, not {threshold:g}")
    if metric is Metric.tversky:
        if alpha is None or beta is None:
            raise ValueError("--metric tversky needs its weights, as in --alpha 0.9 --beta 0.1")
        return Tversky(alpha, beta)
    if alpha is not None or beta is not None:
        raise ValueError(f"--alpha and --beta are for --metric tversky, not {metric}")
    return metric.value


def id_cell(ids: list[str] | None, row: int) -> list[str]:
    """Only FPS files have ids."""
    return [files.as_text(ids[row])] if ids else []


def check_output(output: Path | None, inputs: Iterable[Path]) -> None:
    if output:
        files.suffix(output, ".csv", ".npz")
        files.refuse_input(output, inputs)
        files.check_writable(output)


def deliver(result: Result, output: Path | None, as_json: bool) -> None:
    if output or not as_json:
        with files.replacing(output) if output else terminal.standard_output() as file:
            (_write_npz if output and output.suffix.lower() == ".npz" else _write_csv)(file, result)
    if as_json:
        terminal.show_json({name: array.tolist() for name, array in result.arrays().items()})
    if output:
        terminal.say(f"Wrote {output}.")


def _write_csv(file: BinaryIO, result: Result) -> None:
    table = csv.writer(codecs.getwriter("utf-8")(file), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    table.writerows(result.lines())


def _write_npz(file: BinaryIO, result: Result) -> None:
    files.write_npz(file, result.arrays())


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
