"""Search on the CPU beside its peers: python benchmarks/search_cpu.py [THREADS] [PART ...]

It needs faiss-cpu, numkong, rdkit and FPSim2. Each result is first checked against the peer's.
"""

import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import compare, require, show, wall_seconds

import jointmatrix as jm

ROWS = 200_000


def draw(count, width):
    return np.random.default_rng(count).integers(0, 256, (count, width), np.uint8)


def timer(threads, repeats=1):
    def after_a_rest(function):
        """A peer's threads spin for a while after a call."""
        time.sleep(0.1 if threads > 1 else 0)
        return statistics.median(wall_seconds(function) for _ in range(repeats))

    return after_a_rest


def top(threads, count):
    import faiss

    faiss.omp_set_num_threads(threads)
    for width in 21, 111, 128, 256:
        x, rows, index = draw(count, width), draw(ROWS, width), faiss.IndexBinaryFlat(8 * width)
        index.add(rows)
        ours, peer = lambda: jm.nearest(x, rows, 10), lambda: index.search(x, 10)
        require(np.array_equal(ours()[0], peer()[0]))
        times = compare(ours, peer, timer(threads, 9 if count == 1 else 1), rounds=9 if count == 1 else 3)
        show(f"Hamming, top 10 of {count} x 200,000 of {width} bytes", "faiss IndexBinaryFlat", times)


def one(threads):
    top(threads, 1)


def many(threads):
    top(threads, 512)


def pairwise(threads):
    import numkong

    if threads == 1:  # NumKong has no threads of its own
        x, rows = draw(512, 128), draw(8192, 128)
        packed = numkong.hammings_pack(rows)
        ours, peer = lambda: jm.pairwise(x, rows), lambda: numkong.hammings_packed(x, packed)
        require(np.array_equal(ours(), peer()))
        show("pairwise, 512 x 8192", "NumKong hammings_packed", compare(ours, peer, wall_seconds, rounds=15))


def molecules():
    """SMILES of the size of drugs: each joins two of the NCI molecules that ship with RDKit."""
    from rdkit import Chem, RDConfig, rdBase

    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()
    with rdBase.BlockLogs():
        parts = [
            x for x in (line.split()[0] for line in lines) if "." not in x and Chem.MolFromSmiles(x + "C")
        ]
        draws = random.Random(0)
        joined = ("C".join(draws.sample(parts, 2)) for _ in itertools.count())
        return [*itertools.islice(filter(Chem.MolFromSmiles, joined), ROWS)]


def threshold(threads):
    """FPSim2 sorts its rows by their bits, which is not timed, and passes over those that cannot be hits."""
    from FPSim2 import FPSim2Engine
    from FPSim2.io import create_db_file
    from rdkit import DataStructs

    with tempfile.TemporaryDirectory() as folder:
        numbered, name = [[x, i] for i, x in enumerate(molecules())], f"{folder}/rows.h5"
        create_db_file(numbered, name, "smiles", "Morgan", {"radius": 2, "fpSize": 2048})
        engine = FPSim2Engine(name)
    rows = engine.fps[np.argsort(engine.fps[:, 0]), 1:-1].copy()
    queries = rows[:: ROWS // 1000].copy()
    vectors = [DataStructs.CreateFromBitString("".join(f"{word:064b}" for word in x)) for x in queries]

    def peer():
        return [engine.similarity(x, 0.7, n_workers=threads) for x in vectors]

    def ours():
        return jm.within(queries, rows, 0.7, "tanimoto")

    offsets, _, indices = ours()
    for found, theirs in zip(np.split(indices, offsets[1:-1]), peer()):
        require(sorted(found) == sorted(theirs["mol_id"]))
    work = f"Tanimoto at 0.7, 1000 x 200,000, {len(indices) / 1000:.0f} hits each"
    show(work, "FPSim2", compare(ours, peer, timer(threads), rounds=3))


if __name__ == "__main__":
    count, *names = sys.argv[1:] or ["1"]
    parts = {x.__name__: x for x in (one, many, pairwise, threshold)}
    if not count.isdigit() or not set(names) <= set(parts):
        raise SystemExit(f"{__doc__}The parts are {', '.join(parts)}.")
    os.environ["JOINTMATRIX_THREADS"] = count
    for name in names or parts:
        parts[name](int(count))
