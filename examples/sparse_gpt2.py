"""A real model's feed-forward weights, pruned to 2:4: `python examples/sparse_gpt2.py [FOLDER]`.

The model is distilbert/distilgpt2, from FOLDER if that is given and else from the Hugging Face Hub. It needs
torch and transformers. The layers run in float16 on a GPU, and else in float32 on the CPU, which has no
sparse instructions: there, pruning saves memory but no time.
"""

import argparse
import timeit

import torch
from transformers import AutoModel, AutoTokenizer

import jointmatrix as jm

MODEL = "distilbert/distilgpt2"
TEXT = (
    "The river had been rising since Tuesday, and by the weekend the lower meadow was a lake. "
    "We carried the hens up to the barn, two at a time, and stacked the hay on the old doors. "
)

# The largest difference from PyTorch that is allowed, as a part of a layer's largest output.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3}


def record_inputs(model, tokens):
    """Runs the model in PyTorch, and gives each feed-forward layer's name, module and input."""
    found = []
    for name, layer in model.named_modules():
        if name.endswith(("mlp.c_fc", "mlp.c_proj")):
            layer.register_forward_pre_hook(
                lambda layer, args, name=name: found.append((name, layer, args[0]))
            )
    model(tokens)
    return found


def seconds(function, device, repeats):
    def finished():
        for _ in range(repeats):
            function()
        if device == "cuda":
            torch.cuda.synchronize()

    return min(timeit.repeat(finished, number=1, repeat=3)) / repeats


@torch.no_grad()
def main(source=MODEL, length=256, count=None):
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    batch, repeats = (64, 20) if device == "cuda" else (1, 1)
    model = AutoModel.from_pretrained(source).to(device, dtype).eval()
    tokens = AutoTokenizer.from_pretrained(source)(TEXT * 8, return_tensors="pt").input_ids[:, :length]

    for name, layer, x in record_inputs(model, tokens.repeat(batch, 1).to(device))[:count]:
        dense = jm.prune(layer.weight.T)  # GPT-2 keeps its weights as (inputs, outputs)
        sparse = jm.compress(dense)
        ours = lambda: jm.matmul(x, sparse.T, layer.bias)  # noqa: E731
        theirs = lambda: torch.nn.functional.linear(x, dense, layer.bias)  # noqa: E731

        largest = theirs().abs().max().item()
        torch.testing.assert_close(ours(), theirs(), atol=TOLERANCE[dtype] * largest, rtol=0)
        saved = dense.nbytes - sparse.values.nbytes - sparse.metadata.nbytes
        error = (ours() - theirs()).abs().max()
        mine, peers = (1e6 * seconds(function, device, repeats) for function in (ours, theirs))
        print(
            f"{name}, {x[..., 0].numel()} tokens on {device}: "
            f"within {error:.1e} of PyTorch, whose largest output is {largest:.1f}; "
            f"{saved:,} of {dense.nbytes:,} bytes saved; "
            f"{mine:.0f} µs against {peers:.0f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=MODEL, help="a local copy of the model")
    main(parser.parse_args().folder)
