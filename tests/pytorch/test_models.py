"""Real models, converted, beside the originals."""

import copy
import os
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import jointmatrix as jm
from jointmatrix.torch import convert

ResNet18 = runpy.run_path(Path(__file__).parents[2] / "benchmarks/resnet.py")["ResNet18"]


def assert_within_rounding(model, run):
    """As near to float64's result as PyTorch's float32 is, within a small factor."""
    with torch.no_grad():
        exact, original = run(copy.deepcopy(model).double()), run(model)
        keys = [*model.state_dict()]
        result = run(convert(model))
    assert [*model.state_dict()] == keys
    assert not [x for x in model.modules() if type(x) in (nn.Linear, nn.Conv2d)]
    assert (result - exact).abs().max() < 4 * (original - exact).abs().max() < 1e-4 * exact.abs().max()


def test_resnet18():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model, x = ResNet18().eval(), torch.randn(2, 3, 128, 128)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    assert_within_rounding(model, lambda model: model(x.to(model.fc.weight.dtype)))


def test_minilm():
    from transformers import AutoModel, AutoTokenizer

    source = os.environ.get("JOINTMATRIX_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    texts = ["The ferry leaves at dawn, unless the fog is still lying on the harbour.", "Who scored?"]
    tokens = AutoTokenizer.from_pretrained(source)(texts, padding=True, return_tensors="pt")
    assert_within_rounding(AutoModel.from_pretrained(source), lambda model: model(**tokens).last_hidden_state)


def whole_model(name):
    """A model, and its arguments."""
    from transformers import AutoModel

    if name == "resnet18":
        return ResNet18(), {"x": torch.randn(1, 3, 64, 64)}
    if name == "lstm":
        return nn.LSTM(64, 64, 2, bidirectional=True), {"input": torch.randn(12, 3, 64)}
    model, tokens = AutoModel.from_pretrained(name, dtype=torch.float32), torch.arange(100, 112)[None]
    if "vit" in name:
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    if "whisper" in name:
        return model, {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": tokens}
    return model, {"input_ids": tokens}


def pytorchs_products(run):
    """The profiler also sees what one operation calls from C++."""
    with torch.profiler.profile() as trace:
        result = run()
    kinds = r"aten::.*(mm|mv|dot|matmul|linear|conv|attention|transformer|rnn|lstm|gru)"
    found = {event.key for event in trace.key_averages() if re.match(kinds, event.key)}
    return found, result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.thorough(but="distilgpt2")
@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "lstm",
        "distilbert/distilgpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google/vit-base-patch16-224",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai/whisper-tiny",
    ],
)
@torch.no_grad()
def test_emulation_leaves_pytorch_no_product(name):
    model, inputs = whole_model(name)
    before, expected = pytorchs_products(lambda: model.eval()(**inputs))
    convert(model)
    with jm.emulate("H100"):
        after, result = pytorchs_products(lambda: model(**inputs))
    assert before and not after
    assert (result - expected).abs().max() < 1e-3 * expected.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planes", "pixels"])
@torch.no_grad()
def test_each_emulated_layer_gives_the_gpus_bits(layout):
    from support import card_target

    model, seen = convert(ResNet18().half().to(memory_format=layout)), {}
    on_gpu = copy.deepcopy(model).cuda()  # in training mode, so that the activations keep their size
    for name, layer in on_gpu.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(
                lambda _, args, y, name=name: seen.update({name: (args[0].cpu(), y.cpu())})
            )
    on_gpu(torch.randn(1, 3, 224, 224).half().cuda().to(memory_format=layout))
    assert len(seen) == 21
    with jm.emulate(card_target()):
        for name, (x, y) in seen.items():
            assert y.std() > 0.1 and torch.equal(model.get_submodule(name)(x), y), name
