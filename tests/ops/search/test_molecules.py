"""On RDKit's molecules, the scores and the clusters are RDKit's."""

from pathlib import Path

import numpy as np
import pytest
from search_reference import assert_within

import jointmatrix as jm

pytest.importorskip("rdkit")
from rdkit import Chem, DataStructs, RDConfig, rdBase
from rdkit.Chem import MACCSkeys, rdFingerprintGenerator
from rdkit.ML.Cluster import Butina

COUNT = 600
BULK = {
    "tanimoto": DataStructs.BulkTanimotoSimilarity,
    "dice": DataStructs.BulkDiceSimilarity,
    "cosine": DataStructs.BulkCosineSimilarity,
    jm.Tversky(0.9, 0.3): lambda x, others: DataStructs.BulkTverskySimilarity(x, others, 0.9, 0.3),
}


@pytest.fixture(scope="module", params=["maccs", "morgan"])
def fingerprints(request):
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048).GetFingerprint
    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()[:COUNT]
    with rdBase.BlockLogs():
        molecules = filter(None, (Chem.MolFromSmiles(line.split()[0]) for line in lines))
        found = [*map(MACCSkeys.GenMACCSKeys if request.param == "maccs" else morgan, molecules)]
    found.append(DataStructs.ExplicitBitVect(len(found[0])))
    return found, np.array([np.frombuffer(DataStructs.BitVectToBinaryText(x), np.uint8) for x in found])


@pytest.mark.thorough(but="tanimoto|morgan-cpu-Tversky")
@pytest.mark.parametrize("metric", BULK, ids=str)
def test_scores(fingerprints, run, metric):
    theirs, rows = fingerprints
    expected = np.array([BULK[metric](x, theirs) for x in theirs])
    np.testing.assert_array_equal(
        run(jm.pairwise, rows, rows, metric, out_dtype=jm.float64), expected, strict=True
    )
    scores, indices = run(jm.nearest, rows, rows, 20, metric)
    np.testing.assert_array_equal(scores, np.take_along_axis(expected, indices, 1).astype(np.float32))
    np.testing.assert_array_equal(scores, np.sort(expected)[:, :-21:-1].astype(np.float32))


@pytest.mark.thorough(but="tanimoto")
@pytest.mark.parametrize("metric", BULK, ids=str)
def test_hits_on_the_threshold(fingerprints, run, metric):
    rows = fingerprints[1]
    for threshold in 0.5, 0.6:
        found = run(jm.within, rows, None, threshold, metric)
        assert_within(found, rows, None, threshold, metric)
        assert metric != "tanimoto" or np.float32(threshold) in found[1]


@pytest.mark.parametrize("threshold", [0.4, 0.65, 0.7])
def test_clusters(fingerprints, run, threshold):
    theirs, rows = fingerprints
    distances = 1 - np.array([DataStructs.BulkTanimotoSimilarity(x, theirs) for x in theirs])
    np.fill_diagonal(distances, 0)
    expected = Butina.ClusterData(distances, len(rows), 1 - threshold, isDistData=True)
    labels, centroids = run(jm.butina, rows, threshold)
    assert centroids.tolist() == [cluster[0] for cluster in expected]
    assert [np.flatnonzero(labels == i).tolist() for i in range(len(centroids))] == [*map(sorted, expected)]
