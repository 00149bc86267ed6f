"""Writes tests/data/packed_layers.safetensors: `python tools/record_checkpoints.py`.

AutoGPTQ, GPTQModel and AutoAWQ each pack a random layer of 96 inputs and 32 outputs, and then unpack it. They
pin other versions of PyTorch than our tests do, so install them with `pip install --no-deps`.
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file
from torch import nn

INPUTS, OUTPUTS = 96, 32


def submodule(name):
    """Without its package's `__init__`, which needs an older transformers."""
    package = name.partition(".")[0]
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def rounded(bits, width, sym, desc_act, has_zero=False):
    """A layer whose weights lie on their steps; and its scales, zeros and groups."""
    groups = torch.arange(INPUTS) // (INPUTS if width == -1 else width)
    groups = groups[torch.randperm(INPUTS)] if desc_act else groups
    shape, middle = (OUTPUTS, int(groups.max()) + 1), 2 ** (bits - 1)
    scales = ((torch.rand(shape) + 0.5) / 8 / middle).half().float()
    zeros = torch.full(shape, middle) if sym else torch.randint(middle - 3, middle + 3, shape)
    if has_zero:
        zeros[2, 0] = zeros[15, -1] = 0
    steps = (torch.randn(OUTPUTS, INPUTS) * middle / 3 + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    layer = nn.Linear(INPUTS, OUTPUTS, bias=False)
    layer.weight.data = (steps - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros.float(), groups.int()


def unpacked(packed):
    return packed(torch.eye(INPUTS, dtype=packed.scales.dtype)).T.half()


def auto_gptq(bits, width, sym, desc_act):
    packed = QuantLinear(bits, width, INPUTS, OUTPUTS, True)
    packed.pack(*rounded(bits, width, sym, desc_act))
    packed.half()
    settings = {"bits": bits, "group_size": width, "sym": sym, "desc_act": desc_act}
    return packed.state_dict() | {"expected": unpacked(packed)}, settings | {"quant_method": "gptq"}


def gptqmodel(bits, width, sym, desc_act, format):
    config = QuantizeConfig(bits=bits, group_size=width, sym=sym, desc_act=desc_act, format=format)
    packed = TorchLinear(bits, width, sym, desc_act, INPUTS, OUTPUTS)
    packed.pack_original(*rounded(bits, width, sym, desc_act, has_zero=not sym))
    expected = packed.dequantize_weight().T.half()
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    settings = config.to_dict() | {
        "meta": {"quantizer": [f"gptqmodel:{sys.modules['gptqmodel'].__version__}"]}
    }
    return packed.state_dict() | {"expected": expected}, settings


def awq(width):
    layer, scales, zeros, _ = rounded(4, width, False, False, has_zero=True)
    packed = WQLinear.from_linear(layer, 4, width, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    settings = {"quant_method": "awq", "bits": 4, "group_size": width, "version": "gemm", "zero_point": True}
    return packed.state_dict() | {"expected": unpacked(packed)}, settings


if __name__ == "__main__":
    QuantLinear = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    WQLinear = submodule("awq.modules.linear.gemm").WQLinear_GEMM
    torch.manual_seed(0)
    with torch.no_grad():
        cases = {
            "autogptq sym": auto_gptq(4, 32, True, False),
            "autogptq ordered": auto_gptq(4, 32, False, True),
            "autogptq 8 bits": auto_gptq(8, -1, False, False),
            "gptqmodel v1": gptqmodel(4, 32, False, False, "gptq"),
            "gptqmodel v1 8 bits": gptqmodel(8, 32, False, True, "gptq"),
            "gptqmodel v2 sym": gptqmodel(4, 64, True, True, "gptq_v2"),
            "gptqmodel v2": gptqmodel(4, 32, False, False, "gptq_v2"),
            "awq": awq(32),
        }
    save_file(
        {f"{name}/{key}": x.contiguous() for name, (state, _) in cases.items() for key, x in state.items()},
        Path(__file__).parent.parent / "tests/data/packed_layers.safetensors",
        {name: json.dumps(settings) for name, (_, settings) in cases.items()},
    )
