"""`load_checkpoint`, on what AutoGPTQ, GPTQModel, AutoAWQ and compressed-tensors wrote."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.testing import assert_close

import jointmatrix as jm
from jointmatrix.torch import convert, load_checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning:.*test_checkpoints")
RECORDED = Path(__file__).parents[1] / "data/packed_layers.safetensors"
with safe_open(RECORDED, "pt") as file:
    SETTINGS = {name: json.loads(text) for name, text in sorted(file.metadata().items())}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def new_model():
    return nn.Sequential(nn.Linear(96, 32, bias=False), nn.LayerNorm(32))


def recorded(case):
    """The tensors, the settings and the weight that the packer reads back."""
    own = {
        key.removeprefix(f"{case}/"): x.clone() for key, x in load_file(RECORDED).items() if f"{case}/" in key
    }
    expected, tensors = own.pop("expected").float(), {"1.weight": torch.ones(32), "1.bias": torch.zeros(32)}
    return tensors | {f"0.{key}": x for key, x in own.items()}, dict(SETTINGS[case]), expected


def write(folder, tensors, settings):
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def assert_weights(model, expected):
    assert_close(model[0].weight.dequantize().cpu(), expected, rtol=1e-3, atol=0)


@pytest.mark.thorough(but="v1$|awq")
@pytest.mark.parametrize("case", SETTINGS)
def test_a_packers_layer(case, tmp_path, device):
    tensors, settings, expected = recorded(case)
    model = load_checkpoint(new_model().to(device), write(tmp_path, tensors, settings))
    assert_weights(model, expected)
    x = torch.randn(5, 96)
    assert_close(model[0](x.to(device)).cpu(), x @ expected.T, atol=1e-3, rtol=0)
    assert (model[0].weight_zeros is None) == ("sym" in case)


def test_the_packers_own_settings_file_and_shards(tmp_path):
    tensors, settings, expected = recorded("autogptq sym")
    del settings["quant_method"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), "utf-8-sig")
    places = {key: f"part{number % 2}.safetensors" for number, key in enumerate(tensors)}
    for name in places.values():
        save_file({key: x for key, x in tensors.items() if places[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with torch.device("meta"):
        model = new_model()
    assert_weights(load_checkpoint(model, str(tmp_path)), expected)
    assert model[1].weight.equal(torch.ones(32)) and not model.training
    (tmp_path / "part1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"in part1\.safetensors, which is no file"):
        load_checkpoint(new_model(), tmp_path)


@pytest.mark.parametrize(("case", "label"), [("autogptq sym", "gptq_v2"), ("gptqmodel v2 sym", "gptq")])
def test_symmetric_zeros_decide_the_version(case, label, tmp_path):
    tensors, settings, expected = recorded(case)
    write(tmp_path, tensors, settings | {"format": label, "checkpoint_format": label})
    with pytest.warns(UserWarning, match=f"is labelled '{label}', but has the zeros of"):
        assert_weights(load_checkpoint(new_model(), tmp_path), expected)


@pytest.mark.parametrize(("case", "label"), [("autogptq ordered", "gptq_v2"), ("gptqmodel v2", "gptq")])
def test_weights_that_are_a_step_off_centre_betray_the_version(case, label, tmp_path):
    tensors, settings, _ = recorded(case)
    write(tmp_path, tensors, settings | {"format": label, "checkpoint_format": label})
    assert_refused(tmp_path, r"lie -?[01]\.\d\d steps from their zeros")


def test_a_first_versions_zero_of_0(tmp_path):
    tensors, settings, _ = recorded("autogptq ordered")
    tensors["0.qzeros"][0, 0] |= 0xF0
    assert load_checkpoint(new_model(), write(tmp_path, tensors, settings))[0].weight_zeros[1, 0] == 0
    tensors["0.qzeros"][0, 0] |= -16
    with pytest.warns(UserWarning, match="has lost zeros"):
        load_checkpoint(new_model(), write(tmp_path, tensors, settings))


def assert_refused(folder, message):
    model = new_model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_checkpoint(model, folder)
    assert type(model[0]) is nn.Linear
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("0.scales", None, r"0.scales is missing: floats of shape \(3, 32\)"),
        ("0.g_idx", None, "0.g_idx is missing"),
        ("1.bias", None, r"1.bias is missing: float32 of shape \(32,\)"),
        ("0.scales", lambda x: x[:2], r"0.scales must be floats of shape \(3, 32\), not .* \(2, 32\)"),
        ("0.qzeros", lambda x: x.T, r"0.qzeros must be int32 of shape \(3, 4\), not .* \(4, 3\)"),
        ("0.qweight", lambda x: x[:-1], r"0.qweight must be int32 of shape \(12, 32\), not .* \(11, 32\)"),
        ("0.scales", lambda x: x / 0, "0.scales .* has a NaN or an infinity"),
        ("1.weight", lambda x: x * torch.nan, "1.weight .* has a NaN or an infinity"),
        ("1.weight", lambda x: x.char(), r"1.weight is int8 of shape \(32,\), but the model has float32"),
        ("0.g_idx", lambda x: x // 2, "0.g_idx .* must put 32 inputs in each group"),
        ("0.bias", lambda x: x + 1, r"0.bias of shape \(32,\) has no place in the model"),
        ("quant_method", "bitsandbytes", "quant_method is 'bitsandbytes', but only 'gptq' or 'awq' or"),
        ("bits", 3, "bits is 3, but only 4 or 8"),
        ("checkpoint_format", "marlin", "checkpoint_format is 'marlin'"),
        ("group_size", 0, "group_size must be a positive integer or -1"),
        ("group_size", 48, r"0.qzeros must be int32 of shape \(2, 4\)"),
        ("sym", True, "0.qzeros .* has zeros other than 8, but the checkpoint says sym"),
        ("dynamic", {"+:0": {"bits": 8}}, r"0.qweight must be int32 of shape \(24, 32\)"),
        ("dynamic", {"(": {}}, "incomplete or malformed"),
    ],
    ids=lambda x: x.split()[0] if isinstance(x, str) else "",
)
def test_a_bad_checkpoint_leaves_the_model_as_it_was(key, change, message, tmp_path):
    tensors, settings, _ = recorded("autogptq ordered")
    if key not in tensors:
        settings[key] = change
    elif change:
        tensors[key] = change(tensors[key])
    else:
        del tensors[key]
    assert_refused(write(tmp_path, tensors, settings), message)


def test_damaged_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file"):
        load_checkpoint(new_model(), tmp_path)
    with pytest.raises(FileNotFoundError, match="is no folder"):
        load_checkpoint(new_model(), tmp_path / "missing")
    path = write(tmp_path, *recorded("awq")[:2]) / "model.safetensors"
    (tmp_path / "config.json").write_text("{")
    assert_refused(tmp_path, r"config\.json is not JSON")
    (tmp_path / "config.json").unlink()
    assert_refused(tmp_path, r"0\.qweight of shape \(96, 4\) has no place")
    whole = path.read_bytes()
    for size, message in (
        (-9, r"truncated within 0\.scales of shape \(3, 32\)"),
        (40, "truncated"),
        (0, "damaged"),
    ):
        path.write_bytes(whole[:size])
        assert_refused(tmp_path, message)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes)).eval()


def compressed_llama(folder, weights, inputs=None):
    """Gives the model with the weights that the package reads back."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams

    model = llama()
    plain = copy.deepcopy(model)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    )
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        rows, cols = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.view(rows, len(layer.weight) // rows, cols, -1)
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights)
        for name, x in zip(("weight_scale", "weight_zero_point"), found):
            if hasattr(layer, name):
                getattr(layer, name).data = x.view_as(getattr(layer, name))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, layer in layers.items():
        plain.get_submodule(name).weight.copy_(layer.weight)
    return plain


TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
COMPRESSED = {
    "int4": ({"num_bits": 4, "group_size": 32},),
    "uint4": ({"num_bits": 4, "group_size": 32, "symmetric": False},),
    "uint4 rows": ({"num_bits": 4, "strategy": "channel", "symmetric": False},),
    "uint4 tensor": ({"num_bits": 4, "strategy": "tensor", "symmetric": False},),
    "packed int8": ({"num_bits": 8, "group_size": 64},),
    "packed uint8": ({"num_bits": 8, "strategy": "channel", "symmetric": False},),
    "int8": ({"num_bits": 8, "strategy": "channel"}, TOKENS),
    "uint8": ({"num_bits": 8, "strategy": "channel", "symmetric": False}, TOKENS),
    "int4 unpacked": ({"num_bits": 4, "group_size": 32}, TOKENS),
    "fp8 rows": ({"type": "float", "strategy": "channel"}, TOKENS | {"type": "float"}),
    "fp8 static": ({"type": "float", "strategy": "tensor"}, {"type": "float", "strategy": "tensor"}),
    "fp8 blocks": (
        {"type": "float", "strategy": "block", "block_structure": [128, 128]},
        TOKENS | {"type": "float", "strategy": "group", "group_size": 128},
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(case, device, tmp_path):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = torch.arange(12, device=device)[None]
    expected = compressed_llama(tmp_path, *COMPRESSED[case]).to(device)(tokens).logits
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).to(device)
    assert_close(load_checkpoint(model, tmp_path)(tokens).logits, expected)
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, jm.Quantized)

    model.save_pretrained(tmp_path / "dense")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "dense").to(device)(tokens).logits, expected)
    if "fp8" in case:
        with pytest.warns(UserWarning, match="lm_head: not quantised"):
            result = convert(model, quantize="float8")(tokens).logits
        assert 1e-4 < (result - expected).norm() / expected.norm() < 0.1


def test_compressed_tensors_with_activation_order(tmp_path):
    """Its present release no longer writes this. The words are GPTQ's, transposed."""
    given, _, expected = recorded("gptqmodel v2 sym")
    weights = {"num_bits": 4, "group_size": 64, "actorder": "group"}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings["config_groups"] = {
        "a": {"targets": ["Linear"], "weights": {}},
        "b": {"targets": ["re:0"], "weights": weights},
    }
    names = {"0.qweight": "0.weight_packed", "0.scales": "0.weight_scale", "0.g_idx": "0.weight_g_idx"}
    tensors = {names.get(key, key): x.t() for key, x in given.items() if key != "0.qzeros"}
    assert_weights(load_checkpoint(new_model(), write(tmp_path, tensors, settings)), expected)
    for more, changed, message in [
        (
            {"0.weight_zero_point": torch.ones(32, 2).char()},
            {},
            "is not 0, but the checkpoint says symmetric",
        ),
        ({"0.weight_shape": torch.tensor([32, 95])}, {}, r"is \(32, 95\), but the model's weight has shape"),
        ({}, {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4-pack-quantized'"),
        ({}, {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({}, {"config_groups": None}, "incomplete or malformed"),
    ]:
        assert_refused(write(tmp_path, tensors | more, settings | changed), message)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options", [{"sparse": True}, {"quantize": "int4"}, {"sparse": True, "quantize": "float8"}]
)
def test_our_own_keys_with_ties(options, tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40))
        model[1].weight = model[0].weight
        return model

    model, x = tied(), torch.randn(3, 40)
    model[0].weight[:, ::2] = 0
    save_model(convert(model, **options), tmp_path / "model.safetensors")
    for other in tied(), convert(copy.deepcopy(model)):
        assert torch.equal(load_checkpoint(other, tmp_path)(x), model(x))
        assert other[0]._stored().data_ptr() == other[1]._stored().data_ptr()
    save_model(tied(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="sparse or quantised already"):
        load_checkpoint(model, tmp_path)
    save_file(
        nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40)).state_dict(), tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight differ, but the model ties them"):
        load_checkpoint(tied(), tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForCausalLM"])
def test_a_plain_checkpoint_from_the_hub(name, kind):
    import transformers
    from huggingface_hub import hf_hub_download

    hf_hub_download(name, "config.json")
    folder, auto = Path(hf_hub_download(name, "model.safetensors")).parent, getattr(transformers, kind)
    model = auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    expected = auto.from_pretrained(folder, dtype=torch.float32).state_dict()
    assert_close(load_checkpoint(model, folder).state_dict(), expected, rtol=0, atol=0)
