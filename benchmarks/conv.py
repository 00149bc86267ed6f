"""`jm.conv2d` beside PyTorch's: python benchmarks/conv.py cuda, or cpu, or timm SEED"""

import random
import statistics
import sys
import time
from functools import partial

import torch
from timing import compare, device_seconds, report, wall_seconds

import jointmatrix as jm

# A layer is (batch, C, H = W, K, R = S, stride, groups), and is padded by R // 2.
TUNED = [
    (128, 3, 224, 64, 7, 2, 1), (128, 64, 56, 64, 3, 1, 1), (128, 128, 28, 128, 3, 1, 1),
    (128, 256, 14, 256, 3, 1, 1), (128, 512, 7, 512, 3, 1, 1), (128, 1024, 14, 256, 1, 1, 1),
    (128, 256, 28, 256, 3, 2, 1),
]  # fmt: skip
OTHERS = [
    (32, 3, 224, 64, 3, 1, 1), (16, 128, 112, 128, 3, 1, 1), (64, 64, 56, 256, 1, 1, 1),
    (256, 512, 28, 1024, 1, 2, 1), (8, 320, 64, 320, 3, 1, 1), (96, 160, 17, 224, 3, 1, 1),
    (32, 256, 14, 256, 3, 1, 1), (64, 128, 56, 32, 3, 1, 1), (1, 256, 56, 256, 3, 1, 1),
]  # fmt: skip
DEPTHWISE = [
    (n, c, h, c, r, stride, c) for n, c, h, r, stride in [
        (128, 32, 112, 3, 1), (128, 144, 56, 3, 1), (128, 384, 14, 3, 1), (128, 960, 7, 3, 1),
        (128, 96, 112, 3, 2), (128, 576, 14, 3, 2), (128, 240, 28, 5, 1), (128, 672, 14, 5, 1),
        (128, 144, 56, 5, 2), (64, 96, 56, 7, 1), (64, 384, 14, 7, 1),
    ]
]  # fmt: skip
GROUPED = [
    (64, 128, 56, 128, 3, 1, 32), (64, 256, 56, 256, 3, 2, 32), (64, 256, 28, 256, 3, 1, 32),
    (64, 512, 28, 512, 3, 2, 32), (64, 512, 14, 512, 3, 1, 32), (64, 1024, 14, 1024, 3, 2, 32),
    (64, 1024, 7, 1024, 3, 1, 32), (64, 2048, 7, 2048, 3, 1, 32), (128, 784, 7, 784, 3, 1, 49),
]  # fmt: skip
RESNET_18 = [
    (8, 3, 224, 64, 7, 2, 1),
    *((8, 64 << i, 56 >> i, 64 << i, 3, 1, 1) for i in range(4)),
    *((8, 64 << i, 56 >> i, 128 << i, side, 2, 1) for side in (3, 1) for i in range(3)),
]


def operands(layer, device, dtype, layout=torch.channels_last):
    """The arguments that both libraries take."""
    n, c, h, k, r, stride, groups = layer
    x, w = torch.randn(n, c, h, h, device=device), torch.randn(k, c // groups, r, r, device=device)
    return *(t.to(dtype, memory_format=layout) for t in (x, w / r)), None, stride, r // 2, 1, groups


def check(result, x, w, *rest):
    """The first and last images, against float64."""
    with torch.backends.cudnn.flags(enabled=False):
        exact = torch.conv2d(x[[0, -1]].double(), w.double(), *rest)
    error = ((result[[0, -1]] - exact).norm() / exact.norm()).item()
    if not error <= (1e-3 if x.dtype is torch.float16 else 1e-5):
        raise SystemExit(f"a result is wrong: its relative error is {error}")


def table(title, layers, measure, peer, unit=("TOP/s", 1e12)):
    """`measure` gives a layer's times."""
    print(title)
    ratios = []
    for layer in layers:
        n, c, h, k, r, stride, groups = layer
        times = measure(layer)
        operations = 2 * n * jm.cdiv(h, stride) ** 2 * k * c // groups * r * r
        report(f"  {layer} {times[0] * 1e6:.0f} us", peer, operations, times, unit)
        ratios.append(times[2])
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def beside_torch(timer, kind, layer):
    arguments = operands(layer, *kind)
    check(jm.conv2d(*arguments), *arguments)
    return compare(partial(jm.conv2d, *arguments), partial(torch.conv2d, *arguments), timer)


def beside_unmasked(layer, by_element):
    x, w, *rest = operands(layer, "cuda", torch.float16)
    bits = torch.empty_like(w, dtype=torch.int16).random_(0, 256) if by_element else 0x40
    masked = partial(jm.conv2d, x, w, *rest, on_weight=jm.BitMask(flip=bits))
    check(masked(), x, (w.view(torch.int16) ^ bits).view(torch.float16), *rest)
    return compare(masked, partial(jm.conv2d, x, w, *rest), device_seconds)


def on_gpu():
    print(torch.cuda.get_device_name(), "cuDNN", torch.backends.cudnn.version())
    torch.backends.cudnn.benchmark = True
    half = partial(beside_torch, device_seconds, ("cuda", torch.float16))
    table("float16, channels-last", TUNED, half, "cuDNN")
    table("An integer mask on the weights", TUNED, partial(beside_unmasked, by_element=False), "no mask")
    table("Layers that the tiles were not chosen on", OTHERS, half, "cuDNN")
    table("An array of masks on the weights", TUNED, partial(beside_unmasked, by_element=True), "no mask")
    table("Depthwise layers", DEPTHWISE, half, "cuDNN")
    table("Groups of 4 to 64 channels", GROUPED, half, "cuDNN")


class Convolutions(torch.overrides.TorchFunctionMode):
    """Lists the shapes of each call's image and weights, and its stride, padding, dilation and groups."""

    def __init__(self):
        super().__init__()
        self.layers = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.conv2d:
            self.add(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    def add(self, x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        self.layers.append((tuple(x.shape[1:]), tuple(weight.shape), stride, padding, dilation, groups))


def timm_layers(seed, count=40):
    """Each is one layer of one model, at that model's resolution, and at a batch of 32, 64 or 128."""
    import timm

    rng = random.Random(seed)
    for name in rng.sample(names := timm.list_models(), len(names)):
        try:
            with torch.device("meta"):
                model = timm.create_model(name).eval()
                with Convolutions() as found:
                    model(torch.empty(1, *model.pretrained_cfg["input_size"]))
        except (RuntimeError, NotImplementedError, AssertionError):  # it needs real tensors
            continue
        if found.layers:
            image, weights, *options = rng.choice(found.layers)
            yield name, (rng.choice([32, 64, 128]), *image), weights, options
            if not (count := count - 1):
                return


def from_timm(seed):
    print(torch.cuda.get_device_name(), "cuDNN", torch.backends.cudnn.version())
    torch.backends.cudnn.benchmark = True
    ratios = {"dense": [], "grouped": []}
    for name, image, weights, options in timm_layers(int(seed)):
        x, w = torch.randn(image, device="cuda"), torch.randn(weights, device="cuda") / weights[2]
        arguments = *(t.to(torch.float16, memory_format=torch.channels_last) for t in (x, w)), None, *options
        check(jm.conv2d(*arguments), *arguments)
        ours, _, ratio = compare(
            partial(jm.conv2d, *arguments), partial(torch.conv2d, *arguments), device_seconds
        )
        print(
            f"{name:40} {image!s:22} {weights!s:22} {options!s:30} {ours * 1e6:7.1f} us   ratio {ratio:.2f}"
        )
        ratios["grouped" if options[-1] > 1 else "dense"].append(ratio)
    for kind, values in (ratios | {"in all": ratios["dense"] + ratios["grouped"]}).items():
        if values:
            mean = statistics.geometric_mean(values)
            print(f"{len(values)} {kind}: geometric mean {mean:.2f}, least {min(values):.2f}")


def on_cpu():
    def after_pause(function):
        time.sleep(0.02)  # the other library's threads stop spinning
        function()
        return wall_seconds(function, 3)

    print(torch.get_num_threads(), "threads")
    for layout in torch.channels_last, torch.contiguous_format:
        single = partial(beside_torch, after_pause, ("cpu", torch.float32, layout))
        table(f"float32, {layout}", RESNET_18, single, "PyTorch", ("GOP/s", 1e9))


if __name__ == "__main__":
    {"cuda": on_gpu, "cpu": on_cpu, "timm": from_timm}[sys.argv[1]](*sys.argv[2:])
