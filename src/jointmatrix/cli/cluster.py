"""`jointmatrix cluster`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray

from jointmatrix.arrays.view import HOST
from jointmatrix.cli import fingerprints, searching, terminal
from jointmatrix.cli.options import Device, Json
from jointmatrix.cli.searching import Alpha, Beta, Metric, MetricOption, Output, counted, id_cell
from jointmatrix.ops.search.api import butina_with_progress
from jointmatrix.runtime.array import to_device


class Clusters(NamedTuple):
    labels: NDArray[np.int64]
    centroids: NDArray[np.int64]
    ids: list[str] | None

    def lines(self) -> Iterator[Sequence[object]]:
        has_ids, sizes, centroids = bool(self.ids), np.bincount(self.labels).tolist(), self.centroids.tolist()
        yield "index", *["id"] * has_ids, "cluster", "size", "centroid", *["centroid_id"] * has_ids
        for row, label in enumerate(self.labels.tolist()):
            centroid = centroids[label]
            yield row, *id_cell(self.ids, row), label, sizes[label], centroid, *id_cell(self.ids, centroid)

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {"labels": self.labels, "centroids": self.centroids}
        return arrays | {"ids": np.array(self.ids, object)} if self.ids else arrays


def cluster(
    file: Annotated[Path, typer.Argument(help="Rows of bits: an .npy file, or FPS text, also as .gz.")],
    threshold: Annotated[
        float, typer.Option(help="The least similarity of neighbours, or their most bits that differ.")
    ],
    metric: MetricOption = Metric.tanimoto,
    alpha: Alpha = None,
    beta: Beta = None,
    output: Output = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Cluster binary vectors by Butina's method, as RDKit does."""
    with terminal.reporting_errors():
        measure = searching.chosen_metric(metric, alpha, beta, threshold)
        searching.check_output(output, [file])
        device = terminal.choose_device(device)
        with terminal.progress_bars() as bars:
            rows = fingerprints.read(file, bars)
            task, start = bars.add_task("Clustering", total=2 * len(rows.data) ** 2), perf_counter()
            found = butina_with_progress(
                to_device(rows.data, device), threshold, measure, partial(bars.advance, task)
            )
            labels, centroids = (to_device(x, HOST) for x in found)
        terminal.say(
            f"Put {counted(len(labels), 'row', 'rows')} of {rows.width:,} bits into "
            f"{counted(len(centroids), 'cluster', 'clusters')} in {perf_counter() - start:.2f} s."
        )
        searching.deliver(Clusters(labels, centroids, rows.ids), output, as_json)
