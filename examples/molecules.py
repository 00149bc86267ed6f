"""Similar molecules by Tanimoto, checked against RDKit: `python examples/molecules.py`.

The molecules are the first 5,000 of the US National Cancer Institute's open database, which ship with RDKit.
It needs rdkit, and uses an NVIDIA GPU if there is one.
"""

from pathlib import Path

import numpy as np
from rdkit import Chem, DataStructs, RDConfig, rdBase
from rdkit.Chem import rdFingerprintGenerator

import jointmatrix as jm

K = 5


def read_molecules(count=None):
    """Each one's SMILES, number and Morgan fingerprint, but for the few that RDKit cannot read."""
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)
    with rdBase.BlockLogs():
        for line in Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()[:count]:
            smiles, number = line.split()
            if molecule := Chem.MolFromSmiles(smiles):
                yield smiles, number, morgan.GetFingerprint(molecule)


def as_rows(fingerprints):
    return np.array([np.frombuffer(DataStructs.BitVectToBinaryText(x), np.uint8) for x in fingerprints])


def placed(rows):
    try:
        return "cuda", jm.to_device(rows, "cuda")
    except jm.DeviceError:
        return "cpu", rows


def main():
    smiles, numbers, fingerprints = zip(*read_molecules())
    rows, chosen = as_rows(fingerprints), range(0, len(fingerprints), 10)
    device, queries = placed(rows[chosen])
    scores, indices = (jm.to_device(x, "cpu") for x in jm.nearest(queries, rows, K, metric="tanimoto"))

    theirs = np.array([DataStructs.BulkTanimotoSimilarity(fingerprints[i], fingerprints) for i in chosen])
    order = np.argsort(-theirs, axis=1, kind="stable")[:, :K]
    np.testing.assert_array_equal(indices, order)
    np.testing.assert_array_equal(scores, np.take_along_axis(theirs, order, 1).astype(np.float32))

    for query in range(3):
        print(f"Nearest to NSC {numbers[chosen[query]]}:")
        for score, index in zip(scores[query], indices[query]):
            print(f"  {score:.3f}  NSC {numbers[index]:5} {smiles[index]}")
    print(f"{len(chosen)} queries in {len(rows)} molecules on {device}: the same as RDKit's")


if __name__ == "__main__":
    main()
