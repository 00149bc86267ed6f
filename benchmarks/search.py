"""Search on a GPU beside its peers: python benchmarks/search.py [PART ...]

It needs PyTorch with CUDA. Each result is first checked against PyTorch's arithmetic.
"""

import statistics
import sys

import torch
from timing import compare, device_seconds, require, show, wall_seconds

import jointmatrix as jm

QUERIES, ROWS, WIDTH = 4096, 2**20, 128
SAMPLE = slice(None, None, 500)  # the queries that are checked
TOP = "our Hamming top 10"


def draw(count, width=WIDTH):
    return torch.randint(0, 256, (count, width), dtype=torch.uint8, device="cuda")


def families(count, size, width):
    """Shuffled rows, of which each `size` share a quarter of all bits but for a few of their own."""
    parents = draw(count // size, width) & draw(count // size, width)
    rows, own = parents.repeat(size, 1), draw(count, width)
    for _ in range(5):
        own &= draw(count, width)
    order = torch.randperm(count, device="cuda")
    return (rows ^ own)[order], order % len(parents)


def unpacked(x):
    return (x[:, :, None] >> torch.arange(8, dtype=torch.uint8, device="cuda") & 1).flatten(1).half()


def exact_ranks(queries, rows, metric):
    """Distances, or negated similarities."""
    x, ranks = unpacked(queries), []
    for y in map(unpacked, rows.split(ROWS)):
        both = (x @ y.T).double()
        either = x.sum(1, keepdim=True).double() + y.sum(1).double() - both
        ranks.append(either - both if metric == "hamming" else -both / either.clamp(min=1))
    return torch.cat(ranks, 1)


def nearest(queries, rows, k=10, metric="hamming", where=None):
    """The call, once some queries' results have matched a stable sort."""
    ranks = exact_ranks(queries[SAMPLE], rows, metric)
    if where is not None:
        ranks[:, ~where] = torch.inf
    indices = jm.nearest(queries, rows, k, metric, where=where)[1]
    require(torch.equal(indices[SAMPLE], ranks.sort(stable=True).indices[:, :k]))
    return lambda: jm.nearest(queries, rows, k, metric, where=where)


def within(queries, rows, threshold, metric):
    ranks, order = exact_ranks(queries[SAMPLE], rows, metric).sort(stable=True)
    offsets, _, indices = jm.within(queries, rows, threshold, metric)
    hits = ranks <= (threshold if metric == "hamming" else -threshold)
    for query, expected, kept in zip(range(len(queries))[SAMPLE], order, hits):
        require(torch.equal(indices[offsets[query] : offsets[query + 1]], expected[kept]))
    return lambda: jm.within(queries, rows, threshold, metric), len(indices) / len(queries)


def on_device(function):
    return device_seconds(function, 3)


def finished(function):
    """For a call that waits for the GPU."""
    return statistics.median(wall_seconds(lambda: (function(), torch.cuda.synchronize())) for _ in range(3))


def top():
    queries, rows = draw(QUERIES), draw(ROWS)
    hamming, x, y = nearest(queries, rows), 2 * unpacked(queries) - 1, 2 * unpacked(rows) - 1
    times = compare(hamming, lambda: (x @ y.T).topk(10), on_device)
    show("Hamming, top 10 of 4096 x 2^20", "torch ±1 product and topk", times)
    counts = torch.arange(ROWS, device="cuda")[:, None] // 1024 + 1 - 8 * torch.arange(WIDTH, device="cuda")
    cases = {
        "Rows ever closer": nearest(torch.full_like(queries, 255), ((1 << counts.clamp(0, 8)) - 1).byte()),
        "All rows equal": nearest(queries, rows[:1].repeat(ROWS, 1)),
        "Top 1024": nearest(queries, rows, 1024),
        "Ten times the rows": nearest(queries, draw(10 * ROWS)),
    }
    for work, ours in cases.items():
        show(work, TOP, compare(ours, hamming, on_device))


def metrics():
    queries, rows = draw(QUERIES), draw(ROWS)
    hamming, half = nearest(queries, rows), torch.rand(ROWS, device="cuda") < 0.5
    cases = {
        "Tanimoto": nearest(queries, rows, metric="tanimoto"),
        "Hamming, half of the rows count": nearest(queries, rows, where=half),
        "Tanimoto, half of the rows count": nearest(queries, rows, metric="tanimoto", where=half),
    }
    for work, ours in cases.items():
        show(work, TOP, compare(ours, hamming, on_device))


def widths():
    hamming = nearest(draw(QUERIES), draw(ROWS))
    for width in 21, 111, 256:
        ours = nearest(draw(QUERIES, width), draw(ROWS, width))
        show(f"Rows of {width} bytes", TOP, compare(ours, hamming, on_device))


def thresholds():
    rows = families(ROWS, 16, WIDTH)[0]
    queries = rows[:QUERIES].clone()
    hamming = nearest(queries, rows)
    for metric, threshold in ("hamming", 64), ("tanimoto", 0.7):
        ours, hits = within(queries, rows, threshold, metric)
        show(f"within, {metric} at {threshold}, {hits:.0f} hits each", TOP, compare(ours, hamming, finished))
    tenfold = within(queries, torch.cat([rows, draw(9 * ROWS)]), 0.7, "tanimoto")[0]
    show("The same in ten times the rows", "the line above", compare(tenfold, ours, finished))


def pairwise():
    x = families(16_000, 50, 256)[0]
    out = jm.pairwise(x, x, "tanimoto")
    require(torch.equal(out[SAMPLE], -exact_ranks(x[SAMPLE], x, "tanimoto").float()))
    times = compare(lambda: jm.pairwise(x, x, "tanimoto"), out.zero_, on_device)
    show("Tanimoto pairwise, 16,000 x 16,000 of 2,048 bits", "writing as many zeros", times)


def butina():
    rows, family = families(500_000, 50, 256)
    labels, centroids = jm.butina(rows, 0.7)
    require(len(centroids) == 10_000 and torch.equal(family[centroids[labels]], family))
    times = compare(lambda: jm.butina(rows, 0.7), lambda: jm.nearest(rows, None, 10, "tanimoto"), finished, 1)
    show("Butina at 0.7, 500,000 rows of 2,048 bits", "our top 10 of each row", times)


def few():
    """A copy of half of the rows reads and writes as many bytes as a search reads."""
    queries = draw(64)
    for width, cases in (
        (WIDTH, [(1, "hamming"), (1, "tanimoto"), (4, "hamming"), (64, "hamming")]),
        (
            111,
            [(1, "hamming"), (64, "hamming")],
        ),
    ):
        rows = draw(2**24, width)
        target = torch.empty_like(rows[: 2**23])
        for count, metric in cases:
            ours = nearest(queries[:count, :width].contiguous(), rows, metric=metric)
            times = compare(ours, lambda: target.copy_(rows[: 2**23]), on_device)
            show(f"{metric.title()}, {count} x 2^24 of {width} bytes", "a copy of as many bytes", times)


def host():
    queries, rows = draw(QUERIES), draw(2**23)
    kept = rows.cpu()
    require(torch.equal(jm.nearest(queries, kept, 10)[1], jm.nearest(queries, rows, 10)[1]))
    times = compare(lambda: jm.nearest(queries, kept, 10), lambda: rows.copy_(kept), finished, rounds=3)
    show("Hamming, top 10 of 4096 x 2^23 on the host", "torch's copy of them to the GPU", times)


def memory():
    queries = draw(QUERIES)
    for rows in draw(ROWS), draw(2**24):
        for op, argument in (jm.nearest, 10), (jm.within, 440):
            torch.cuda.reset_peak_memory_stats()
            result = op(queries, rows, argument)
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            print(f"Workspace of {op.__name__} for {len(rows):,} rows: {extra / 2**20:.1f} MiB")
            del result


if __name__ == "__main__":
    parts = {x.__name__: x for x in (top, metrics, widths, thresholds, pairwise, butina, few, host, memory)}
    if not set(sys.argv[1:]) <= set(parts):
        raise SystemExit(f"{__doc__}The parts are {', '.join(parts)}.")
    torch.manual_seed(0)
    for name in sys.argv[1:] or parts:
        parts[name]()
