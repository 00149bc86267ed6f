"""A real model's feed-forward layers on `jm.matmul`, beside PyTorch: `python examples/minilm.py [FOLDER]`.

The model is sentence-transformers/all-MiniLM-L6-v2, from FOLDER if that is given and else from the Hugging
Face Hub. It needs torch and transformers. The layers run in float16 on a GPU, and else in float32 on the CPU.
"""

import argparse
import math

import torch
from transformers import AutoModel, AutoTokenizer

import jointmatrix as jm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

SENTENCES = [
    "The ferry leaves at dawn, unless the fog is still lying on the harbour.",
    "A tensor core multiplies two small matrices and adds a third.",
    "She planted beans along the fence and forgot about them until July.",
    "Interest rates were left unchanged for the third month in a row.",
    "Could you tell me where the nearest pharmacy is?",
    "The second movement opens with a slow theme in the cellos.",
    "Whisk the eggs with the sugar until the mixture is pale and thick.",
    "Nobody had expected the goalkeeper to score.",
]

# The largest difference from PyTorch that is allowed, as a part of a layer's largest output.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3}


def gelu(x):
    return 0.5 * x * (1 + jm.erf(x * (1 / math.sqrt(2))))


def feed_forward(x, up, down):
    """Two kernels: the bias and GELU are applied to the sums before those are stored."""
    hidden = jm.matmul(x, up.weight.T, up.bias, epilogue=gelu)
    return jm.matmul(hidden, down.weight.T, down.bias)


def record_layers(model, tokens):
    """Runs the model in PyTorch, and gives each feed-forward layer's input and output for the real tokens."""
    real = tokens["attention_mask"].bool()
    inputs, outputs = [], []
    for layer in model.encoder.layer:
        layer.intermediate.register_forward_pre_hook(lambda _, args: inputs.append(args[0][real]))
        layer.output.dense.register_forward_hook(lambda _, args, result: outputs.append(result[real]))
    model(**tokens)
    return inputs, outputs


@torch.no_grad()
def main(source=MODEL):
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModel.from_pretrained(source).to(device, dtype).eval()
    # Every pair of sentences makes about 1,800 tokens, enough for the tuned kernel on a GPU.
    texts = [f"{first} {second}" for first in SENTENCES for second in SENTENCES]
    tokens = AutoTokenizer.from_pretrained(source)(texts, padding=True, return_tensors="pt").to(device)

    for number, (layer, x, expected) in enumerate(zip(model.encoder.layer, *record_layers(model, tokens))):
        result = feed_forward(x, layer.intermediate.dense, layer.output.dense)
        largest = expected.abs().max().item()
        torch.testing.assert_close(result, expected, atol=TOLERANCE[dtype] * largest, rtol=0)
        error = (result - expected).abs().max().item()
        print(
            f"layer {number}, {len(x)} tokens of {dtype} on {device}: "
            f"within {error:.1e} of PyTorch, whose largest output is {largest:.1f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=MODEL, help="a local copy of the model")
    main(parser.parse_args().folder)
