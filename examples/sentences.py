"""Sentence search on binarised embeddings, checked against faiss: `python examples/sentences.py [FOLDER]`.

The sentences are those of the language reference that ships with Python. The model is
sentence-transformers/all-MiniLM-L6-v2, from FOLDER if that is given and else from the Hugging Face Hub.
It needs torch, transformers and faiss-cpu, and uses a GPU if PyTorch has one.
"""

import argparse
import re
from pydoc_data.topics import topics

import faiss
import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import jointmatrix as jm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
K = 3

QUESTIONS = [
    "How can a failed check stop the program while debugging?",
    "What happens to cleanup code when an exception is raised?",
    "Which values count as false in a condition?",
]


def read_sentences():
    text = " ".join(" ".join(topics.values()).split())
    return [*dict.fromkeys(re.findall(r"""(?<=\. )[A-Z][a-z][\w ,"'()-]{40,160}\.(?= )""", text))]


@torch.no_grad()
def embed(texts, tokenizer, model):
    """One bit for the sign of each of the 384 dimensions. A mean over the tokens has their sum's sign."""
    tokens = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return jm.pack(sums > 0, jm.bit).data


def main(source=MODEL, count=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parts = AutoTokenizer.from_pretrained(source), AutoModel.from_pretrained(source).to(device).eval()
    sentences = read_sentences()[:count]
    rows = torch.cat([embed(sentences[i : i + 64], *parts) for i in range(0, len(sentences), 64)])
    queries = torch.cat([embed(QUESTIONS, *parts), rows[::10]])
    distances, indices = (x.cpu().numpy() for x in jm.nearest(queries, rows, K))

    # faiss does not promise an order for ties, so all its distances are sorted again.
    index = faiss.IndexBinaryFlat(8 * rows.shape[1])
    index.add(rows.cpu().numpy())
    their_distances, their_indices = index.search(queries.cpu().numpy(), len(rows))
    order = np.lexsort((their_indices, their_distances))[:, :K]
    np.testing.assert_array_equal(distances, their_distances[:, :K])
    np.testing.assert_array_equal(indices, np.take_along_axis(their_indices, order, 1))

    for question, *found in zip(QUESTIONS, distances, indices):
        print(question)
        for distance, row in zip(*found):
            print(f"  {distance:3} bits away: {sentences[row]}")
    print(f"{len(queries)} queries in {len(rows)} sentences on {device}: the same as faiss's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=MODEL, help="a local copy of the model")
    main(parser.parse_args().folder)
