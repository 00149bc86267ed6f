"""Flips one bit at a time in ResNet-18 and in DistilBERT, and plots how often the prediction changes.

    python examples/fault_campaign.py [--picture FILE] [--trials 48] [--device cuda]

The models are timm/resnet18.a1_in1k and distilbert/distilbert-base-uncased-finetuned-sst-2-english, in
float16 with float32 sums. The photographs are from scikit-image: Stefan van der Walt's cat and Rachel
Michetti's coffee (CC0), and NASA's astronaut and SpaceX's rocket (public domain). It also needs torch,
transformers and matplotlib.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from rich.progress import track
from safetensors.torch import load_file
from skimage import data, transform
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from jointmatrix.torch import convert, inject, random_faults

BITS = {"weight": 16, "input": 16, "accumulator": 32, "output": 16}
FRACTION_BITS = {16: 10, 32: 23}
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # from ResNet-18's configuration
REVIEWS = "A warm and clever film.", "Two hours that I want back.", "Slow, but worth it.", "It almost works."


def resnet(device):
    """The model, and its inputs."""
    model = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks/resnet.py"))["ResNet18"]()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    layout = {"device": device, "dtype": torch.float16, "memory_format": torch.channels_last}
    photographs = data.chelsea(), data.coffee(), data.astronaut(), data.rocket()
    images = [torch.tensor((transform.resize(x, (160, 160)) - MEAN) / DEVIATION) for x in photographs]
    return model.to(**layout), [x[None].permute(0, 3, 1, 2).to(**layout) for x in images]


def distilbert(device):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    return model, [tokenizer(text, return_tensors="pt").input_ids.to(device) for text in REVIEWS]


MODELS = {"ResNet-18": resnet, "DistilBERT": distilbert}


def predict(model, x):
    """The class, or None if a logit is not finite."""
    logits = getattr(result := model(x), "logits", result)
    return int(logits.argmax()) if logits.isfinite().all() else None


def campaign(name, model, inputs, trials, sites):
    """For each site, [bit]: in how many of the trials the prediction changed."""
    changed = {site: np.zeros(BITS[site], int) for site in sites}
    clean = [predict(model, x) for x in inputs]
    cells = [(site, bit) for site in sites for bit in range(BITS[site])]
    for seed, (site, bit) in enumerate(track(cells, f"{name:10}")):
        for number, x in enumerate(inputs[:trials]):
            count = len(range(number, trials, len(inputs)))
            for fault in random_faults(model, x, count, site, bits=bit, seed=seed * len(inputs) + number):
                with inject(model, fault):
                    changed[site][bit] += predict(model, x) != clean[number]
    return changed


def wilson(count, trials, z=1.96):
    """The 95% interval of a share."""
    middle, reach = count + z**2 / 2, z * np.sqrt(count * (trials - count) / trials + z**2 / 4)
    return (middle - reach) / (trials + z**2), (middle + reach) / (trials + z**2)


def plot(results, trials, path):
    sites = [*next(iter(results.values()))]
    figure = Figure((12, 6), layout="constrained")
    widths = [BITS[site] + 4 for site in sites]
    grid = figure.subplots(
        len(results), len(sites), sharex="col", sharey=True, squeeze=False, width_ratios=widths
    )
    for row, (name, changed) in zip(grid, results.items()):
        for panel, counts in zip(row, changed.values()):
            bits, share, (low, high) = np.arange(len(counts)), counts / trials, wilson(counts, trials)
            panel.axvspan(FRACTION_BITS[len(bits)] - 0.5, len(bits) - 1.5, color="0.92", zorder=0)
            panel.vlines(bits, 100 * low, 100 * high, alpha=0.5)
            panel.plot(bits, 100 * share, "o", markersize=4, clip_on=False)
            panel.set_xticks([*bits[::5]] if len(bits) == 16 else [*bits[:-2:5], 31])
        row[0].set_ylabel(f"{name}\nchanged predictions (%)")
    grid[0, 0].set_ylim(bottom=0)
    for top, bottom, site in zip(grid[0], grid[-1], sites):
        top.set_title(site)
        bottom.set_xlabel(f"bit of float{BITS[site]}")
    figure.suptitle(
        f"One flipped bit: {trials} trials for each point, with 95% Wilson intervals. The exponent is grey."
    )
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main(picture, trials=48, device="cpu", models=tuple(MODELS), sites=tuple(BITS)):
    results = {}
    for name in models:
        model, inputs = MODELS[name](device)
        results[name] = campaign(name, convert(model.eval()), inputs, trials, sites)
        for site, counts in results[name].items():
            (low, high), worst = wilson(counts.sum(), total := trials * len(counts)), counts.argmax()
            print(
                f"{name}, {site}: {counts.sum() / total:.1%} of {total} flips changed the prediction "
                f"({low:.1%} to {high:.1%})"
                + (f"; bit {worst} did so in {counts[worst]} of {trials}" if counts.any() else "")
            )
    plot(results, trials, picture)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--picture", default="fault_campaign.png")
    parser.add_argument("--trials", type=int, default=48, help="for each site and bit")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.trials < 1:
        parser.error("--trials must be 1 or more")
    main(**vars(arguments))
