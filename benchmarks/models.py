"""Converted models beside the originals: python benchmarks/models.py [mlp] [calls] [resnet] [faults]
[emulated] [emulated_tokens]

All but the last two need PyTorch with CUDA. `faults` and `emulated_tokens` need transformers.
"""

import copy
import statistics
import sys
from functools import partial

import torch
from resnet import ResNet18
from timing import compare, device_seconds, wall_seconds
from torch import nn

import jointmatrix as jm
from jointmatrix.torch import convert, inject, random_faults


class Mlp(nn.Module):
    """Llama 3 8B's."""

    def __init__(self, width=4096, hidden=14336):
        super().__init__()
        linear = partial(nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)
        self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def check(result, expected, tolerance=2e-2):
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def show(work, times):
    print(f"{work:66} {times[0] * 1e3:8.3f} ms   PyTorch {times[1] * 1e3:8.3f} ms   ratio {times[2]:.2f}")


@torch.no_grad()
def mlp():
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    gated = Mlp()
    for name, dense in (
        ("gated MLP", gated),
        ("two-layer MLP", nn.Sequential(gated.up, nn.SiLU(), gated.down)),
    ):
        pruned = copy.deepcopy(dense)
        for weight in pruned.parameters():
            weight.copy_(jm.prune(weight))
        ours, sparse = convert(copy.deepcopy(dense)), convert(copy.deepcopy(pruned), sparse=True)
        check(ours(x), dense(x))
        check(sparse(x), pruned(x))
        for work, model, peer in [
            ("dense", ours, dense),
            ("2:4, beside dense weights", sparse, dense),
            ("2:4, beside the same weights", sparse, pruned),
        ]:
            timer = partial(device_seconds, repeats=5)
            show(f"{name}, 4096 tokens, {work}", compare(partial(model, x), partial(peer, x), timer))


def calls():
    """The time on the host, at a size where the GPU waits for it."""
    x, layer = torch.randn(64, 64, device="cuda").half(), nn.Linear(64, 64).cuda().half()
    ours, timer = convert(copy.deepcopy(layer)), partial(wall_seconds, repeats=1000)
    show(
        "1,000 calls of matmul, 64x64x64",
        thousand(compare(lambda: jm.matmul(x, x), lambda: torch.mm(x, x), timer)),
    )
    for name, mode in ("without", torch.no_grad), ("with", torch.enable_grad):
        with mode():
            times = compare(lambda: ours(x), lambda: layer(x), timer)
        show(f"1,000 calls of Linear(64, 64), {name} autograd", thousand(times))


def thousand(times):
    return 1000 * times[0], 1000 * times[1], times[2]


def resnet():
    layout = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
    model, x = ResNet18().to(**layout), torch.randn(128, 3, 224, 224).to(**layout)
    ours, timer = convert(copy.deepcopy(model)), partial(device_seconds, repeats=3)
    with torch.no_grad():
        check(ours.eval()(x), model.eval()(x))
        show("ResNet-18, 128 images, inference", compare(lambda: ours(x), lambda: model(x), timer))

    def step(model):
        model.train()(x).square().mean().backward()

    show(
        "ResNet-18, 128 images, forward and backward",
        compare(lambda: step(ours), lambda: step(model), timer, 3),
    )
    graphs = [captured(partial(step, each)) for each in (ours, model)]
    show("The same in a CUDA graph", compare(graphs[0].replay, graphs[1].replay, timer, 3))


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


@torch.no_grad()
def faults(sites=("weight", "input", "accumulator", "output"), count=12):
    """Wall time from entering `inject` to the finished result. Each fault's layer has been compiled."""
    from transformers import ResNetConfig, ResNetForImageClassification

    layout = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
    model = convert(ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval().to(**layout))
    x = torch.randn(32, 3, 224, 224).to(**layout)

    def clean():
        model(x)
        torch.cuda.synchronize()

    def faulty(fault):
        with inject(model, fault):
            model(x)
        torch.cuda.synchronize()

    for site in sites:
        times = [
            compare(partial(faulty, fault), clean, partial(wall_seconds, repeats=3))
            for fault in random_faults(model, x, count, site)
        ]
        ratios = [1 / ratio for *_, ratio in times]
        print(
            f"ResNet-50, 32 images, a fault in the {site}: {statistics.median(ratios):.2f} times a clean run "
            f"of {times[0][1] * 1e3:.2f} ms; the slowest of {count} took {max(ratios):.2f} times",
            flush=True,
        )


@torch.no_grad()
def emulated_tokens():
    from transformers import AutoModelForCausalLM

    model = convert(
        AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float16)
    )
    tokens = torch.arange(100, 132)[None]
    for work, run in [
        ("32 tokens at once", lambda: model(tokens)),
        ("generating 32 tokens", lambda: model.generate(tokens[:, :1], min_new_tokens=32, max_new_tokens=32)),
    ]:
        with jm.emulate("H100"):
            first, second = (wall_seconds(run) for _ in range(2))
        print(f"SmolLM2-135M under emulate, {work}: {second:.1f} s; the first run took {first:.1f} s")


@torch.no_grad()
def emulated():
    model, x = convert(ResNet18().eval().half()), torch.randn(1, 3, 224, 224).half()
    with jm.emulate("sm_90"):
        first, *rest = (wall_seconds(lambda: model(x)) for _ in range(4))
    print(
        f"ResNet-18, one image under emulate: {statistics.median(rest):.2f} s; the first took {first:.1f} s"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(
        torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU,", "PyTorch", torch.__version__
    )
    parts = {part.__name__: part for part in (mlp, calls, resnet, faults, emulated, emulated_tokens)}
    for name in sys.argv[1:] or parts:
        parts[name]()
