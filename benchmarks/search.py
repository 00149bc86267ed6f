"""`jm.nearest` and `jm.pairwise` beside their peers: python benchmarks/search.py gpu | cpu [THREADS]

The GPU's part needs PyTorch with CUDA; the CPU's needs faiss-cpu and numkong.
"""

import os
import statistics
import sys
import time

import numpy as np
from timing import compare, device_seconds, wall_seconds

import jointmatrix as jm

BITS = 1024


def show(work, peer, times):
    ours, theirs, ratio = times
    print(
        f"{work:50} {ours * 1e3:8.3f} ms   {peer:32} {theirs * 1e3:8.3f} ms   ratio {ratio:.2f}", flush=True
    )


def require(same):
    if not same:
        raise SystemExit("a result is wrong")


def gpu():
    import torch

    def draw(count):
        return torch.randint(0, 256, (count, BITS // 8), dtype=torch.uint8, device="cuda")

    def unpacked(x):
        return (x[:, :, None] >> torch.arange(8, dtype=torch.uint8, device="cuda") & 1).flatten(1).half()

    def checked(queries, rows, k, metric="hamming"):
        """The call, once some queries' results have matched a stable sort."""
        indices, sample = jm.nearest(queries, rows, k, metric)[1], slice(None, None, 500)
        x, ranks = unpacked(queries[sample]), []
        for y in map(unpacked, rows.split(2**20)):
            both = (x @ y.T).double()
            either = x.sum(1, keepdim=True).double() + y.sum(1).double() - both
            ranks.append(either - both if metric == "hamming" else -both / either.clamp(min=1))
        require(torch.equal(indices[sample], torch.cat(ranks, 1).sort(stable=True).indices[:, :k]))
        return lambda: jm.nearest(queries, rows, k, metric)

    def timer(function):
        return device_seconds(function, 3)

    queries, rows = draw(4096), draw(2**20)
    x, y = 2 * unpacked(queries) - 1, 2 * unpacked(rows) - 1
    hamming = checked(queries, rows, 10)
    show(
        "Hamming, top 10 of 4096 x 2^20",
        "torch ±1 product and topk",
        compare(hamming, lambda: (x @ y.T).topk(10), timer),
    )

    ones = torch.full_like(queries, 255)
    counts = (
        torch.arange(2**20, device="cuda")[:, None] // 1024 + 1 - 8 * torch.arange(BITS // 8, device="cuda")
    )
    cases = {
        "Tanimoto": checked(queries, rows, 10, "tanimoto"),
        "Hamming, rows ever closer": checked(ones, ((1 << counts.clamp(0, 8)) - 1).byte(), 10),
        "Hamming, all rows equal": checked(queries, rows[:1].repeat(2**20, 1), 10),
        "Hamming, top 1024": checked(queries, rows, 1024),
    }
    for work, ours in cases.items():
        show(work, "our Hamming top 10", compare(ours, hamming, timer))

    large = draw(2**24)
    show(
        "Hamming, ten times the rows",
        "our Hamming top 10",
        compare(checked(queries, large[: 10 * 2**20], 10), hamming, timer),
    )
    # A copy of half of the rows reads and writes as many bytes as a search reads.
    target = torch.empty_like(large[: 2**23])
    for count, metric in (1, "hamming"), (1, "tanimoto"), (4, "hamming"), (64, "hamming"):
        times = compare(
            checked(queries[:count], large, 10, metric), lambda: target.copy_(large[: 2**23]), timer
        )
        show(f"{metric.title()}, top 10 of {count} x 2^24", "a copy that moves as many bytes", times)

    def finished(function):
        return wall_seconds(lambda: (function(), torch.cuda.synchronize()))

    host = large[: 2**23].cpu()
    require(torch.equal(jm.nearest(queries, host, 10)[1], jm.nearest(queries, large[: 2**23], 10)[1]))
    times = compare(lambda: jm.nearest(queries, host, 10), lambda: target.copy_(host), finished, rounds=5)
    show("Hamming, top 10 of 4096 x 2^23 on the host", "torch's copy of them to the GPU", times)

    for count in 2**20, 2**24:
        torch.cuda.reset_peak_memory_stats()
        scores, indices = jm.nearest(queries, large[:count], 10)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        print(f"Workspace for {count} rows: {extra / 2**20:.1f} MiB")
        del scores, indices


def cpu(threads):
    import faiss
    import numkong

    def after_a_rest(function):
        """faiss's threads spin for a while after a call."""
        time.sleep(0.1 if threads > 1 else 0)
        return statistics.median(wall_seconds(function) for _ in range(3 if threads > 1 else 1))

    os.environ["JOINTMATRIX_THREADS"] = str(threads)
    faiss.omp_set_num_threads(threads)
    rng = np.random.default_rng(0)
    queries, rows = (rng.integers(0, 256, (count, BITS // 8), np.uint8) for count in (512, 100_000))
    index = faiss.IndexBinaryFlat(BITS)
    index.add(rows)
    for count in 512, 1:
        x = queries[:count]
        require(np.array_equal(jm.nearest(x, rows, 10)[0], index.search(x, 10)[0]))
        times = compare(lambda: jm.nearest(x, rows, 10), lambda: index.search(x, 10), after_a_rest, rounds=5)
        show(f"Hamming, top 10 of {count} x 100,000, threads: {threads}", "faiss IndexBinaryFlat", times)
    if threads == 1:  # NumKong has no threads of its own
        packed = numkong.hammings_pack(rows[:8192])
        require(np.array_equal(jm.pairwise(queries, rows[:8192]), numkong.hammings_packed(queries, packed)))
        ours, peer = (
            lambda: jm.pairwise(queries, rows[:8192]),
            lambda: numkong.hammings_packed(queries, packed),
        )
        show(
            "pairwise, 512 x 8192, threads: 1",
            "NumKong hammings_packed",
            compare(ours, peer, wall_seconds, rounds=15),
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["gpu"]:
            gpu()
        case ["cpu", *count]:
            cpu(int(count[0]) if count else 1)
        case _:
            raise SystemExit(__doc__)
