"""Butina clusters of molecules, checked against RDKit and drawn: `python examples/clusters.py [PICTURE]`.

The molecules are those of `molecules.py`.
It needs rdkit and matplotlib, and uses an NVIDIA GPU if there is one.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from molecules import as_rows, placed, read_molecules
from rdkit import DataStructs
from rdkit.ML.Cluster import Butina

import jointmatrix as jm

THRESHOLD = 0.5


def rdkit_clusters(fingerprints):
    """RDKit needs the distance of each pair."""
    distances = 1 - np.array([DataStructs.BulkTanimotoSimilarity(x, fingerprints) for x in fingerprints])
    return Butina.ClusterData(distances, len(fingerprints), 1 - THRESHOLD, isDistData=True)


def draw(sizes, picture):
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.bar(*np.unique(sizes, return_counts=True), log=True)
    axes.set(xlabel="Molecules in a cluster", ylabel="Clusters")
    axes.set_title(f"{sizes.sum():,} NCI molecules at a Tanimoto similarity of {THRESHOLD}")
    figure.savefig(picture)


def main(picture="clusters.png", count=None):
    smiles, _, fingerprints = zip(*read_molecules(count))
    device, rows = placed(as_rows(fingerprints))
    labels, centroids = (jm.to_device(x, "cpu") for x in jm.butina(rows, THRESHOLD))

    expected = rdkit_clusters(fingerprints)
    np.testing.assert_array_equal(centroids, [members[0] for members in expected])
    for number, members in enumerate(expected):
        np.testing.assert_array_equal(labels[[*members]], number)

    sizes = np.bincount(labels)
    for number in np.argsort(-sizes, kind="stable")[:5]:
        print(f"{sizes[number]:4} molecules like {smiles[centroids[number]]}")
    print(f"{len(sizes)} clusters of {len(labels)} molecules on {device}: the same as RDKit's")
    draw(sizes, picture)
    print(f"Drew their sizes in {picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="clusters.png", help="a .png, .svg or .pdf file")
    main(parser.parse_args().picture)
