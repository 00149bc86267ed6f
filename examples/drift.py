"""One language model on three chips: how far each layer's output drifts between them.

    python examples/drift.py [--picture FILE] [--model NAME_OR_FOLDER] [--dtype bfloat16]

Each chip's matrix products are emulated on the CPU, and all else is the same for the three. It needs torch,
transformers and matplotlib.
"""

import argparse
from itertools import combinations

import torch
from matplotlib.figure import Figure
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import jointmatrix as jm
from jointmatrix.torch import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CARDS = "A100", "H100", "MI300X"
TEXT = (
    "The river had been rising since Tuesday, and by the weekend the lower meadow was a lake. "
    "We carried the hens up to the barn, two at a time, and stacked the hay on the old doors."
)


def on_card(model, tokens, card):
    """[layer, token, feature]: the embedding and each layer's output. Then the next-token predictions."""
    with jm.emulate(card):
        result = model(tokens, output_hidden_states=True)
    return torch.cat(result.hidden_states).double(), result.logits[0].argmax(-1)


def plot(distances, shares, title, path):
    figure = Figure((11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    for (pair, distance), marker in zip(distances.items(), "os^"):
        style = {"marker": marker, "markersize": 4, "label": " and ".join(pair)}
        layers = range(1, len(distance) + 1)
        left.plot(layers, distance.mean(1), **style)
        right.plot(layers, 100 * shares[pair], **style)
    left.set(xlabel="layer", ylabel="relative distance, mean of the tokens", ylim=0)
    right.set(xlabel="layer", ylabel="values that differ (%)", ylim=(0, 100))
    left.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main(picture, model=MODEL, dtype="float16", **overrides):
    tokens = AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids
    network = convert(AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), **overrides))
    results = {card: on_card(network, tokens, card) for card in track(CARDS, "Emulating")}
    distances, shares = {}, {}
    for pair in combinations(CARDS, 2):
        (x, first), (y, second) = (results[card] for card in pair)
        distances[pair] = ((x - y).norm(dim=-1) / x.norm(dim=-1))[1:]
        shares[pair] = (x != y)[1:].double().mean((1, 2))
        print(
            f"{' and '.join(pair):16}: {distances[pair][0].mean():.1e} apart after the first layer and "
            f"{distances[pair][-1].mean():.1e} after the last; "
            f"{(first != second).sum()} of {tokens.numel()} predictions differ"
        )
    plot(distances, shares, f"Each layer's output between two chips: {model} in {dtype}", picture)
    return distances


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--picture", default="drift.png")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16"])
    main(**vars(parser.parse_args()))
