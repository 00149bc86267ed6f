"""A filtered search of binarised embeddings, rescored in floats: `python examples/sentences.py [FOLDER]`.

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
K, CANDIDATES = 3, 20
LONGEST = 120  # characters, of a sentence that passes the filter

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
    """The mean over the tokens, scaled to a length of 1."""
    tokens = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(sums)


def check_with_faiss(found, queries, rows, allowed):
    """faiss does not promise an order for ties, so all its distances are sorted again."""
    queries, rows, kept = (x.cpu().numpy() for x in (queries, rows, allowed.nonzero()[:, 0]))
    index = faiss.IndexBinaryFlat(8 * rows.shape[1])
    index.add(rows[kept])
    distances, places = index.search(queries, len(kept))
    order = np.lexsort((places, distances))[:, :CANDIDATES]
    for ours, theirs in zip(found, (distances, kept[places])):
        np.testing.assert_array_equal(ours.cpu().numpy(), np.take_along_axis(theirs, order, 1))


def main(source=MODEL, count=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parts = AutoTokenizer.from_pretrained(source), AutoModel.from_pretrained(source).to(device).eval()
    sentences = read_sentences()[:count]
    embedded = torch.cat([embed(sentences[i : i + 64], *parts) for i in range(0, len(sentences), 64)])
    asked = torch.cat([embed(QUESTIONS, *parts), embedded[::10]])

    # One bit for the sign of each of the 384 dimensions picks the candidates, among the short sentences.
    queries, rows = (jm.pack(x > 0, jm.bit).data for x in (asked, embedded))
    allowed = torch.tensor([len(x) <= LONGEST for x in sentences], device=device)
    found = _, candidates = jm.nearest(queries, rows, CANDIDATES, where=allowed)
    check_with_faiss(found, queries, rows, allowed)

    # Only the candidates' floats are read, so those could stay on disk.
    cosines, places = torch.einsum("qd,qcd->qc", asked, embedded[candidates]).topk(K)
    best = candidates.gather(1, places)
    for question, *answers in zip(QUESTIONS, cosines, best):
        print(question)
        for cosine, row in zip(*answers):
            print(f"  {cosine:.2f}  {sentences[row]}")

    exact = (asked @ embedded.T).masked_fill(~allowed, -2).topk(K).indices
    for name, rows_found in ("The bits alone find", candidates[:, :K]), ("With rescoring, they find", best):
        share = (exact[:, :, None] == rows_found[:, None]).any(2).float().mean()
        print(f"{name} {share:.0%} of the top {K} of a search in floats")
    print(f"{len(queries)} queries in {len(rows)} sentences on {device}: the same candidates as faiss's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=MODEL, help="a local copy of the model")
    main(parser.parse_args().folder)
