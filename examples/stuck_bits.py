"""Holds each bit of ResNet-18's weights at 0 and at 1, and plots the error that its layers then make.

    python examples/stuck_bits.py [--picture FILE] [--weights model.safetensors] [--device cuda]

The model is timm/resnet18.a1_in1k, from the Hugging Face Hub unless `--weights` is given. The photograph is
Stefan van der Walt's cat (CC0), from scikit-image. It also needs safetensors and matplotlib.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file
from skimage import data, transform

import jointmatrix as jm

MODEL = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # from the model's configuration
# Each type's fields from bit 0 up, with their widths.
FIELDS = {
    jm.float16: {"fraction": 10, "exponent": 5, "sign": 1},
    jm.bfloat16: {"fraction": 7, "exponent": 8, "sign": 1},
    jm.int8: {"value": 7, "sign": 1},
}


def photograph():
    square = transform.resize(data.chelsea()[:, 75:375], (224, 224))
    return ((square - MEAN) / DEVIATION).astype(np.float32).transpose(2, 0, 1)


def run_resnet(weights, x):
    """The class that the model sees, and the (input, weights, stride) of each of its convolutions."""
    layers = []

    def convolve(x, conv, norm, stride):
        w = weights[f"{conv}.weight"]
        layers.append((x, w, stride))
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        shift = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
        return jm.conv2d(x, w, None, stride, w.shape[2] // 2) * scale[:, None, None] + shift[:, None, None]

    x = np.pad(convolve(x, "conv1", "bn1", 2).clip(0), ((0, 0), (1, 1), (1, 1)))
    x = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2].max((3, 4))
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = convolve(x, f"{block}.conv1", f"{block}.bn1", stride).clip(0)
        y = convolve(y, f"{block}.conv2", f"{block}.bn2", 1)
        x = (
            y + (x if stride == 1 else convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2))
        ).clip(0)
    return int((weights["fc.weight"] @ x.mean((1, 2)) + weights["fc.bias"]).argmax()), layers


def stuck_bit_errors(layer, dtype, device):
    """[value, bit]: the relative error of the layer's output, with that bit of each weight at that value."""
    *arrays, stride = layer
    if dtype is jm.int8:
        arrays = [np.rint(array * (127 / abs(array).max())) for array in arrays]
    x, w = (jm.to_device(array.astype(dtype.numpy), device) for array in arrays)
    sums = jm.int32 if dtype is jm.int8 else jm.float32

    def output(mask):
        y = jm.conv2d(x, w, None, stride, w.shape[2] // 2, on_weight=mask, out_dtype=sums)
        return jm.to_device(y, "cpu").astype(np.float64)

    clean = output(jm.BitMask())
    masks = [[jm.BitMask(**{part: 1 << bit}) for bit in range(dtype.bits)] for part in ("clear", "set")]
    errors = np.array([[np.linalg.norm(output(mask) - clean) for mask in row] for row in masks])
    return np.where(np.isfinite(errors), errors / np.linalg.norm(clean), np.inf)


def plot(errors, path):
    """`errors[dtype]` is indexed by layer, value and bit. What does not fit the scale sits on its edge."""
    low, high = 1e-4, 1e6
    figure = Figure((11, 4.2), layout="constrained")
    panels = figure.subplots(1, len(errors), sharey=True, width_ratios=[dtype.bits + 1 for dtype in errors])
    for panel, (dtype, table) in zip(panels, errors.items()):
        start, bits = -0.5, np.arange(dtype.bits)
        for index, (name, width) in enumerate(FIELDS[dtype].items()):
            panel.axvspan(start, start + width, color="0.92" if index % 2 else "white", zorder=0)
            panel.text(
                start + width / 2, 1.01, name, ha="center", va="bottom", transform=panel.get_xaxis_transform()
            )
            start += width
        for value, marker in enumerate("os"):
            least, median, most = np.quantile(table[:, value].clip(low, high), (0, 0.5, 1), axis=0)
            panel.plot(bits, median, marker=marker, markersize=4, label=f"held at {value}", clip_on=False)
            panel.fill_between(bits, least, most, alpha=0.2)
        panel.set(yscale="log", ylim=(low, high), xlim=(-0.5, start), xticks=bits, xlabel=f"bit of {dtype}")
    labels = ["$10^{-4}$ or less", "0.01", "1", "100", "$10^4$", "$10^6$ or more"]
    panels[0].set_yticks(np.logspace(-4, 6, 6), labels)
    panels[0].set_ylabel("relative error of a layer's output")
    panels[0].legend(loc="upper left", title="median and range of the layers")
    figure.suptitle("One bit stuck in all the weights of a ResNet-18 convolution")
    figure.savefig(path, dpi=100)


def main(picture, weights=None, device="cpu", chosen=slice(None)):
    label, layers = run_resnet(
        load_file(weights or hf_hub_download(MODEL, "model.safetensors")), photograph()
    )
    print(f"{MODEL} sees ImageNet class {label} (281 to 285 are cats)")
    errors = {}
    for dtype in FIELDS:
        errors[dtype] = np.array([stuck_bit_errors(layer, dtype, device) for layer in layers[chosen]])
        for value, row in enumerate(np.median(errors[dtype], axis=0)):
            print(f"{dtype!s:8} held at {value}:", *(f"{error:.2g}" for error in row))
    plot(errors, picture)
    return label, errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--picture", default="stuck_bits.png")
    parser.add_argument("--weights")
    parser.add_argument("--device", default="cpu")
    main(**vars(parser.parse_args()))
